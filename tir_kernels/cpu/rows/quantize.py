"""ONNX's DynamicQuantizeLinear: one scale and zero point for a whole tensor."""

import tvm
from tvm import tirx
from tvm.script import tirx as T

from relaxkit.tir_kernels.cpu.loops import in_vectors, kernel, reduce, tasks, vectorized
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.memory import scratch
from relaxkit.tir_kernels.dims import Shape, ceil_div, least, product
from relaxkit.tir_kernels.script import Expr, reshaped, tensor
from relaxkit.tir_kernels.vector_math import nearest_integer

# Elements in a task.
_CHUNK = 8192


def dynamic_quantize(machine: Machine, shape: Shape) -> tvm.IRModule:
    """main(x, y, scale, zero point)."""
    size, lanes = product(shape), machine.lanes
    chunks, width = ceil_div(size, _CHUNK), 4 * lanes

    @T.prim_func(s_tir=True, check_well_formed=False)
    def main(
        source: tensor(shape), result: tensor(shape, "uint8"), scale: tensor(()), zero: tensor((), "uint8")
    ) -> None:
        x, y = reshaped(source, (chunks, _CHUNK)), reshaped(result, (chunks, _CHUNK))
        bounds = scratch((2, chunks))
        with tasks(chunks, work=size) as chunk:
            count = least(_CHUNK, size - chunk * _CHUNK)
            extremes = T.alloc_local((2, width))
            for j in vectorized(width):
                extremes[0, j] = 0.0
                extremes[1, j] = 0.0
            for i in in_vectors(count, width):
                extremes[0, i % width] = T.Min(extremes[0, i % width], x[chunk, i])
                extremes[1, i % width] = T.Max(extremes[1, i % width], x[chunk, i])
            bounds[0, chunk] = reduce(lanes, width, lambda j: extremes[0, j], T.Min)
            bounds[1, chunk] = reduce(lanes, width, lambda j: extremes[1, j], T.Max)
        low = reduce(lanes, chunks, lambda i: bounds[0, i], T.Min)
        high = reduce(lanes, chunks, lambda i: bounds[1, i], T.Max)
        scale[()] = T.Select(high == low, T.float32(1), (high - low) / 255.0)
        zero[()] = _to_byte(-low / scale[()], 0)
        with tasks(chunks, work=size) as chunk:
            count, step, middle = least(_CHUNK, size - chunk * _CHUNK), scale[()], zero[()].astype("int32")
            for i in in_vectors(count, lanes):
                y[chunk, i] = _to_byte(x[chunk, i] / step, middle)

    return kernel(main, outputs=3)


def _to_byte(value: Expr, zero: Expr) -> Expr:
    return tirx.min(tirx.max(nearest_integer(value) + zero, 0), 255).astype("uint8")
