"""3×3 convolution by Winograd's method: 36 products for a 4×4 patch instead of 144, or 16 for 2×2.

Patches of the image are transformed, multiplied point by point with the transformed weights (a batch of
matrix products over the channels), and transformed back through the epilogue.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import tvm
from tvm import tirx
from tvm.tirx.script import builder as T

from relaxkit.tir_kernels.cpu.arithmetic import Arithmetic, BFloat16
from relaxkit.tir_kernels.cpu.loops import (
    CACHE_LINE,
    coordinates,
    elements,
    load,
    reaches,
    splat,
    tasks,
    unseen,
)
from relaxkit.tir_kernels.cpu.micro import RowSplit, Tile
from relaxkit.tir_kernels.cpu.product import Depth, multiply
from relaxkit.tir_kernels.cpu.writer import Writer
from relaxkit.tir_kernels.dims import Dim, ceil_div, choose, is_static, least, product
from relaxkit.tir_kernels.formula import NO_EPILOGUE, Epilogue
from relaxkit.tir_kernels.script import (
    Buffer,
    Expr,
    Kernel,
    Subroutine,
    Variable,
    address,
    call,
    define,
    either,
    pointer_argument,
    scratch,
    serial,
    span,
    store,
    when,
)
from relaxkit.tir_kernels.specs import Window

# Where the polynomials are evaluated, besides infinity. These round less than the usual 0, ±1, ±2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
# In units of one multiply-add: transforming one value, and reading one weight from main memory.
_TRANSFORM_COST, _WEIGHT_COST = 28, 10
# Fewer would leave threads idle.
_FEWEST_BANDS = 12


def fastest_form(math: Arithmetic, window: Window) -> tuple[Arithmetic, int] | None:
    """The arithmetic and patch side that are fastest for one image, or None if the direct form in `math` is.

    4×4 patches magnify rounding too much for any arithmetic but float32; 2×2 also suit bfloat16.
    """
    inputs, outputs, exact = window.channels, window.out_channels, Arithmetic(math.machine)
    plain = window.kernel == (3, 3) and window.strides == window.dilation == (1, 1) and window.groups == 1
    if not plain or inputs % math.lanes or outputs % math.lanes:
        return None
    # Networks halve the image as they double the channels; this guesses a symbolic size by that habit.
    size = window.out_size if is_static(*window.out_size) else (max(4096 // inputs, 8),) * 2

    def product_cost(math: Arithmetic, rows: int) -> float:
        return inputs * outputs * max(rows, _WEIGHT_COST) / (math.speed if math.is_native else 1)

    def cost(form: tuple[Arithmetic, int] | None) -> float:
        if form is None:
            return 9 * product_cost(math, product(size))
        patches = ceil_div(size[0], form[1]) * ceil_div(size[1], form[1])
        return (form[1] + 2) ** 2 * (
            product_cost(form[0], patches) + patches * (inputs + outputs) * _TRANSFORM_COST
        )

    return min([None, (math if isinstance(math, BFloat16) else exact, 2), (exact, 4)], key=cost)


@functools.cache
def transforms(side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The Toom-Cook matrices for the image, the weights and the result."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[side], terms, increasing=True), np.eye(terms)[-1]])

    image = np.linalg.inv(evaluation(side + 2)).T
    scales = np.array([row[np.abs(row) > 1e-9][-1] for row in image])[:, None]  # Leaves a 1 in each row.
    return np.round(image / scales, 12), evaluation(3) * scales, evaluation(side).T


def winograd(
    math: Arithmetic, window: Window, side: int, epilogue: Epilogue, tile: Tile | None = None
) -> tvm.IRModule:
    """main(x, packed weights, *operands, out). Symbolic channels need the weights' `tile`."""
    layer = _Layer(tile or Tile.fitting(math, window.out_channels), window, side)
    with Kernel() as kernel:
        image = kernel.input("x", window.in_shape)
        weights = kernel.input(
            "weights", (layer.points, layer.panels, layer.words, layer.tile.width), math.word
        )
        operands, out = kernel.operands(epilogue.operands), kernel.output("out", window.out_shape)
        writer = Writer(epilogue, operands, out, window.out_channels, math.lanes)
        for large in either(unseen(reaches(layer.patches, _FEWEST_BANDS * layer.band_patches))):
            (layer.by_bands if large else layer.by_stages)(image, weights, writer)
    return kernel.module


