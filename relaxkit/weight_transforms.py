"""The layouts and foldings that weights go through at compile time; see `relaxkit.weights`."""

from typing import Any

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
    function = {
        "add": np.add,
        "subtract": np.subtract,
        "multiply": np.multiply,
        "divide": np.divide,
        "negative": np.negative,
        "sqrt": np.sqrt,
    }[op]
    with np.errstate(all="ignore"):
        return np.asarray(function(*arrays))


def interleave_panels(*matrices: np.ndarray, width: int) -> np.ndarray:
    """Pack several (K, N) matrices so that each panel holds the same columns of them all."""
    return np.concatenate([pack_panels(matrix, width // len(matrices)) for matrix in matrices], axis=-1)


def pack_conv(weights: np.ndarray, groups: int, merged: int, width: int) -> np.ndarray:
    """(O, I, *taps) to panels of (taps × inputs, outputs) for `merged` groups, each block-diagonal."""
    joined, outputs, inputs = groups // merged, len(weights) // groups, weights.shape[1]
    blocks = weights.reshape(merged, joined, outputs, inputs, -1).transpose(1, 0, 4, 3, 2)
    matrix = np.zeros((merged, blocks.shape[2], joined, inputs, joined, outputs), weights.dtype)
    for index, block in enumerate(blocks):
        matrix[:, :, index, :, index] = block
    return pack_panels(matrix.reshape(merged, -1, joined * outputs), width)


def pack_depthwise(weights: np.ndarray) -> np.ndarray:
    """(C, 1, *taps) to (taps, C)."""
    return np.ascontiguousarray(weights.reshape(len(weights), -1).T)


def pack_winograd(weights: np.ndarray, matrix: list[list[float]], width: int) -> np.ndarray:
    """(O, I, 3, 3) to panels of (I, O) at each point of G w Gᵀ. No BLAS: a replay must give the same bits."""
    taps = np.ascontiguousarray(weights.transpose(2, 3, 1, 0), np.float64)
    halves: list[Any] = [sum(c * tap for c, tap in zip(row, taps, strict=True)) for row in matrix]
    points = (sum(c * tap for c, tap in zip(row, half, strict=True)) for half in halves for row in matrix)
    return np.stack([pack_panels(np.asarray(point, weights.dtype), width) for point in points])


def flip(array: np.ndarray, axis: int) -> np.ndarray:
    return np.flip(array, axis).copy()


def pad(array: np.ndarray, widths: list[int]) -> np.ndarray:
    """Add zeros; `widths` are before and after each axis in turn."""
    return np.pad(array, np.reshape(widths, (-1, 2)))
