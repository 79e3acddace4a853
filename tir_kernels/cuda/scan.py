"""Running sums and products.

Of TVM's two GPU scans, one has lanes exchange values with no barrier, and the other stops the process
on an empty tensor.
"""

import tvm
from tvm import tirx

from relaxkit.tir_kernels.cuda.builder import Kernel, serial, store, when
from relaxkit.tir_kernels.cuda.threads import WARP, Register, launch, shuffled, split, wide
from relaxkit.tir_kernels.dims import Shape, ceil_div, product
from relaxkit.tir_kernels.formula import OPERATORS

_LINES_PER_BLOCK = 4


def scan(shape: Shape, axis: int, op: str, exclusive: bool, dtype: str) -> tvm.IRModule:
    """main(x, out), for "add" or "multiply" and a type of 32 or 64 bits. One warp takes each line."""
    outer, length, stride = product(shape[:axis]), shape[axis], product(shape[axis + 1 :])
    combine, neutral = OPERATORS[op], tirx.const(int(op == "multiply"), dtype)
    with Kernel() as kernel:
        x, out = kernel.input("x", shape, dtype), kernel.output("out", shape, dtype)
        with launch(ceil_div(outer * stride, _LINES_PER_BLOCK), _LINES_PER_BLOCK * WARP) as (block, thread):
            line, lane = wide(block) * _LINES_PER_BLOCK + thread // WARP, thread % WARP
            (before, after), carry = split(line, [outer, stride]), Register("carry", neutral)
            with when(line < outer * stride), serial(ceil_div(length, WARP)) as turn:
                position = turn * WARP + lane
                at, exists = (before * length + position) * stride + after, position < length
                counts = tirx.all(exists, position > 0) if exclusive else exists
                total = Register("total", tirx.if_then_else(counts, x[at - exclusive * stride], neutral))
                for distance in (1, 2, 4, 8, 16):
                    earlier = shuffled("__shfl_up_sync", total.get(), distance)
                    total.set(combine(total.get(), tirx.Select(lane >= distance, earlier, neutral)))
                total.set(combine(total.get(), carry.get()))
                with when(exists):
                    store(out, at, total.get())
                carry.set(shuffled("__shfl_sync", total.get(), WARP - 1))
    return kernel.module
