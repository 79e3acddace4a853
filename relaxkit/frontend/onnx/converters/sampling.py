"""Reading images at positions that are themselves data. Channels go last meanwhile, to fill vectors."""

import functools
import itertools
import operator
from typing import Any

from tvm import te, tirx

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.converters.reductions import reduce
from relaxkit.frontend.onnx.converters.registry import choice, converter
from relaxkit.frontend.onnx.converters.resize import cubic_weights, weighted
from relaxkit.frontend.onnx.errors import Unsupported, expect
from relaxkit.frontend.onnx.integers import integer, sizes
from relaxkit.frontend.onnx.symbols import Dim
from relaxkit.frontend.onnx.values import Value, constant

# Positions are brought within this before they become integers; converting a NaN is undefined.
_FAR = 2.0**30
_MOST_SAMPLES = 2**16


def _finite(x: Value) -> Value:
    return ops.where(x > -_FAR, ops.minimum(x, _FAR), -_FAR)


def _reflected(at: Value, size: Dim, align_corners: int) -> Value:
    low = 0.0 if align_corners else -0.5
    span = ops.maximum(constant(-align_corners, at.dtype) + size, 1e-30)
    period, at = span * 2, abs(at - low)
    at = at - ops.elementwise("floor", at / period) * period
    return _finite(ops.minimum(at, period - at) + low)


def _taps(grid: Value, size: Dim, mode: str, padding: str, align_corners: int) -> list[tuple[Value, Value]]:
    """The indices and weights of the neighbours along one axis, for coordinates from -1 to 1."""
    scaled = (grid + 1) * (size - align_corners)
    at = _finite((scaled if align_corners else scaled - 1) / 2)
    if mode == "nearest":
        at = _reflected(at, size, align_corners) if padding == "reflection" else at
        taps = [(ops.elementwise("round", at), ops.full(at.shape, 1, at.dtype))]
    else:
        below, taps = ops.elementwise("floor", at), []
        for step in (0, 1) if mode == "linear" else (-1, 0, 1, 2):
            distance = abs(at - below - step)
            weight = 1 - distance if mode == "linear" else cubic_weights(distance, -0.75)
            taps.append((below + step, weight))
    if padding == "reflection":
        taps = [
            (ops.elementwise("round", _reflected(place, size, align_corners)), weight)
            for place, weight in taps
        ]
    if padding != "zeros":
        taps = [(ops.clamp(place, 0, size - 1), weight) for place, weight in taps]
    return [(ops.cast(place, "int64"), weight) for place, weight in taps]


