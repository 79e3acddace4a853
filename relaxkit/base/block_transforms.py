"""Weight transforms to blocks of small integers, for the formats in `tir_kernels.formats`.

A block is a header of words, then its pieces. Up to 8 bits, word i of a piece holds the values i, i + n,
i + 2n and i + 3n of its 4n, one in each byte; narrower values share bytes with those of the next words.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from relaxkit.base.weight_transforms import in_blocks, strided

# Sixteen values of this length on each side, with their rounding, have a dot product of under 2¹⁵.
LONGEST_HALF = 179
# The same for up to 1,024 values in 16 bits and a product of under 2³¹: √2³¹ less √1024 / 2, and a margin.
LONGEST_BLOCK = 46300
# A word of int16 holds values that lie this far apart.
PAIR_DISTANCE = 16
# Where the largest value of a piece may land, counted from the last code.
_OVERSHOOTS = (-0.9, -0.45, 0.0, 0.45, 0.9)
_BALANCING_ROUNDS = 3
_CACHED_VALUES = 1 << 16


def row_factors(*matrices: np.ndarray) -> np.ndarray:
    """The size of each row of (K, N) matrices, once their columns are of one size too (Sinkhorn's iteration).

    A trained layer has small weights where its inputs are large, and a block's scale would round those away.
    """
    with np.errstate(all="ignore"):
        squares, rows = [np.square(matrix) for matrix in matrices], np.ones(len(matrices[0]), np.float32)
        for _ in range(_BALANCING_ROUNDS):
            columns = [_or_one(np.einsum("kn,k->n", each, 1 / rows) / len(rows)) for each in squares]
            totals: Any = sum(np.einsum("kn,n->k", a, 1 / b) for a, b in zip(squares, columns, strict=True))
            rows = _or_one(totals / np.float32(sum(map(len, columns))))
    return np.sqrt(rows)


def _or_one(sizes: np.ndarray) -> np.ndarray:
    return np.where((sizes > 1e-30) & (sizes < 1e30), sizes, np.float32(1))


def rounded_blocks(
    matrix: np.ndarray, *factors: np.ndarray, bits: int, block: int, pieces: int, offset: int, short: bool
) -> np.ndarray:
    """(..., K, N), divided by its `row_factors`, to words. The header is one scale, or two in bfloat16.

    Values are stored plus `offset`. No half of a `short` piece is longer than `LONGEST_HALF`.
    """
    columns = matrix.shape[-1]
    blocks = in_blocks(matrix / factors[0][:, None] if factors else matrix, block)
    blocks = blocks.reshape(-1, pieces, block // pieces, columns)
    packed = np.empty((len(blocks), 1 + block * bits // 32, columns), np.uint32)
    for place in _chunks(len(blocks), block, columns):
        scales, codes = _rounded(np.ascontiguousarray(blocks[place]), bits, short)
        header = scales[:, 0] if pieces == 1 else scales[:, 0] >> 16 | scales[:, 1]
        words = _words(codes.view(np.uint8) + np.uint8(offset), bits)
        packed[place] = np.concatenate([header, words.reshape(len(words), -1, words.shape[-1])], axis=1)
    return packed.view(np.int32).reshape(*matrix.shape[:-2], -1, columns)


def _rounded(blocks: np.ndarray, bits: int, short: bool) -> tuple[np.ndarray, np.ndarray]:
    """The bits of the scales of (blocks, pieces, values, N), and its signed codes."""
    middle = 1 << bits - 1
    with np.errstate(all="ignore"):  # A scale of zero, infinity or NaN decides the product by itself.
        scales = _spanning_scales(blocks, short) if bits == 8 else _closest_scales(blocks, middle)
        if blocks.shape[1] == 2:  # A scale that spans its piece must not shrink.
            scales = (scales * np.float32(1 + 2**-8 * (bits == 8))).astype(ml_dtypes.bfloat16).astype("f")
        codes = np.clip(np.rint(np.nan_to_num(blocks / scales, copy=False)), -middle, middle - 1)
    return scales.view(np.uint32), codes.astype(np.int8)


def _spanning_scales(pieces: np.ndarray, short: bool) -> np.ndarray:
    scales = np.abs(pieces).max(axis=-2, keepdims=True) / np.float32(127)
    if short:
        halves = np.square(pieces / scales).reshape(*pieces.shape[:2], 2, -1, pieces.shape[-1]).sum(axis=-2)
        scales *= np.fmax(np.sqrt(halves.max(axis=-2, keepdims=True)) / np.float32(LONGEST_HALF), 1)
    return scales


def _closest_scales(pieces: np.ndarray, middle: int) -> np.ndarray:
    """The scales with the least squared error, in which large values count most.

    The codes reach further below zero than above, so a scale's sign puts the largest value there.
    """
    high, low = pieces.max(axis=-2, keepdims=True), pieces.min(axis=-2, keepdims=True)
    largest = np.where(high > -low, high, low)
    values = pieces / np.where(largest == 0, np.float32(1), largest)
    total = functools.partial(np.einsum, "bpkn,bpkn->bpn")
    importance = np.abs(values) + np.sqrt(total(values, values) / pieces.shape[-2])[:, :, None]
    weighted, codes = importance * values, np.empty_like(values)
    best, scales = np.zeros((2, *largest[:, :, 0].shape), np.float32)
    for overshoot in _OVERSHOOTS:
        np.multiply(values, -middle - overshoot, out=codes)
        np.rint(codes, out=codes).clip(-middle, middle - 1, out=codes)
        overlap = total(weighted, codes)
        scale = overlap / total(importance, np.square(codes, out=codes))
        scales, best = np.where(scale * overlap > best, scale, scales), np.fmax(scale * overlap, best)
    return scales[:, :, None] * largest


def int16_blocks(matrix: np.ndarray, block: int) -> np.ndarray:
    """(..., K, N) to words: for each block a row of scales, then pairs of values."""
    columns = matrix.shape[-1]
    blocks = in_blocks(matrix, block).reshape(-1, block, columns)
    packed = np.empty((len(blocks), 1 + block // 2, columns), np.uint32)
    for place in _chunks(len(blocks), block, columns):
        values = np.ascontiguousarray(blocks[place])
        largest = np.abs(values).max(axis=1, keepdims=True)
        with np.errstate(all="ignore"):
            unit = values / largest
            if not np.isfinite(largest).all() or not largest.all():  # Infinities keep their signs.
                unit = np.where(np.isinf(values), np.sign(values), np.nan_to_num(unit))
            top = np.fmin(LONGEST_BLOCK / np.sqrt(np.einsum("bkn,bkn->bn", unit, unit))[:, None], 32767)
        codes = np.rint(unit * top).astype(np.int16).view(np.uint16).astype(np.uint32)
        pairs = codes.reshape(len(codes), -1, 2, PAIR_DISTANCE, codes.shape[-1])
        words = (pairs[:, :, 0] | pairs[:, :, 1] << 16).reshape(len(codes), block // 2, -1)
        packed[place] = np.concatenate([(largest / top).view(np.uint32), words], axis=1)
    return packed.view(np.int32).reshape(*matrix.shape[:-2], -1, columns)


def _chunks(blocks: int, block: int, columns: int) -> Iterator[Any]:
    """Parts of (blocks, ..., N) that stay in the cache."""
    width = _CACHED_VALUES // block
    step = max(width // columns, 1)
    for first, start in itertools.product(range(0, blocks, step), range(0, columns, width)):
        yield slice(first, first + step), ..., slice(start, start + width)


def stored_blocks(
    packed: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray,
    bits: int,
    pieces: int,
    offset: int,
    symmetric: bool,
) -> np.ndarray:
    """MatMulNBits' bytes (N, blocks, ·) to words. The header is a scale and, unless `symmetric`, a shift."""
    middle, (columns, blocks) = 1 << bits - 1, scales.shape
    header = np.stack([scales.T] if symmetric else [scales.T, ((middle - zeros) * scales).T], axis=1)
    stored = strided(packed, [packed[0].size, columns], [1, packed[0].size], 0)
    fields = np.stack([stored >> place & 2**bits - 1 for place in range(0, 8, bits)], axis=1)
    codes = fields.reshape(blocks, pieces, -1, columns) + np.uint8((offset - middle) % 256)
    parts = header.astype(np.float32).view(np.uint32), _words(codes, bits).reshape(blocks, -1, columns)
    return np.concatenate(parts, axis=1).view(np.int32).reshape(-1, columns)


def _words(codes: np.ndarray, bits: int) -> np.ndarray:
    """Pieces (..., values, N) of unsigned codes to (..., steps, words in a step, N)."""
    quarters = codes.reshape(*codes.shape[:-2], 4, -1, codes.shape[-1])
    words = _joined([quarters[..., i, :, :].astype(np.uint32) for i in range(4)], 8)
    parts = 4 if bits == 6 else 8 // bits
    steps = [words[..., i::parts, :] for i in range(parts)]
    if bits == 6:  # The fourth word lies in the spare bits of the others.
        return np.stack([steps[i] | (steps[3] >> 2 * i & 0x03030303) << 6 for i in range(3)], axis=-2)
    return _joined(steps, bits)[..., None, :]


def _joined(fields: list[np.ndarray], bits: int) -> np.ndarray:
    return functools.reduce(np.bitwise_or, (field << bits * i for i, field in enumerate(fields)))
