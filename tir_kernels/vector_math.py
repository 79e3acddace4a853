"""float32 transcendental functions as plain arithmetic, which vectorizes where a library call cannot.

Coefficients are minimax fits of the relative error, lowest power first. NaN passes through all of them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

Expr = Any

_EXP = (1.0, 1.0, 0.499999934, 0.166665206, 0.0416683879, 0.00836871546, 0.00138146021)
_ERF_TOP = (1.12837915, 0.190406957, 0.0527487921, 0.00376563908, 0.000284883407, 2.05008591e-06)
_ERF_BOTTOM = (1.0, 0.502076513, 0.114109318, 0.0149692608, 0.00116254122, 3.80917365e-05)
_TANH_TOP = (1.0, 0.133797196, 0.00349403647, 2.05835104e-05, 1.33191078e-08)
_TANH_BOTTOM = (1.0, 0.467130348, 0.0258710806, 0.000328309587, 7.76203509e-07)
# Beyond these, erf and tanh round to 1.
_ERF_LIMIT, _TANH_LIMIT = 3.92, 9.02
# Adding this rounds to a whole number, and leaves that number in the low bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
# ln 2 in two parts; the first is short, so that its product with the exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_SIN_BEYOND_X = (-0.166666596, 0.00833306628, -0.000198096056, 2.60578702e-06)
# 2**180 / 2π. It is cut into parts of 29 bits, whose float64 products with a float32 are exact.
_TURNS = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E
_TURNS_IN_PARTS = [(_TURNS >> low) % 2**29 * 2.0 ** (low - 180) for low in (149, 120, 91, 62)]
_TURNS_REST = _TURNS % 2**62 * 2.0**-180
_ASIN_BEYOND_X = (0.166667539, 0.0749524175, 0.0454771019, 0.0241475848, 0.0422185962)
_ATAN_BEYOND_X = (
    *(-0.333331527, 0.199937728, -0.14211055, 0.106660035),
    *(-0.0755221173, 0.0432118285, -0.0163679069, 0.00292068665),
)


def let(value: Expr, body: Callable[[Expr], Expr]) -> Expr:
    """Name a value that is used twice: TVM's passes walk a shared expression once for each use."""
    # Not integers: TVM's simplifier fails on a named vector of them.
    if isinstance(value, tirx.Var | tirx.FloatImm) or "float" not in str(value.ty.dtype):
        return body(value)
    name = tirx.Var("t", value.ty)
    return tirx.Let(name, value, body(name))


def like(x: Expr, value: float) -> Expr:
    """A constant of x's type."""
    return tirx.const(value, str(x.ty.dtype))


def cast(element: str, x: Expr) -> Expr:
    """A scalar or vector, converted to another type of element."""
    return x.astype(str(tvm_ffi.dtype(element).with_lanes(x.ty.dtype.lanes)))


