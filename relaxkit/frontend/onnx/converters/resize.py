"""Resize, one axis at a time: each output is a weighted sum of a few gathered inputs."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.converters.reductions import reduce
from relaxkit.frontend.onnx.converters.registry import choice, converter
from relaxkit.frontend.onnx.errors import Unsupported, expect
from relaxkit.frontend.onnx.integers import integer, integers
from relaxkit.frontend.onnx.integers import sizes as as_sizes
from relaxkit.frontend.onnx.symbols import Dim
from relaxkit.frontend.onnx.values import Value, constant, scalar

_MAPPINGS = """half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric
    tf_half_pixel_for_nn tf_crop_and_resize"""
# Up to this many neighbours are gathered one by one, which lets TVM fuse them into one loop.
_MOST_UNROLLED = 4


@dataclass
class _Axis:
    axis: int
    size: Dim
    new_size: Dim
    scale: Value
    region: list[Value]

    def sources(self, mapping: str) -> Value:
        """Where each output lies in the input. Computed so, ties round as in ONNX Runtime."""
        size, new_size = _real(self.size), _real(self.new_size)
        at = ops.cast(ops.arange(0, self.new_size), "float32")
        last, steps = size - 1, ops.maximum(new_size - 1, 1)
        if mapping == "asymmetric":
            return at / self.scale
        if mapping == "align_corners":
            return at * last / steps
        if mapping == "tf_crop_and_resize":
            start, end = self.region
            spread = at * (end - start) * last / steps
            middle = (start + end) * 0.5 * last
            return ops.where(new_size > 1, start * last + spread, middle)
        centres = (at + 0.5) / self.scale
        if mapping == "tf_half_pixel_for_nn":
            return centres
        if mapping == "half_pixel_symmetric":
            kept = new_size / (self.scale * size)
            centres = size / 2 * (1 - kept) + centres
        centres = centres - 0.5
        return ops.where(new_size > 1, centres, 0) if mapping == "pytorch_half_pixel" else centres

    def gathered(self, x: Value, places: Value) -> Value:
        return ops.apply(relax.op.take, x, ops.cast(places, "int64"), self.axis, mode="clip")

    def along(self, table: Value, x: Value) -> Value:
        """A table that starts with this axis, shaped to broadcast against `x`."""
        return ops.view(table, [*table.shape, *[1] * (x.rank - self.axis - table.rank)])


def _real(dim: Dim) -> Value:
    return ops.cast(scalar(dim), "float32")


def _nearest(sources: Value, rounding: str) -> Value:
    if rounding == "round_prefer_floor":
        return ops.elementwise("ceil", sources - 0.5)
    if rounding == "round_prefer_ceil":
        return ops.elementwise("floor", sources + 0.5)
    return ops.elementwise(rounding, sources)


def cubic_weights(distance: Value, a: float) -> Value:
    """Keys' kernel, for distances that are not negative."""
    inner, outer = (
        ops.polynomial(distance, [a + 2, -(a + 3), 0, 1]),
        ops.polynomial(distance, [a, -5 * a, 8 * a, -4 * a]),
    )
    return ops.where(distance <= 1, inner, ops.where(distance < 2, outer, 0))


def _interpolated(
    x: Value, axis: _Axis, sources: Value, cubic: float | None, exclude: int, antialias: int
) -> Value:
    radius, sharpness = 1 if cubic is None else 2, ops.minimum(axis.scale, 1) if antialias else None
    if sharpness is not None:
        reach = ops.elementwise("ceil", radius / ops.maximum(sharpness, 2.0**-24))
        (radius,) = as_sizes([integer(reach, "the filter's width")], "the filter's width")
    sources = ops.unsqueeze(sources, 1)
    places = ops.elementwise("floor", sources) + ops.cast(ops.arange(1 - radius, 2 * radius), "float32")
    distance = abs(places - sources)
    distance = distance if sharpness is None else distance * sharpness
    weights = ops.maximum(1 - distance, 0) if cubic is None else cubic_weights(distance, cubic)
    if exclude:
        weights = ops.where((places >= 0) & (places < axis.size), weights, 0)
    if exclude or antialias:
        total = reduce("sum", weights, [1])
        weights = weights / ops.where(ops.equal(total, 0), 1, total)
    weights = ops.cast(weights, x.dtype)
    if sym.is_symbolic(radius) or 2 * radius > _MOST_UNROLLED:
        within = ops.cast(ops.clamp(places, 0, axis.size - 1), "int32")
        shape = ops.replaced(x.shape, axis.axis, axis.new_size)
        return ops.compute("filter", shape, functools.partial(_filtered, axis.axis), x, within, weights)
    columns = [[_column(table, i) for i in range(2 * radius)] for table in (places, weights)]
    terms = [_weighted(axis.gathered(x, at), axis, weight) for at, weight in zip(*columns, strict=True)]
    return ops.combine("add", terms)


def _filtered(axis: int, index: list[Any], data: Any, places: Any, weights: Any) -> Any:
    tap = te.reduce_axis((0, places.shape[1]))
    source = ops.replaced(index, axis, places(index[axis], tap).astype("int64"))
    return te.sum(weighted(data(*source), weights(index[axis], tap)), [tap])


