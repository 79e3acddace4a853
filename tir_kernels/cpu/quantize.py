"""ONNX's DynamicQuantizeLinear: one scale and zero point for a whole tensor."""

import tvm
from tvm import tirx

from relaxkit.tir_kernels.cpu.loops import elements, tasks
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.rows import reduce_row
from relaxkit.tir_kernels.dims import Shape, ceil_div, least, product
from relaxkit.tir_kernels.script import Expr, Kernel, Variable, define, scratch, store
from relaxkit.tir_kernels.vector_math import nearest_integer

# Elements in a task: the second pass over them finds them in L1.
_CHUNK = 2048


def dynamic_quantize(machine: Machine, shape: Shape) -> tvm.IRModule:
    """main(x, y, scale, zero point)."""
    size = product(shape)
    chunks = ceil_div(size, _CHUNK)
    with Kernel() as kernel:
        x, y = kernel.input("x", shape), kernel.output("y", shape, "uint8")
        scale_out, zero_out = kernel.output("scale", ()), kernel.output("zero", (), "uint8")
        lows, highs = scratch("lows", chunks + 1), scratch("highs", chunks + 1)
        for chunk in tasks(chunks, size):
            count = define("count", least(_CHUNK, size - chunk * _CHUNK))
            for bounds, pick in ((lows, tirx.Min), (highs, tirx.Max)):
                store(bounds, chunk, reduce_row(machine, x, chunk * _CHUNK, count, pick))
        low, high = (
            reduce_row(machine, lows, 0, chunks, tirx.Min),
            reduce_row(machine, highs, 0, chunks, tirx.Max),
        )
        store(scale_out, 0, tirx.Select(high == low, tirx.const(1, "float32"), (high - low) / 255.0))
        store(zero_out, 0, _to_byte(-low / scale_out[0], 0))
        for chunk in tasks(chunks, size):
            scale, zero = (
                Variable("scale", scale_out[0]).get(),
                Variable("zero", zero_out[0].astype("int32")).get(),
            )
            for i in elements(define("count", least(_CHUNK, size - chunk * _CHUNK)), machine.lanes):
                store(y, chunk * _CHUNK + i, _to_byte(x[chunk * _CHUNK + i] / scale, zero))
    return kernel.module


def _to_byte(value: Expr, zero: Expr) -> Expr:
    return tirx.min(tirx.max(nearest_integer(value) + zero, 0), 255).astype("uint8")
