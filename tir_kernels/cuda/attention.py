"""Attention with an online softmax, so that no queries × keys tensor exists.

Eight neighbouring lanes form a team, which shares a query's scores and its row of the result. A block
keeps its queries in shared memory and passes the keys and values through it, a tile at a time. A tile that
the mask hides from every query is skipped. For a single query, the teams share out the keys instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import tvm
from tvm import tirx

from relaxkit.tir_kernels.cuda.access import Group, gather, is_aligned, write
from relaxkit.tir_kernels.cuda.builder import Kernel, either, store, when
from relaxkit.tir_kernels.cuda.threads import (
    ENOUGH_BLOCKS,
    LOWEST,
    QUAD,
    ZERO,
    Register,
    across_block,
    across_lanes,
    any_in_block,
    barrier,
    filled,
    first_that_suits,
    keep,
    lanes,
    launch,
    loop,
    registers,
    shared,
    split,
    unroll,
    wide,
)
from relaxkit.tir_kernels.dims import Dim, as_expr, ceil_div, least, product
from relaxkit.tir_kernels.script import Buffer, Expr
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
    matrices, queries = product(spec.q.shape[:-2]), spec.q.shape[-2]
    with Kernel() as kernel:
        tensors = [kernel.input(name, getattr(spec, name).base) for name in "qkv"]
        operands, out = kernel.operands(spec.score.operands), kernel.output("out", spec.out.base)
        # More queries for each team save loads, at the price of registers, shared memory and blocks.
        counts = sorted({min(4, WIDEST_HEAD // max(spec.q.shape[-1], spec.v.shape[-1])), 1}, reverse=True)

        def fills_the_gpu(count: int) -> Expr:
            return matrices * (queries // (count * _TEAMS)) >= ENOUGH_BLOCKS

        for decoding in either(queries <= _FEW_QUERIES):
            if decoding:
                with launch(matrices * queries, _TEAM * _DECODING_TEAMS) as (block, thread):
                    matrix, query = map(wide, split(block, [matrices, queries]))
                    _decode(_Head(spec, tensors, operands, out, matrix), query, thread)
                continue
            for count in first_that_suits(counts, fills_the_gpu):
                tiles = ceil_div(queries, count * _TEAMS)
                with launch(matrices * tiles, _THREADS) as (block, thread):
                    matrix, tile = map(wide, split(block, [matrices, tiles]))
                    # Under a causal mask the last queries take longest, so they start first.
                    first = (tiles - 1 - tile) * (count * _TEAMS)
                    _Tile(_Head(spec, tensors, operands, out, matrix), first, count, thread).attend()
    return kernel.module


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
    def __init__(
        self,
        spec: Attention,
        tensors: Sequence[Buffer],
        operands: Sequence[Buffer],
        out: Buffer,
        matrix: Expr,
    ) -> None:
        def start(view: View) -> Dim:
            return keep("start", view.offset(matrix, 0, 0), QUAD if is_aligned(view, QUAD) else 1)

        self.spec, self.operands, self.out = spec, operands, out
        self.queries, self.keys = spec.q.shape[-2], spec.k.shape[-2]
        views = spec.q, spec.k, spec.v
        self.q, self.k, self.v = (_Rows(t, view, start(view)) for t, view in zip(tensors, views, strict=True))
        self.out_start, self.starts = start(spec.out), [start(view) for view in spec.score.operands]
        # The widths, in whole turns of a team.
        self.depth, self.width = (ceil_div(v.shape[-1], _TEAM_SPAN) * _TEAM_SPAN for v in (spec.q, spec.v))

    def score(self, dot: Expr, query: Expr, key: Expr) -> Expr:
        row, column = least(wide(query), self.queries - 1), least(wide(key), self.keys - 1)
        places = zip(self.operands, self.spec.score.operands, self.starts, strict=True)
        values = [x[start + row * view.stride(-2) + column * view.stride(-1)] for x, view, start in places]
        return tirx.Select(key < self.keys, self.spec.score([dot], values), LOWEST)

    def write(self, query: Expr, column: Expr, mixed: Group, total: Expr) -> None:
        """Store a quad of the result, as far as it exists."""
        out, width = self.spec.out, self.spec.out.shape[-1]
        start = self.out_start + query * out.stride(-2) + column

        def value(i: Expr) -> Expr:
            return tirx.Select(
                as_expr(self.keys) > 0, self.spec.weighted_mean(total, mixed(i) / total, ZERO), ZERO
            )

        if is_aligned(out, QUAD):
            with when(tirx.all(query < self.queries, column < width)):
                write(self.out, start, QUAD, value)
        else:
            with unroll(QUAD) as i, when(tirx.all(query < self.queries, column + i < width)):
                store(self.out, start + i, value(i))


def _shift(largest: Expr) -> Expr:
    """While every score is -inf, subtract 0 instead: the weights are then 0 and not NaN."""
    return Register("shift", tirx.Select(largest == LOWEST, ZERO, largest)).get()


def _decode(head: _Head, query: Expr, thread: Expr) -> None:
    """Each team runs its own softmax over every 32nd key, straight from global memory; then they merge."""
    team, column, threads = thread // _TEAM, thread % _TEAM * QUAD, _TEAM * _DECODING_TEAMS

    def share(rows: _Rows, row: Expr, reach: int) -> Buffer:
        values = registers("share", reach // _TEAM)
        with unroll(reach // _TEAM_SPAN) as i:
            rows.fetch(row, i * _TEAM_SPAN + column, reach, values, i * QUAD)
        return values

    q, mixed = share(head.q, query, head.depth), filled("mixed", head.width // _TEAM)
    largest, total = Register("largest", LOWEST), Register("total", ZERO)
    with loop(ceil_div(head.keys, _DECODING_TEAMS)) as step:
        key, dot = step * _DECODING_TEAMS + team, Register("dot", ZERO)
        k, v = share(head.k, key, head.depth), share(head.v, key, head.width)
        with unroll(head.depth // _TEAM) as i:
            dot.set(q[i] * k[i] + dot.get())
        score = Register("score", head.score(across_lanes(dot.get(), tirx.Add, _TEAM), query, key)).get()
        shift = _shift(tirx.Max(largest.get(), score))
        decay, weight = (Register("factor", tirx.exp(x - shift)).get() for x in (largest.get(), score))
        largest.set(tirx.Max(largest.get(), score))
        total.set(total.get() * decay + weight)
        with when(key < head.keys), unroll(head.width // _TEAM) as i:
            store(mixed, i, mixed[i] * decay + weight * v[i])

    shift = _shift(across_block(largest.get(), tirx.Max, thread, threads))
    decay = Register("decay", tirx.exp(largest.get() - shift)).get()
    overall = across_block(tirx.Select(column == 0, total.get() * decay, ZERO), tirx.Add, thread, threads)
    parts = shared("parts", _DECODING_TEAMS * head.width)
    with unroll(head.width // _TEAM_SPAN) as i:
        write(parts, team * head.width + i * _TEAM_SPAN + column, QUAD, lambda j: mixed[i * QUAD + j] * decay)
    barrier()
    with when(thread * QUAD < head.width):
        merged = filled("merged", QUAD)
        with loop(_DECODING_TEAMS) as i:
            store(merged, lanes(0), merged[lanes(0)] + parts[lanes(i * head.width + thread * QUAD)])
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

    def load(self, memory: Buffer, first: Expr, thread: Expr) -> None:
        with unroll(self.count * self.width // (QUAD * _THREADS)) as turn:
            at, values = (turn * _THREADS + thread) * QUAD, registers("staged", QUAD)
            row, column = at // self.width, at % self.width
            store(values, lanes(0), tirx.Broadcast(ZERO, QUAD))
            with when(first + row < self.rows.view.shape[-2]):
                self.rows.fetch(first + row, column, self.width, values)
            store(memory, self.quad(row, column), values[lanes(0)])


class _Tile:
    """A block's queries, from `first` on. Each team has `count` of them; each lane, four keys of a tile."""

    def __init__(self, head: _Head, first: Expr, count: int, thread: Expr) -> None:
        self.head, self.first, self.count, self.thread = head, first, count, thread
        self.team, self.member = thread // _TEAM, thread % _TEAM
        self.q = _Staged(head.q, count * _TEAMS, head.depth, 0)
        self.k = _Staged(head.k, _KEYS, head.depth, self.q.end)
        self.v = _Staged(head.v, _KEYS, head.width, self.k.end)
        self.memory = shared("tiles", self.v.end + count * _TEAMS * _WEIGHTS_PITCH, dynamic=True)
        self.share = head.width // _TEAM
        self.mixed = filled("mixed", count * self.share)
        self.largest, self.total = filled("largest", count, LOWEST), filled("total", count)

    def _row(self, i: Expr) -> Expr:
        return i * _TEAMS + self.team

    def _key(self, j: Expr) -> Expr:
        return j * _TEAM + self.member

    def _weight(self, i: Expr, key: Expr) -> Expr:
        return self.v.end + self._row(i) * _WEIGHTS_PITCH + key

    def attend(self) -> None:
        head = self.head
        self.q.load(self.memory, self.first, self.thread)
        with loop(ceil_div(head.keys, _KEYS)) as step, when(self._is_needed(step * _KEYS)):
            self.k.load(self.memory, step * _KEYS, self.thread)
            self.v.load(self.memory, step * _KEYS, self.thread)
            barrier()
            self._soften(self._dots(), step * _KEYS)
            barrier()
            self._mix()
        with unroll(self.count) as i:
            total = across_lanes(self.total[i], tirx.Add, _TEAM)
            with unroll(self.share // QUAD) as quad:
                at, column = i * self.share + quad * QUAD, quad * _TEAM_SPAN + self.member * QUAD
                head.write(self.first + self._row(i), column, lambda j: self.mixed[at + j], total)

    def _is_needed(self, first_key: Expr) -> Expr:
        """Also waits until the last tile is read. A query that has seen no key needs even masked ones."""
        if not self.head.spec.maskable:
            barrier()
            return True
        needed = Register("needed", tirx.const(0, "int32"))
        with unroll(self.count) as i, unroll(_KEYS_PER_LANE) as j:
            score = self.head.score(ZERO, self.first + self._row(i), first_key + self._key(j))
            hidden = tirx.all(Register("score", score).get() <= HIDDEN, self.largest[i] > HIDDEN / 2)
            needed.set(tirx.Select(hidden, needed.get(), 1))
        return any_in_block(needed.get())

    def _dots(self) -> Buffer:
        dots = filled("dots", self.count * _KEYS_PER_LANE)
        with loop(ceil_div(self.head.spec.q.shape[-1], QUAD)) as step:
            q, k = registers("q", self.count * QUAD), registers("k", _KEYS_PER_LANE * QUAD)
            with unroll(self.count) as i:
                store(q, lanes(i * QUAD), self.memory[self.q.quad(self._row(i), step * QUAD)])
            with unroll(_KEYS_PER_LANE) as j:
                store(k, lanes(j * QUAD), self.memory[self.k.quad(self._key(j), step * QUAD)])
            with unroll(QUAD) as d, unroll(self.count) as i, unroll(_KEYS_PER_LANE) as j:
                at = i * _KEYS_PER_LANE + j
                store(dots, at, q[i * QUAD + d] * k[j * QUAD + d] + dots[at])
        return dots

    def _soften(self, dots: Buffer, first_key: Expr) -> None:
        """Turn a tile's products into weights, and rescale what earlier tiles have added."""
        with unroll(self.count) as i:
            top = Register("top", self.largest[i])
            with unroll(_KEYS_PER_LANE) as j:
                at = i * _KEYS_PER_LANE + j
                store(
                    dots, at, self.head.score(dots[at], self.first + self._row(i), first_key + self._key(j))
                )
                top.set(tirx.Max(top.get(), dots[at]))
            largest = across_lanes(top.get(), tirx.Max, _TEAM)
            shift = _shift(largest)
            decay = Register("decay", tirx.exp(self.largest[i] - shift)).get()
            store(self.largest, i, largest)
            store(self.total, i, self.total[i] * decay)
            with unroll(_KEYS_PER_LANE) as j:
                weight = Register("weight", tirx.exp(dots[i * _KEYS_PER_LANE + j] - shift)).get()
                store(self.total, i, self.total[i] + weight)
                store(self.memory, self._weight(i, self._key(j)), weight)
            with unroll(self.share) as j:
                store(self.mixed, i * self.share + j, self.mixed[i * self.share + j] * decay)

    def _mix(self) -> None:
        with loop(_KEYS // QUAD) as step:
            weights = registers("weights", self.count * QUAD)
            with unroll(self.count) as i:
                store(weights, lanes(i * QUAD), self.memory[lanes(self._weight(i, step * QUAD))])
            with unroll(QUAD) as key, unroll(self.share // QUAD) as quad:
                v, column = registers("v", QUAD), quad * _TEAM_SPAN + self.member * QUAD
                store(v, lanes(0), self.memory[self.v.quad(step * QUAD + key, column)])
                with unroll(self.count) as i, unroll(QUAD) as j:
                    at = i * self.share + quad * QUAD + j
                    store(self.mixed, at, weights[i * QUAD + key] * v[j] + self.mixed[at])
