"""Transposing a matrix through vector registers."""

import functools
from collections.abc import Callable

import tvm
from tvm.script import tirx as T

from relaxkit.tir_kernels.cpu.loops import kernel, span, tasks
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.subroutines import subroutine
from relaxkit.tir_kernels.dims import Dim, Shape, ceil_div, choose, least, product
from relaxkit.tir_kernels.script import Expr, alias, reshaped, tensor

# The side of one task's square: it and its transpose fill L1.
_BLOCK = 64


def transpose(machine: Machine, shape: Shape, kept: int, middle: int, dtype: str = "float32") -> tvm.IRModule:
    """main(x, out): the axes from `middle` on move ahead of those from `kept` to `middle`."""
    matrices, rows, columns = product(shape[:kept]), product(shape[kept:middle]), product(shape[middle:])
    moved = shape[:kept] + shape[middle:] + shape[kept:middle]

    @T.prim_func(s_tir=True, check_well_formed=False)
    def main(source: tensor(shape, dtype), result: tensor(moved, dtype)) -> None:
        x, out = reshaped(source, (matrices, rows, columns)), reshaped(result, (matrices, columns, rows))
        with tasks(matrices, ceil_div(columns, _BLOCK), ceil_div(rows, _BLOCK), work=product(shape)) as (
            m,
            across,
            down,
        ):
            i, j = T.meta_var((down * _BLOCK, across * _BLOCK))
            height, width = T.meta_var((least(_BLOCK, rows - i), least(_BLOCK, columns - j)))
            copy_transposed(machine, x[m, i, j], columns, out[m, j, i], rows, height, width)

    return kernel(main)


def copy_transposed(
    machine: Machine, source: Expr, source_step: Dim, target: Expr, target_step: Dim, rows: Dim, columns: Dim
) -> None:
    """Emit the call for `rows` × `columns`. Each side is given by its first element and row stride."""
    _routine(machine.lanes, str(source.ty.dtype))(source, target, source_step, target_step, rows, columns)


@functools.cache
def _routine(lanes: int, dtype: str) -> Callable[..., None]:
    half, rounds = lanes // 2, lanes.bit_length() - 1
    low, high = ([at + n // 2 + n % 2 * lanes for n in range(lanes)] for at in (0, half))

    @T.prim_func(s_tir=True)
    def routine(
        source: T.handle(dtype),
        target: T.handle(dtype),
        source_step: T.int64,
        target_step: T.int64,
        rows: T.int64,
        columns: T.int64,
    ) -> None:
        x = alias(source, (rows, columns), dtype, strides=(source_step, 1))
        out = alias(target, (columns, rows), dtype, strides=(target_step, 1))
        for i, j in T.grid(rows // lanes, columns // lanes):
            square = T.alloc_local((rounds + 1, lanes), f"{dtype}x{lanes}")
            for r in T.unroll(lanes):
                square[0, r] = x[i * lanes + r, span(j * lanes, lanes)]
            # Interleaving the upper half of the rows with the lower, log2(lanes) times, transposes them.
            for n in T.unroll(rounds):
                for r in T.unroll(half):
                    square[n + 1, 2 * r] = T.Shuffle([square[n, r], square[n, r + half]], low)
                    square[n + 1, 2 * r + 1] = T.Shuffle([square[n, r], square[n, r + half]], high)
            for r in T.unroll(lanes):
                out[j * lanes + r, span(i * lanes, lanes)] = square[rounds, r]
        for i in T.serial(rows):
            done = choose(i < rows // lanes * lanes, columns // lanes * lanes, 0)
            for j in T.serial(columns - done):
                out[done + j, i] = x[i, done + j]

    return subroutine(f"transpose_{dtype}x{lanes}", routine)
