"""float32 weights and activations, both rounded to 8 bits: `precision="int8"`."""

from dataclasses import dataclass
from typing import Any

from relaxkit.base import weight_transforms
from relaxkit.base.weights import derive
from relaxkit.tir_kernels.cpu.loops import fold_lanes, splat
from relaxkit.tir_kernels.dims import Dim
from relaxkit.tir_kernels.formats.blockwise import Blockwise
from relaxkit.tir_kernels.formats.int8 import Int8
from relaxkit.tir_kernels.parser import T
from relaxkit.tir_kernels.script import Buffer, Expr, span


@dataclass(frozen=True)
class BlockInt8(Blockwise):
    """Both sides rounded to ±127 with a scale for each block, so one outlier blurs only its own block.

    x86 wants one side unsigned. On AVX2 the left's signs move to the weights; otherwise the weights are
    stored plus 128, and the left header holds the sum that takes that off again.
    """

    sum, per_step, speed = "int32", 4, 3

    @property
    def headers(self) -> tuple[int, int]:
        return 2, 1

    def words(self, matrix: Any) -> Any:
        return derive(weight_transforms.int8_blocks, matrix, block=self.block, offset=self.weight_offset)

    @property
    def is_native(self) -> bool:
        return Int8(self.machine).is_native

    @property
    def weight_offset(self) -> int:
        return 128 if Int8(self.machine).mixed_signs and not self._moves_signs else 0

    @property
    def spare_registers(self) -> int:
        return 3 if self._moves_signs else super().spare_registers

    @property
    def _moves_signs(self) -> bool:
        return self.lanes == 8 and "avx2" in self.machine.features and not self.is_native

    def dot(self, total: Expr, a: Expr, b: Expr) -> Expr:
        if not self._moves_signs:
            return Int8(self.machine).dot(total, b, a)
        a, b = self.bits_as("int8", a, 4), self.bits_as("int8", b, 4)
        size, weights = (T.call_llvm_pure_intrin("int8x32", "llvm.x86.avx2.psign.b", x, a) for x in (a, b))
        return Int8(self.machine).dot_by_pairs(total, size, weights)

    def initial(self, left: list[Expr]) -> Expr:
        return left[1]

    def add_block(self, result: Expr, total: Expr, left: list[Expr], right: list[Expr]) -> Expr:
        scale = self.bits_as("float32", left[0]) * self.bits_as("float32", right[0])
        return total.astype(f"float32x{self.lanes}") * scale + result

    @T.inline
    def stage_block(self, row: Buffer, start: Dim, staged: Buffer, word: Dim) -> None:
        lanes, quarter = T.meta_var((self.lanes, self.lanes // 4))
        # Compared as integers, a NaN is the largest: it becomes the scale, and so the result.
        sizes = splat(T.int32(0), lanes)
        for i in T.unroll(self.block // lanes):
            sizes = T.max(sizes, self.bits_as("int32", row[span(start + i * lanes, lanes)]) & 0x7FFFFFFF)
        scale = T.reinterpret("float32", fold_lanes(sizes, lanes, T.max)) / 127.0
        inverse = T.Select(scale > 1e-36, 1.0 / scale, scale * 0.0)
        total = splat(T.int32(0), lanes)
        for i in T.unroll(self.block // lanes):
            # Adding 1.5 × 2²³ rounds to a whole number, and leaves it in the low byte.
            rounded = self.bits_as("int32", row[span(start + i * lanes, lanes)] * inverse + 1.5 * 2**23)
            values = rounded.astype(f"int8x{lanes}")
            total += values.astype(f"int32x{lanes}")
            staged[span(word + 2 + i * quarter, quarter)] = T.reinterpret(
                f"int32x{quarter}" if quarter > 1 else "int32", values
            )
        staged[word] = T.reinterpret("int32", scale)
        staged[word + 1] = fold_lanes(total, lanes, T.Add) * -self.weight_offset
