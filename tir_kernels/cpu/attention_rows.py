"""Attention for too few queries to fill the lanes, as in decoding, where reading k and v is all the cost.

A task takes one chunk of the keys for all the heads that share them, so each key is read once, and a few
heads still divide evenly among the threads. The chunks' softmaxes are then joined.
"""

import math
from typing import Any

from tvm import tirx

from relaxkit.tir_kernels.cpu.loops import CACHE_LINE, elements, fold_lanes, load, prefetch, splat, tasks
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.rows import reduce_row
from relaxkit.tir_kernels.dims import Dim, as_expr, ceil_div, is_static, most, product, same, unravel
from relaxkit.tir_kernels.script import Buffer, Variable, address, define, scratch, serial, span, store, when
from relaxkit.tir_kernels.specs import Attention
from relaxkit.tir_kernels.vector_math import exp_nonpositive, without_library_calls
from relaxkit.tir_kernels.view import View

_MOST_HEADS_PER_TASK = 8
# A chunk's values, 32 KiB for heads of 64, are fetched while its keys are read.
_KEYS_PER_CHUNK = 128
# For a thread's first chunk, whose keys no earlier task has fetched.
_KEYS_AHEAD = 12
_FLOATS_PER_LINE = CACHE_LINE // 4
_ZERO, _LOWEST = tirx.const(0, "float32"), tirx.const(float("-inf"), "float32")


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
    keys, width = spec.v.shape[-2:]
    shared = math.gcd(_repeats(spec.k), _repeats(spec.v))
    heads = max(n for n in range(1, _MOST_HEADS_PER_TASK + 1) if shared % n == 0)
    groups, rows = product(batch) // heads, product([*batch, queries])
    chunks = 2 * most(ceil_div(keys, 2 * _KEYS_PER_CHUNK), 1)
    partial = _Partials(machine, rows, chunks, width)
    for task in tasks(groups * chunks * queries, rows * (keys + 1) * (depth + width)):
        group, chunk, query = (define("at", i) for i in unravel(task, [groups, chunks, queries]))
        first = define("first", chunk * keys // chunks)
        work = _Chunk(machine, spec, group * heads, heads, query, first, (chunk + 1) * keys // chunks - first)
        places = [
            define("place", partial.place((group * heads + h) * queries + query, chunk)) for h in (0, 1)
        ]
        work.score(q, k, v)
        work.soften(operands, partial, places[0], places[1] - places[0])
        work.mix(k, v, partial, places[0], places[1] - places[0])
    for row in tasks(rows, rows * chunks * width // 4):
        partial.join(spec, row, out, define("start", spec.out.offset(*unravel(row, [rows, queries]), 0)))


def _repeats(view: View) -> int:
    """How many neighbouring matrices are the same memory."""
    runs = [run for axis in view.axes[:-2] for run in axis]
    return max(runs[-1][0], 1) if runs and is_static(runs[-1][0]) and same(runs[-1][1], 0) else 1


def _prefetch(buffer: Buffer, start: Dim, count: int) -> None:
    for line in range(0, count, _FLOATS_PER_LINE):
        prefetch(address(buffer, start + line))


class _Partials:
    """For each row and chunk: the weighted sum of the values, the largest score, and the weights' total."""

    def __init__(self, machine: Machine, rows: Dim, chunks: Dim, width: int) -> None:
        self.lanes, self.chunks, self.width = machine.lanes, chunks, width
        self.largest, self.total, self.size = width, width + 1, width + _FLOATS_PER_LINE
        self.memory = scratch("partials", rows * chunks * self.size + 1)

    def place(self, row: Dim, chunk: Dim) -> Dim:
        return (row * self.chunks + chunk) * self.size

    def join(self, spec: Attention, row: Dim, out: Buffer, start: Dim) -> None:
        memory, lanes = self.memory, self.lanes
        largest, total = Variable("largest", _LOWEST), Variable("total", _ZERO)
        with serial(self.chunks) as chunk:
            largest.set(tirx.Max(largest.get(), memory[self.place(row, chunk) + self.largest]))
        largest.set(tirx.Select(largest.get() == _LOWEST, _ZERO, largest.get()))
        with serial(self.chunks) as chunk:
            at = self.place(row, chunk)
            store(memory, at + self.largest, exp_nonpositive(memory[at + self.largest] - largest.get()))
            total.set(total.get() + memory[at + self.largest] * memory[at + self.total])
        zero = splat(_ZERO, lanes)
        with serial(self.width // lanes) as i:
            mixed = Variable("mixed", splat(_ZERO, lanes))
            with serial(self.chunks) as chunk:
                at = self.place(row, chunk)
                weight = splat(memory[at + self.largest], lanes)
                mixed.set(load(memory, at + i * lanes, lanes) * weight + mixed.get())
            value = spec.weighted_mean(total.get(), mixed.get() / total.get(), zero)
            store(
                out, span(start + i * lanes, lanes), tirx.Select(as_expr(spec.k.shape[-2]) > 0, value, zero)
            )


class _Chunk:
    """One task: `count` keys from `first` on, for one query of `heads` matrices from `matrix` on."""

    def __init__(
        self, machine: Machine, spec: Attention, matrix: Dim, heads: int, query: Dim, first: Dim, count: Dim
    ) -> None:
        self.machine, self.spec, self.matrix, self.heads = machine, spec, matrix, heads
        self.query, self.first, self.count = query, first, define("count", count)
        self.k_start, self.v_start = (define("start", x.offset(matrix, first, 0)) for x in (spec.k, spec.v))
        self.scores = scratch("scores", heads * _KEYS_PER_CHUNK)

    def score(self, q: Buffer, k: Buffer, v: Buffer) -> None:
        spec, lanes = self.spec, self.machine.lanes
        starts = [define("start", spec.q.offset(self.matrix + h, self.query, 0)) for h in range(self.heads)]
        with serial(self.count) as key:
            _prefetch(v, self.v_start + key * spec.v.stride(-2), spec.v.shape[-1])
            _prefetch(k, self.k_start + (key + _KEYS_AHEAD) * spec.k.stride(-2), spec.k.shape[-1])
            dots = [Variable("dot", splat(_ZERO, lanes)) for _ in starts]
            with serial(spec.k.shape[-1] // lanes) as i:
                part = load(k, self.k_start + key * spec.k.stride(-2) + i * lanes, lanes)
                for dot, start in zip(dots, starts, strict=True):
                    dot.set(load(q, start + i * lanes, lanes) * part + dot.get())
            for head, dot in enumerate(dots):
                store(self.scores, head * _KEYS_PER_CHUNK + key, fold_lanes(dot.get(), lanes, tirx.Add))

    def soften(self, operands: list[Buffer], partial: _Partials, place: Dim, head_step: Dim) -> None:
        spec, scores, lanes = self.spec, self.scores, self.machine.lanes
        with serial(self.heads) as head:
            row, at = head * _KEYS_PER_CHUNK, place + head * head_step
            views = spec.score.operands
            starts = [define("start", x.offset(self.matrix + head, self.query, self.first)) for x in views]
            for key in elements(self.count, lanes):
                values = [x[i + key * w.stride(-1)] for x, i, w in zip(operands, starts, views, strict=True)]
                store(scores, row + key, without_library_calls(spec.score([scores[row + key]], values)))
            whole = define("whole", ceil_div(self.count, lanes) * lanes)
            with serial(whole - self.count) as spare:
                store(scores, row + self.count + spare, _LOWEST)
            largest = reduce_row(self.machine, scores, row, whole, tirx.Max, float("-inf"))
            # Where all is -inf, subtract 0 instead: the weights are then 0 and not NaN.
            shift = Variable("shift", tirx.Select(largest == _LOWEST, _ZERO, largest)).get()
            for key in elements(whole, lanes, whole=True):
                store(scores, row + key, exp_nonpositive(scores[row + key] - shift))
            store(partial.memory, at + partial.largest, largest)
            store(partial.memory, at + partial.total, reduce_row(self.machine, scores, row, whole))

    def mix(self, k: Buffer, v: Buffer, partial: _Partials, place: Dim, head_step: Dim) -> None:
        spec, lanes, vectors = self.spec, self.machine.lanes, self.spec.v.shape[-1] // self.machine.lanes
        room = max(self.machine.registers * 3 // 4 // self.heads, 1)
        at_once = max(n for n in range(1, room + 1) if vectors % n == 0)
        with serial(vectors // at_once) as sweep:
            columns = [(sweep * at_once + i) * lanes for i in range(at_once)]
            sums = [[Variable("sum", splat(_ZERO, lanes)) for _ in columns] for _ in range(self.heads)]
            with serial(self.count) as key:
                with when(sweep == 0):  # The next task's keys.
                    _prefetch(k, self.k_start + (self.count + key) * spec.k.stride(-2), spec.k.shape[-1])
                for head, row in enumerate(sums):
                    weight = splat(self.scores[head * _KEYS_PER_CHUNK + key], lanes)
                    for column, mixed in zip(columns, row, strict=True):
                        value = load(v, self.v_start + key * spec.v.stride(-2) + column, lanes)
                        mixed.set(weight * value + mixed.get())
            for head, row in enumerate(sums):
                for column, mixed in zip(columns, row, strict=True):
                    store(partial.memory, span(place + head * head_step + column, lanes), mixed.get())
