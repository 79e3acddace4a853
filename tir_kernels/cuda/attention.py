"""Attention with an online softmax, so that no queries × keys tensor exists.

Eight neighbouring lanes form a team, which shares a query's scores and its row of the result. A block
keeps its queries in shared memory and passes the keys and values through it, a tile at a time. A tile that
the mask hides from every query is skipped. For a single query, the teams share out the keys instead.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import tvm
from tvm import tirx

from relaxkit.tir_kernels.cuda.access import Group, gather, is_aligned, write
from relaxkit.tir_kernels.cuda.threads import (
    ENOUGH_BLOCKS,
    LOWEST,
    QUAD,
    ZERO,
    T,
    across_block,
    across_lanes,
    any_in_block,
    barrier,
    filled,
    first_that_suits,
    keep,
    lanes,
    launch,
    narrow,
    split,
    wide,
)
from relaxkit.tir_kernels.dims import Dim, as_expr, ceil_div, least, product
from relaxkit.tir_kernels.script import Buffer, Expr, Operands, as_module, flat, name_buffers
from relaxkit.tir_kernels.specs import HIDDEN, Attention
from relaxkit.tir_kernels.view import View

# The tiles of a wider head would not fit in the 99 KiB that every GPU allows a block.
WIDEST_HEAD = 256

_TEAM = 8
_TEAM_SPAN = _TEAM * QUAD
_TEAMS = 16
_THREADS = _TEAM * _TEAMS
_KEYS_PER_LANE = 4
_KEYS = _TEAM * _KEYS_PER_LANE
# A warp's four teams then store their weights to different banks.
_WEIGHTS_PITCH = _KEYS + _TEAM
_FEW_QUERIES = 2
_DECODING_TEAMS = 32


def attention(spec: Attention) -> tvm.IRModule:
    """main(q, k, v, *operands, out), for heads of a fixed width up to WIDEST_HEAD."""
    matrices, queries, score = product(spec.q.shape[:-2]), spec.q.shape[-2], Operands(spec.score.operands)
    # More queries for each team save loads, at the price of registers, shared memory and blocks.
    counts = sorted({min(4, WIDEST_HEAD // max(spec.q.shape[-1], spec.v.shape[-1])), 1}, reverse=True)

    def fills_the_gpu(count: int) -> Expr:
        return matrices * (queries // (count * _TEAMS)) >= ENOUGH_BLOCKS

    @T.inline
    def by_tiles(tensors: list[Buffer], count: int) -> None:
        tiles = T.meta_var(ceil_div(queries, count * _TEAMS))
        with launch(matrices * tiles, _THREADS) as (block, thread):
            matrix, tile = T.meta_var([wide(i) for i in split(block, [matrices, tiles])])
            # Under a causal mask the last queries take longest, so they start first.
            _Tile(
                _Head(spec, tensors, score, matrix), (tiles - 1 - tile) * (count * _TEAMS), count, thread
            ).attend()

    @T.prim_func(s_tir=True)
    def main(
        q: T.Buffer(spec.q.base),
        k: T.Buffer(spec.k.base),
        v: T.Buffer(spec.v.base),
        out: T.Buffer(spec.out.base),
    ) -> None:
        tensors = T.meta_var([flat(q), flat(k), flat(v), flat(out)])
        if queries <= _FEW_QUERIES:
            with launch(matrices * queries, _TEAM * _DECODING_TEAMS) as (block, thread):
                matrix, query = T.meta_var([wide(i) for i in split(block, [matrices, queries])])
                _decode(_Head(spec, tensors, score, matrix), query, thread)
        else:
            first_that_suits(counts, fills_the_gpu, functools.partial(by_tiles, tensors))

    return as_module(main, score)


@dataclass(frozen=True, eq=False)
class _Rows:
    """One head of q, k or v. A row past the last repeats the last; a column past the last is zero."""

    buffer: Buffer
    view: View
    start: Dim

    def fetch(self, row: Expr, column: Expr, reach: int, into: Buffer, at: Dim = 0) -> None:
        """Load a quad; `column` is below `reach`."""
        view, width = self.view, self.view.shape[-1]
        start = self.start + least(wide(row), view.shape[-2] - 1) * view.stride(-2)

        def place(i: Dim) -> tuple[Dim, Dim]:
            return start + wide(column + i) * view.stride(-1), reach <= width or column + i < width

        gather(into, at, QUAD, is_aligned(view, QUAD), self.buffer, place)


class _Head:
    def __init__(self, spec: Attention, tensors: Sequence[Buffer], operands: Operands, matrix: Expr) -> None:
        def start(view: View) -> Dim:
            return keep("start", view.offset(matrix, 0, 0), QUAD if is_aligned(view, QUAD) else 1)

        self.spec, self.operands, self.out = spec, operands, tensors[3]
        self.queries, self.keys = spec.q.shape[-2], spec.k.shape[-2]
        views = spec.q, spec.k, spec.v
        self.q, self.k, self.v = (
            _Rows(t, view, start(view)) for t, view in zip(tensors, views, strict=False)
        )
        self.out_start, self.starts = start(spec.out), [start(view) for view in operands.views]
        # The widths, in whole turns of a team.
        self.depth, self.width = (ceil_div(v.shape[-1], _TEAM_SPAN) * _TEAM_SPAN for v in (spec.q, spec.v))

    def score(self, dot: Expr, query: Expr, key: Expr) -> Expr:
        row, column = least(wide(query), self.queries - 1), least(wide(key), self.keys - 1)
        starts = [
            start + row * view.stride(-2)
            for start, view in zip(self.starts, self.operands.views, strict=True)
        ]
        return tirx.Select(
            key < self.keys, self.spec.score([dot], self.operands.along_row(starts, column)), LOWEST
        )

    def _mean(self, mixed: Expr, total: Expr) -> Expr:
        return tirx.Select(as_expr(self.keys) > 0, self.spec.weighted_mean(total, mixed / total, ZERO), ZERO)

    @T.inline
    def write(self, query: Expr, column: Expr, mixed: Group, total: Expr) -> None:
        """Store a quad of the result, as far as it exists."""
        out, width = T.meta_var((self.spec.out, self.spec.out.shape[-1]))
        start = T.meta_var(self.out_start + query * out.stride(-2) + column)
        if is_aligned(out, QUAD):
            if query < self.queries and column < width:
                write(self.out, start, QUAD, lambda i: self._mean(mixed(i), total))
        else:
            for i in T.unroll(QUAD):
                if query < self.queries and column + i < width:
                    self.out[start + i] = self._mean(mixed(i), total)


def _shift(largest: Expr) -> Expr:
    """While every score is -inf, subtract 0 instead: the weights are then 0 and not NaN."""
    return tirx.Select(largest == LOWEST, ZERO, largest)


@T.inline
def _fetch_share(rows: _Rows, row: Expr, column: Expr, reach: int, values: Buffer) -> None:
    for i in T.unroll(reach // _TEAM_SPAN):
        rows.fetch(row, i * _TEAM_SPAN + column, reach, values, i * QUAD)


@T.inline
def _decode(head: _Head, query: Expr, thread: Expr) -> None:
    """Each team runs its own softmax over every 32nd key, straight from global memory; then they merge."""
    team, column, threads = T.meta_var((thread // _TEAM, thread % _TEAM * QUAD, _TEAM * _DECODING_TEAMS))
    q, mixed = T.alloc_local((head.depth // _TEAM,)), filled((head.width // _TEAM,))
    _fetch_share(head.q, query, column, head.depth, q)
    largest, total = LOWEST, ZERO
    for step in T.serial(narrow(ceil_div(head.keys, _DECODING_TEAMS))):
        key = T.meta_var(step * _DECODING_TEAMS + team)
        k, v, dot = T.alloc_local((head.depth // _TEAM,)), T.alloc_local((head.width // _TEAM,)), ZERO
        _fetch_share(head.k, key, column, head.depth, k)
        _fetch_share(head.v, key, column, head.width, v)
        for i in T.unroll(head.depth // _TEAM):
            dot += q[i] * k[i]
        score = head.score(across_lanes(dot, T.Add, _TEAM), query, key)
        shift = _shift(T.Max(largest, score))
        decay, weight = T.exp(largest - shift), T.exp(score - shift)
        largest = T.Max(largest, score)
        total = total * decay + weight
        if wide(key) < head.keys:
            for i in T.unroll(head.width // _TEAM):
                mixed[i] = mixed[i] * decay + weight * v[i]

    share = T.exp(largest - _shift(across_block(largest, T.Max, thread, threads)))
    overall = across_block(T.Select(column == 0, total * share, ZERO), T.Add, thread, threads)
    parts = T.alloc_buffer((_DECODING_TEAMS * head.width,), scope="shared")
    for i in T.unroll(head.width // _TEAM_SPAN):
        write(parts, team * head.width + i * _TEAM_SPAN + column, QUAD, lambda j: mixed[i * QUAD + j] * share)
    barrier()
    if thread * QUAD < head.width:
        merged = filled((QUAD,))
        for i in T.serial(_DECODING_TEAMS):
            merged[lanes(0)] += parts[lanes(i * head.width + thread * QUAD)]
        head.write(query, thread * QUAD, lambda j: merged[j], overall)


class _Staged:
    """Rows of a head in shared memory, from `base` on."""

    def __init__(self, rows: _Rows, count: int, width: int, base: int) -> None:
        self.rows, self.count, self.width, self.base = rows, count, width, base
        # An odd number of quads, so that a team can read one column of eight rows at once.
        self.pitch = width + QUAD
        self.end = base + count * self.pitch

    def quad(self, row: Expr, column: Expr) -> Expr:
        return lanes(self.base + row * self.pitch + column)

    @T.inline
    def load(self, memory: Buffer, first: Expr, thread: Expr) -> None:
        for turn in T.unroll(self.count * self.width // (QUAD * _THREADS)):
            at, values = T.meta_var(((turn * _THREADS + thread) * QUAD, T.alloc_local((QUAD,))))
            values[lanes(0)] = T.Broadcast(ZERO, QUAD)
            if wide(first + at // self.width) < self.rows.view.shape[-2]:
                self.rows.fetch(first + at // self.width, at % self.width, self.width, values)
            memory[self.quad(at // self.width, at % self.width)] = values[lanes(0)]


class _Tile:
    """A block's queries, from `first` on. Each team has `count` of them; each lane, four keys of a tile."""

    def __init__(self, head: _Head, first: Expr, count: int, thread: Expr) -> None:
        self.head, self.first, self.count, self.thread = head, first, count, thread
        self.team, self.member = thread // _TEAM, thread % _TEAM
        self.q = _Staged(head.q, count * _TEAMS, head.depth, 0)
        self.k = _Staged(head.k, _KEYS, head.depth, self.q.end)
        self.v = _Staged(head.v, _KEYS, head.width, self.k.end)
        # More than 48 KiB must be dynamic.
        self.memory = T.alloc_buffer((self.v.end + count * _TEAMS * _WEIGHTS_PITCH,), scope="shared.dyn")
        self.share = head.width // _TEAM
        self.mixed = filled((count, self.share))
        self.largest, self.total = filled((count,), LOWEST), filled((count,))
        name_buffers(self)

    def _row(self, i: Expr) -> Expr:
        return i * _TEAMS + self.team

    def _key(self, j: Expr) -> Expr:
        return j * _TEAM + self.member

    def _weight(self, i: Expr, key: Expr) -> Expr:
        return self.v.end + self._row(i) * _WEIGHTS_PITCH + key

    @T.inline
    def attend(self) -> None:
        head = T.meta_var(self.head)
        self.q.load(self.memory, self.first, self.thread)
        for step in T.serial(narrow(ceil_div(head.keys, _KEYS))):
            # A query that has seen no key needs even masked ones.
            needed = T.int32(0)
            if head.spec.maskable:
                for i in T.unroll(self.count):
                    for j in T.unroll(_KEYS_PER_LANE):
                        score = head.score(ZERO, self.first + self._row(i), step * _KEYS + self._key(j))
                        needed = T.Select(score <= HIDDEN and self.largest[i] > HIDDEN / 2, needed, 1)
            else:
                barrier()  # Until the last tile is read; the vote waits likewise.
            if not head.spec.maskable or any_in_block(needed):
                self.k.load(self.memory, step * _KEYS, self.thread)
                self.v.load(self.memory, step * _KEYS, self.thread)
                barrier()
                dots = filled((self.count, _KEYS_PER_LANE))
                self._multiply(dots)
                self._soften(dots, step * _KEYS)
                barrier()
                self._mix()
        for i in T.unroll(self.count):
            total = across_lanes(self.total[i], T.Add, _TEAM)
            for quad in T.unroll(self.share // QUAD):
                column = T.meta_var(quad * _TEAM_SPAN + self.member * QUAD)
                head.write(self.first + self._row(i), column, lambda j: self.mixed[i, quad * QUAD + j], total)

    @T.inline
    def _multiply(self, dots: Buffer) -> None:
        for step in T.serial(ceil_div(self.head.spec.q.shape[-1], QUAD)):
            q, k = T.alloc_local((self.count, QUAD)), T.alloc_local((_KEYS_PER_LANE, QUAD))
            for i in T.unroll(self.count):
                q[i, lanes(0)] = self.memory[self.q.quad(self._row(i), step * QUAD)]
            for j in T.unroll(_KEYS_PER_LANE):
                k[j, lanes(0)] = self.memory[self.k.quad(self._key(j), step * QUAD)]
            for d in T.unroll(QUAD):
                for i in T.unroll(self.count):
                    for j in T.unroll(_KEYS_PER_LANE):
                        dots[i, j] += q[i, d] * k[j, d]

    @T.inline
    def _soften(self, dots: Buffer, first_key: Expr) -> None:
        """Turn a tile's products into weights, and rescale what earlier tiles have added."""
        for i in T.unroll(self.count):
            top = self.largest[i]
            for j in T.unroll(_KEYS_PER_LANE):
                dots[i, j] = self.head.score(dots[i, j], self.first + self._row(i), first_key + self._key(j))
                top = T.Max(top, dots[i, j])
            largest = across_lanes(top, T.Max, _TEAM)
            shift = _shift(largest)
            decay = T.exp(self.largest[i] - shift)
            self.largest[i] = largest
            self.total[i] *= decay
            for j in T.unroll(_KEYS_PER_LANE):
                weight = T.exp(dots[i, j] - shift)
                self.total[i] += weight
                self.memory[self._weight(i, self._key(j))] = weight
            for j in T.unroll(self.share):
                self.mixed[i, j] *= decay

    @T.inline
    def _mix(self) -> None:
        for step in T.serial(_KEYS // QUAD):
            weights, v = T.alloc_local((self.count, QUAD)), T.alloc_local((QUAD,))
            for i in T.unroll(self.count):
                weights[i, lanes(0)] = self.memory[lanes(self._weight(i, step * QUAD))]
            for key in T.unroll(QUAD):
                for quad in T.unroll(self.share // QUAD):
                    v[lanes(0)] = self.memory[
                        self.v.quad(step * QUAD + key, quad * _TEAM_SPAN + self.member * QUAD)
                    ]
                    for i in T.unroll(self.count):
                        for j in T.unroll(QUAD):
                            self.mixed[i, quad * QUAD + j] += weights[i, key] * v[j]
