"""Add, fused multiply-add and RoPE: each thread takes four neighbours, in one access where it can."""

import tvm

from relaxkit.tir_kernels.cuda.access import Group, read, write
from relaxkit.tir_kernels.cuda.builder import Kernel, either, store, when
from relaxkit.tir_kernels.cuda.threads import QUAD, is_multiple, lanes, launch, split, unroll, wide
from relaxkit.tir_kernels.dims import Dim, Shape, ceil_div, product
from relaxkit.tir_kernels.formula import OPERATORS, Epilogue
from relaxkit.tir_kernels.script import Buffer
from relaxkit.tir_kernels.specs import Rotation

_THREADS = 256


def add(shape: Shape) -> tvm.IRModule:
    """main(a, b, out): out = a + b."""
    return _elementwise(shape, "add", "ab")


def fma(shape: Shape) -> tvm.IRModule:
    """main(a, b, c, out): out = a * b + c, rounded once."""
    return _elementwise(shape, "ewise_fma", "abc")


def _elementwise(shape: Shape, op: str, names: str) -> tvm.IRModule:
    size = product(shape)
    with Kernel() as kernel:
        inputs, out = [kernel.input(name, shape) for name in names], kernel.output("out", shape)
        with launch(ceil_div(size, _THREADS * QUAD), _THREADS) as (block, thread):
            first = (wide(block) * _THREADS + thread) * QUAD
            for whole in either(first + QUAD <= size):
                if whole:
                    store(out, lanes(first), OPERATORS[op](*(x[lanes(first)] for x in inputs)))
                elif not is_multiple(size, QUAD):
                    with unroll(QUAD - 1) as i, when(first + i < size):
                        store(out, first + i, OPERATORS[op](*(x[first + i] for x in inputs)))
    return kernel.module


def rope(spec: Rotation) -> tvm.IRModule:
    """main(*operands of both halves, out). Heads are read by stride from the projection."""
    rows, width = product(spec.shape[:-1]), spec.shape[-1]
    half = width // 2
    widest = QUAD // 2 if spec.interleaved else QUAD
    count = widest if is_multiple(half, widest) else 1
    per_row = half // count
    with Kernel() as kernel:
        operands = [kernel.operands(formula.operands) for formula in spec.halves]
        out = kernel.output("out", spec.shape)
        with launch(ceil_div(rows * per_row, _THREADS), _THREADS) as (block, thread):
            index = wide(block) * _THREADS + thread
            row, group = split(index, [rows, per_row])
            first = group * count
            with when(index < rows * per_row):
                a, b = (_half(*side, row, first, count) for side in zip(spec.halves, operands, strict=True))
                if spec.interleaved:
                    start = row * width + 2 * first
                    write(out, start, 2 * count, lambda i: tvm.tirx.Select(i % 2 == 0, a(i // 2), b(i // 2)))
                else:
                    write(out, row * width + first, count, a)
                    write(out, row * width + half + first, count, b)
    return kernel.module


def _half(formula: Epilogue, operands: list[Buffer], row: Dim, first: Dim, count: int) -> Group:
    pairs = zip(operands, formula.operands, strict=True)
    groups = [read(buffer, view, (row, first), count) for buffer, view in pairs]
    return lambda lane: formula([], [group(lane) for group in groups])
