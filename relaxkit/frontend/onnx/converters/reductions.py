"""Reductions, running totals and softmax."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relax

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.converters.elementwise import log1p
from relaxkit.frontend.onnx.converters.indexing import positions
from relaxkit.frontend.onnx.converters.registry import converter
from relaxkit.frontend.onnx.converters.shapes import flatten
from relaxkit.frontend.onnx.integers import constant_integers
from relaxkit.frontend.onnx.values import Value, known
from relaxkit.tir_kernels import ordering

_PAIRWISE = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}
# Shapes and the like are reduced at import, a pair at a time.
_MOST_TO_FOLD = 64


def extreme(dtype: str, largest: bool) -> Any:
    if dtype == "bool":
        return largest
    if dtype.startswith("float"):
        return np.inf if largest else -np.inf
    return np.iinfo(dtype).max if largest else np.iinfo(dtype).min


def reduce(name: str, x: Value, axes: Sequence[int], keep: bool = True) -> Value:
    """sum, prod, min, max or mean over some axes."""
    axes = sorted({x.axis(axis) for axis in axes})
    shape = [1 if axis in axes else dim for axis, dim in enumerate(x.shape) if keep or axis not in axes]
    if not axes:
        return x
    if x.dtype == "bool":
        return ops.cast(ops.minimum(reduce(name, ops.cast(x, "uint8"), axes, keep), 1), "bool")
    if name == "mean" and not x.is_float:
        count = sym.at_least(sym.product(x.shape[axis] for axis in axes), 1)
        return ops.cast(reduce("sum", ops.cast(x, "int64"), axes, keep) / count, x.dtype)
    if ops.is_empty(x.shape):
        start = {"sum": 0, "prod": 1, "mean": np.nan}.get(name, extreme(x.dtype, name == "min"))
        return ops.full(shape, start, x.dtype)
    if x.small is not None and x.small.size <= _MOST_TO_FOLD and name in _PAIRWISE:
        for axis in axes:
            x = ops.combine(_PAIRWISE[name], ops.split(x, axis, [1] * x.shape[axis]))
        return ops.view(x, shape)
    if name in ("min", "max") and x.is_float:
        call = functools.partial(current().blocks.call_te, ordering.extreme_along, primfunc_name_hint=name)
        return ops.apply(call, x, axes, keep, name == "max")
    return ops.apply(getattr(relax.op, name), x, axes, keep)


def _as_float(function: Callable[..., Value]) -> Callable[..., Value]:
    def apply(x: Value, axes: Sequence[int], keep: bool) -> Value:
        return ops.cast(function(x if x.is_float else ops.cast(x, "float64"), axes, keep), x.dtype)

    return apply


def _sum_square(x: Value, axes: Sequence[int], keep: bool) -> Value:
    return reduce("sum", x * x, axes, keep)


def _log_sum_exp(x: Value, axes: Sequence[int], keep: bool) -> Value:
    top = reduce("max", x, axes)
    top = ops.where(abs(top) < np.inf, top, 0)
    result = ops.elementwise("log", reduce("sum", ops.exp(x - top), axes)) + top
    return result if keep else ops.squeeze(result, *axes)


_REDUCERS: dict[str, Callable[..., Value]] = {
    **{f"Reduce{name.title()}": functools.partial(reduce, name) for name in (*_PAIRWISE, "mean")},
    "ReduceSumSquare": _sum_square,
    "ReduceL1": lambda x, axes, keep: reduce("sum", abs(x), axes, keep),
    "ReduceL2": _as_float(lambda x, axes, keep: ops.sqrt(_sum_square(x, axes, keep))),
    "ReduceLogSum": _as_float(lambda x, axes, keep: ops.elementwise("log", reduce("sum", x, axes, keep))),
    "ReduceLogSumExp": _as_float(_log_sum_exp),
}


def _reduction(
    reducer: Callable[..., Value],
    x: Value,
    axes: Value | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    along = [] if axes is None or ops.is_empty(axes.shape) else constant_integers(axes, "the axes")
    return reducer(x, along if along or noop_with_empty_axes else range(x.rank), bool(keepdims))


def _arg_extreme(
    name: str, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    axis = x.axis(axis)
    size = x.shape[axis]
    current().require(size > 0, "at least one element to choose from")
    if select_last_index:
        first = _arg_extreme(name, ops.flip(x, axis), axis=axis, keepdims=keepdims)
        return size - 1 - first
    return ops.cast(ops.apply(getattr(relax.op, name), x, axis, bool(keepdims)), "int64")


for _op_type, _reducer in _REDUCERS.items():
    converter(_op_type)(functools.partial(_reduction, _reducer))
converter("ArgMax")(functools.partial(_arg_extreme, "argmax"))
converter("ArgMin")(functools.partial(_arg_extreme, "argmin"))


def running(name: str, x: Value, axis: Value | int, *, exclusive: int = 0, reverse: int = 0) -> Value:
    (along,) = map(x.axis, [axis] if isinstance(axis, int) else constant_integers(axis, "the axis"))
    if x.small is not None and x.is_constant and not exclusive and not reverse:
        return known(getattr(np, name)(x.small, along), x.dtype)
    x = ops.flip(x, along) if reverse else x
    totals = ops.apply(getattr(relax.op, name), x, along, x.dtype, bool(exclusive))
    return ops.flip(totals, along) if reverse else totals


converter("CumSum")(functools.partial(running, "cumsum"))
converter("CumProd")(functools.partial(running, "cumprod"))


def softmax(x: Value, axis: int = -1) -> Value:
    return ops.apply(relax.op.nn.softmax, x, axis)


def _log_softmax(x: Value, axis: int) -> Value:
    def body(x: Value) -> list[Value]:
        shifted = x - reduce("max", x, [axis])
        return [shifted - _log_of_sum(ops.exp(shifted), [axis])]

    is_plain = x.axis(axis) == x.rank - 1 and not x.is_constant and not ops.is_empty(x.shape)
    return (ops.as_one_operator("log_softmax_of_rows", [x], body) if is_plain else body(x))[0]


def _log_of_sum(terms: Value, axes: Sequence[int]) -> Value:
    """The logarithm of a sum of positive terms, keeping what the small ones add to a dominant one."""
    top = reduce("max", terms, axes)
    is_top = ops.equal(terms, top)
    ties, rest = (
        reduce("sum", ops.cast(is_top, terms.dtype), axes),
        reduce("sum", ops.where(is_top, 0, terms), axes),
    )
    others = ties - 1 + ops.where(rest > 0, rest / top, 0)
    return ops.elementwise("log", top) + log1p(ops.maximum(others, 0))


@converter("Log")
def log(x: Value) -> Value:
    # A log-softmax that is spelt out would round the logarithm of a probability near 1 to zero.
    total = current().producer(x.stored, "relax.sum")
    if total is None or current().producer(total.args[0], "relax.exp") is None:
        return ops.elementwise("log", x)
    return ops.view(
        _log_of_sum(current().wrap(total.args[0], x.sources), list(map(int, total.attrs.axis))), x.shape
    )


def _hardmax(x: Value, axis: int) -> Value:
    return ops.cast(
        ops.equal(_arg_extreme("argmax", x, axis=axis), positions(x.shape, x.axis(axis))), x.dtype
    )


def _normalizing(function: Callable[..., Value], x: Value, *, axis: int | None = None, opset: int) -> Value:
    axis = x.axis((-1 if opset >= 13 else min(1, x.rank - 1)) if axis is None else axis)
    if axis == x.rank - 1:
        return function(x, -1)
    # Before opset 13, every axis from `axis` on is taken together.
    return function(x, axis) if opset >= 13 else ops.view(function(flatten(x, axis=axis), -1), x.shape)


for _op_type, _function in (("Softmax", softmax), ("LogSoftmax", _log_softmax), ("Hardmax", _hardmax)):
    converter(_op_type)(functools.partial(_normalizing, _function))
