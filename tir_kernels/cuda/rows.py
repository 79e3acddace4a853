"""Norms and softmax. A warp takes a short row and a block a long one; shuffles join their partial results.

A row that fits in registers is read from memory once.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import tvm
from tvm import tirx

from relaxkit.tir_kernels.cuda.access import Writer
from relaxkit.tir_kernels.cuda.builder import Kernel, serial, store, when
from relaxkit.tir_kernels.cuda.threads import (
    LOWEST,
    QUAD,
    WARP,
    ZERO,
    Register,
    across_block,
    across_lanes,
    first_that_suits,
    is_multiple,
    lanes,
    launch,
    narrow,
    registers,
    unroll,
    wide,
)
from relaxkit.tir_kernels.dims import Dim, Shape, as_expr, ceil_div, is_static, most, product
from relaxkit.tir_kernels.formula import NO_EPILOGUE, Epilogue
from relaxkit.tir_kernels.script import Buffer, Expr
from relaxkit.tir_kernels.vector_math import let

_ROWS_PER_BLOCK = 4


@dataclass(frozen=True)
class _Team:
    """The threads that share a row, and how many elements each can hold; 0 to read it at every pass."""

    threads: int
    held: int


_TEAMS = (_Team(WARP, 4), _Team(WARP, 32), _Team(256, 32), _Team(512, 0))


class _Row:
    """One thread's share of the sum of `sources`, in groups of `count` neighbours."""

    def __init__(
        self, team: _Team, sources: Sequence[Buffer], index: Expr, member: Expr, length: Dim, count: int
    ) -> None:
        self.team, self.sources, self.index, self.member = team, sources, index, member
        self.length, self.count = length, count
        self.turns = ceil_div(
            length if is_static(length) or not team.held else team.held * team.threads, team.threads * count
        )
        if team.held:
            self.values = registers("row", max(self.turns, 1) * count)
            for first, at in self._places():
                self._load(first, at)

    def _places(self) -> Iterator[tuple[Expr, Expr]]:
        with (unroll if self.team.held else serial)(self.turns) as turn:
            first = (turn * self.team.threads + self.member) * self.count
            with when(first < (narrow(self.length) if self.team.held else self.length)):
                yield first, turn * self.count if self.team.held else 0

    def _load(self, first: Expr, at: Expr) -> None:
        head, *rest = (x[lanes(self.index * self.length + first, self.count)] for x in self.sources)
        store(self.values, lanes(at, self.count), sum(rest, head))

    def groups(self) -> Iterator[tuple[Expr, Expr]]:
        """A loop over the share: each group's first column, and where in `values` it is."""
        for first, at in self._places():
            if not self.team.held:
                self.values = registers("group", self.count)
                self._load(first, at)
            yield first, at

    def apply(self, change: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
        """Change the row if it is held. Returns what later passes must still apply."""
        if not self.team.held:
            return change
        for _, at in self.groups():
            with unroll(self.count) as i:
                store(self.values, at + i, change(self.values[at + i]))
        return lambda x: x

    def reduce(
        self, combine: Callable[[Expr, Expr], Expr], initial: Expr, term: Callable[[Expr], Expr]
    ) -> Expr:
        partial = Register("partial", initial)
        for _, at in self.groups():
            with unroll(self.count) as i:
                partial.set(combine(partial.get(), term(self.values[at + i])))
        if self.team.threads == WARP:
            return across_lanes(partial.get(), combine)
        return across_block(partial.get(), combine, self.member, self.team.threads)

    def write(self, writer: Writer, result: Callable[[Expr], Expr]) -> None:
        """The writer's rows may be shorter than this one."""
        columns = most(writer.columns, 1)
        for first, at in self.groups():
            row, column = self.index, wide(first)
            if writer.columns is not self.length:
                row, column = row * (self.length // columns) + column // columns, column % columns
            writer(row, column, self.count, [lambda i, at=at: result(self.values[at + i])])


def _each_row(sources: Sequence[Buffer], shape: Shape, axes: int) -> Iterator[_Row]:
    rows, length = product(shape[:-axes]), product(shape[-axes:]) if axes > 1 else shape[-1]
    count = QUAD if is_multiple(shape[-1], QUAD) else 1
    for team in first_that_suits(_TEAMS, lambda team: length <= team.threads * team.held):
        together = _ROWS_PER_BLOCK if team.threads == WARP else 1
        with launch(ceil_div(rows, together), together * team.threads) as (block, thread):
            index = wide(block) * together + thread // team.threads
            with when(together == 1 or index < rows):
                yield _Row(team, sources, index, thread % team.threads, length, count)


def norm(
    shape: Shape,
    axes: int,
    epsilon: float,
    centre: bool,
    addends: int,
    keep_sum: bool,
    out_shape: Shape,
    epilogue: Epilogue,
) -> tvm.IRModule:
    """main(*addends, *operands, [sum,] out): LayerNorm if `centre`, else RMSNorm, over the last `axes` axes.

    The variance is taken around the mean, so a large mean does not cancel it.
    """
    with Kernel() as kernel:
        sources, operands = (
            [kernel.input(f"x{i}", shape) for i in range(addends)],
            kernel.operands(epilogue.operands),
        )
        total = Writer(NO_EPILOGUE, [], kernel.output("sum", shape), shape[-1]) if keep_sum else None
        writer = Writer(epilogue, operands, kernel.output("out", out_shape), shape[-1])
        for row in _each_row(sources, shape, axes):
            if total:
                row.write(total, lambda x: x)
            _normalize(row, writer, epsilon, centre)
    return kernel.module


def _normalize(row: _Row, writer: Writer, epsilon: float, centre: bool) -> None:
    length = as_expr(row.length).astype("float32")
    mean = Register("mean", row.reduce(tirx.Add, ZERO, lambda x: x) / length).get() if centre else ZERO
    squares = row.reduce(tirx.Add, ZERO, lambda x: let(x - mean, lambda d: d * d))
    scale = Register("scale", 1.0 / tirx.sqrt(squares / length + epsilon)).get()
    row.write(writer, lambda x: (x - mean) * scale)


def softmax(shape: Shape) -> tvm.IRModule:
    """main(x, out): softmax along the last axis."""
    with Kernel() as kernel:
        source = kernel.input("x", shape)
        writer = Writer(NO_EPILOGUE, [], kernel.output("out", shape), shape[-1])
        for row in _each_row([source], shape, 1):
            _soften(row, writer)
    return kernel.module


def _soften(row: _Row, writer: Writer) -> None:
    largest = row.reduce(tirx.Max, LOWEST, lambda x: x)
    weight = row.apply(lambda x: tirx.exp(x - largest))
    scale = Register("scale", 1.0 / row.reduce(tirx.Add, ZERO, weight)).get()
    row.write(writer, lambda x: weight(x) * scale)
