"""float32 weights, and a fused multiply-add."""

from dataclasses import dataclass

from relaxkit.tir_kernels.formats.format import Format


@dataclass(frozen=True)
class Float32(Format):
    """Everything is as `Format` has it."""
