"""x86-64, from SSE2 to AVX-512 with VNNI and BF16."""

from tvm import tirx
from tvm.script import tirx as T

from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.vector_math import Expr, bits_as

# TVM rewrites every bfloat16 expression to float32, so the instruction is reached through LLVM's IR.
_DOT_BFLOAT16 = """
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
define <16 x float> @relaxkit_dot_bf16(<16 x float> %c, <16 x i32> %a, <16 x i32> %b) {
  %x = bitcast <16 x i32> %a to <32 x bfloat>
  %y = bitcast <16 x i32> %b to <32 x bfloat>
  %r = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
    <16 x float> %c, <32 x bfloat> %x, <32 x bfloat> %y)
  ret <16 x float> %r
}"""
# The feature that gives an instruction, with AVX-512 and without.
_NEEDS = {
    "float16": ("f16c", "f16c"),
    "bfloat16": ("avx512bf16", None),
    "bytes": ("avx512vnni", "avxvnni"),
    "ldexp": ("avx512f", None),
    "pairs": ("avx512bw", "avx2"),
}


class X86(Machine):
    FEATURES = ("sse2", "avx", "avx2", "avxvnni", "f16c", "avx512f", "avx512bw", "avx512bf16", "avx512vnni")

    @classmethod
    def having(cls, features: frozenset[str]) -> Machine:
        if "avx512f" in features:
            return cls(16, 32, 1 << 20, features)
        return cls(8, 16, 1 << 18, features) if "avx" in features else cls(features=features)

    def has(self, instruction: str) -> bool:
        return _NEEDS.get(instruction, (None, None))[self.lanes != 16] in self.features

    @property
    def llvm_source(self) -> str:
        return _DOT_BFLOAT16 * self.has("bfloat16")

    def dot_bfloat16(self, total: Expr, a: Expr, b: Expr) -> Expr:
        if not self.has("bfloat16"):
            return super().dot_bfloat16(total, a, b)
        return T.call_pure_extern("float32x16", "relaxkit_dot_bf16", total, a, b)

    def dot_bytes(self, total: Expr, a: Expr, b: Expr) -> Expr:
        if self.has("bytes"):
            return self._call(
                "int32", f"avx512.vpdpbusd.{32 * self.lanes}", total, bits_as("int8", a), bits_as("int8", b)
            )
        if not self.has("pairs"):
            return super().dot_bytes(total, a, b)
        # Even and odd bytes as 16-bit values: a pair of 8-bit products could saturate.
        unsigned, signed = bits_as("uint16", a), bits_as("int16", b)
        for left, right in ((unsigned << 8 >> 8, signed << 8 >> 8), (unsigned >> 8, signed >> 8)):
            total += self._pair_products(left, right)
        return total

    def dot_shorts(self, total: Expr, a: Expr, b: Expr) -> Expr:
        """Add the two products of the int16 values in each 32-bit lane."""
        if not self.has("bytes"):
            return total + self._pair_products(a, b)
        return self._call(
            "int32", f"avx512.vpdpwssd.{32 * self.lanes}", total, bits_as("int16", a), bits_as("int16", b)
        )

    def pair_sums(self, unsigned: Expr, signed: Expr) -> Expr:
        """For bytes whose neighbouring products add up without saturating 16 bits."""
        name = "avx512.pmaddubs.w.512" if self.lanes == 16 else "avx2.pmadd.ub.sw"
        return self._call("int16", name, bits_as("int8", unsigned), bits_as("int8", signed))

    def joined(self, pairs: Expr) -> Expr:
        """The sums of neighbouring int16 values, in 32 bits."""
        return self._pair_products(pairs, tirx.Broadcast(T.int16(1), 2 * self.lanes))

    def _pair_products(self, a: Expr, b: Expr) -> Expr:
        name = "avx512.pmaddw.d.512" if self.lanes == 16 else "avx2.pmadd.wd"
        return self._call("int32", name, bits_as("int16", a), bits_as("int16", b))

    def _call(self, element: str, name: str, *operands: Expr) -> Expr:
        lanes = self.lanes * (2 if element == "int16" else 1)
        return T.call_llvm_pure_intrin(f"{element}x{lanes}", f"llvm.x86.{name}", *operands)
