"""Looking up rows of a table that is only held packed, as the weights of an output layer."""

import tvm

from relaxkit.tir_kernels.cpu.loops import tasks
from relaxkit.tir_kernels.dims import Shape, ceil_div, product
from relaxkit.tir_kernels.script import Kernel, define, serial, store


def packed_lookup(entries: int, depth: int, width: int, shape: Shape, dtype: str) -> tvm.IRModule:
    """main(panels, indices, out): out[i] is column indices[i] of the packed (depth, entries) matrix."""
    count = product(shape)
    with Kernel() as kernel:
        panels = kernel.input("panels", (ceil_div(entries, width), depth, width))
        indices, out = kernel.input("indices", shape, dtype), kernel.output("out", (*shape, depth))
        for i in tasks(count, count * depth * 16):  # Each value comes from a cache line of its own.
            entry = indices[i].astype("int64")
            start = define("start", entry // width * (depth * width) + entry % width)
            with serial(depth) as k:
                store(out, i * depth + k, panels[start + k * width])
    return kernel.module
