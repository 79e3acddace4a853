"""Transposing a float32 matrix through vector registers."""

import functools

import tvm
from tvm import tirx
from tvm.tirx.script import builder as T

from relaxkit.tir_kernels.cpu.loops import load, tasks
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.dims import Dim, Shape, ceil_div, choose, least, product, unravel
from relaxkit.tir_kernels.script import (
    Buffer,
    Kernel,
    Subroutine,
    Variable,
    address,
    call,
    define,
    pointer_argument,
    serial,
    span,
    store,
)

# The side of one task's square: it and its transpose fill L1.
_BLOCK = 64


def transpose(machine: Machine, shape: Shape, kept: int, middle: int) -> tvm.IRModule:
    """main(x, out): the axes from `middle` on move ahead of those from `kept` to `middle`."""
    matrices, rows, columns = product(shape[:kept]), product(shape[kept:middle]), product(shape[middle:])
    extents = [matrices, ceil_div(columns, _BLOCK), ceil_div(rows, _BLOCK)]
    with Kernel() as kernel:
        x, out = (
            kernel.input("x", shape),
            kernel.output("out", shape[:kept] + shape[middle:] + shape[kept:middle]),
        )
        for task in tasks(product(extents), product(shape)):
            matrix, across, down = (define("at", i) for i in unravel(task, extents))
            start, row, column = matrix * rows * columns, down * _BLOCK, across * _BLOCK
            source, target = (
                (x, start + row * columns + column, columns),
                (out, start + column * rows + row, rows),
            )
            copy_transposed(
                machine, *source, *target, least(_BLOCK, rows - row), least(_BLOCK, columns - column)
            )
    return kernel.module


def copy_transposed(
    machine: Machine,
    source: Buffer,
    source_start: Dim,
    source_step: Dim,
    target: Buffer,
    target_start: Dim,
    target_step: Dim,
    rows: Dim,
    columns: Dim,
) -> None:
    """Emit target[j, i] = source[i, j] for a source of `rows` × `columns`; the steps are row strides."""
    pointers = address(source, source_start), address(target, target_start)
    call(_transpose(machine.lanes), *pointers, source_step, target_step, rows, columns)


@functools.cache
def _transpose(lanes: int) -> Subroutine:
    with Subroutine(f"transpose_{lanes}") as routine:
        source, target = pointer_argument("source"), pointer_argument("target")
        source_step, target_step, rows, columns = (
            T.arg(name, T.int64()) for name in ("source_step", "target_step", "rows", "columns")
        )
        with serial(rows // lanes) as i, serial(columns // lanes) as j:
            vectors = [load(source, (i * lanes + r) * source_step + j * lanes, lanes) for r in range(lanes)]
            # Interleaving the upper half of the rows with the lower, log2(lanes) times, transposes them.
            half = lanes // 2
            for _ in range(half.bit_length()):
                pairs = [[vectors[r], vectors[r + half]] for r in range(half)]
                orders = [[at + n // 2 + n % 2 * lanes for n in range(lanes)] for at in (0, half)]
                vectors = [Variable("row", tirx.Shuffle(p, order)).get() for p in pairs for order in orders]
            for r, vector in enumerate(vectors):
                store(target, span((j * lanes + r) * target_step + i * lanes, lanes), vector)
        with serial(rows) as i:
            done = choose(i < rows // lanes * lanes, columns // lanes * lanes, 0)
            with serial(columns - done) as j:
                store(target, (done + j) * target_step + i, source[i * source_step + done + j])
    return routine
