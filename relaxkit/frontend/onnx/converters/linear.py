"""Matrix products."""

import string
from collections import Counter
from typing import Any

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.converters.reductions import reduce
from relaxkit.frontend.onnx.converters.registry import MICROSOFT, converter
from relaxkit.frontend.onnx.errors import expect
from relaxkit.frontend.onnx.values import Value

# A tensor with a letter for each axis.
Term = tuple[Value, list[str]]


@converter("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return a @ b


def _scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    return x * factor if x.is_float else ops.cast(ops.cast(x, "float64") * factor, x.dtype)


def _arranged_for_product(x: Value, transposed: int, rows_first: int) -> Value:
    x = ops.move_axis(x, 0, -2) if rows_first else x
    return ops.move_axis(x, -1, -2) if transposed and x.rank > 1 else x


@converter("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    a, b = _arranged_for_product(a, transA, transBatchA), _arranged_for_product(b, transB, transBatchB)
    return _scaled(a @ b, alpha)


@converter("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Value:
    expect(b.rank == 2 and (a.rank >= 2 or not transA), "B, and a transposed A, must be matrices")
    product = fused_matmul(a, b, alpha=alpha, transA=transA, transB=transB)
    if c is None or beta == 0:
        return product
    return product + _scaled(ops.broadcastable(c, product.shape, "C"), beta)


@converter("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    """Contracts from left to right, each step one batched matmul, so that the matmul kernels serve."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    specs = left.split(",")
    expect(len(specs) == len(operands), f"the equation {equation!r} does not have {len(operands)} operands")
    hidden = max(
        (x.rank - len(spec) + 3 for x, spec in zip(operands, specs, strict=True) if "..." in spec), default=0
    )
    dots = [f"...{i}" for i in range(hidden)]

    def letters(spec: str, rank: int | None = None) -> list[str]:
        front, ellipsis, back = spec.partition("...")
        expect(set(front + back) <= set(string.ascii_letters), f"the equation {equation!r} is malformed")
        count = (hidden if rank is None else rank - len(front + back)) if ellipsis else 0
        result = [*front, *dots[hidden - count :], *back]
        expect(rank in (None, len(result)), f"the equation {equation!r} does not fit rank {rank}")
        return result

    terms = [(x, letters(spec, x.rank)) for x, spec in zip(operands, specs, strict=True)]
    counts = Counter(letter for _, axes in terms for letter in axes)
    once = sorted(letter for letter, count in counts.items() if count == 1 and letter not in dots)
    output = letters(right) if arrow else dots + once
    expect(len(set(output)) == len(output) and set(output) <= set(counts), f"{equation!r} has a bad output")

    result, *rest = map(_diagonal, terms)
    while rest:
        other = rest.pop(0)
        result = _contract(result, other, set(output).union(*(axes for _, axes in rest)))
    return _arranged(_summed(result, set(output)), output)


def _diagonal(term: Term) -> Term:
    x, axes = term
    distinct = list(dict.fromkeys(axes))
    if distinct == axes:
        return term
    x = ops.conform(x, [x.shape[axes.index(letter)] for letter in axes], "an operand with a repeated letter")

    def element(index: list[Any], data: Any) -> Any:
        return data(*(index[distinct.index(letter)] for letter in axes))

    return ops.compute("diagonal", [x.shape[axes.index(letter)] for letter in distinct], element, x), distinct


def _summed(term: Term, needed: set[str]) -> Term:
    x, axes = term
    dropped = [axis for axis, letter in enumerate(axes) if letter not in needed]
    return reduce("sum", x, dropped, keep=False), [letter for letter in axes if letter in needed]


def _arranged(term: Term, order: list[str]) -> Value:
    return ops.transpose(term[0], [term[1].index(letter) for letter in order])


def _contract(first: Term, second: Term, needed: set[str]) -> Term:
    first, second = _summed(first, needed | set(second[1])), _summed(second, needed | set(first[1]))
    shared = [letter for letter in first[1] if letter in second[1]]
    batch, inner = [c for c in shared if c in needed], [c for c in shared if c not in needed]
    rows, columns = ([letter for letter in term[1] if letter not in shared] for term in (first, second))
    a, b = _arranged(first, batch + rows + inner), _arranged(second, batch + inner + columns)
    split_a, split_b = len(batch) + len(rows), len(batch) + len(inner)
    depth = ops.broadcast_shapes(a.shape[split_a:], b.shape[len(batch) : split_b])
    row_dims, column_dims = a.shape[len(batch) : split_a], b.shape[split_b:]

    def matrix(x: Value, height: Any, width: Any) -> Value:
        lead, size = x.shape[: len(batch)], sym.product
        return ops.view(ops.broadcast_to(x, [*lead, *height, *width]), [*lead, size(height), size(width)])

    product = matrix(a, row_dims, depth) @ matrix(b, depth, column_dims)
    return ops.view(product, [*product.shape[:-2], *row_dims, *column_dims]), batch + rows + columns
