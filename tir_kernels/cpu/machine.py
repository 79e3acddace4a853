"""What the kernels need to know of a CPU, read from the TVM target."""

import functools
from dataclasses import dataclass

from tvm.target import Target, codegen

_FEATURES = (
    "avx512f",
    "avx512bw",
    "avx512bf16",
    "avx512vnni",
    "avx",
    "avx2",
    "avxvnni",
    "f16c",
    "neon",
    "dotprod",
)


@functools.cache
def _features(target: str) -> frozenset[str]:
    # Not llvm_get_vector_width: that answers for the host, whatever the target.
    return frozenset(name for name in _FEATURES if codegen.target_has_features(name, Target(target)))


@dataclass(frozen=True)
class Machine:
    lanes: int  # float32 values in a vector register
    registers: int
    cache_bytes: int  # the private L2 cache that CPUs with this instruction set have at least
    features: frozenset[str]

    @staticmethod
    def of(target: Target) -> "Machine":
        features = _features(str(target))
        if "avx512f" in features:
            return Machine(16, 32, 1 << 20, features)
        if "avx" in features:
            return Machine(8, 16, 1 << 18, features)
        return Machine(4, 32 if "neon" in features else 16, 1 << 19, features)

    @property
    def widest_tile(self) -> int:
        """Vectors in a row of the best register tile: 6×4 with 32 registers, 6×2 with 16."""
        return self.registers // 8

    @property
    def converts_float16(self) -> bool:
        """Otherwise LLVM calls a library for each value."""
        return bool(self.features & {"f16c", "neon"})
