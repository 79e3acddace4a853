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


def strided(array: np.ndarray, shape: list[int], strides: list[int], start: int) -> np.ndarray:
    """A copy of a strided view; the strides count elements."""
    steps = [stride * array.itemsize for stride in strides]
    return np.ndarray(shape, array.dtype, np.ascontiguousarray(array), start * array.itemsize, steps).copy()


def reshape(array: np.ndarray, shape: list[int]) -> np.ndarray:
    return array.reshape(shape)


def astype(array: np.ndarray, dtype: str) -> np.ndarray:
    return array.astype(dtype)


def concat(*arrays: np.ndarray, axis: int) -> np.ndarray:
    return np.concatenate(arrays, axis)


def elementwise(*arrays: np.ndarray, op: str) -> np.ndarray:
    """One of the operators that NumPy and TVM round alike."""
    function = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply, "divide": np.divide,
                "negative": np.negative, "sqrt": np.sqrt}[op]
    with np.errstate(all="ignore"):
        return np.asarray(function(*arrays))


def interleave_panels(*matrices: np.ndarray, width: int) -> np.ndarray:
    """Pack several (K, N) matrices so that each panel holds the same columns of them all."""
    return np.concatenate([pack_panels(matrix, width // len(matrices)) for matrix in matrices], axis=-1)
