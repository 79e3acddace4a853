"""Running sums and products.

Of TVM's two GPU scans, one has lanes exchange values with no barrier, and the other stops the process
on an empty tensor.
"""

import tvm
from tvm import tirx

from relaxkit.tir_kernels.cuda.threads import WARP, T, launch, shuffled, split, wide
from relaxkit.tir_kernels.dims import Shape, as_expr, ceil_div, product
from relaxkit.tir_kernels.formula import OPERATORS
from relaxkit.tir_kernels.script import as_module, reshaped

_LINES_PER_BLOCK = 4


def scan(shape: Shape, axis: int, op: str, exclusive: bool, dtype: str) -> tvm.IRModule:
    """main(x, out), for "add" or "multiply" and a type of 32 or 64 bits. One warp takes each line."""
    outer, length, stride = product(shape[:axis]), shape[axis], product(shape[axis + 1 :])
    combine, neutral = OPERATORS[op], tirx.const(int(op == "multiply"), dtype)

    @T.prim_func(s_tir=True)
    def main(source: T.Buffer(shape, dtype), result: T.Buffer(shape, dtype)) -> None:
        x, out = reshaped(source, (outer, length, stride)), reshaped(result, (outer, length, stride))
        with launch(ceil_div(outer * stride, _LINES_PER_BLOCK), _LINES_PER_BLOCK * WARP) as (block, thread):
            line, lane = T.meta_var((wide(block) * _LINES_PER_BLOCK + thread // WARP, thread % WARP))
            before, after = T.meta_var(split(line, [outer, stride]))
            carry = neutral
            if line < outer * stride:
                for turn in T.serial(as_expr(ceil_div(length, WARP))):
                    at = T.meta_var(turn * WARP + lane)
                    total = (
                        x[before, at - int(exclusive), after] if int(exclusive) <= at < length else neutral
                    )
                    for step in T.unroll(WARP.bit_length() - 1):
                        earlier = shuffled("__shfl_up_sync", total, 1 << step)
                        total = combine(total, T.Select(lane >= 1 << step, earlier, neutral))
                    total = combine(total, carry)
                    if at < length:
                        out[before, at, after] = total
                    carry = shuffled("__shfl_sync", total, WARP - 1)

    return as_module(main)