def weighted(sample: Any, weight: Any) -> Any:
    """A neighbour of weight 0 has no part in the result, even if it is NaN."""
    return tirx.Select(weight == 0, weight, sample * weight)


def _weighted(x: Value, axis: _Axis, weights: Value) -> Value:
    weights = axis.along(weights, x)
    if weights.is_constant and weights.constant("the weights").all():
        return x * weights
    return ops.where(ops.equal(weights, 0), 0, x * weights)


def _column(table: Value, index: int) -> Value:
    """Not a slice and a squeeze: TVM fuses nothing across a reshape."""
    if table.is_constant:
        return constant(table.constant("the table")[:, index], table.dtype)
    return ops.take(table, constant(index, "int64"), 1)


def _given(value: Value | None) -> Value | None:
    return None if value is None or ops.is_empty(value.shape) else value


def _targets(
    old: list[Dim], scales: Value | None, sizes: Value | None, policy: str
) -> tuple[list[Dim], list[Value]]:
    """The new size and the scale of each axis."""
    if scales is not None:
        expect(sizes is None, "scales and sizes cannot both be given")
        # A scale of 1 leaves its axis alone, and only a constant can tell that.
        factors = [constant(factor, "float32") for factor in scales.constant("the scales").reshape(-1)]
        expect(len(factors) == len(old), f"there must be {len(old)} scales")
        expect(all(0 < factor.constant("a scale") < 2**24 for factor in factors), "scales must be positive")
        return [integer(_real(n) * f, "a size") for n, f in zip(old, factors, strict=True)], factors
    if sizes is None:
        raise Unsupported("scales or sizes must be given")
    new = as_sizes(integers(sizes, "the sizes"), "the sizes")
    expect(len(new) == len(old), f"there must be {len(old)} sizes")
    factors = [
        constant(1, "float32") if sym.identical(a, b) else _real(a) / ops.maximum(_real(b), 1)
        for a, b in zip(new, old, strict=True)
    ]
    if policy == "stretch":
        return new, factors
    factor = ops.combine("minimum" if policy == "not_larger" else "maximum", factors)
    return [integer(_real(n) * factor + 0.5, "a size") for n in old], [factor] * len(old)


@converter("Resize")
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Value:
    mapping = coordinate_transformation_mode
    if opset < 11:
        roi, scales, mapping = None, scales or roi, "asymmetric"
    choice("mode", mode, ["nearest", "linear", "cubic"])
    choice("coordinate_transformation_mode", mapping, _MAPPINGS.split())
    choice("nearest_mode", nearest_mode, ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, ["stretch", "not_larger", "not_smaller"])
    if mode != "nearest" and not x.is_float:
        raise Unsupported(f"{mode} interpolation of {x.dtype} is not supported")
    along = [x.axis(axis) for axis in axes or range(x.rank)]
    expect(len(set(along)) == len(along), "the axes repeat")
    old = [x.shape[axis] for axis in along]
    new, factors = _targets(old, _given(scales), _given(sizes), keep_aspect_ratio_policy)
    crops, corners = mapping == "tf_crop_and_resize", []
    if crops:
        roi = _given(roi) or constant(np.repeat([0, 1], len(along)), "float32")
        roi = ops.cast(ops.conform(roi, [2 * len(along)], "roi"), "float32")
        corners = ops.unstack(roi, 2 * len(along))

    outside = []
    new = as_sizes(new, "the sizes")
    shrinks = [sym.proves(a < b) for a, b in zip(new, old, strict=True)]
    # The innermost axis is gathered element by element, so it goes when there are fewest rows.
    for i in sorted(range(len(new)), key=lambda i: (0, along[i]) if shrinks[i] else (1, -along[i])):
        new_size = new[i]
        axis = _Axis(along[i], old[i], new_size, factors[i], corners[i :: len(along)])
        if not crops and sym.identical(old[i], new_size) and axis.scale.is_constant and axis.scale.array == 1:
            continue
        current().require(sym.any_of(axis.size > 0, new_size < 1), "elements to resize")
        sources = axis.sources(mapping)
        if crops:
            beyond = (sources < 0) | (sources > axis.size - 1)
            outside.append(axis.along(beyond, x))
        if mode != "nearest":
            x = _interpolated(
                x, axis, sources, cubic_coeff_a if mode == "cubic" else None, exclude_outside, antialias
            )
        elif opset >= 11:
            x = axis.gathered(x, _nearest(sources, nearest_mode))
        else:
            x = axis.gathered(x, ops.where(axis.scale < 1, _nearest(sources, "ceil"), sources))
    return ops.where(ops.combine("logical_or", outside), extrapolation_value, x) if outside else x


@converter("Upsample")
def upsample(
    x: Value,
    scales: Value | None = None,
    *,
    mode: str = "nearest",
    height_scale: float = 1,
    width_scale: float = 1,
) -> Value:
    scales = scales or constant([1, 1, height_scale, width_scale], "float32")
    return resize(x, None, scales, mode="linear" if mode == "bilinear" else mode, opset=10)
