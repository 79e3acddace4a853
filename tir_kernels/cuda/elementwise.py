"""Add, fused multiply-add, RoPE and the write into a KV cache."""

import tvm

from relaxkit.tir_kernels.cuda.access import Writer, write
from relaxkit.tir_kernels.cuda.threads import QUAD, T, is_multiple, lanes, launch, split, wide
from relaxkit.tir_kernels.dims import Dim, Shape, ceil_div, product
from relaxkit.tir_kernels.script import as_module, flat
from relaxkit.tir_kernels.specs import Rotation
from relaxkit.tir_kernels.view import View

_THREADS = 256


def add(shape: Shape) -> tvm.IRModule:
    """main(a, b, out): out = a + b."""
    return _elementwise(shape, multiplies=False)


def fma(shape: Shape) -> tvm.IRModule:
    """main(a, b, c, out): out = a * b + c, rounded once."""
    return _elementwise(shape, multiplies=True)


def _elementwise(shape: Shape, multiplies: bool) -> tvm.IRModule:
    size = product(shape)

    @T.prim_func(s_tir=True)
    def main(a: T.Buffer(shape), b: T.Buffer(shape), c: T.Buffer(shape), out: T.Buffer(shape)) -> None:
        A, B, C, Out = T.meta_var((flat(a), flat(b), flat(c) if multiplies else None, flat(out)))
        with launch(ceil_div(size, _THREADS * QUAD), _THREADS) as (block, thread):
            first = T.meta_var((wide(block) * _THREADS + thread) * QUAD)
            if first + QUAD <= size:
                at = T.meta_var(lanes(first))
                Out[at] = A[at] * B[at] + C[at] if multiplies else A[at] + B[at]
            elif not is_multiple(size, QUAD):
                for i in T.unroll(QUAD - 1):
                    if first + i < size:
                        at = T.meta_var(first + i)
                        Out[at] = A[at] * B[at] + C[at] if multiplies else A[at] + B[at]

    return as_module(main, without=[] if multiplies else ["c"])


def rope(spec: Rotation) -> tvm.IRModule:
    """main(*operands of both halves, out). Heads are read by stride from the projection."""
    rows, width = product(spec.shape[:-1]), spec.shape[-1]
    half, halves = width // 2, [Writer(formula, width) for formula in spec.halves]
    widest = QUAD // 2 if spec.interleaved else QUAD
    count = widest if is_multiple(half, widest) else 1
    per_row = half // count

    @T.prim_func(s_tir=True)
    def main(result: T.Buffer(spec.shape)) -> None:
        out = flat(result)
        with launch(ceil_div(rows * per_row, _THREADS), _THREADS) as (block, thread):
            index = T.meta_var(wide(block) * _THREADS + thread)
            row, group = T.meta_var(split(index, [rows, per_row]))
            if index < rows * per_row:
                a, b = T.meta_var([side.values(row, group * count, count) for side in halves])
                if spec.interleaved:
                    start = T.meta_var(row * width + 2 * group * count)
                    write(out, start, 2 * count, lambda i: T.Select(i % 2 == 0, a(i // 2), b(i // 2)))
                else:
                    write(out, row * width + group * count, count, a)
                    write(out, row * width + half + group * count, count, b)

    return as_module(main, *halves)


def append(new: View, cache_shape: Shape, axis: int, past: Dim | None, dtype: str) -> tvm.IRModule:
    """As the CPU's `append`, with a thread for each value."""
    place, size = (
        View.of(cache_shape).slice(axis, 0 if past is None else past, new.shape[axis]),
        product(new.shape),
    )
    assert place is not None

    @T.prim_func(s_tir=True)
    def main(
        cache: T.Buffer(cache_shape, dtype),
        source: T.Buffer(new.base, new.dtype),
        lengths: T.Buffer(new.shape[:1], "int64"),
    ) -> None:
        slots, values = flat(cache), flat(source)
        with launch(ceil_div(size, _THREADS), _THREADS) as (block, thread):
            index = T.meta_var(wide(block) * _THREADS + thread)
            at = T.meta_var(split(index, new.shape))
            if index < size:
                shift = T.meta_var(lengths[at[0]] * product(cache_shape[axis + 1 :]) if past is None else 0)
                slots[place.offset(*at) + shift] = values[new.offset(*at)].astype(dtype)

    return as_module(main, outputs=0, without=[] if past is None else ["lengths"])
