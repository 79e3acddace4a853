"""Convolution as a product whose rows are output pixels, read in place from a channel-last image."""

from dataclasses import dataclass

import tvm
from tvm import tirx

from relaxkit.tir_kernels.cpu.arithmetic import Arithmetic, Int8
from relaxkit.tir_kernels.cpu.blockwise import Blockwise
from relaxkit.tir_kernels.cpu.loops import elements, tasks, unseen
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.micro import Tile
from relaxkit.tir_kernels.cpu.product import Depth, block_words, multiply
from relaxkit.tir_kernels.cpu.writer import Writer
from relaxkit.tir_kernels.dims import Dim, as_expr, ceil_div, product, same, unravel
from relaxkit.tir_kernels.formula import Epilogue
from relaxkit.tir_kernels.script import Buffer, Expr, Kernel, define, either, serial, store
from relaxkit.tir_kernels.specs import Window


def merged_groups(machine: Machine, window: Window) -> int:
    """Groups narrower than a vector are joined, with zero weights between them, until they fill one."""
    groups = window.groups
    divisors = (n for n in range(1, groups + 1) if groups % n == 0)
    return groups // max(
        (n for n in divisors if n * window.out_channels <= groups * machine.lanes), default=1
    )


def supports(math: Arithmetic, window: Window) -> bool:
    """Blocks need the taps of one row of the window to be neighbours."""
    return window.dilation[1] == 1 or not isinstance(math, Blockwise)


@dataclass(frozen=True)
class Plan:
    """The choices that follow from the numbers of channels, for a kernel that is not told those."""

    groups: int
    tile: Tile
    # Whether a panel's whole depth stays in the cache.
    one_block: bool

    @staticmethod
    def fitting(math: Arithmetic, window: Window) -> "Plan":
        groups = merged_groups(math.machine, window)
        tile = Tile.fitting(math, window.out_channels // groups)
        total = product(window.kernel) * math.right_words(window.channels // groups)
        return Plan(groups, tile, total <= block_words(tile))


def conv(
    math: Arithmetic, window: Window, epilogue: Epilogue, dtype: str = "float32", plan: Plan | None = None
) -> tvm.IRModule:
    """main(x, packed weights, *operands, out): dense, pointwise, grouped, strided and dilated forms.

    For bytes, x's zero point follows the weights: it is what the image is padded with.
    """
    plan = plan or Plan.fitting(math, window)
    groups, tile = plan.groups, plan.tile
    inputs, outputs = window.channels // groups, window.out_channels // groups
    pixel_words = math.left_words(inputs)
    height, width = (
        size + a + b for size, a, b in zip(window.size, window.before, window.after, strict=True)
    )
    panels, depth = ceil_div(outputs, tile.width), _depth(plan, window, inputs, width)
    with Kernel() as kernel:
        image = kernel.input("x", window.in_shape, dtype)
        weights = kernel.input("weights", (groups, panels, depth.total, tile.width), math.word)
        fill = (
            math.convert(kernel.input("zero", (), dtype)[0])
            if isinstance(math, Int8)
            else tirx.const(0, math.element)
        )
        operands = kernel.operands(epilogue.operands)
        out = kernel.output("out", window.out_shape, epilogue.dtype(math.result))
        writer = Writer(epilogue, operands, out, window.out_channels, math.lanes)
        if any(window.before + window.after) or math.word != "float32" or groups > 1:
            image = _staged(math, window, groups, image, fill, height, width)

        def row_offset(group: Dim, row: Dim) -> Dim:
            n, y, x = unravel(row, [window.batch, *window.out_size])
            pixel = (n * height + y * window.strides[0]) * width + x * window.strides[1]
            is_pointwise = window.kernel == window.strides == (1, 1)
            return (group * window.batch * height * width + (row if is_pointwise else pixel)) * pixel_words

        # Groups that end with a panel are one product, whose panels read different images.
        joined = groups if groups > 1 and outputs % tile.width == 0 else 1
        multiply(
            tile,
            batches=groups // joined,
            rows=product([window.batch, *window.out_size]),
            columns=outputs * joined,
            depth=depth,
            left=image,
            row_offset=row_offset,
            right=weights,
            batch_offset=lambda group: group * (panels * depth.total * tile.width),
            writer=writer,
            place=lambda group, row: (row, group * outputs),
            panel_offset=lambda panel: row_offset(panel // panels, 0) if joined > 1 else 0,
        )
    return kernel.module


def _depth(plan: Plan, window: Window, inputs: Dim, width: Dim) -> Depth:
    math, (rows, columns) = plan.tile.arithmetic, window.kernel
    tap, pixel = math.right_words(inputs), math.left_words(inputs)
    total, line = rows * columns * tap, width * pixel * window.dilation[0]
    if isinstance(math, Blockwise):
        blocks = columns * ceil_div(inputs, math.block)
        return Depth(total, math.steps, blocks, math.left_words(1), rows, line, math.right_header)
    if columns > 1 and window.dilation[1] > 1:
        return Depth(total, tap, columns, pixel * window.dilation[1], rows, line)
    if rows == 1:
        return Depth(total, total) if plan.one_block else Depth.contiguous(total * math.per_step, plan.tile)
    if plan.one_block:  # The taps of one row of the window are neighbours.
        return Depth(total, columns * tap, rows, line)
    return Depth(total, columns * tap, blocks=rows, block_stride=line)


def _staged(
    math: Arithmetic, window: Window, groups: int, image: Buffer, fill: Expr, height: Dim, width: Dim
) -> Buffer:
    """One padded image for each group, as the arithmetic wants it."""
    channels, inputs, (rows, columns) = window.channels, window.channels // groups, window.size
    words, lines, left = math.left_words(inputs), window.batch * height, window.before[1]
    pixel = words * math.elements_per_word
    whole = same(pixel % math.lanes, 0)
    staged = math.staging_buffer(groups * lines * width * words)
    for line in tasks(lines, lines * width * channels):
        n, y = unravel(line, [window.batch, height])
        y = as_expr(define("y", y - window.before[0]))
        source = define("source", (n * rows + y) * columns * channels)
        with serial(groups) as group:
            start = define("start", (group * lines + line) * width)
            for is_image in either(unseen(tirx.all(y >= 0, y < rows))):
                for first, count in (
                    [(0, left), (left + columns, window.after[1])] if is_image else [(0, width)]
                ):
                    for i in elements(count * pixel, math.lanes, whole):
                        store(staged, (start + first) * pixel + i, fill)
                if is_image and math.word == "float32" and groups == 1:
                    math.stage(image, source, columns * channels, staged, (start + left) * words)
                elif is_image:
                    with serial(columns) as x:
                        first = source + x * channels + group * inputs
                        math.stage(image, first, inputs, staged, (start + left + x) * words)
    return staged
