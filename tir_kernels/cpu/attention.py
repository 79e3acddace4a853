"""Tiled attention with an online softmax.

A task takes one tile's width of queries, one in each lane, and walks the keys in blocks. It computes
scoresᵀ = k @ qᵀ and outᵀ += vᵀ @ weightsᵀ: k and v are then read in place, by stride, and the softmax
needs no sum across lanes. Keys at the end of a block that the mask hides from every query are skipped.
"""

import tvm
from tvm import tirx
from tvm.tirx.script import builder as T

from relaxkit.tir_kernels.cpu.arithmetic import Arithmetic, BFloat16
from relaxkit.tir_kernels.cpu.attention_products import (
    KEYS_PER_BLOCK,
    PairedProducts,
    Products,
    matrix_of_turn,
    paired,
    query_tile,
    suits_bfloat16,
)
from relaxkit.tir_kernels.cpu.attention_rows import attend_by_rows, suits_rows
from relaxkit.tir_kernels.cpu.loops import elements, fold_lanes, load, splat, tasks
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.micro import RowSplit
from relaxkit.tir_kernels.cpu.transpose import copy_transposed
from relaxkit.tir_kernels.dims import Dim, as_expr, ceil_div, least, product, unravel
from relaxkit.tir_kernels.script import (
    Buffer,
    Expr,
    Kernel,
    Variable,
    define,
    either,
    scratch,
    serial,
    span,
    store,
    vectorized,
    when,
)
from relaxkit.tir_kernels.specs import HIDDEN, Attention
from relaxkit.tir_kernels.vector_math import exp_nonpositive, without_library_calls

_ZERO, _LOWEST = tirx.const(0, "float32"), tirx.const(float("-inf"), "float32")


def attention(machine: Machine, spec: Attention, bfloat16: bool = False) -> tvm.IRModule:
    """main(q, k, v, *operands, out). `bfloat16` allows the tiled products that precision."""
    *batch, queries, depth = spec.q.shape
    with Kernel() as kernel:
        q, k, v = (
            kernel.input(name, view.base) for name, view in zip("qkv", (spec.q, spec.k, spec.v), strict=True)
        )
        operands = kernel.operands(spec.score.operands)
        out = kernel.output("out", spec.out.base)
        for few_queries in either(suits_rows(machine, spec)):
            if few_queries:
                attend_by_rows(machine, spec, q, k, v, operands, out)
                continue
            math = BFloat16(machine) if bfloat16 and suits_bfloat16(machine, spec) else Arithmetic(machine)
            keys, values = paired(math, spec, k, v) if isinstance(math, BFloat16) else (k, v)
            width = query_tile(math).width
            extents = [product(batch), ceil_div(queries, width)]
            work = product([*batch, queries, spec.k.shape[-2] + 1, depth]) // 4 + 1
            for task in tasks(product(extents), work):
                turn, block = unravel(task, extents)
                matrix, first = define("matrix", matrix_of_turn(spec, turn)), define("first", block * width)
                _QueryBlock(math, spec, operands, matrix, first).attend(q, keys, values, out)
    return kernel.module