def bits_as(element: str, x: Expr) -> Expr:
    """A scalar's or vector's bits, as elements of another type."""
    dtype = tvm_ffi.dtype(element)
    return tirx.reinterpret(str(dtype.with_lanes(x.ty.dtype.lanes * x.ty.dtype.bits // dtype.bits)), x)


def magnitude(x: Expr) -> Expr:
    """The bits of |x|, for float32. Compared as integers, a NaN is the largest."""
    return bits_as("int32", x) & 0x7FFFFFFF


def at_least(x: Expr, low: Expr) -> Expr:
    """max(x, low) that keeps a NaN in x; TVM's own max drops it."""
    return let(x, lambda x: tirx.Select(x < low, low, x))


def at_most(x: Expr, high: Expr) -> Expr:
    return let(x, lambda x: tirx.Select(x > high, high, x))


def is_nan(x: Expr) -> Expr:
    """TVM's isnan, like its nearbyint, turns a vector loop into a scalar one."""
    if isinstance(x, tirx.FloatImm):  # For CUDA, TVM would take the number's address.
        return tirx.const(math.isnan(x.value), "bool")
    if str(x.ty.dtype) != "float32":
        return tirx.isnan(x)
    return magnitude(x) > 0x7F800000


def nearest_integer(x: Expr) -> Expr:
    """As an int32, ties to even, for |x| < 2²²."""
    return tirx.reinterpret("int32", x + _ROUNDER) - _ROUNDER_BITS


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return at_most(at_least(x, like(x, low)), like(x, high))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + like(x, coefficient)
    return total


def _exp_in_parts(x: Expr, bias: int, scale: Callable[[Expr, Expr], Expr]) -> Expr:
    """exp(x) = exp(r) * 2**n with |r| <= ln(2) / 2; `scale` gets exp(r), and n + `bias` in the low bits."""

    def from_rounded(rounded: Expr) -> Expr:
        rest = let(rounded - (_ROUNDER + bias), lambda n: n * -_LN2_LOW + (n * -_LN2_HIGH + x))
        return scale(let(rest, lambda r: _polynomial(r, _EXP)), bits_as("uint32", rounded))

    return let(x * math.log2(math.e) + (_ROUNDER + bias), from_rounded)


def exp(x: Expr, has_ldexp: bool = False) -> Expr:
    def scale(fraction: Expr, biased: Expr) -> Expr:
        if has_ldexp:
            n = bits_as("int32", biased) - (_ROUNDER_BITS + 2 * 127)
            return tirx.call_llvm_pure_intrin("float32", "llvm.ldexp", fraction, n)
        # In two halves, to reach the subnormals and infinity.
        half = biased >> 1 << 23
        return fraction * bits_as("float32", half) * bits_as("float32", (biased << 23) - half)

    return let(_clamp(x, -104.0, 89.0), lambda x: _exp_in_parts(x, 2 * 127, scale))


def _exp_of_normal_range(x: Expr) -> Expr:
    return let(x, lambda x: _exp_in_parts(x, 127, lambda fraction, n: fraction * bits_as("float32", n << 23)))


def exp_nonpositive(x: Expr) -> Expr:
    """A cheaper exp for x <= 0, as in a softmax. It gives 0 under -87.7, where 2**n has no exponent bits."""
    return _exp_of_normal_range(at_least(x, like(x, -88.0)))


def _odd_ratio(x: Expr, limit: float, top: Sequence[float], bottom: Sequence[float]) -> Expr:
    """x P(x²) / Q(x²) inside the limit, and exactly ±1 outside."""

    def saturated(x: Expr) -> Expr:
        ratio = let(x * x, lambda s: x * _polynomial(s, top) / _polynomial(s, bottom))
        return tirx.Select(x > limit, like(x, 1), tirx.Select(x < -limit, like(x, -1), ratio))

    return let(x, saturated)


def erf(x: Expr) -> Expr:
    return _clamp(_odd_ratio(x, _ERF_LIMIT, _ERF_TOP, _ERF_BOTTOM), -1, 1)


def tanh(x: Expr) -> Expr:
    return _clamp(_odd_ratio(x, _TANH_LIMIT, _TANH_TOP, _TANH_BOTTOM), -1, 1)


def sigmoid(x: Expr) -> Expr:
    """Beyond ±88 the cheaper exp gives 0 and infinity, and so the right limits."""
    return like(x, 1) / (_exp_of_normal_range(_clamp(-x, -88.0, 89.0)) + 1.0)


def _wave(x: Expr, phase: float) -> Expr:
    """sin(x + 2π `phase`). Whole turns are dropped from each part's product, so that no x is too large."""

    def turns(wide: Expr) -> Expr:
        fractions = (let(wide * like(wide, part), lambda p: p - tirx.trunc(p)) for part in _TURNS_IN_PARTS)
        return sum(fractions, like(wide, phase)) + wide * like(wide, _TURNS_REST)

    def folded(t: Expr) -> Expr:
        """From half a turn either way to a quarter."""
        return tirx.Select(t > 0.25, 0.5 - t, tirx.Select(t < -0.25, -0.5 - t, t))

    reduced = let(let(x.astype("float64"), turns), lambda t: t - tirx.floor(t + 0.5))
    angle = (let(reduced, folded) * like(reduced, math.tau)).astype("float32")
    return _clamp(
        let(angle, lambda a: let(a * a, lambda s: a * s * _polynomial(s, _SIN_BEYOND_X) + a)), -1, 1
    )


def sin(x: Expr) -> Expr:
    return let(x, lambda x: tirx.Select(tirx.abs(x) < 2.0**-12, x, _wave(x, 0)))


def cos(x: Expr) -> Expr:
    return let(x, lambda x: tirx.Select(tirx.abs(x) < 2.0**-12, like(x, 1), _wave(x, 0.25)))


def _with_sign_of(x: Expr, size: Expr) -> Expr:
    return bits_as("float32", magnitude(size) | (bits_as("int32", x) >> 31 << 31))


def _beyond(x: Expr, square: Expr, coefficients: Sequence[float]) -> Expr:
    """x + x³ P(x²)."""
    return let(x, lambda x: let(square, lambda s: x * s * _polynomial(s, coefficients) + x))


def _log_in_parts(x: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """x = (1 + f) * 2**n with 1 + f between √½ and √2; `combine` gets f and n."""

    def split(normal: Expr) -> Expr:
        exponent = (bits_as("int32", normal) - 0x3F3504F3) >> 23
        fraction = bits_as("float32", bits_as("int32", normal) - (exponent << 23)) - 1.0
        n = exponent.astype("float32") + tirx.Select(x < 2.0**-126, like(x, -24), like(x, 0))
        return let(fraction, lambda f: let(n, lambda n: combine(f, n)))

    return let(tirx.Select(x < 2.0**-126, x * 2.0**24, x), split)


def _log_at_the_ends(x: Expr, ordinary: Expr) -> Expr:
    x = x.astype(str(ordinary.ty.dtype))
    lowest = tirx.Select(tirx.EQ(x, like(x, 0)), like(x, -math.inf), like(x, math.nan))
    return tirx.Select(x > 0, tirx.Select(x > like(x, 3.4028234663852886e38), x, ordinary), lowest)


def log(x: Expr) -> Expr:
    def series(f: Expr, n: Expr) -> Expr:
        # log(1 + f) = 2 atanh(s) with s = f / (2 + f). And 2 s = f - s f, which keeps f exact.
        def from_ratio(s: Expr) -> Expr:
            rest = let(s * s, lambda z: z * _polynomial(z, [2 / 3, 2 / 5, 2 / 7, 2 / 9]))
            return n * _LN2_HIGH + (f + (s * (rest - f) + n * _LN2_LOW))

        return let(f / (f + 2.0), from_ratio)

    return let(x, lambda x: _log_at_the_ends(x, _log_in_parts(x, series)))


def log1p(x: Expr) -> Expr:
    """What adding 1 rounds away is put back by the slope."""

    def corrected(x: Expr, total: Expr) -> Expr:
        lost = x - bits_as("float32", bits_as("int32", total - 1.0) ^ 0)
        is_finite = tirx.And(total > 0, total < 2.0**100)
        return log(total) + tirx.Select(is_finite, lost / total, like(x, 0))

    return let(x, lambda x: let(bits_as("float32", bits_as("int32", x + 1.0) ^ 0), lambda t: corrected(x, t)))


def power(x: Expr, y: Expr) -> Expr:
    """As in C. The work is in float64, so a result that float32 can hold comes out exact."""

    def wide_log(f: Expr, n: Expr) -> Expr:
        def series(s: Expr) -> Expr:
            return s * let(s * s, lambda z: _polynomial(z, [2 / k for k in range(1, 14, 2)]))

        f, n = f.astype("float64"), n.astype("float64")
        return n * like(n, math.log(2)) + let(f / (f + like(f, 2)), series)

    def wide_exp(t: Expr) -> Expr:
        def scaled(rounded: Expr) -> Expr:
            rest = (rounded - like(t, 1.5 * 2**52)) * like(t, -math.log(2)) + t
            fraction = let(rest, lambda r: _polynomial(r, [1 / math.factorial(k) for k in range(10)]))
            exponent = (bits_as("uint64", rounded) + tirx.const(1023, "uint64")) << tirx.const(52, "uint64")
            return fraction * bits_as("float64", exponent)

        return let(t * like(t, math.log2(math.e)) + like(t, 1.5 * 2**52), scaled)

    def signed(x: Expr, y: Expr, size: Expr) -> Expr:
        exponent = _log_at_the_ends(size, _log_in_parts(size, wide_log)) * y.astype("float64")
        result = let(_clamp(exponent, -200, 200), wide_exp).astype("float32")
        result = tirx.Select(tirx.Or(tirx.EQ(size, like(x, 1)), magnitude(y) < 1), like(x, 1), result)
        is_whole = tirx.EQ(tirx.floor(y), y)
        is_odd = tirx.And(is_whole, tirx.floor(y * 0.5) < y * 0.5)
        result = _with_sign_of(tirx.Select(is_odd, x, like(x, 1)), result)
        is_finite_and_negative = tirx.And(x < 0, magnitude(x) < 0x7F800000)
        return (
            tirx.Select(
                is_finite_and_negative, tirx.Select(is_whole, like(x, 1), like(x, math.nan)), like(x, 1)
            )
            * result
        )

    return let(x, lambda x: let(y, lambda y: let(tirx.abs(x), lambda size: signed(x, y, size))))


def tan(x: Expr) -> Expr:
    return let(x, lambda x: sin(x) / cos(x))


def atan(x: Expr) -> Expr:
    def of_size(a: Expr) -> Expr:
        angle = let(tirx.Select(a > 1, 1.0 / a, a), lambda t: _beyond(t, t * t, _ATAN_BEYOND_X))
        return let(angle, lambda angle: tirx.Select(a > 1, math.pi / 2 - angle, angle))

    return let(x, lambda x: _with_sign_of(x, let(tirx.abs(x), of_size)))


def _arc(x: Expr, near_zero: Callable[[Expr], Expr], near_one: Callable[[Expr], Expr]) -> Expr:
    """`near_zero` gets asin |x|, and `near_one` gets acos |x| = 2 asin √((1 - |x|) / 2)."""

    def of_size(a: Expr) -> Expr:
        square = tirx.Select(a > 0.5, a * -0.5 + 0.5, a * a)
        angle = let(square, lambda s: _beyond(tirx.Select(a > 0.5, tirx.sqrt(s), a), s, _ASIN_BEYOND_X))
        return let(angle, lambda angle: tirx.Select(a > 0.5, near_one(angle * 2.0), near_zero(angle)))

    return let(tirx.abs(x), of_size)


def asin(x: Expr) -> Expr:
    return let(x, lambda x: _with_sign_of(x, _arc(x, lambda angle: angle, lambda angle: math.pi / 2 - angle)))


def acos(x: Expr) -> Expr:
    def of(x: Expr) -> Expr:
        return _arc(
            x,
            lambda angle: math.pi / 2 - _with_sign_of(x, angle),
            lambda angle: tirx.Select(x < 0, math.pi - angle, angle),
        )

    return let(x, of)


def _log_of_sum(excess: Expr, a: Expr) -> Expr:
    """log(1 + excess), which for a large `a` is log(2 a); its square would overflow."""
    return log1p(tirx.Select(a > 2.0**26, a, excess)) + tirx.Select(
        a > 2.0**26, like(a, math.log(2)), like(a, 0)
    )


def asinh(x: Expr) -> Expr:
    def of_size(a: Expr) -> Expr:
        return _log_of_sum(a * a / (tirx.sqrt(a * a + 1.0) + 1.0) + a, a)

    return let(x, lambda x: _with_sign_of(x, let(tirx.abs(x), of_size)))


def acosh(x: Expr) -> Expr:
    def of(x: Expr) -> Expr:
        return let(x - 1.0, lambda t: _log_of_sum(tirx.sqrt(t) * tirx.sqrt(x + 1.0) + t, x))

    return let(x, of)


def atanh(x: Expr) -> Expr:
    return let(x, lambda x: _with_sign_of(x, let(tirx.abs(x), lambda a: log1p(a * 2.0 / (1.0 - a)) * 0.5)))


_REPLACEMENTS: dict[str, Callable[..., Expr]] = {
    "pow": power,
    **{
        f.__name__: f
        for f in (sin, cos, tan, erf, tanh, sigmoid, log, log1p, asin, acos, atan, asinh, acosh, atanh)
    },
}


def without_library_calls(node: Any, has_ldexp: bool = False) -> Any:
    """An expression or statement with these polynomials in place of TVM's scalar intrinsics."""
    replacements = _REPLACEMENTS | {"exp": lambda x: exp(x, has_ldexp)}

    def replace(call: Any) -> Expr:
        name = getattr(call.op, "name", "").rpartition(".")[2]
        if name == "pow" and isinstance(call.args[1], tirx.FloatImm) and call.args[1].value in (2, 3, 4):
            return let(call.args[0], lambda x: math.prod([x] * (int(call.args[1].value) - 1), start=x))
        if name in replacements and str(call.ty.dtype) in ("float32", "float16"):
            return replacements[name](*(x.astype("float32") for x in call.args)).astype(str(call.ty.dtype))
        return call

    return tvm_ffi.structural_map(node, (tvm.ir.Call, replace))
