"""The end of a kernel: apply the epilogue, and store."""

from collections.abc import Sequence
from dataclasses import dataclass

from relaxkit.tir_kernels.cpu.loops import CACHE_LINE, prefetch
from relaxkit.tir_kernels.dims import Dim, same
from relaxkit.tir_kernels.formula import Epilogue
from relaxkit.tir_kernels.script import Buffer, Expr, address, store
from relaxkit.tir_kernels.vector_math import without_library_calls


@dataclass(frozen=True, eq=False)
class Writer:
    """`out` has rows of `columns`; `operands` are the epilogue's buffers."""

    epilogue: Epilogue
    operands: Sequence[Buffer]
    out: Buffer
    columns: Dim
    lanes: int

    def write(self, row: Dim, column: Dim, results: Sequence[Expr]) -> None:
        operands = list(self.epilogue.load(self.operands, row, column))
        store(self.out, row * self.columns + column, without_library_calls(self.epilogue(results, operands)))

    def prefetch(self, row: Dim, first: Dim, count: int) -> None:
        """Fetch what writing these columns will touch. A tile's rows are too short for the CPU to foresee."""
        line = CACHE_LINE // 4
        straddles = not same(self.columns % line, 0)
        for column in [*range(0, count, line), *[count - 1] * straddles]:
            prefetch(address(self.out, row * self.columns + first + column), for_writing=True)
            for buffer, view in zip(self.operands, self.epilogue.operands, strict=True):
                if len(view.axes) > 1 and view.varies_along(-1) and view.varies_along(-2):
                    prefetch(address(buffer, view.offset(row, first + column)))
