"""The arithmetic that a precision asks for, and weights in its format."""

import warnings

from relaxkit.base import weight_transforms
from relaxkit.base.weights import derive
from relaxkit.passes.core.graph import Expr
from relaxkit.passes.lower.site import Site
from relaxkit.tir_kernels.cpu.arithmetic import Arithmetic, BFloat16
from relaxkit.tir_kernels.cpu.blockwise import BlockInt8
from relaxkit.tir_kernels.cpu.machine import Machine

# Scaling a block costs about as much as 12 of its values; smaller blocks round better.
_BLOCK = 64
# Shallower products are not worth converting, and an image's first layer suffers most from rounding.
_SHALLOWEST = 32


def arithmetic_for(site: Site, depth: int) -> Arithmetic:
    """For a product over `depth` neighbouring values."""
    machine = Machine.of(site.target)
    if site.precision == "bfloat16":
        return announced(BFloat16(machine))
    if site.precision == "int8" and depth >= _SHALLOWEST:
        block = _BLOCK if -depth % _BLOCK < _BLOCK // 2 else _BLOCK // 2
        return announced(BlockInt8(machine, block))
    return Arithmetic(machine)


def announced(math: Arithmetic) -> Arithmetic:
    if not math.is_native:
        kind = "bfloat16" if isinstance(math, BFloat16) else "int8"
        warnings.warn(
            f"this target has no {kind} dot product: the results are right, but this is the slower path",
            stacklevel=1,
        )
    return math


def as_words(math: Arithmetic, matrix: Expr) -> Expr:
    """A float32 constant (..., K, N), as the right operand of the arithmetic."""
    if isinstance(math, BFloat16):
        return derive(weight_transforms.bfloat16_words, matrix)
    if isinstance(math, BlockInt8):
        return derive(weight_transforms.int8_blocks, matrix, block=math.block, offset=math.weight_offset)
    return matrix
