"""Scaled integer weights in one layout, whichever way a model spells them."""

from dataclasses import dataclass

import numpy as np
from tvm import relax

from relaxkit.base import weight_transforms
from relaxkit.base.weights import derive
from relaxkit.passes.core.graph import Expr
from relaxkit.passes.patterns.quantized import Scaled
from relaxkit.tir_kernels.dims import ceil_div, product


@dataclass(frozen=True)
class BitFields:
    """`parts` are the values as bytes (N, blocks, ·), and float32 scales and zero points (N, blocks).

    If `symmetric`, each zero point is the middle of the range.
    """

    parts: list[Expr]
    bits: int
    symmetric: bool

    @staticmethod
    def of(scaled: Scaled) -> "BitFields":
        """With the fewest bits that hold the values."""
        source, view, block = scaled.matrix.base, scaled.matrix.view.swap_last_axes(), scaled.block
        if source.op == "function":
            parts, bits = [arg.expr for arg in source.args], 8 * source.args[0].shape[-1] // block
            symmetric = bool((source.args[2].array == 1 << bits - 1).all())
            return BitFields(parts, bits, symmetric)
        values, scales, zeros = source.args
        low, high = int(values.array.min()), int(values.array.max())
        bits = next(bits for bits in (2, 4, 8) if high - low < 1 << bits)
        # The zero point is made the middle of the range, if there is one and the values then fit.
        lowest = int(zeros.array.flat[0]) - (1 << bits - 1)
        symmetric = (
            bool((zeros.array == zeros.array.flat[0]).all()) and lowest <= low and high < lowest + (1 << bits)
        )
        lowest = lowest if symmetric else low
        layout = {"shape": view.shape, "strides": [view.stride(0), view.stride(1)], "start": 0}
        columns = derive(weight_transforms.strided, values.expr, **layout)
        packed = derive(weight_transforms.bit_fields, columns, block=block, bits=bits, lowest=lowest)

        def each_block(array: np.ndarray) -> Expr:
            shape = view.shape[0], ceil_div(view.shape[1], block)
            return relax.const(
                np.broadcast_to(array.reshape(-1), product(shape)).reshape(shape).astype(np.float32)
            )

        parts = [packed, each_block(scales.array), each_block(zeros.array.astype(np.float32) - lowest)]
        return BitFields(parts, bits, symmetric)