@converter("GridSample")
def grid_sample(
    x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    mode, rank = mode.removeprefix("bi"), x.rank - 2
    choice("mode", mode, ["nearest", "linear", "cubic"])
    choice("padding_mode", padding_mode, ["zeros", "border", "reflection"])
    choice("the number of spatial axes", rank, [1, 2, 3])
    if not x.is_float:
        raise Unsupported(f"sampling {x.dtype} is not supported")
    current().require(sym.product(x.shape[2:]) > 0, "an image to sample")
    grid = ops.conform(ops.cast(grid, x.dtype), [x.shape[0], *[None] * rank, rank], "the grid")
    coordinates = zip(ops.unstack(grid, rank, -1)[::-1], x.shape[2:], strict=True)
    axes = [_taps(at, n, mode, padding_mode, int(bool(align_corners))) for at, n in coordinates]
    corners = []
    for taps in itertools.product(*axes):
        pixel, weight = constant(0, "int64"), ops.combine("multiply", [weight for _, weight in taps])
        for (place, _), size in zip(taps, x.shape[2:], strict=True):
            within = ops.clamp(place, 0, size - 1)
            pixel, weight = pixel * size + within, ops.where(ops.equal(place, within), weight, 0)
        corners.append([pixel, weight])

    def element(index: list[Any], data: Any, corners: list[Any]) -> Any:
        *point, channel = index
        terms = (
            weighted(data(point[0], pixel(*point), channel), weight(*point)) for pixel, weight in corners
        )
        return functools.reduce(operator.add, terms)

    pixels = ops.move_axis(ops.view(x, [*x.shape[:2], sym.product(x.shape[2:])]), 1, -1)
    return ops.move_axis(
        ops.compute("grid_sample", [*grid.shape[:-1], x.shape[1]], element, pixels, corners), -1, 1
    )


def _bin_samples(
    start: Value, end: Value, bins: int, size: Dim, ratio: int, least: float
) -> tuple[list[Value], Value]:
    """For one axis, tables of (regions, bins, samples), and how many samples each region has in a bin."""
    step = ops.maximum(end - start, least) / bins
    count = (
        ops.full(step.shape, ratio, step.dtype)
        if ratio
        else ops.maximum(_finite(ops.elementwise("ceil", step)), 0)
    )
    most = ratio or integer(ops.maximum(reduce("max", count, [0]), 0), "the number of samples")
    (most,) = sizes([most], "the number of samples")
    current().require(most <= _MOST_SAMPLES, "regions of a size that can be sampled")
    sample, bin_ = (ops.cast(ops.arange(0, n), step.dtype) for n in (most, bins))
    corner = start + ops.unsqueeze(bin_, 1) * step
    at = _finite(corner + (sample + 0.5) * step / ops.maximum(count, 1))
    inside = ops.cast((at >= -1) & (at <= size), at.dtype)
    at = ops.clamp(at, 0, size - 1)
    low = ops.minimum(ops.cast(at, "int64"), size - 1)
    fraction = at - ops.cast(low, at.dtype)
    weights = [weight * inside for weight in (1 - fraction, fraction)]
    return [low, ops.minimum(low + 1, size - 1), *weights], ops.view(count, count.shape[:1])


@converter("RoiAlign")
def roi_align(
    x: Value,
    regions: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Value:
    choice("mode", mode, ["avg", "max"])
    choice(
        "coordinate_transformation_mode", coordinate_transformation_mode, ["half_pixel", "output_half_pixel"]
    )
    expect(
        x.rank == 4 and min(output_height, output_width) > 0 and sampling_ratio >= 0, "a size is out of range"
    )
    current().require(sym.product([x.shape[0], *x.shape[2:]]) > 0, "an image to sample")
    regions = ops.conform(regions, [None, 4], "the regions")
    count, centred = regions.shape[0], opset >= 16 and coordinate_transformation_mode == "half_pixel"
    images = ops.conform(images, [count], "batch_indices")
    clamped = ops.clamp(images, 0, x.shape[0] - 1)
    current().require_all_equal(images - clamped, 0, "batch_indices within the batch")
    corners = regions * spatial_scale - 0.5 * centred
    left, top, right, bottom = (ops.unsqueeze(part, 2) for part in ops.split(corners, 1, [1] * 4))
    least = -_FAR if centred else 1.0
    rows, row_count = _bin_samples(top, bottom, output_height, x.shape[2], sampling_ratio, least)
    columns, column_count = _bin_samples(left, right, output_width, x.shape[3], sampling_ratio, least)

    def element(index: list[Any], data: Any, images: Any, rows: Any, columns: Any, counts: Any) -> Any:
        region, row, column, channel = index
        i, j = (te.reduce_axis((0, tables[0].shape[2])) for tables in (rows, columns))
        down = [table(region, row, i) for table in rows]
        across = [table(region, column, j) for table in columns]
        terms = [
            weighted(data(images(region), down[a], across[b], channel), down[2 + a] * across[2 + b])
            for a in (0, 1)
            for b in (0, 1)
        ]
        used = tirx.all(i.var.astype(x.dtype) < counts[0](region), j.var.astype(x.dtype) < counts[1](region))
        if mode == "avg":
            return te.sum(tirx.if_then_else(used, sum(terms[1:], terms[0]), tirx.const(0, x.dtype)), [i, j])
        largest = tirx.max(tirx.max(*terms[:2]), tirx.max(*terms[2:]))
        return te.max(tirx.if_then_else(used, largest, tirx.min_value(x.dtype)), [i, j])

    shape, pixels = [count, output_height, output_width, x.shape[1]], ops.move_axis(x, 1, -1)
    y = ops.compute("roi_align", shape, element, pixels, clamped, rows, columns, [row_count, column_count])
    samples = ops.view(row_count * column_count, [count, 1, 1, 1])
    y = y / ops.maximum(samples, 1) if mode == "avg" else ops.where(samples > 0, y, 0)
    return ops.move_axis(y, -1, 1)
