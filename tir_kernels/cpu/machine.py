"""What the kernels need to know of a CPU, read from the TVM target."""

import functools
from dataclasses import dataclass
from typing import ClassVar

from tvm import tirx
from tvm.target import Target, codegen

from relaxkit.tir_kernels.vector_math import Expr, bits_as


@dataclass(frozen=True)
class Machine:
    """A CPU with vectors and no special instruction. The subclasses in `isa` have those."""

    lanes: int = 4  # float32 values in a vector register
    registers: int = 16
    cache_bytes: int = 1 << 19  # the private L2 cache that CPUs with this instruction set have at least
    features: frozenset[str] = frozenset()

    # LLVM's names for those that matter. The first marks the instruction set.
    FEATURES: ClassVar[tuple[str, ...]] = ()
    # The type of a byte product's left side. The right side is signed.
    left_byte: ClassVar[str] = "uint8"

    @staticmethod
    def of(target: Target) -> "Machine":
        return _machine_of(str(target))

    @classmethod
    def having(cls, features: frozenset[str]) -> "Machine":
        return cls(features=features)

    @property
    def widest_tile(self) -> int:
        """Vectors in a row of the best register tile: 6×4 with 32 registers, 6×2 with 16."""
        return self.registers // 8

    def has(self, instruction: str) -> bool:
        """For "ldexp", "float16" conversion, "bfloat16" and "bytes" dot products, and "pairs" products.

        With "byte_matrix" or "bfloat16_matrix", it has `matrix_product`.
        """
        return False

    @property
    def llvm_source(self) -> str:
        """The functions that its products call, in LLVM's IR."""
        return ""

    def broadcast(self, word: Expr, lanes: int) -> Expr:
        """A word of a product's left side, in every lane."""
        return word if lanes == 1 else tirx.Broadcast(word, lanes)

    def dot_bytes(self, total: Expr, a: Expr, b: Expr) -> Expr:
        """Add the four products of the bytes in each 32-bit lane."""
        left = bits_as("uint32", a) if self.left_byte == "uint8" else a
        for shift in (0, 8, 16, 24):
            total += bits_as("int32", left << shift >> 24) * (b << shift >> 24)
        return total

    def dot_bfloat16(self, total: Expr, a: Expr, b: Expr) -> Expr:
        """Add the two products of the bfloat16 values in each 32-bit lane."""
        total = bits_as("float32", a << 16) * bits_as("float32", b << 16) + total
        return bits_as("float32", a >> 16 << 16) * bits_as("float32", b >> 16 << 16) + total

    def matrix_product(self, total: Expr, a: Expr, b: Expr) -> Expr:
        """Add the 2×2 product of two rows and two columns, of two words each. `total` tells their type."""
        raise NotImplementedError


@functools.cache
def _machine_of(description: str) -> Machine:
    target = Target(description)
    for isa in Machine.__subclasses__():
        # Not llvm_get_vector_width: that answers for the host, whatever the target.
        features = frozenset(name for name in isa.FEATURES if codegen.target_has_features(name, target))
        if isa.FEATURES[0] in features:
            return isa.having(features)
    return Machine()
