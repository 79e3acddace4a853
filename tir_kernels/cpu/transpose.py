"""Transposing a float32 matrix through vector registers."""

import functools

from tvm import tirx
from tvm.tirx.script import builder as T

from relaxkit.tir_kernels.cpu.loops import load
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.dims import Dim, choose
from relaxkit.tir_kernels.script import (
    Buffer,
    Subroutine,
    Variable,
    address,
    call,
    pointer_argument,
    serial,
    span,
    store,
)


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
