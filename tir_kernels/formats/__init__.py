"""The formats in which a CPU's products hold their weights. Each is one class, in one file."""

import numpy as np

from relaxkit.tir_kernels.formats.bfloat16 import StoredBFloat16
from relaxkit.tir_kernels.formats.bytes import Bytes
from relaxkit.tir_kernels.formats.float16 import Float16
from relaxkit.tir_kernels.formats.format import Format

# Fewer weights than this take little room as float32, and need no kernel of their own then.
FEWEST_PACKED = 4096
_NARROW = (Bytes, StoredBFloat16, Float16)


def narrow_format(*weights: np.ndarray) -> type[Format] | None:
    """The smallest that changes no value, so it does not matter how the model spelt their widening."""
    if weights and all(array.size >= FEWEST_PACKED and array.dtype == np.float32 for array in weights):
        return next((kind for kind in _NARROW if all(map(kind.holds, weights))), None)
    return None
