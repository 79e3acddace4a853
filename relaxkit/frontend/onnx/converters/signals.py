"""Fast Fourier transforms, whose short steps are products with a matrix of sines and cosines."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relax

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.converters.registry import choice, converter
from relaxkit.frontend.onnx.converters.shapes import padded
from relaxkit.frontend.onnx.errors import expect
from relaxkit.frontend.onnx.integers import constant_integers, integer, sizes
from relaxkit.frontend.onnx.symbols import Dim
from relaxkit.frontend.onnx.values import Value, constant, scalar

Complex = tuple[Value, Value]
# A product of this size costs less than the passes over memory that would cut it further.
_LONGEST_STEP = 128
# Above this, a prime length is cheaper as a convolution.
_LONGEST_PRIME = 1024


def _roots(steps: Value, period: Dim, sign: int, dtype: str) -> Complex:
    """exp(± 2πi steps / period)."""
    period = sym.at_least(period, 1)
    steps = ops.elementwise("mod", steps, period)
    # π is rounded, which would leave 1e-16 where a quarter turn has 0.
    is_quarter = ops.equal(ops.elementwise("mod", steps * 4, period), 0)
    angles = ops.cast(steps, "float64") * (2 * math.pi * sign) / period
    waves = (ops.elementwise(name, angles) for name in ("cos", "sin"))
    cos, sin = (ops.cast(ops.where(is_quarter, ops.elementwise("round", w), w), dtype) for w in waves)
    return cos, sin


def _table(rows: Dim, columns: Dim, period: Dim, sign: int, dtype: str) -> Complex:
    """The roots for row × column."""
    if any(map(sym.is_symbolic, (rows, columns, period))):
        return _roots(ops.unsqueeze(ops.arange(0, rows), 1) * ops.arange(0, columns), period, sign, dtype)
    steps = np.outer(np.arange(rows), np.arange(columns)) % period
    roots = np.exp(2j * np.pi * sign / period * steps)
    roots = np.where(4 * steps % period == 0, roots.round(), roots)
    return constant(roots.real, dtype), constant(roots.imag, dtype)


def _times(x: Sequence[Value], y: Complex, multiply: Callable[..., Value] = operator.mul) -> Complex:
    """`x` may have only a real part."""
    a, b = multiply(x[0], y[0]), multiply(x[0], y[1])
    for part in x[1:]:
        a, b = a - multiply(part, y[1]), b + multiply(part, y[0])
    return a, b


def _resized(x: Sequence[Value], length: Dim) -> list[Value]:
    """Cut, or padded with zeros, along the last axis."""
    widths = [*[(0, 0)] * (x[0].rank - 1), (0, sym.simplify(length - x[0].shape[-1]))]
    return [ops.view(padded(part, widths, constant(0, part.dtype)), [*part.shape[:-1], length]) for part in x]


def _fft(x: Sequence[Value], factors: Sequence[Dim], sign: int) -> Complex:
    """Cooley and Tukey's, along the last axis, whose length is the product of `factors`."""
    (first, *others), (*batch, length), dtype = factors, x[0].shape, x[0].dtype
    if not others:
        return _times(x, _table(first, first, first, sign, dtype), ops.matmul)
    rest = sym.product(others)
    x = _fft([ops.move_axis(ops.view(part, [*batch, first, rest]), -1, -2) for part in x], [first], sign)
    twiddled = _times(x, _table(rest, first, length, sign, dtype))
    x = _fft([ops.move_axis(part, -1, -2) for part in twiddled], others, sign)
    real, imaginary = (ops.view(ops.move_axis(part, -1, -2), [*batch, length]) for part in x)
    return real, imaginary


