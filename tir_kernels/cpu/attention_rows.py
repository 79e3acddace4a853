"""Attention for too few queries to fill the lanes, as in decoding: one task for each query of each head."""

from typing import Any

from tvm import tirx

from relaxkit.tir_kernels.cpu.loops import elements, fold_lanes, load, splat, tasks
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.rows import reduce_row
from relaxkit.tir_kernels.dims import as_expr, product, unravel
from relaxkit.tir_kernels.script import Buffer, Variable, define, scratch, serial, span, store
from relaxkit.tir_kernels.specs import Attention
from relaxkit.tir_kernels.vector_math import exp_nonpositive, without_library_calls

# Vectors of one output row that are summed in registers at a time.
_ACCUMULATORS = 8


def suits_rows(machine: Machine, spec: Attention) -> Any:
    """The condition, known now or at run time, under which this beats the tiled form."""
    whole_vectors = all(
        view.is_dense_along(-1) and view.shape[-1] % machine.lanes == 0 for view in (spec.k, spec.v)
    )
    return whole_vectors and spec.q.shape[-2] <= machine.lanes // 4


def attend_by_rows(
    machine: Machine, spec: Attention, q: Buffer, k: Buffer, v: Buffer, operands: list[Buffer], out: Buffer
) -> None:
    *batch, queries, depth = spec.q.shape
    (keys, width), lanes, zero = spec.v.shape[-2:], machine.lanes, tirx.const(0, "float32")
    rows = product([*batch, queries])
    for task in tasks(rows, rows * (keys + 1) * (depth + width)):
        matrix, query = (define("at", i) for i in unravel(task, [product(batch), queries]))
        q_start, out_start = (define("start", view.offset(matrix, query, 0)) for view in (spec.q, spec.out))
        k_start, v_start = (define("start", view.offset(matrix, 0, 0)) for view in (spec.k, spec.v))
        scores = scratch("scores", keys + 1)
        with serial(keys) as key:
            dot = Variable("dot", splat(zero, lanes))
            with serial(depth // lanes) as i:
                key_part = load(k, k_start + key * spec.k.stride(-2) + i * lanes, lanes)
                dot.set(load(q, q_start + i * lanes, lanes) * key_part + dot.get())
            store(scores, key, fold_lanes(dot.get(), lanes, tirx.Add))
        for key in elements(keys, lanes):
            values = list(spec.score.load(operands, matrix, query, key))
            store(scores, key, without_library_calls(spec.score([scores[key]], values)))
        largest = reduce_row(machine, scores, 0, keys, tirx.Max, float("-inf"))
        for key in elements(keys, lanes):
            store(scores, key, exp_nonpositive(scores[key] - largest))
        total = reduce_row(machine, scores, 0, keys)
        valid = total > 0.0 if spec.zero_nan_rows else as_expr(keys) > 0

        for first in range(0, width, _ACCUMULATORS * lanes):
            columns = range(first, min(width, first + _ACCUMULATORS * lanes), lanes)
            sums = {column: Variable("sum", splat(zero, lanes)) for column in columns}
            with serial(keys) as key:
                for column, mixed in sums.items():
                    value = load(v, v_start + key * spec.v.stride(-2) + column, lanes)
                    mixed.set(splat(scores[key], lanes) * value + mixed.get())
            for column, mixed in sums.items():
                store(
                    out,
                    span(out_start + column, lanes),
                    tirx.Select(valid, mixed.get() / total, splat(zero, lanes)),
                )
