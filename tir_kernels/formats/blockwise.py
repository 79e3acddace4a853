"""What the formats have in common whose weights come in blocks along K, each block with its own scale."""

from dataclasses import dataclass

from tvm import tirx

from relaxkit.tir_kernels.cpu.loops import splat
from relaxkit.tir_kernels.dims import Dim, ceil_div
from relaxkit.tir_kernels.formats.format import Format
from relaxkit.tir_kernels.parser import T
from relaxkit.tir_kernels.script import Buffer, Expr, scratch


@dataclass(frozen=True)
class Blockwise(Format):
    """A block starts with a header of words, on both sides. The blocks' results are summed in float32."""

    block: int

    word, left_word, element, result = "int32", "int32", "int32", "float32"

    @property
    def headers(self) -> tuple[int, int]:
        """Their lengths, on the left and on the right."""
        raise NotImplementedError

    @property
    def steps(self) -> int:
        return self.block // self.per_step

    def left_words(self, depth: Dim) -> Dim:
        return ceil_div(depth, self.block) * (self.headers[0] + self.steps * self.parts)

    def right_words(self, depth: Dim) -> Dim:
        return ceil_div(depth, self.block) * (self.headers[1] + self.steps)

    def initial(self, left: list[Expr]) -> Expr:
        """What a block's sums start from, given the left header."""
        return splat(tirx.const(0, self.sum), self.lanes)

    def add_block(self, result: Expr, total: Expr, left: list[Expr], right: list[Expr]) -> Expr:
        """`result` plus a block's sums, given both headers."""
        raise NotImplementedError

    @T.inline
    def stage(self, row: Buffer, staged: Buffer, depth: Dim) -> None:
        for block in T.serial(depth // self.block):
            self.stage_block(row, block * self.block, staged, block * self.left_words(1))
        if depth % self.block != 0:
            padded = scratch([self.block])
            for k in T.serial(self.block):
                padded[k] = row[depth - depth % self.block + k] if k < depth % self.block else 0.0
            self.stage_block(padded, 0, staged, depth // self.block * self.left_words(1))

    def stage_block(self, row: Buffer, start: Dim, staged: Buffer, word: Dim) -> None:
        """Write the block of `row` from `start` on, with its header, from `word` on."""
        raise NotImplementedError