class _Layer:
    def __init__(self, tile: Tile, window: Window, side: int) -> None:
        math = tile.arithmetic
        self.math, self.window, self.side, self.points = math, window, side, (side + 2) ** 2
        self.tile, self.words = tile, math.left_words(window.channels)
        self.panels = ceil_div(window.out_channels, self.tile.width)
        self.point_words = self.panels * self.words * self.tile.width
        self.grid = [window.batch, *(ceil_div(size, side) for size in window.out_size)]
        self.patches = product(self.grid)
        # Every band reads all the weights. From beyond L2, wider vectors need more patches to hide that.
        cached = 4 * self.points * self.point_words <= math.machine.cache_bytes
        self.band_patches = self.tile.rows * choose(cached, 1, math.lanes // 4)

    def by_stages(self, image: Buffer, weights: Buffer, writer: Writer) -> None:
        """Transform the whole image, then multiply, then transform back: the weights are read once."""
        math, points, words, patches = self.math, self.points, self.words, self.patches
        inputs, outputs = self.window.channels, self.window.out_channels
        spread = math.staging_buffer(patches * points * words)
        products = scratch("products", patches * points * outputs + 1)
        for patch in tasks(patches, patches * points * inputs):
            self._transform_patch(patch, image, spread, patch * points * inputs, inputs)
        multiply(
            self.tile,
            batches=points,
            rows=patches,
            columns=outputs,
            depth=Depth.contiguous(inputs, self.tile),
            left=spread,
            row_offset=lambda point, patch: (patch * points + point) * words,
            right=weights,
            batch_offset=lambda point: point * self.point_words,
            writer=Writer(NO_EPILOGUE, [], products, outputs, math.lanes),
            place=lambda point, patch: (patch * points + point, 0),
        )
        for patch in tasks(patches, patches * points * outputs):
            self._transform_back(patch, products, patch * points * outputs, outputs, writer)

    def by_bands(self, image: Buffer, weights: Buffer, writer: Writer) -> None:
        """Take a few patches through all three stages: what lies between them never leaves the cache."""
        math, tile, points, words = self.math, self.tile, self.points, self.words
        inputs, columns, rows = self.window.channels, self.panels * tile.width, self.band_patches
        # A spare cache line after each point, or a patch's points would all compete for a few cache sets.
        left_step, sum_step = (rows * width + CACHE_LINE // 4 for width in (words, columns))
        bands = RowSplit(self.patches, rows)
        for band in tasks(bands.count, self.patches * points * inputs):
            first, count = define("first", bands.start(band)), bands.height(band)
            spread, products = math.staging_buffer(points * left_step), scratch("products", points * sum_step)
            with serial(count) as i:
                self._transform_patch(
                    first + i, image, spread, i * inputs, left_step * math.elements_per_word
                )
            tiles = RowSplit(count, tile.rows)
            with serial(points) as point, serial(self.panels) as panel, serial(tiles.count) as t:
                row = define("row", tiles.start(t))
                left = address(spread, (point * left_step + row * words) * math.elements_per_word)
                right = address(weights, point * self.point_words + panel * words * tile.width)
                sums = address(products, point * sum_step + row * columns + panel * tile.width)
                tile.multiply(tiles.height(t), left, None, right, sums, words, row_step=words, c_step=columns)
            with serial(count) as i:
                self._transform_back(first + i, products, i * columns, sum_step, writer)

    def _transform_patch(self, patch: Dim, image: Buffer, out: Buffer, first: Dim, step: Dim) -> None:
        """Point p of the patch goes to `first` + p * `step`."""
        n, y, x = coordinates(patch, self.grid)
        (height, width), channels = self.window.size, self.window.channels
        top, left = (i * self.side - pad for i, pad in zip((y, x), self.window.before, strict=True))
        corner = ((n * height + top) * width + left) * channels
        routine = _patch_transform(self.math, self.side)
        call(routine, address(image), address(out, first), corner, step, top, left, height, width, channels)

    def _transform_back(self, patch: Dim, products: Buffer, first: Dim, step: Dim, writer: Writer) -> None:
        """Point p of the patch lies at `first` + p * `step`."""
        window, side, lanes = self.window, self.side, self.math.lanes
        matrix, size, channels = transforms(side)[2], side + 2, window.out_channels
        height, width = window.out_size
        n, y, x = coordinates(patch, self.grid)
        half, line = scratch("half", side * size * lanes), scratch("line", side * lanes)
        with serial(channels // lanes) as vector:
            with serial(size) as column:
                start = first + column * step + vector * lanes
                _apply(
                    matrix,
                    [load(products, start + row * size * step, lanes) for row in range(size)],
                    lambda row, value: store(half, span((row * size + column) * lanes, lanes), value),
                )
            with serial(least(side, height - y * side)) as row:
                _apply(
                    matrix,
                    [load(half, (row * size + column) * lanes, lanes) for column in range(size)],
                    lambda column, value: store(line, span(column * lanes, lanes), value),
                )
                with serial(least(side, width - x * side)) as column:
                    pixel = (n * height + y * side + row) * width + x * side + column
                    for j in elements(lanes, lanes):
                        writer.write(pixel, vector * lanes + j, [line[column * lanes + j]])


@functools.cache
def _patch_transform(math: Arithmetic, side: int) -> Subroutine:
    """`corner` is where the patch's first pixel would be; it may lie in the padding."""
    matrix, size, lanes = transforms(side)[0], side + 2, math.lanes
    with Subroutine(f"winograd_patch_{math.name}_{side}x{lanes}") as routine:
        image, out = pointer_argument("image"), pointer_argument("out", math.element)
        corner, step, top, left, height, width, channels = (
            T.arg(name, T.int64())
            for name in ("corner", "step", "top", "left", "height", "width", "channels")
        )
        # One buffer for each row: TVM would put the whole on the heap.
        halves = [scratch("half", size * lanes) for _ in range(size)]
        with serial(channels // lanes) as vector:
            with serial(size) as row:
                pixels = [Variable("pixel", splat(tirx.const(0, "float32"), lanes)) for _ in range(size)]
                with when(tirx.all(top + row >= 0, top + row < height)):
                    for column, pixel in enumerate(pixels):
                        with when(tirx.all(left + column >= 0, left + column < width)):
                            place = corner + (row * width + column) * channels
                            pixel.set(load(image, place + vector * lanes, lanes))
                _apply(
                    matrix,
                    [pixel.get() for pixel in pixels],
                    lambda column, value: store(halves[column], span(row * lanes, lanes), value),
                )
            for column, half in enumerate(halves):
                start = column * step + vector * lanes
                _apply(
                    matrix,
                    [load(half, row * lanes, lanes) for row in range(size)],
                    lambda row, value, start=start: _stage(math, out, start + row * size * step, value),  # type: ignore[misc]
                )
    return routine


def _apply(matrix: np.ndarray, values: Sequence[Expr], write: Callable[[int, Expr], None]) -> None:
    values = [Variable("value", value).get() for value in values]
    for index, row in enumerate(matrix):
        terms = sorted(
            ((float(c), v) for c, v in zip(row, values, strict=True) if c), key=lambda t: t[0] != 1
        )
        total = terms[0][1] * terms[0][0]
        for coefficient, value in terms[1:]:
            total = value * coefficient + total
        write(index, total)


def _stage(math: Arithmetic, out: Buffer, start: Dim, value: Expr) -> None:
    vector = Variable("point", value)
    for lane in elements(math.lanes, math.lanes):
        store(out, start + lane, math.convert(vector.lane(lane)))
