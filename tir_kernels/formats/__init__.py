"""The formats in which a CPU's products hold their weights. Each is one class, in one file."""

import numpy as np

from relaxkit.tir_kernels.formats.bfloat16 import StoredBFloat16
from relaxkit.tir_kernels.formats.bytes import Bytes
from relaxkit.tir_kernels.formats.float16 import Float16
from relaxkit.tir_kernels.formats.format import Format

# Fewer weights than this take little room as float32, and need no kernel of their own then.
FEWEST_PACKED = 4096
_NARROW = (Bytes, StoredBFloat16, Float16)
_SAMPLE = 61


def narrow_format(*weights: np.ndarray) -> type[Format] | None:
    """The smallest that changes no value, so it does not matter how the model spelt their widening."""
    if weights and all(array.size >= FEWEST_PACKED and array.dtype == np.float32 for array in weights):
        for kind in _NARROW:
            # The sample settles it for ordinary weights.
            samples = (array.reshape(-1)[:: array.size // _SAMPLE] for array in weights)
            if all(map(kind.holds, samples)) and all(map(kind.holds, weights)):
                return kind
    return None
