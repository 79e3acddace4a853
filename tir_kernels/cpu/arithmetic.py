"""The multiply-and-add at the heart of the micro-kernel, for each precision.

Operands are 32-bit words, each holding one or more values along K. Each arithmetic uses the target's
dot-product instruction if it has one, and otherwise gives the same result with plain operations.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar

from tvm import tirx
from tvm.tirx.script import builder as T

from relaxkit.tir_kernels.cpu.loops import elements, splat
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.dims import Dim, ceil_div
from relaxkit.tir_kernels.script import Buffer, Expr, scratch, serial, store
from relaxkit.tir_kernels.vector_math import is_nan, let


@dataclass(frozen=True)
class Arithmetic:
    """float32 fused multiply-add."""

    machine: Machine

    word: ClassVar[str] = "float32"
    # Types of the register sums, and of the results in memory.
    sum: ClassVar[str] = "float32"
    result: ClassVar[str] = "float32"
    # How `stage` writes the left operand, and how many values along K make one step of the micro-kernel.
    element: ClassVar[str] = "float32"
    per_step: ClassVar[int] = 1
    # Products in a given time, against float32, where the target has the instruction.
    speed: ClassVar[float] = 1
    # Words of the left operand in one step.
    parts: ClassVar[int] = 1

    @property
    def lanes(self) -> int:
        return self.machine.lanes

    @property
    def name(self) -> str:
        return "f32"

    @property
    def is_native(self) -> bool:
        """Whether the target has an instruction for this."""
        return True

    @property
    def spare_registers(self) -> int:
        """What `dot` needs besides its operands."""
        return 0 if self.is_native else 4

    def left_words(self, depth: Dim) -> Dim:
        """The length of a staged row of `depth` values."""
        return depth if self.per_step == 1 else ceil_div(depth, self.per_step)

    def right_words(self, depth: Dim) -> Dim:
        """The length of a packed column."""
        return self.left_words(depth)

    def declared(self) -> AbstractContextManager[object]:
        """A scope in which `dot` can be used."""
        return nullcontext()

    def unpack(self, b: Expr, part: int) -> Expr:
        return b

    def dot(self, total: Expr, a: Expr, b: Expr) -> Expr:
        return a * b + total

    def convert(self, value: Expr) -> Expr:
        return value

    def stage(self, source: Buffer, start: Dim, depth: Dim, target: Buffer, word: Dim) -> None:
        """Write `depth` values of the left operand as a row that starts at a word of `target`."""
        first = word * self.per_step
        for k in elements(depth, self.lanes):
            store(target, first + k, self.convert(source[start + k]))
        if self.per_step > 1:
            with serial(-depth % self.per_step) as k:
                store(target, first + depth + k, tirx.const(0, self.element))

    def staging_buffer(self, words: Dim) -> Buffer:
        """Room for rows, as `stage` writes them."""
        return scratch("staged", (words + 1) * self.elements_per_word, self.element)

    @property
    def elements_per_word(self) -> int:
        return {"uint16": 2, "uint8": 4, "int8": 4}.get(self.element, 1)

    def _as(self, dtype: str, value: Expr, per_lane: int = 1) -> Expr:
        return tirx.reinterpret(f"{dtype}x{self.lanes * per_lane}", value)


# TVM rewrites every bfloat16 expression to float32, so the instruction is reached through LLVM's IR.
_DOT_BF16 = """
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
define <16 x float> @relaxkit_dot_bf16(<16 x float> %c, <16 x i32> %a, <16 x i32> %b) {
  %x = bitcast <16 x i32> %a to <32 x bfloat>
  %y = bitcast <16 x i32> %b to <32 x bfloat>
  %r = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
    <16 x float> %c, <32 x bfloat> %x, <32 x bfloat> %y)
  ret <16 x float> %r
}"""


@dataclass(frozen=True)
class BFloat16(Arithmetic):
    """Pairs of bfloat16, summed in float32."""

    word, element, per_step, speed = "int32", "uint16", 2, 1.8

    @property
    def name(self) -> str:
        return "bf16"

    @property
    def is_native(self) -> bool:
        return "avx512bf16" in self.machine.features

    def declared(self) -> AbstractContextManager[object]:
        return T.attr(0, "pragma_import_llvm", _DOT_BF16) if self.is_native else nullcontext()

    def dot(self, total: Expr, a: Expr, b: Expr) -> Expr:
        if self.is_native:
            return T.call_pure_extern("float32x16", "relaxkit_dot_bf16", total, a, b)
        total = self._as("float32", a << 16) * self._as("float32", b << 16) + total
        return self._as("float32", a >> 16 << 16) * self._as("float32", b >> 16 << 16) + total

    def convert(self, value: Expr) -> Expr:
        return self.rounded(value).astype("uint16")

    @staticmethod
    def rounded(value: Expr) -> Expr:
        """The nearest bfloat16, ties to even, in the low half of a uint32."""

        def bits(value: Expr) -> Expr:
            whole, one = tirx.reinterpret("uint32", value), tirx.const(1, "uint32")
            nearest = (whole + tirx.const(0x7FFF, "uint32") + ((whole >> 16) & one)) >> 16
            return tirx.Select(is_nan(value), tirx.const(0x7FC0, "uint32"), nearest)

        return let(value, bits)


@dataclass(frozen=True)
class Int8(Arithmetic):
    """Fours of bytes, summed exactly in int32. The weights are signed; `left_dtype` is what suits them."""

    # Whether no weight is beyond ±64: two products then add up in 16 bits.
    small_weights: bool = False

    word, sum, result, element, per_step = "int32", "int32", "int32", "uint8", 4

    @property
    def name(self) -> str:
        return "i7" if self.adds_pairs else "i8"

    @property
    def adds_pairs(self) -> bool:
        """Whether `dot` is `dot_by_pairs`."""
        return self.small_weights and self.has_pair_products and not self.is_native

    @property
    def has_pair_products(self) -> bool:
        return ("avx512bw" if self.lanes == 16 else "avx2") in self.machine.features

    @property
    def spare_registers(self) -> int:
        return 1 if self.adds_pairs else super().spare_registers

    @property
    def mixed_signs(self) -> bool:
        """x86 multiplies an unsigned byte by a signed one, Arm two signed ones."""
        return "neon" not in self.machine.features

    @property
    def left_dtype(self) -> str:
        return "uint8" if self.mixed_signs else "int8"

    @property
    def is_native(self) -> bool:
        return bool(self.machine.features & {"avx512vnni" if self.lanes == 16 else "avxvnni", "dotprod"})

    def convert(self, value: Expr) -> Expr:
        """A byte of the other sign moves by 128; so does its zero point."""
        flip = 0 if str(value.ty.dtype) == self.left_dtype else 128
        return value.astype("uint8") ^ tirx.const(flip, "uint8")

    def dot(self, total: Expr, a: Expr, b: Expr) -> Expr:
        """`a` is the unsigned one, if either is."""
        lanes = self.lanes
        if self.is_native:
            name = f"x86.avx512.vpdpbusd.{32 * lanes}" if self.mixed_signs else "aarch64.neon.sdot"
            operands = self._as("int8", a, 4), self._as("int8", b, 4)
            return T.call_llvm_pure_intrin(f"int32x{lanes}", f"llvm.{name}", total, *operands)
        if self.adds_pairs:
            return self.dot_by_pairs(total, a, b)
        if self.has_pair_products:
            # Even and odd bytes as 16-bit values: a pair of 8-bit products could saturate.
            unsigned, signed = self._as("uint16", a, 2), self._as("int16", b, 2)
            for left, right in ((unsigned << 8 >> 8, signed << 8 >> 8), (unsigned >> 8, signed >> 8)):
                total += self._dot_16_bits(self._as("int16", left, 2), right)
            return total
        left = self._as("uint32", a) if self.mixed_signs else a
        for shift in (0, 8, 16, 24):
            total += self._as("int32", left << shift >> 24) * (b << shift >> 24)
        return total

    def dot_by_pairs(self, total: Expr, unsigned: Expr, signed: Expr) -> Expr:
        """On x86, for operands whose neighbouring products add up without saturating 16 bits."""
        name = "llvm.x86.avx512.pmaddubs.w.512" if self.lanes == 16 else "llvm.x86.avx2.pmadd.ub.sw"
        operands = self._as("int8", unsigned, 4), self._as("int8", signed, 4)
        pairs = T.call_llvm_pure_intrin(f"int16x{2 * self.lanes}", name, *operands)
        return total + self._dot_16_bits(pairs, splat(tirx.const(1, "int16"), 2 * self.lanes))

    def _dot_16_bits(self, a: Expr, b: Expr) -> Expr:
        name = "llvm.x86.avx512.pmaddw.d.512" if self.lanes == 16 else "llvm.x86.avx2.pmadd.wd"
        return T.call_llvm_pure_intrin(f"int32x{self.lanes}", name, a, b)
