"""The loop that every tiled product shares, and the product of a few rows, which needs no tiles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from relaxkit.tir_kernels.cuda.access import Group, Writer
from relaxkit.tir_kernels.cuda.builder import store, when
from relaxkit.tir_kernels.cuda.operands import Operand
from relaxkit.tir_kernels.cuda.threads import (
    QUAD,
    WARP,
    across_lanes,
    barrier,
    filled,
    launch,
    loop,
    narrow,
    registers,
    split,
    unroll,
    wide,
)
from relaxkit.tir_kernels.dims import Dim, ceil_div, is_static, least, product
from relaxkit.tir_kernels.script import Expr

# Blocks go down this many tiles before they move right, so that those in flight share L2.
_BAND = 8
_WARPS_PER_BLOCK = 4
# Loads that each lane of `multiply_rows` has in flight.
_LOADS_AHEAD = 4


@dataclass(frozen=True, eq=False)
class Problem:
    """`batches` products of (rows, depth) and (depth, columns).

    With two `parts`, neighbouring columns belong to two matrices, and make one result together.
    If `side_by_side`, the batches' results lie next to each other in the output; else one below the other.
    """

    left: Operand
    right: Operand
    batches: Dim
    rows: Dim
    columns: Dim
    depth: Dim
    writer: Writer
    parts: int = 1
    side_by_side: bool = False

    def blocks(self, rows: int, columns: int) -> Dim:
        return product([self.batches, ceil_div(self.rows, rows), ceil_div(self.columns, columns)])

    def locate(self, block: Expr, rows: int, columns: int) -> tuple[Dim, Dim, Dim]:
        """The batch, first row and first column of a block's tile."""
        down, across = ceil_div(self.rows, rows), ceil_div(self.columns, columns)
        batch, tile = split(block, [self.batches, down * across])
        band, within = split(tile, [ceil_div(down, _BAND), _BAND * across])
        column, row = split(within, [across, least(narrow(down) - band * _BAND, _BAND)])
        return batch, wide(band * _BAND + row) * rows, wide(column) * columns

    def finish(self, batch: Dim, row: Dim, column: Dim, sums: Group, count: int = QUAD) -> None:
        """Store the results of `count` neighbouring sums, as far as they lie inside the product."""
        parts, width = self.parts, self.columns // self.parts
        results = [lambda lane, part=part: sums(lane * parts + part) for part in range(parts)]
        with when(row < self.rows):
            if self.side_by_side:
                self.writer(row, wide(batch) * width + column, count, results, wide(batch + 1) * width)
            else:
                self.writer(wide(batch) * self.rows + row, column // parts, count // parts, results)


class Stager:
    """One thread's share in copying an operand's tile of `lines` by `depth` to shared memory.

    `place(chunk)` gives the line and the depth at which a group of neighbours starts.
    """

    def __init__(
        self,
        operand: Operand,
        batch: Dim,
        first: Dim,
        size: tuple[int, int],
        thread: Expr,
        threads: int,
        place: Callable[[Expr], tuple[Expr, Expr]],
    ) -> None:
        lines, self.depth = size
        self.operand = operand
        count = lines * self.depth // (operand.group * threads)
        self.values = registers("staged", count * operand.group, operand.dtype)
        # Each group's line, its depth, and where in `values` it arrives.
        self.groups = [(*place(i * threads + thread), i * operand.group) for i in range(count)]
        self._fetches = [operand.line(batch, first + line, self.depth) for line, _, _ in self.groups]

    def fetch(self, step: Dim) -> None:
        for fetch, (_, k, at) in zip(self._fetches, self.groups, strict=True):
            fetch(step * self.depth + k, self.values, at)


def double_buffered(
    steps: Dim, stagers: Sequence[Stager], deposit: Callable[[Dim], None], compute: Callable[[Dim], None]
) -> None:
    """While one half of shared memory is multiplied, the next tiles are on their way to the other half.

    `deposit` and `compute` are told which half. One barrier serves each step.
    """
    steps = narrow(steps)
    with when(steps > 0):
        for stager in stagers:
            stager.fetch(0)
        deposit(0)
    barrier()
    with loop(steps) as step:
        with when(step + 1 < steps):
            for stager in stagers:
                stager.fetch(step + 1)
        compute(step % 2)
        with when(step + 1 < steps):
            deposit(1 - step % 2)
        barrier()


def multiply_rows(p: Problem) -> None:
    """One warp for each result. Memory bounds it: each warp streams a line of weights, 16 bytes a lane."""
    group, results = p.right.group, p.columns // p.parts
    stride = WARP * group
    ahead = min(_LOADS_AHEAD, ceil_div(p.depth, stride) or 1) if is_static(p.depth) else _LOADS_AHEAD
    # Rows are innermost, so that all but the first find the weights in L2.
    extents = [p.batches, ceil_div(results, _WARPS_PER_BLOCK), p.rows]
    with launch(product(extents), _WARPS_PER_BLOCK * WARP) as (block, thread):
        batch, columns, row = split(block, extents)
        column, lane = (wide(columns) * _WARPS_PER_BLOCK + thread // WARP) * p.parts, thread % WARP
        left = p.left.line(batch, row, ahead * stride)
        rights = [p.right.line(batch, column + part, ahead * stride) for part in range(p.parts)]
        sums = filled("sums", p.parts)
        with loop(ceil_div(p.depth, ahead * stride)) as step:
            x = registers("x", ahead * group)
            weights = [registers("weights", ahead * group, p.right.dtype) for _ in rights]
            with unroll(ahead) as i:
                k = (step * ahead + i) * stride + lane * group
                for right, values in zip(rights, weights, strict=True):
                    right(k, values, i * group)
                for quad in range(0, group, QUAD):
                    left(k + quad, x, i * group + quad)
            with unroll(ahead * group) as i:
                for part, values in enumerate(weights):
                    store(sums, part, x[i] * values[i].astype("float32") + sums[part])
        for part in range(p.parts):
            store(sums, part, across_lanes(sums[part], tirx.Add))
        with when(lane == 0):
            p.finish(batch, wide(row), column, lambda i: sums[i], p.parts)
