"""Arithmetic on weights that are quantized in blocks along K, each block with its own scale."""

import functools
from dataclasses import dataclass
from typing import ClassVar

from tvm import tirx
from tvm.tirx.script import builder as T

from relaxkit.tir_kernels.cpu.arithmetic import Arithmetic, Int8
from relaxkit.tir_kernels.cpu.loops import fold_lanes, load, splat
from relaxkit.tir_kernels.dims import Dim, ceil_div
from relaxkit.tir_kernels.script import Buffer, Expr, Variable, scratch, serial, span, store, when


@dataclass(frozen=True)
class Blockwise(Arithmetic):
    """K comes in blocks, each with a header of scales on both sides; results are summed in float32."""

    block: int

    word, result, element = "int32", "float32", "int32"
    left_header: ClassVar[int]
    right_header: ClassVar[int]

    @property
    def steps(self) -> int:
        return self.block // self.per_step

    def left_words(self, depth: Dim) -> Dim:
        return ceil_div(depth, self.block) * (self.left_header + self.steps * self.parts)

    def right_words(self, depth: Dim) -> Dim:
        return ceil_div(depth, self.block) * (self.right_header + self.steps)

    def initial(self, left: list[Expr]) -> Expr:
        """What a block's sums start from, given the left header."""
        return splat(tirx.const(0, self.sum), self.lanes)

    def add_block(self, result: Expr, total: Expr, left: list[Expr], right: list[Expr]) -> Expr:
        raise NotImplementedError

    def stage(self, source: Buffer, start: Dim, depth: Dim, target: Buffer, word: Dim) -> None:
        whole, rest = divmod(depth, self.block)
        with serial(whole) as i:
            self._stage_block(source, start + i * self.block, target, word + i * self.left_words(1))
        if rest:
            padded = scratch("padded", self.block)
            with serial(self.block) as k:
                store(padded, k, tirx.const(0, "float32"))
                with when(k < rest):
                    store(padded, k, source[start + whole * self.block + k])
            self._stage_block(padded, 0, target, word + whole * self.left_words(1))

    def _stage_block(self, source: Buffer, start: Dim, target: Buffer, word: Dim) -> None:
        raise NotImplementedError

    def _vectors(self, source: Buffer, start: Dim) -> list[Expr]:
        return [load(source, start + i, self.lanes) for i in range(0, self.block, self.lanes)]


@dataclass(frozen=True)
class BlockInt8(Blockwise):
    """Both sides rounded to ±127 with a scale for each block, so one outlier blurs only its own block.

    x86 wants one side unsigned. On AVX2 the left's signs move to the weights; otherwise the weights are
    stored plus 128, and the left header holds the sum that takes that off again.
    """

    sum, per_step, speed, left_header, right_header = "int32", 4, 3, 2, 1

    @property
    def name(self) -> str:
        return "i8_blocks"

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
        a, b = self._as("int8", a, 4), self._as("int8", b, 4)
        size, weights = (T.call_llvm_pure_intrin("int8x32", "llvm.x86.avx2.psign.b", x, a) for x in (a, b))
        return Int8(self.machine).dot_by_pairs(total, size, weights)

    def initial(self, left: list[Expr]) -> Expr:
        return left[1]

    def add_block(self, result: Expr, total: Expr, left: list[Expr], right: list[Expr]) -> Expr:
        scale = self._as("float32", left[0]) * self._as("float32", right[0])
        return total.astype(f"float32x{self.lanes}") * scale + result

    def _stage_block(self, source: Buffer, start: Dim, target: Buffer, word: Dim) -> None:
        lanes, vectors = self.lanes, self._vectors(source, start)
        # Compared as integers, a NaN is the largest: it becomes the scale, and so the result.
        sizes = [self._as("int32", vector) & 0x7FFFFFFF for vector in vectors]
        largest = tirx.reinterpret("float32", fold_lanes(functools.reduce(tirx.Max, sizes), lanes, tirx.Max))
        scale = Variable("scale", largest / 127.0).get()
        inverse = splat(
            Variable("inverse", tirx.Select(scale > 1e-36, 1.0 / scale, scale * 0.0)).get(), lanes
        )
        total, words = Variable("total", splat(tirx.const(0, "int32"), lanes)), word + self.left_header
        for i, vector in enumerate(vectors):
            # Adding 1.5 × 2²³ rounds to a whole number, and leaves it in the low byte.
            rounded = self._as("int32", vector * inverse + 1.5 * 2**23)
            values = Variable("values", rounded.astype(f"int8x{lanes}")).get()
            total.set(total.get() + values.astype(f"int32x{lanes}"))
            packed = tirx.reinterpret(f"int32x{lanes // 4}" if lanes > 4 else "int32", values)
            store(target, span(words + i * (lanes // 4), lanes // 4), packed)
        store(target, word, tirx.reinterpret("int32", scale))
        store(target, word + 1, fold_lanes(total.get(), lanes, tirx.Add) * -self.weight_offset)


@dataclass(frozen=True)
class Nibbles(Blockwise):
    """float32 activations by 4-bit weights, unpacked in registers: Σ a·(s·q + o) = s·Σ a·q + o·Σ a."""

    per_step, parts, left_header, right_header = 8, 8, 1, 2

    @property
    def name(self) -> str:
        return "u4_blocks"

    @property
    def spare_registers(self) -> int:
        return self.machine.widest_tile + 1

    def unpack(self, b: Expr, part: int) -> Expr:
        return ((b >> 4 * part) & 15).astype(f"float32x{self.lanes}")

    def dot(self, total: Expr, a: Expr, b: Expr) -> Expr:
        return self._as("float32", a) * b + total

    def add_block(self, result: Expr, total: Expr, left: list[Expr], right: list[Expr]) -> Expr:
        scale, offset, row_sum = (self._as("float32", word) for word in (*right, *left))
        return total * scale + (row_sum * offset + result)

    def _stage_block(self, source: Buffer, start: Dim, target: Buffer, word: Dim) -> None:
        vectors = self._vectors(source, start)
        total = fold_lanes(functools.reduce(tirx.Add, vectors), self.lanes, tirx.Add)
        store(target, word, tirx.reinterpret("int32", total))
        for i, vector in enumerate(vectors):
            store(
                target, span(word + self.left_header + i * self.lanes, self.lanes), self._as("int32", vector)
            )
