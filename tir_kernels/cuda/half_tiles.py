"""The tensor-core product: both sides are float16 in shared memory, and the sums are float32.

The left side is rounded on its way there, so the tensors between kernels stay float32.
"""

from dataclasses import dataclass

from tvm.tirx.script import builder as T

from relaxkit.tir_kernels.cuda.builder import named, store
from relaxkit.tir_kernels.cuda.operands import Operand
from relaxkit.tir_kernels.cuda.product import Problem, Stager, double_buffered
from relaxkit.tir_kernels.cuda.threads import (
    QUAD,
    WARP,
    ZERO,
    barrier,
    lanes,
    launch,
    loop,
    registers,
    shared,
    unroll,
)
from relaxkit.tir_kernels.dims import Dim, ceil_div
from relaxkit.tir_kernels.script import Buffer, Expr

# A tensor core multiplies fragments of this many rows, columns and steps of depth.
_SIDE = 16
_FRAGMENT = (_SIDE, _SIDE, _SIDE)


@dataclass(frozen=True)
class HalfTile:
    """A block computes `rows` by `columns`, `depth` at a step, with `warps` down and across."""

    rows: int
    columns: int
    depth: int
    warps: tuple[int, int]

    @property
    def threads(self) -> int:
        return self.warps[0] * self.warps[1] * WARP

    def multiply(self, p: Problem) -> None:
        with launch(p.blocks(self.rows, self.columns), self.threads) as (block, thread):
            _Block(self, p, block, thread).run()


HALF_TILES = (HalfTile(128, 128, 32, (2, 4)), HalfTile(64, 64, 64, (2, 2)), HalfTile(32, 32, 64, (2, 2)))


def _fragments(name: str, count: int, dtype: str, use: str) -> Buffer:
    return named(name, T.alloc_buffer([count * _SIDE * _SIDE], dtype, scope=f"wmma.{use}"))


class _Block:
    def __init__(self, tile: HalfTile, p: Problem, block: Expr, thread: Expr) -> None:
        self.tile, self.p, self.thread = tile, p, thread
        self.batch, self.row, self.column = p.locate(block, tile.rows, tile.columns)
        self.y, self.x = thread // WARP // tile.warps[1], thread // WARP % tile.warps[1]
        self.down, self.across = tile.rows // tile.warps[0] // _SIDE, tile.columns // tile.warps[1] // _SIDE
        # An odd number of 16-byte pieces, so that eight lines of a fragment cover every bank once.
        self.pitch = tile.depth + 8
        self.memory = shared("tiles", 2 * (tile.rows + tile.columns) * self.pitch, "float16")
        self.sums = _fragments("sums", self.down * self.across, "float32", "accumulator")

    def _at(self, half: Dim, line: Dim, k: Dim) -> Expr:
        """The right side's lines follow the left's."""
        return (half * (self.tile.rows + self.tile.columns) + line) * self.pitch + k

    def _stager(self, operand: Operand, first: Dim, lines: int) -> Stager:
        per_line = self.tile.depth // operand.group

        def place(chunk: Expr) -> tuple[Expr, Expr]:
            # Short lines are stored two at a time. Those four apart share no bank.
            i = chunk // per_line
            return i // 8 * 8 + i % 2 * 4 + i // 2 % 4, chunk % per_line * operand.group

        size = lines, self.tile.depth
        return Stager(operand, self.batch, first, size, self.thread, self.tile.threads, place)

    def run(self) -> None:
        tile, p = self.tile, self.p
        with unroll(self.down * self.across) as i:
            T.evaluate(T.tvm_fill_fragment(self.sums.data, *_FRAGMENT, i, ZERO))
        left, right = (
            self._stager(p.left, self.row, tile.rows),
            self._stager(p.right, self.column, tile.columns),
        )

        def deposit(half: Dim) -> None:
            for stager, first in ((left, 0), (right, tile.rows)):
                group = stager.operand.group
                for line, k, at in stager.groups:
                    rounded = registers("rounded", group, "float16")
                    with unroll(group) as i:
                        store(rounded, i, stager.values[at + i].astype("float16"))
                    store(
                        self.memory, lanes(self._at(half, first + line, k), group), rounded[lanes(0, group)]
                    )

        double_buffered(ceil_div(p.depth, tile.depth), [left, right], deposit, self._accumulate)
        self._finish()

    def _accumulate(self, half: Dim) -> None:
        a = _fragments("a", self.down, "float16", "matrix_a")
        b = _fragments("b", self.across, "float16", "matrix_b")
        sides = (
            (a, self.down, self.y * self.down * _SIDE, "row_major"),
            (b, self.across, self.tile.rows + self.x * self.across * _SIDE, "col_major"),
        )
        with unroll(self.tile.depth // _SIDE) as step:
            for fragments, count, first, layout in sides:
                with unroll(count) as i:
                    start = self.memory.access_ptr(
                        "r", offset=self._at(half, first + i * _SIDE, step * _SIDE)
                    )
                    T.evaluate(
                        T.tvm_load_matrix_sync(fragments.data, *_FRAGMENT, i, start, self.pitch, layout)
                    )
            with unroll(self.down) as i, unroll(self.across) as j:
                sums = self.sums.data, i * self.across + j
                T.evaluate(T.tvm_mma_sync(*sums, a.data, i, b.data, j, *sums))

    def _finish(self) -> None:
        """Which lane holds which sum is unspecified, so they pass through shared memory, band by band."""
        tile = self.tile
        rows, pitch = tile.warps[0] * _SIDE, tile.columns + 8
        band = T.decl_buffer([rows * pitch], "float32", data=self.memory.data, scope="shared")
        with unroll(self.down) as i:
            with unroll(self.across) as j:
                start = T.address_of(band[(self.y * pitch + self.x * self.across + j) * _SIDE])
                index = i * self.across + j
                T.evaluate(
                    T.tvm_store_matrix_sync(self.sums.data, *_FRAGMENT, index, start, pitch, "row_major")
                )
            barrier()
            with loop(rows * tile.columns // (QUAD * tile.threads)) as turn:
                at, sums = (turn * tile.threads + self.thread) * QUAD, registers("sums", QUAD)
                line, column = at // tile.columns, at % tile.columns
                store(sums, lanes(0), band[lanes(line * pitch + column)])
                row = (line // _SIDE * self.down + i) * _SIDE + line % _SIDE
                self.p.finish(self.batch, self.row + row, self.column + column, lambda j: sums[j])
            barrier()