def _factors(length: int) -> list[int]:
    """Few and alike. The last is even if any is, which keeps the middle frequency of a real signal real."""
    if length <= _LONGEST_STEP:
        return [length]
    steps = math.ceil(math.log(length, _LONGEST_STEP) - 1e-9)
    divisors = (n for n in range(2, math.isqrt(length) + 1) if length % n == 0)
    fitting = [n for d in divisors for n in (d, length // d) if length % 2 or length // n % 2 == 0]
    first = min(fitting, key=lambda n: abs(math.log(n / length ** (1 / steps))), default=None)
    return [length] if first is None else [*_factors(first), *_factors(length // first)]


def _by_convolution(x: Sequence[Value], length: Dim, sign: int) -> Complex:
    """Bluestein's: j k = (j² + k² - (k - j)²) / 2, so any length takes transforms of a convenient one."""
    if sym.is_symbolic(length):
        doubled = ops.apply(relax.op.astype, scalar(2 * length), "float64")
        side = ops.elementwise("ceil", ops.sqrt(doubled))
        factors = current().read_dims(ops.view(ops.cast(side, "int64"), [1])) * 2
    else:
        factors = _factors(1 << (2 * length - 1).bit_length())
    size, dtype = sym.product(factors), x[0].dtype
    places = ops.arange(0, size)
    distance = ops.minimum(places, size - places)
    chirp = _roots(distance * distance, 2 * length, sign, dtype)
    spectrum = _times(
        _fft(_times(_resized(x, size), chirp), factors, -1),
        _fft([chirp[0] / size, -chirp[1] / size], factors, -1),
    )
    real, imaginary = _resized(_times(_fft(spectrum, factors, 1), chirp), length)
    if len(x) == 1:  # Rounding must not give a phase to the frequencies that have none.
        is_real = ops.equal(
            ops.elementwise("mod", ops.arange(0, length) * 2, sym.at_least(length, 1)),
            0,
        )
        imaginary = ops.where(is_real, 0, imaginary)
    return real, imaginary


def _transform(x: Value, length: Dim, outputs: Dim, inverse: int) -> list[Value]:
    """The real and imaginary parts of the transform of (..., samples, 1 or 2) along the samples."""
    choice("the last dimension", count := current().static(x.shape[-1], "the last dimension"), [1, 2])
    current().require(length > 0, "a length of at least 1")
    parts, sign = ops.unstack(x, count, -1), 1 if inverse else -1
    if sym.is_symbolic(length) or max(factors := _factors(length)) > _LONGEST_PRIME:
        result = _by_convolution(parts, length, sign)
    else:
        result = _fft(_resized(parts, length), factors, sign)
    kept = [ops.window(part, -1, 0, outputs) for part in result]
    return [part / length for part in kept] if inverse else kept


@converter("DFT")
def dft(
    x: Value,
    length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Value:
    (along,) = map(x.axis, constant_integers(axis, "the axis") if axis else [-2 if opset >= 20 else 1])
    expect(along < x.rank - 1, "the last axis holds the real and imaginary parts")
    x, to_real = ops.move_axis(x, along, -2), inverse and onesided
    given = x.shape[-2]
    (size,) = sizes(
        [integer(length, "dft_length") if length else 2 * (given - 1) if to_real else given], "dft_length"
    )
    half = sym.simplify(size // 2 + 1)
    x = ops.window(x, -2, 0, sym.at_most(given, half if to_real else size))
    if to_real:
        # Each frequency but the first and the middle one also stands for its mirror image.
        twice = ops.unsqueeze(ops.arange(0, x.shape[-2]), 1) * 2
        x = ops.where((twice > 0) & (twice < size), x * 2, x)
    parts = _transform(x, size, half if onesided and not inverse else size, inverse)
    return ops.move_axis(ops.stack(parts[: 1 if to_real else 2], -1), -2, along)


@converter("STFT")
def stft(
    x: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int = 1
) -> Value:
    x = ops.unsqueeze(x, 2) if x.rank == 2 else x
    expect(
        x.rank == 3 and (window or length),
        "the signal must have rank 3, and a window or frame_length be given",
    )
    size = window.shape[0] if window and not length else integer(length or step, "frame_length")
    size, hop = sizes([size, integer(step, "frame_step")], "frame_length and frame_step")
    current().require(hop > 0, "a frame_step of at least 1")
    current().require(size <= x.shape[1], "a signal as long as a frame")
    (frames,) = sizes([(x.shape[1] - size) // sym.at_least(hop, 1) + 1], "the number of frames")

    def sample(index: list[Any], data: Any, hop: Any) -> Any:
        return data(index[0], index[1] * hop + index[2], index[3])

    x = ops.compute("frames", [x.shape[0], frames, size, x.shape[2]], sample, x, sym.prim(hop))
    if window is not None:
        x = x * ops.unsqueeze(ops.conform(window, [size], "the window"), 1)
    return ops.stack(_transform(x, size, sym.simplify(size // 2 + 1) if onesided else size, 0), -1)