class _QueryBlock:
    """One task. Its scratch buffers have one column for each query."""

    def __init__(
        self, math: Arithmetic, spec: Attention, operands: list[Buffer], matrix: Dim, first: Dim
    ) -> None:
        self.spec, self.operands, self.matrix, self.first = spec, operands, matrix, first
        self.machine = machine = math.machine
        self.math = math
        self.lanes, self.width = machine.lanes, query_tile(math).width
        self.count = define("count", least(self.width, spec.q.shape[-2] - first))
        self.vectors = define("vectors", ceil_div(self.count, self.lanes))
        self.scores = scratch("scores", KEYS_PER_BLOCK * self.width)
        self.mixed = scratch("mixed", spec.v.shape[-1] * self.width)
        self.largest, self.total = scratch("largest", self.width), scratch("total", self.width)
        self.staged = [
            scratch("staged", self.width * (KEYS_PER_BLOCK if view.varies_along(-1) else 1), view.dtype)
            if view.varies_along(-2)
            else None
            for view in spec.score.operands
        ]

    def attend(self, q: Buffer, k: Buffer, v: Buffer, out: Buffer) -> None:
        spec, depth, keys = self.spec, self.spec.q.shape[-1], self.spec.k.shape[-2]
        queries = scratch("queries", depth * self.width)
        with when(self.count % as_expr(self.lanes) != 0), serial(depth) as row:
            store(queries, self._vector(row, self.vectors - 1), splat(_ZERO, self.lanes))
        start = spec.q.offset(self.matrix, self.first, 0)
        copy_transposed(self.machine, q, start, spec.q.stride(-2), queries, 0, self.width, self.count, depth)
        self._stage(0, 1, along_keys=False)
        kind = PairedProducts if isinstance(self.math, BFloat16) else Products
        products = kind(self.math, spec, self.matrix, self.vectors, queries)

        step = self.math.per_step
        blocks = RowSplit(ceil_div(keys, step), KEYS_PER_BLOCK // step)
        skipped, again = Variable("skipped", 0), Variable("again", 1)
        # Where a query's keys are all masked they all count, so the first attempt was wrong to skip any.
        with serial(2 if spec.maskable else 1) as attempt, when(again.get() != 0):
            self._clear()
            with serial(blocks.count) as block:
                key = define("key", blocks.start(block) * step)
                count = Variable("keys", least(blocks.height(block) * step, keys - key))
                self._stage(key, count.get(), along_keys=True)
                if spec.maskable:
                    with when(attempt == 0):
                        self._drop_hidden(key, count, skipped)
                with when(count.get() > 0):
                    products.score(k, key, count.get(), self.scores)
                    self._softmax(key, count.get())
                    products.mix(v, key, count.get(), self.scores, self.mixed)
            again.set(0)
            with (
                when(skipped.get() != 0),
                serial(self.count) as query,
                when(self.largest[query] < HIDDEN / 2),
            ):
                again.set(1)
        self._write(out)

    def _vector(self, row: Dim, vector: Dim) -> Expr:
        return span(row * self.width + vector * self.lanes, self.lanes)

    def _clear(self) -> None:
        for i in elements(self.spec.v.shape[-1] * self.width, self.lanes):
            store(self.mixed, i, _ZERO)
        for i in elements(self.width, self.lanes):
            store(self.largest, i, _LOWEST)
            store(self.total, i, _ZERO)

    def _stage(self, key: Dim, count: Dim, along_keys: bool) -> None:
        """Copy the operands that differ between queries into columns; spare lanes repeat the last query."""
        for view, source, staged in zip(self.spec.score.operands, self.operands, self.staged, strict=True):
            if staged is None or view.varies_along(-1) != along_keys:
                continue
            start, copied = define("start", view.offset(self.matrix, self.first, key)), 0
            if along_keys and view.dtype == "float32" and view.is_dense_along(-1):
                copy_transposed(
                    self.machine, source, start, view.stride(-2), staged, 0, self.width, self.count, count
                )
                copied = self.count
            with serial(self.vectors * self.lanes - copied) as i, serial(count) as j:
                at = start + least(copied + i, self.count - 1) * view.stride(-2) + j * view.stride(-1)
                store(staged, j * self.width + copied + i, source[at])

    def _starts(self, key: Dim) -> list[Dim]:
        return [define("start", view.offset(self.matrix, 0, key)) for view in self.spec.score.operands]

    def _score(self, value: Expr, starts: list[Dim], j: Dim, query: Dim) -> Expr:
        operands = [
            source[start + j * view.stride(-1)]
            if staged is None
            else staged[(j * self.width if view.varies_along(-1) else 0) + query]
            for view, source, staged, start in zip(
                self.spec.score.operands, self.operands, self.staged, starts, strict=True
            )
        ]
        return without_library_calls(self.spec.score([value], operands))

    def _drop_hidden(self, key: Dim, count: Variable, skipped: Variable) -> None:
        searching, starts, probe = Variable("searching", 1), self._starts(key), scratch("probe", self.lanes)
        with T.While(tirx.all(searching.get() != 0, count.get() > 0)):
            visible = Variable("visible", splat(_ZERO, self.lanes))
            with serial(self.vectors) as vector:
                with vectorized(self.lanes) as lane:
                    store(
                        probe, lane, self._score(_ZERO, starts, count.get() - 1, vector * self.lanes + lane)
                    )
                hides = load(probe, 0, self.lanes) <= HIDDEN
                visible.set(tirx.Select(hides, visible.get(), splat(_ZERO + 1, self.lanes)))
            for hidden in either(fold_lanes(visible.get(), self.lanes, tirx.Add) == 0):
                if hidden:
                    count.set(count.get() - 1)
                    skipped.set(1)
                else:
                    searching.set(0)

    def _softmax(self, key: Dim, count: Dim) -> None:
        """Turn a block's products into weights, and rescale what earlier blocks have added."""
        lanes, scores, starts = self.lanes, self.scores, self._starts(key)
        with serial(self.vectors) as vector:
            column = vector * lanes
            top = Variable("top", load(self.largest, column, lanes))
            with serial(count) as j:
                with vectorized(lanes) as lane:
                    at = j * self.width + column + lane
                    store(scores, at, self._score(scores[at], starts, j, column + lane))
                top.set(tirx.Max(top.get(), scores[self._vector(j, vector)]))
            # While all is -inf, subtract 0 instead: the weights are then 0 and not NaN.
            shift = Variable(
                "shift", tirx.Select(top.get() == splat(_LOWEST, lanes), splat(_ZERO, lanes), top.get())
            )
            decay = Variable("decay", splat(_ZERO, lanes))
            with vectorized(lanes) as lane:
                decay.set_lane(lane, exp_nonpositive(self.largest[column + lane] - shift.lane(lane)))
            total = Variable("sum", load(self.total, column, lanes) * decay.get())
            with serial(count) as j:
                with vectorized(lanes) as lane:
                    at = j * self.width + column + lane
                    store(scores, at, exp_nonpositive(scores[at] - shift.lane(lane)))
                total.set(total.get() + scores[self._vector(j, vector)])
            store(self.largest, self._vector(0, vector), top.get())
            store(self.total, self._vector(0, vector), total.get())
            with when(key > as_expr(0)), serial(self.spec.v.shape[-1]) as row:
                store(
                    self.mixed, self._vector(row, vector), self.mixed[self._vector(row, vector)] * decay.get()
                )

    def _write(self, out: Buffer) -> None:
        spec, rows, zero = self.spec, self.spec.v.shape[-1], splat(_ZERO, self.lanes)
        with when(as_expr(spec.k.shape[-2]) > 0), serial(self.vectors) as vector:
            total = Variable("total", self.total[self._vector(0, vector)]).get()
            scale = Variable("scale", 1.0 / total).get()
            with serial(rows) as row:
                value = spec.weighted_mean(total, self.mixed[self._vector(row, vector)] * scale, zero)
                store(self.mixed, self._vector(row, vector), value)
        start = spec.out.offset(self.matrix, self.first, 0)
        copy_transposed(
            self.machine, self.mixed, 0, self.width, out, start, spec.out.stride(-2), rows, self.count
        )
