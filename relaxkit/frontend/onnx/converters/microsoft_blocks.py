"""ONNX Runtime's operators on weights of a few bits, with a scale for each block."""

from typing import Any

import numpy as np
from tvm import te

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.converters.indexing import gather
from relaxkit.frontend.onnx.converters.quantization import dequantize
from relaxkit.frontend.onnx.converters.registry import MICROSOFT, choice, converter
from relaxkit.frontend.onnx.errors import expect
from relaxkit.frontend.onnx.values import Value, constant

# What the sixteen codes of bitsandbytes' two types stand for: FP4, and the NormalFloat of the QLoRA paper.
_FP4 = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])
_NF4_BELOW_ZERO = [1.0, 0.6961928, 0.52507305, 0.39491749, 0.28444138, 0.18477343, 0.09105004]
_NF4_ABOVE_ZERO = [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0]
_CODES = [[*_FP4, *-_FP4], [*-np.array(_NF4_BELOW_ZERO), 0, *_NF4_ABOVE_ZERO]]


def _unpacked(packed: Value, bits: int) -> Value:
    """Bytes to floats, the low bits first, along the last axis."""
    if bits < 8:
        shifted = ops.elementwise(
            "right_shift", ops.unsqueeze(packed, -1), constant(np.arange(0, 8, bits), "uint8")
        )
        fields = ops.elementwise("bitwise_and", shifted, 2**bits - 1)
        packed = ops.view(fields, [*packed.shape[:-1], packed.shape[-1] * 8 // bits])
    return ops.cast(packed, "float32")


@converter("MatMulNBits", domain=MICROSOFT, defaults={"weight_prepacked": 0})
def matmul_n_bits(
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    group_index: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    choice("bits", bits, [2, 4, 8])
    expect(
        min(K, N, block_size) > 0 and block_size % 8 == 0 and packed.dtype == "uint8",
        "the weight is malformed",
    )
    if ops.is_empty(packed.shape):  # An omitted projection.
        return ops.broadcast_to(bias or constant(0, x.dtype), [*x.shape[:-1], N])
    blocks = -(-K // block_size)
    packed, scales = (
        ops.reshape(packed, [N, blocks, block_size * bits // 8]),
        ops.reshape(scales, [N, blocks]),
    )
    if zeros is None:
        zeros = constant(np.full([N, blocks], 2 ** (bits - 1), np.float32))
    elif zeros.is_float:
        zeros = ops.reshape(zeros, [N, blocks])
    else:
        zeros = ops.window(_unpacked(ops.reshape(zeros, [N, -(-blocks * bits // 8)]), bits), 1, 0, blocks)

    def body(packed: Value, scales: Value, zeros: Value) -> list[Value]:
        weight = (_unpacked(packed, bits) - ops.unsqueeze(zeros, -1)) * ops.unsqueeze(scales, -1)
        return [ops.window(ops.view(weight, [N, blocks * block_size]), 1, 0, K)]

    if group_index is None:
        # Level 4 allows 8-bit activations. The 16 bits that 2 and 3 allow would be no faster.
        attrs = {"block_size": block_size, "rounds": int(accuracy_level == 4)}
        (weight,) = ops.as_one_operator(f"unpack_{bits}bit", [packed, scales, zeros], body, **attrs)
    else:  # GPTQ's activation order: each input names its block.
        current().require(group_index.rank == 1 and group_index.shape[0] >= K, "a g_idx for each input")
        groups = ops.window(group_index, 0, 0, K)
        codes = ops.window(ops.view(_unpacked(packed, bits), [N, blocks * block_size]), 1, 0, K)
        weight = (codes - gather(zeros, groups, axis=1)) * gather(scales, groups, axis=1)
    y = x @ ops.transpose(weight, [1, 0])
    return y if bias is None else y + bias


@converter("MatMulBnb4", domain=MICROSOFT, defaults={"training_mode": ...})
def matmul_bnb4(
    x: Value,
    packed: Value,
    scales: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
) -> Value:
    choice("quant_type", quant_type, [0, 1])
    expect(min(K, N, block_size) > 0 and packed.dtype == "uint8", "the weight is malformed")

    def element(index: list[Any], packed: te.Tensor, scales: te.Tensor, codes: te.Tensor) -> Any:
        at = index[0] * K + index[1]
        return codes[packed[at // 2].astype("int64") >> (4 - at % 2 * 4) & 15] * scales[at // block_size]

    parts = ops.reshape(packed, [-(-N * K // 2)]), ops.reshape(scales, [-(-N * K // block_size)])
    weight = ops.compute("unpack_codes", [N, K], element, *parts, constant(_CODES[quant_type], scales.dtype))
    return x @ (ops.transpose(weight, [1, 0]) if transB else weight)


@converter("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Only the rows that are asked for are widened."""
    choice("the type of the table", table.onnx_dtype, ["uint8", "uint4", "int4"])
    choice("bits", bits, [2, 4, 8])
    expect(block_size > 1, "block_size must be above 1")
    axis, along = table.axis(gather_axis), table.axis(quantize_axis)
    is_packed = table.onnx_dtype == "uint8"
    if is_packed:
        expect((axis, along) == (0, table.rank - 1) and along, "bytes are packed along the last axis")
    elif axis == along:
        whole = dequantize(table, scales, zeros, axis=along, block_size=block_size)
        return gather(whole, indices, axis=axis)
    length = table.shape[along] * (8 // bits if is_packed else 1)
    blocks = (length + block_size - 1) // block_size
    scales = ops.conform(scales, ops.replaced(table.shape, along, blocks), "the scales")
    along += (indices.rank - 1) * (along > axis)

    def rows(x: Value, count: int) -> Value:
        picked = gather(x, indices, axis=axis)
        return (
            ops.window(_unpacked(picked, bits), along, 0, count) if is_packed else ops.cast(picked, "float32")
        )

    middle = constant(2 ** (bits - 1) if is_packed else 0, "float32")
    if zeros is not None:
        count = (blocks * bits + 7) // 8
        shape = [*scales.shape[:-1], count] if is_packed else scales.shape
        middle = rows(ops.conform(zeros, shape, "the zero points"), blocks)
    picked = gather(scales, indices, axis=axis)
    return dequantize(rows(table, length), picked, middle, axis=along, block_size=block_size)
