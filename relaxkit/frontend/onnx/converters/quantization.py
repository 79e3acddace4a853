"""Quantized operators, spelt so that the integer fusions can find the 8-bit operands and their scales."""

import math
from typing import Any

import numpy as np
from tvm import relax

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.converters.convolution import conv
from relaxkit.frontend.onnx.converters.registry import MICROSOFT, choice, converter
from relaxkit.frontend.onnx.errors import Unsupported, expect
from relaxkit.frontend.onnx.tensors import dtype_name
from relaxkit.frontend.onnx.values import FOLD_LIMIT, Value, constant

_RANGES = {
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (2, 4, 8, 16)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (2, 4, 8, 16)},
}


def _is_single(value: Value) -> bool:
    return all(map(ops.is_one, value.shape))


def _spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point for the tensor, each channel or each block, shaped to broadcast against `x`."""
    if _is_single(parameter):
        return ops.view(parameter, ())
    axis, what = x.axis(axis), "the scale and zero point"
    size = x.shape[axis]
    if not block_size:
        return ops.view(ops.conform(parameter, [size], what), ops.replaced([1] * x.rank, axis, size))
    expect(block_size > 0, "block_size must be positive")
    blocks = sym.simplify((size + block_size - 1) // block_size)
    parameter = ops.unsqueeze(ops.conform(parameter, ops.replaced(x.shape, axis, blocks), what), axis + 1)
    repeated = ops.broadcast_to(parameter, ops.replaced(x.shape, axis, blocks, block_size))
    return ops.window(ops.reshape(repeated, ops.replaced(x.shape, axis, blocks * block_size)), axis, 0, size)


def _relax_parameters(x: Value, scale: Value, zero: Value, axis: int) -> tuple[Value, Value, int]:
    if _is_single(scale) and _is_single(zero):
        return ops.view(scale, ()), ops.view(zero, ()), 0
    channels = [x.shape[x.axis(axis)]]
    scale = ops.conform(scale, channels, "the scale")
    # A large broadcast would not become a constant, and the weights then neither.
    if isinstance(channels[0], int) and zero.is_constant and _is_single(zero):
        zero = constant(np.full(scale.shape, zero.constant("the zero point").item(), zero.dtype))
    return scale, ops.broadcast_to(zero, channels), x.axis(axis)


def _saturated(x: Value, dtype: str) -> Value:
    low, high = _RANGES[dtype]
    stored = dtype if dtype[-1] in "86" else f"{dtype[:-1]}8"
    return ops.cast(ops.clamp(x, low, high), stored)


@converter("QuantizeLinear")
@converter("QuantizeLinear", domain=MICROSOFT)
def quantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = zero.onnx_dtype if zero is not None else dtype_name(output_dtype) if output_dtype else "uint8"
    choice("the quantized type", dtype, list(_RANGES))
    choice("precision", precision, [0, 1])
    x, scale = ops.cast(x, "float32"), ops.cast(scale, "float32")
    if dtype in ("int8", "uint8") and not block_size and x.rank:
        parameters = _relax_parameters(x, scale, constant(0, dtype) if zero is None else zero, axis)
        return ops.apply(relax.op.quantize, x, *parameters, dtype)
    y = ops.elementwise("round", x / _spread(scale, x, axis, block_size))
    y = y if zero is None else y + ops.cast(_spread(zero, x, axis, block_size), "float32")
    result = _saturated(y, dtype)
    result.declared = dtype
    return result


@converter("DequantizeLinear")
@converter("DequantizeLinear", domain=MICROSOFT)
def dequantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = dtype_name(output_dtype) if output_dtype else scale.onnx_dtype
    if x.dtype in ("int8", "uint8") or _are_small_floats(x, scale, zero):
        if x.is_float:  # Relax dequantizes float16, which has all their values.
            x, zero = (
                Value(x.shape, "float16", x.constant("the weights").astype("float16")),
                constant(0, "int8"),
            )
        centre = constant(0, x.dtype) if zero is None else zero
        if not block_size and x.rank:
            parameters = _relax_parameters(x, scale, centre, axis)
            return ops.declare(ops.apply(relax.op.dequantize, x, *parameters, "float32"), dtype)
        if x.is_constant and not ops.is_empty(x.shape) and block_size > 0 and not _is_single(scale):
            return ops.declare(_dequantized_blocks(x, scale, centre, x.axis(axis), block_size), dtype)
    if zero is not None:
        wide = "float32" if x.is_float else "int32"
        x = ops.cast(x, wide) - ops.cast(_spread(zero, x, axis, block_size), wide)
    return ops.declare(ops.cast(x, "float32") * _spread(scale, x, axis, block_size), dtype)


def _are_small_floats(x: Value, scale: Value, zero: Value | None) -> bool:
    """Whether these are many weights of 4 or 8 bits, with constant scales and no offset."""
    is_small = x.onnx_dtype.startswith(("float4", "float8_e4", "float8_e5"))
    is_centred = zero is None or (zero.is_constant and not zero.constant("the zero point").any())
    return is_small and is_centred and x.is_constant and scale.is_constant and math.prod(x.shape) > FOLD_LIMIT


def _dequantized_blocks(x: Value, scale: Value, zero: Value, axis: int, block: int) -> Value:
    """Each block becomes a channel of one `dequantize`, which the passes can leave packed."""
    length, blocks = x.shape[axis], -(-x.shape[axis] // block)
    block, shape = min(block, length), ops.replaced(x.shape, axis, blocks)
    parameters = (
        ops.view(part, ())
        if _is_single(part)
        else ops.view(
            ops.move_axis(ops.conform(part, shape, "the scale and zero point"), axis, -1), [math.prod(shape)]
        )
        for part in (scale, zero)
    )
    lines = ops.move_axis(x, axis, -1)
    if rest := -length % block:
        padded = np.pad(
            np.moveaxis(x.constant("the weights"), axis, -1), [(0, 0)] * (x.rank - 1) + [(0, rest)]
        )
        lines = Value(padded.shape, x.dtype, padded)
    rows = ops.view(lines, [math.prod(shape), block])
    scale, zero, _ = _relax_parameters(rows, next(parameters), next(parameters), 0)
    widened = ops.view(ops.apply(relax.op.dequantize, rows, scale, zero, 0, "float32"), lines.shape)
    return ops.move_axis(ops.window(widened, x.rank - 1, 0, length), -1, axis)


@converter("DynamicQuantizeLinear")
def dynamic_quantize(x: Value) -> list[Value]:
    def body(x: Value) -> list[Value]:
        low, high = ops.minimum(ops.apply(relax.op.min, x), 0), ops.maximum(ops.apply(relax.op.max, x), 0)
        scale = ops.where(ops.equal(high, low), 1, (high - low) / 255)
        zero = _saturated(ops.elementwise("round", 0 - low / scale), "uint8")
        return [quantize(x, scale, zero), scale, zero]

    y, scale, zero = ops.as_one_operator("dynamic_quantize", [x], body)
    return [ops.view(y, x.shape), scale, zero]


def _centered(x: Value, zero: Value | None, axis: int) -> Value:
    """x - zero in int32. The zero point is one number, a vector along `axis`, or shaped to broadcast."""
    if x.is_float:
        raise Unsupported("8-bit floats are not supported")
    wide = ops.apply(relax.op.astype, x, "int32")
    zero = constant(0, x.dtype) if zero is None else along(zero, x, axis)
    return wide - ops.apply(relax.op.astype, ops.broadcastable(zero, x.shape, "the zero point"), "int32")


def along(parameter: Value, x: Value, axis: int) -> Value:
    """A vector is laid along `axis`, without leading dimensions of 1."""
    if _is_single(parameter):
        return ops.view(parameter, ())
    return (
        ops.view(parameter, [*parameter.shape, *[1] * (x.rank - 1 - x.axis(axis))])
        if parameter.rank == 1
        else parameter
    )


@converter("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return _centered(a, a_zero, -2) @ _centered(b, b_zero, -1)


def requantized(total: Value, factor: Value, y_scale: Value, y_zero: Value) -> Value:
    return quantize(ops.cast(total, "float32") * (factor / y_scale), constant(1, "float32"), y_zero)


@converter("QLinearMatMul")
def qlinear_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    factor = along(a_scale, a, -2) * along(b_scale, b, -1)
    return requantized(
        matmul_integer(a, b, a_zero, b_zero), factor, ops.reshape(y_scale, ()), ops.reshape(y_zero, ())
    )


@converter("ConvInteger", like=conv)
def conv_integer(
    x: Value, weight: Value, x_zero: Value | None = None, weight_zero: Value | None = None, **geometry: Any
) -> Value:
    return conv(_centered(x, x_zero, 1), _centered(weight, weight_zero, 0), **geometry)


@converter("QLinearConv", like=conv)
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weight: Value,
    weight_scale: Value,
    weight_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    **geometry: Any,
) -> Value:
    total = conv_integer(x, weight, x_zero, weight_zero, **geometry)
    total = total if bias is None else total + ops.per_channel(bias, total, "the bias")
    factor = ops.reshape(x_scale, ()) * along(weight_scale, total, 1)
    return requantized(total, factor, ops.reshape(y_scale, ()), ops.reshape(y_zero, ()))
