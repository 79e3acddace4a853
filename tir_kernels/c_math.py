"""Floating-point functions from the C library, which CUDA has under the same names."""

from tvm import tirx

from relaxkit.tir_kernels.vector_math import Expr, let, like


def call(name: str, *arguments: Expr) -> Expr:
    dtype = str(arguments[0].ty.dtype)
    wide, suffix = ("float64", "") if dtype == "float64" else ("float32", "f")
    return tirx.call_pure_extern(wide, name + suffix, *(x.astype(wide) for x in arguments)).astype(dtype)


def remainder(a: Expr, b: Expr) -> Expr:
    """With the sign of `a`. TVM's a - trunc(a / b) * b loses every digit when the quotient is large."""
    return call("fmod", a, b)


def _overshoots(rest: Expr, b: Expr) -> Expr:
    return tirx.any(tirx.all(rest < 0, b > 0), tirx.all(rest > 0, b < 0))


def floor_remainder(a: Expr, b: Expr) -> Expr:
    """With the sign of `b`."""

    def corrected(rest: Expr) -> Expr:
        return tirx.Select(
            rest == 0, call("copysign", rest, b), tirx.Select(_overshoots(rest, b), rest + b, rest)
        )

    return let(remainder(a, b), corrected)


def floor_quotient(a: Expr, b: Expr) -> Expr:
    """As in Python, where 1 // 0.1 is 9: the floor of the rounded quotient would be 10."""

    def nearest(quotient: Expr) -> Expr:
        whole = let(tirx.floor(quotient), lambda low: tirx.Select(quotient - low > 0.5, low + 1, low))
        return tirx.Select(quotient == 0, call("copysign", like(a, 0), a / b), whole)

    def from_rest(rest: Expr) -> Expr:
        return let((a - rest) / b - tirx.Select(_overshoots(rest, b), like(a, 1), like(a, 0)), nearest)

    return tirx.Select(b == 0, a / b, let(remainder(a, b), from_rest))
