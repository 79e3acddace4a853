"""The multiply-and-add instruction at the heart of the micro-kernel."""

from dataclasses import dataclass

from relaxkit.tir_kernels.script import Expr


@dataclass(frozen=True)
class Arithmetic:
    """float32 fused multiply-add. Operands are 32-bit words, each holding `per_word` values along K."""

    lanes: int

    name = "f32"
    word = "float32"
    sum = "float32"
    per_word = 1

    def declare(self) -> None:
        """Emit whatever `dot` needs at the top of a function."""

    def dot(self, total: Expr, a: Expr, b: Expr) -> Expr:
        return a * b + total
