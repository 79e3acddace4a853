"""Pooling."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from tvm import relax, te, tirx

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.converters.indexing import scatter_elements
from relaxkit.frontend.onnx.converters.reductions import reduce
from relaxkit.frontend.onnx.converters.registry import converter
from relaxkit.frontend.onnx.converters.windows import Sliding, make_window
from relaxkit.frontend.onnx.errors import Unsupported, expect
from relaxkit.frontend.onnx.integers import integers, sizes
from relaxkit.frontend.onnx.symbols import Dim
from relaxkit.frontend.onnx.values import Value
from relaxkit.tir_kernels import ordering


def _pooled(
    name: str, x: Value, window: Sliding, output: list[Dim], term: Callable[..., Any], *extra: Value
) -> Value:
    """A reduction over each window. `term(loops, inside, place, index, data, *extra)` makes it."""

    def element(index: list[Any], before: list[Any], data: Any, *others: Any) -> Any:
        loops = [te.reduce_axis((0, size)) for size in window.kernel]
        geometry = zip(index[2:], window.strides, before, loops, window.dilations, strict=True)
        place = [i * stride - pad + k * dilation for i, stride, pad, k, dilation in geometry]
        inside = tirx.all(*(tirx.all(i >= 0, i < n) for i, n in zip(place, data.shape[2:], strict=True)))
        return term(loops, inside, [*index[:2], *place], index, data, *others)

    return ops.compute(name, [*x.shape[:2], *output], element, list(map(sym.prim, window.before)), x, *extra)


def _window_sums(x: Value, window: Sliding, output: list[Dim]) -> Value:
    def term(loops: Any, inside: Any, place: Any, index: Any, data: Any) -> Any:
        return te.sum(tirx.if_then_else(inside, data(*place), tirx.const(0, x.dtype)), loops)

    return _pooled("sum_pool", x, window, output, term)


def _relax_pool(kind: str, x: Value, window: Sliding, output: list[Dim], **options: Any) -> Value:
    operator = getattr(relax.op.nn, f"{kind}_pool{x.rank - 2}d")
    geometry = map(tuple, (window.kernel, window.strides, window.before + window.after, window.dilations))
    return ops.view(ops.apply(operator, x, *geometry, **options), [*x.shape[:2], *output])


def _without_ceil_mode(window: Sliding, size: tuple[Dim, ...], output: list[Dim]) -> Sliding | None:
    """A window with constant padding that gives `output` when sizes are rounded down, if there is one."""
    after = []
    for axis, (count, stride) in enumerate(zip(output, window.strides, strict=True)):
        room = size[axis] + window.before[axis] + window.after[axis] - window.spans[axis]
        fitting = [n for n in range(min(stride, 16)) if sym.same((room + n) // stride + 1, count)]
        after += [window.after[axis] + n for n in fitting[:1]]
    return (
        dataclasses.replace(window, after=after)
        if window.is_static and len(after) == len(size) <= 3
        else None
    )


def _is_global(window: Sliding, size: tuple[Dim, ...], output: list[Dim]) -> bool:
    """Whether one window holds the whole input."""
    extents = zip(size, window.before, window.kernel, strict=True)
    covers = all(sym.proves(before + n <= kernel) for n, before, kernel in extents)
    return covers and all(map(ops.is_one, output)) and max(window.dilations) == 1


@converter("MaxPool", like=make_window)
def max_pool(
    x: Value,
    *,
    kernel_shape: list[int],
    ceil_mode: int = 0,
    storage_order: int = 0,
    wanted: list[bool],
    **geometry: Any,
) -> list[Value]:
    window = make_window(x, kernel_shape, **geometry)
    output = window.output_sizes(x.shape[2:], ceil_mode)

    def largest(loops: Any, inside: Any, place: Any, index: Any, data: Any) -> Any:
        return te.max(tirx.if_then_else(inside, data(*place), tirx.min_value(str(data.dtype))), loops)

    def first_match(loops: Any, inside: Any, place: Any, index: Any, data: Any, best: Any) -> Any:
        flat, none = sym.prim(0), tirx.max_value("int64")
        for i, size in zip(place, data.shape, strict=True):
            flat = flat * size + i
        matches = tirx.any(data(*place) == best(*index), tirx.isnan(data(*place)))
        return te.min(tirx.if_then_else(inside, tirx.Select(matches, flat, none), none), loops)

    plain = _without_ceil_mode(window, x.shape[2:], output)
    if _is_global(window, x.shape[2:], output):
        y = reduce("max", x, range(2, x.rank))
    elif plain:
        y = _relax_pool("max", x, plain, output)
    elif not x.is_float:
        y = _pooled("max_pool", x, window, output, largest)
    else:
        keys = ops.apply(current().blocks.call_te, ordering.keys, x)
        pooled = _pooled("max_pool", keys, window, output, largest)
        y = ops.apply(current().blocks.call_te, ordering.values, pooled, x.dtype, True)
    if not any(wanted[1:]):
        return [y]
    indices = _pooled("max_pool_indices", x, window, output, first_match, y)
    return [y, _column_major(indices, x.shape[2:]) if storage_order else indices]


def _column_major(indices: Value, size: tuple[Dim, ...]) -> Value:
    spatial: Any = 0
    for dim in reversed(size):
        spatial = ops.elementwise("mod", indices, dim) + (
            spatial if isinstance(spatial, int) else spatial * dim
        )
        indices = indices / dim
    return indices * sym.product(size) + spatial


@converter("AveragePool", like=make_window)
def average_pool(
    x: Value, *, kernel_shape: list[int], ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Any
) -> Value:
    window = make_window(x, kernel_shape, **geometry)
    output = window.output_sizes(x.shape[2:], ceil_mode)
    is_padded = not ops.same_shape(window.before + window.after, [0] * 2 * len(output))
    if _is_global(window, x.shape[2:], output) and not (count_include_pad and is_padded):
        return reduce("mean", x, range(2, x.rank))
    plain, is_dilated = _without_ceil_mode(window, x.shape[2:], output), max(window.dilations) > 1
    count_include_pad = count_include_pad and (is_padded or is_dilated)
    is_exact = plain and plain.after == window.after
    if plain and not is_dilated and (is_exact or not count_include_pad):
        return _relax_pool("avg", x, plain, output, count_include_pad=bool(count_include_pad))
    if count_include_pad and is_dilated and ceil_mode and not is_exact:
        # ONNX's operator tests count the taps beyond the padding, and ONNX Runtime does not.
        raise Unsupported("with count_include_pad and dilations, ceil_mode's last window has no agreed mean")
    counted, size = window, list(x.shape[2:])
    if count_include_pad:
        size = [a + n + b for a, n, b in zip(window.before, size, window.after, strict=True)]
        counted = dataclasses.replace(window, before=[0] * len(size))
    counts = _window_sums(ops.full([1, 1, *size], 1, x.dtype), counted, output)
    return _window_sums(x, window, output) / ops.maximum(counts, 1)


@converter("LpPool", like=make_window)
def lp_pool(x: Value, *, kernel_shape: list[int], ceil_mode: int = 0, p: float = 2, **geometry: Any) -> Value:
    window = make_window(x, kernel_shape, **geometry)
    powers = ops.elementwise("power", abs(x), p)
    return ops.elementwise(
        "power", _window_sums(powers, window, window.output_sizes(x.shape[2:], ceil_mode)), 1 / p
    )


@converter("LRN")
def local_response_norm(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    expect(x.rank >= 2 and size > 0, "the input must have channels, and size be positive")
    squares = ops.view(x * x, [x.shape[0], 1, x.shape[1], sym.product(x.shape[2:])])
    window = make_window(squares, [size, 1], pads=[(size - 1) // 2, 0, size // 2, 0])
    sums = ops.view(_window_sums(squares, window, list(squares.shape[2:])), x.shape)
    return x / ops.elementwise("power", sums * (alpha / size) + bias, beta)


@converter("MaxUnpool", like=make_window)
def max_unpool(
    x: Value, indices: Value, output_shape: Value | None = None, *, kernel_shape: list[int], **geometry: Any
) -> Value:
    window = make_window(x, kernel_shape, **geometry)
    axes = zip(x.shape[2:], window.strides, window.kernel, window.before, window.after, strict=True)
    shape = [*x.shape[:2], *((n - 1) * stride + size - a - b for n, stride, size, a, b in axes)]
    shape = sizes(shape if output_shape is None else integers(output_shape, "output_shape"), "the shape")
    flat = [ops.reshape(value, [math.prod(x.shape)]) for value in (indices, x)]
    return ops.view(scatter_elements(ops.full([sym.product(shape)], 0, x.dtype), *flat), shape)
