"""Elementwise operators on contents known at import: numbers, and expressions of symbolic dimensions."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import tirx

from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.errors import expect
from relaxkit.frontend.onnx.values import FOLD_LIMIT, Value, constant, known

# Integer expressions are always int64, whichever of these they stand for.
_SYMBOLIC_TYPES = ("bool", "int32", "int64", "float32", "float64")


def _is_float(item: Any) -> bool:
    return str(item.ty).startswith("float")


def _whole(item: Any) -> Any:
    """The integer that a float expression stands for, if it does. Exporters scale image sizes as floats."""
    if isinstance(item, tirx.FloatImm) and float(item.value).is_integer() and abs(item.value) < 2**24:
        return sym.prim(int(item.value))
    return item.value if isinstance(item, tirx.Cast) and str(item.value.ty) == "int64" else None


def _keeping_whole(function: Callable[..., Any], on_integers: Callable[..., Any] | None = None) -> Any:
    def apply(*items: Any) -> Any:
        if _is_float(items[0]) and all(whole is not None for whole in map(_whole, items)):
            return (on_integers or function)(*map(_whole, items)).astype(str(items[0].ty))
        return function(*items)

    return apply


def _product(a: Any, b: Any) -> Any:
    """Formulas do not wrap around. A factor that no size has is part of a hash, and left to a kernel."""
    is_huge = any(isinstance(x, tirx.IntImm) and abs(x.value) > sym.MAX_SIZE for x in (a, b))
    return None if is_huge else _keeping_whole(operator.mul)(a, b)


def _dividing(signed: Callable[..., Any], unsigned: Callable[..., Any], real: Any = None) -> Any:
    def apply(a: Any, b: Any) -> Any:
        if _is_float(a):
            return real(a, b) if real else None
        builder = current()
        builder.require(tirx.NE(b, sym.prim(0)), f"a divisor other than zero, got {sym.show(b)}")
        # The VM computes every dimension before it runs any check.
        if sym.proves(b >= 0):
            b = sym.prim(sym.at_least(b, 1))
            return (unsigned if sym.proves(a >= 0) else signed)(a, b)
        return signed(a, sym.prim(sym.select(sym.equals(b, 0), 1, b)))

    return apply


def _quotient(a: Any, b: Any, signed: Callable[..., Any] = tirx.truncdiv) -> Any:
    if not _is_float(a):
        above, below = sym.cancel([a], [b])
        if sym.identical(below, 1) and not sym.identical(sym.plain(b), 0):
            return above
    return _dividing(signed, tirx.floordiv, tirx.div)(a, b)


def _floor_quotient(a: Any, b: Any) -> Any:
    return None if _is_float(a) else _quotient(a, b, tirx.floordiv)


def _numeric_division(integer: Callable[..., Any], real: Callable[..., Any]) -> Any:
    def apply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if a.dtype.kind == "f":
            return real(a, b)
        expect(b.all(), "integer division by zero")
        return integer(a, b)

    return apply


# Relax operator: (on NumPy arrays, on expressions)
_RULES: dict[str, tuple[Callable[..., Any], Callable[..., Any] | None]] = {
    "add": (np.add, _keeping_whole(operator.add)),
    "subtract": (np.subtract, _keeping_whole(operator.sub)),
    "multiply": (np.multiply, _product),
    "divide": (_numeric_division(lambda a, b: (a - np.fmod(a, b)) // b, np.divide), _quotient),
    "floor_divide": (_numeric_division(np.floor_divide, np.floor_divide), _floor_quotient),
    "mod": (_numeric_division(np.fmod, np.fmod), _dividing(tirx.truncmod, tirx.floormod)),
    "floor_mod": (_numeric_division(np.mod, np.mod), _dividing(tirx.floormod, tirx.floormod)),
    "power": (np.power, None),
    "minimum": (np.minimum, lambda a, b: None if _is_float(a) else sym.at_most(a, b)),
    "maximum": (np.maximum, lambda a, b: None if _is_float(a) else sym.at_least(a, b)),
    "equal": (np.equal, tirx.EQ),
    "not_equal": (np.not_equal, tirx.NE),
    "less": (np.less, operator.lt),
    "less_equal": (np.less_equal, operator.le),
    "greater": (np.greater, operator.gt),
    "greater_equal": (np.greater_equal, operator.ge),
    "logical_and": (np.logical_and, tirx.And),
    "logical_or": (np.logical_or, tirx.Or),
    "logical_xor": (np.logical_xor, None),
    "logical_not": (np.logical_not, tirx.Not),
    "negative": (np.negative, operator.neg),
    "abs": (np.abs, lambda a: a if sym.proves(a >= 0) else None),
    "floor": (np.floor, _keeping_whole(tirx.floor, lambda whole: whole)),
    "ceil": (np.ceil, _keeping_whole(tirx.ceil, lambda whole: whole)),
    "sqrt": (np.sqrt, tirx.sqrt),
    "log": (np.log, None),
    "round": (np.round, None),
    "where": (np.where, lambda condition, a, b: sym.select(condition, a, b)),
}
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")


def fold(name: str, operands: Sequence[Value]) -> Value | None:
    """The result of a Relax operator, if it can be had at import."""
    arrays = [value.small for value in operands if value.small is not None]
    if name not in _RULES or len(arrays) < len(operands) or np.broadcast(*arrays).size > FOLD_LIMIT:
        return None
    numeric, symbolic = _RULES[name]
    dtype = "bool" if name in _COMPARISONS else operands[-1].dtype
    if all(value.is_constant for value in operands):
        with np.errstate(all="ignore"):
            return constant(numeric(*arrays), dtype)
    if (
        symbolic is None
        or any(map(_is_long, arrays))
        or any(value.dtype not in _SYMBOLIC_TYPES for value in operands)
    ):
        return None
    return _each(symbolic, operands, dtype)


def _is_long(array: np.ndarray) -> bool:
    """Formulas can double in length with each operator, so long ones are left to be computed as tensors."""
    return array.dtype == object and any(
        sym.is_symbolic(item) and len(str(item)) > 400 for item in array.flat
    )


def fold_cast(value: Value, dtype: str) -> Value | None:
    if value.small is None:
        return None
    if value.is_constant:
        with np.errstate(all="ignore"):
            return constant(value.small.astype(dtype))

    def convert(item: Any) -> Any:
        if dtype == "bool":
            return tirx.NE(item, tirx.const(0, str(item.ty)))
        if dtype.startswith("int") and _is_float(item) and _whole(item) is not None:
            return _whole(item)
        return item.astype("int64" if dtype.startswith("int") else dtype)

    # A symbolic integer that is not a size may well wrap around in 32 bits.
    narrowing = dtype == "int32" and any(
        not sym.proves(
            tirx.all(item > -(2**50), item < 2**50) if sym.is_symbolic(item) else abs(item) < 2**31
        )
        for item in value.small.flat
        if value.dtype == "int64"
    )
    return _each(convert, [value], dtype) if dtype in _SYMBOLIC_TYPES and not narrowing else None


def _each(function: Callable[..., Any], operands: Sequence[Value], dtype: str) -> Value | None:
    arrays = np.broadcast_arrays(*(np.asarray(value.array).astype(object) for value in operands))
    kinds = ["int64" if value.dtype == "int32" else value.dtype for value in operands]
    results = [
        function(*map(sym.prim, items, kinds)) for items in zip(*(a.flat for a in arrays), strict=True)
    ]
    if any(result is None for result in results):
        return None
    return known(np.fromiter(results, object, len(results)).reshape(arrays[0].shape), dtype)
