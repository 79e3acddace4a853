"""Arithmetic, comparisons, activations and casts."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from tvm import relax, tirx

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.converters.registry import MICROSOFT, choice, converter
from relaxkit.frontend.onnx.errors import expect
from relaxkit.frontend.onnx.tensors import WIDENED, dtype_name
from relaxkit.frontend.onnx.values import Value, constant, storage_type
from relaxkit.tir_kernels import c_math

_BINARY = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "logical_xor",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
}
_UNARY = {
    "Abs": "abs",
    "Ceil": "ceil",
    "Floor": "floor",
    "Neg": "negative",
    "Not": "logical_not",
    "Sqrt": "sqrt",
}
_VARIADIC = {"Max": "maximum", "Min": "minimum", "Sum": "add"}


def _from_axis(a: Value, b: Value, broadcast: int, axis: int | None) -> Value:
    """Before opset 7, the second operand could be lined up with any axis of the first."""
    return (
        ops.view(b, [*b.shape, *[1] * (a.rank - a.axis(axis) - b.rank)])
        if broadcast and axis is not None
        else b
    )


def _binary(name: str, a: Value, b: Value, *, broadcast: int = 0, axis: int | None = None) -> Value:
    return ops.elementwise(name, a, _from_axis(a, b, broadcast, axis))


def _unary(name: str, x: Value) -> Value:
    return ops.elementwise(name, x)


def _variadic(name: str, *operands: Value) -> Value:
    return ops.combine(name, operands)


_FORMS: list[tuple[dict[str, str], Callable[..., Value]]] = [
    (_BINARY, _binary),
    (_UNARY, _unary),
    (_VARIADIC, _variadic),
]
for _names, _form in _FORMS:
    for _op_type, _name in _names.items():
        converter(_op_type)(functools.partial(_form, _name))


@converter("Mean")
def mean(*operands: Value) -> Value:
    return _variadic("add", *operands) / len(operands)


@converter("Reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@converter("Where")
def where(condition: Value, a: Value, b: Value) -> Value:
    return ops.where(condition, a, b)


@converter("Pow")
def power(base: Value, exponent: Value, *, broadcast: int = 0, axis: int | None = None) -> Value:
    exponent = _from_axis(base, exponent, broadcast, axis)
    if not base.is_float and exponent.is_constant and exponent.rank == 0 and exponent.array in (1, 2, 3):
        return _variadic("multiply", *[base] * int(exponent.constant("the exponent")))
    dtype = base.dtype if base.is_float else "float64"
    return ops.cast(ops.elementwise("power", ops.cast(base, dtype), ops.cast(exponent, dtype)), base.dtype)


@converter("Mod")
def modulo(a: Value, b: Value, *, fmod: int = 0) -> Value:
    if not a.is_float:
        return ops.elementwise("mod" if fmod else "floor_mod", a, b)
    return from_scalars("mod", c_math.remainder if fmod else c_math.floor_remainder, a, b)


def from_scalars(name: str, function: Callable[..., Any], *operands: Value) -> Value:
    """An elementwise kernel, with broadcasting."""
    shape = ops.broadcast_shapes(*(x.shape for x in operands))

    def element(index: list[Any], *tensors: Any) -> Any:
        return function(*(tensor(*index) for tensor in tensors))

    return ops.compute(name, shape, element, *(ops.broadcast_to(x, shape) for x in operands))


@converter("BitShift")
def bit_shift(x: Value, count: Value, *, direction: str) -> Value:
    choice("direction", direction, ["LEFT", "RIGHT"])
    # A processor takes the count modulo the width; ONNX shifts every bit out.
    last = np.iinfo(x.dtype).bits - 1
    in_range = (count >= 0) & (count <= last)
    shifted = ops.elementwise(f"{direction.lower()}_shift", x, ops.where(in_range, count, last))
    keeps_sign = direction == "RIGHT" and x.dtype.startswith("int")
    return shifted if keeps_sign else ops.where(in_range, shifted, 0)


@converter("Sign")
def sign(x: Value) -> Value:
    positive = ops.where(x > 0, 1, x)
    return positive if x.dtype.startswith("uint") else ops.where(x < 0, -1, positive)


@converter("IsInf")
def is_infinite(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    signs = [-np.inf] * bool(detect_negative) + [np.inf] * bool(detect_positive)
    return _variadic("logical_or", *(ops.equal(x, value) for value in signs or [np.nan]))


@converter("Clip")
def clip(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    low, high = (bound and ops.cast(ops.reshape(bound, ()), x.dtype) for bound in (min, max))
    if x.is_float:
        largest = np.finfo("float16" if x.declared == "float16" else x.dtype).max
        low, high = low or constant(-largest, x.dtype), high or constant(largest, x.dtype)
    if x.is_float and x.small is None and low and high and low.is_constant and high.is_constant:
        numbers = [float(bound.constant("the bound")) for bound in (low, high)]
        if numbers[0] <= numbers[1]:
            return ops.apply(relax.op.clip, x, *numbers)
    # Comparisons keep a NaN in x and ignore one in a bound.
    if low is not None:
        x = ops.where(x < low, low, x) if x.is_float else ops.maximum(x, low)
    if high is not None:
        x = ops.where(high < x, high, x) if x.is_float else ops.minimum(x, high)
    return x


@converter("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.apply(relax.op.clip, x * alpha + beta, 0.0, 1.0)


@converter("HardSwish")
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)


@converter("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x < 0, expm1(x) * alpha, x)


@converter("Selu")
def selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return elu(x, alpha=alpha) * gamma


@converter("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x > alpha, x, 0)


@converter("PRelu")
def prelu(x: Value, slope: Value, *, opset: int) -> Value:
    if opset < 7 and slope.rank == 1 and x.rank > 2:
        slope = ops.view(slope, [*slope.shape, *[1] * (x.rank - 2)])
    return ops.where(x < 0, x * slope, x)


@converter("Expm1")
def expm1(x: Value) -> Value:
    # Near zero, the series keeps the digits that subtracting 1 would cancel.
    terms = 6 if x.dtype == "float32" else 11
    series = ops.polynomial(x, [1 / math.factorial(n) for n in range(terms, 0, -1)]) * x
    return ops.where(abs(x) < 0.125, series, ops.exp(x) - 1)


@converter("Log1p")
def log1p(x: Value) -> Value:
    # Near zero, the series of 2 * atanh(x / (2 + x)) keeps the digits that adding 1 would round away.
    ratio, highest = x / (x + 2), 5 if x.dtype == "float32" else 13
    series = ops.polynomial(ratio * ratio, [2 / n for n in range(highest, 0, -2)]) * ratio
    return ops.where(abs(x) < 0.125, series, ops.elementwise("log", x + 1))


# TVM cannot vectorize its own cosh and sinh.
@converter("Cosh")
def cosh(x: Value) -> Value:
    return (ops.exp(x) + ops.exp(-x)) * 0.5


@converter("Sinh")
def sinh(x: Value) -> Value:
    return (expm1(x) - expm1(-x)) * 0.5


@converter("Softplus")
def softplus(x: Value) -> Value:
    return ops.maximum(x, 0) + log1p(ops.exp(-abs(x)))


@converter("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.apply(relax.op.nn.gelu_tanh, x if bias is None else x + bias)


@converter("BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Value, bias: Value) -> Value:
    return ops.apply(relax.op.nn.gelu, x + bias)


@converter("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return x * ops.elementwise("sigmoid", x if alpha == 1 else x * alpha)


def convert_to(x: Value, dtype: str) -> Value:
    """Cast to an ONNX type, rounding to it even where it is stored in a wider one."""
    wide = storage_type(dtype)
    if dtype in WIDENED and x.onnx_dtype != dtype:
        if x.small is not None and x.is_constant:
            with np.errstate(over="ignore"):
                return constant(x.small.astype(dtype))
        x = _rounded(ops.cast(x, wide), dtype)
    elif x.is_float and "int" in dtype and np.iinfo(dtype).bits < 32:
        # Out of range, a direct conversion is undefined; other runtimes wrap around.
        x = ops.cast(x, "int32")
    elif dtype == "bool" and x.is_float:
        x = ~ops.equal(x, 0)
    return ops.declare(x, dtype)


def _rounded(x: Value, dtype: str) -> Value:
    builder = current()
    return ops.apply(lambda expr: builder.converted(builder.converted(expr, dtype), x.dtype), x)


# `saturate` and `round_mode` apply only to 8-bit floats, which are refused as targets.
@converter("Cast")
def cast(x: Value, *, to: int | str, saturate: int = 1, round_mode: str = "up") -> Value:
    return convert_to(x, dtype_name(onnx.TensorProto.DataType.Value(to) if isinstance(to, str) else to))


@converter("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return convert_to(x, like.onnx_dtype)


@converter("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    source, target = x.onnx_dtype, dtype_name(to)
    wide = storage_type(target)
    storage_type(source)
    expect(np.dtype(source).itemsize == np.dtype(target).itemsize, f"{source} and {target} differ in width")

    def element(index: list[Any], data: Any) -> Any:
        item = data(*index).astype("uint8" if source == "bool" else source)
        return item.astype("bool") if target == "bool" else tirx.reinterpret(target, item).astype(wide)

    return ops.declare(ops.compute("bit_cast", x.shape, element, x), target)


@converter("Identity")
def identity(x: Value) -> Value:
    return x


@converter("Dropout")
def dropout(
    x: Value,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    seed: int = 0,
    is_test: int = 0,
    opset: int,
) -> list[Value]:
    if training_mode is not None and training_mode.constant("training_mode").any():
        choice("in training mode, ratio", 0.5 if ratio is None else ratio.constant("ratio").item(), [0])
    return [x, ops.full(x.shape, 1, "bool" if opset >= 10 else x.dtype)]
