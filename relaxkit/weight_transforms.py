"""The layouts and foldings that weights go through at compile time; see `relaxkit.weights`."""

import numpy as np


def transpose(array: np.ndarray, axes: list[int]) -> np.ndarray:
    return np.ascontiguousarray(array.transpose(axes))


def pack_panels(matrix: np.ndarray, width: int) -> np.ndarray:
    """(..., K, N) to (..., panels, K, width), so that a micro-kernel reads one panel front to back."""
    *batch, depth, columns = matrix.shape
    packed = np.zeros((*batch, -(-columns // width), depth, width), matrix.dtype)
    for panel, start in enumerate(range(0, columns, width)):
        packed[..., panel, :, : columns - start] = matrix[..., start : start + width]
    return packed
