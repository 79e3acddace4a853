"""GELU and SiLU, however their products are bracketed.

Each is outer(x, f(inner(x))) for polynomials outer and inner, so both sides are multiplied out and compared.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from tvm import relax

from relaxkit.passes.core.graph import Graph, Node
from relaxkit.tir_kernels.dims import same_shape

# Coefficients by (power of x, power of f).
Polynomial = dict[tuple[int, int], float]

_HALF_X_TIMES_ONE_PLUS_F = {(1, 0): 0.5, (1, 1): 0.5}
_TANH_SCALE = math.sqrt(2 / math.pi)
_FORMS = {
    "erf": (relax.op.nn.gelu, {(1, 0): math.sqrt(0.5)}, _HALF_X_TIMES_ONE_PLUS_F),
    "tanh": (
        relax.op.nn.gelu_tanh,
        {(1, 0): _TANH_SCALE, (3, 0): 0.044715 * _TANH_SCALE},
        _HALF_X_TIMES_ONE_PLUS_F,
    ),
    "sigmoid": (relax.op.nn.silu, {(1, 0): 1.0}, {(1, 1): 1.0}),
}
_ARITHMETIC = ("add", "multiply", "divide", "power", "square")
_DEPTH = 6
# Exporters round the constants to float32, once or twice.
_TOLERANCE = 5e-7


def recognise(graph: Graph, f: Node) -> None:
    make, inner, outer = _FORMS[f.op]
    for x in _ancestors(f.args[0], _DEPTH):
        if x.known_shape is not None and _equal(_expand(f.args[0], x, f, _DEPTH), inner):
            for end in _descendants(f, 3):
                fits = end.known_shape is not None and same_shape(end.shape, x.shape)
                if fits and _equal(_expand(end, x, f, _DEPTH), outer):
                    graph.cursor = end
                    return graph.replace(end, make(x.expr))
    return None


def _ancestors(node: Node, depth: int) -> Iterator[Node]:
    if node.scalar is None:
        yield node
        if depth and node.op in _ARITHMETIC:
            yield from _ancestors(
                next((arg for arg in node.args if arg.scalar is None), node.args[0]), depth - 1
            )


def _descendants(node: Node, depth: int) -> Iterator[Node]:
    for user in node.users if depth else ():
        if user.op in _ARITHMETIC:
            yield user
            yield from _descendants(user, depth - 1)


def _expand(node: Node, x: Node, f: Node, depth: int) -> Polynomial | None:
    if node in (x, f):
        return {(int(node is x), int(node is f)): 1.0}
    if node.scalar is not None:
        return {(0, 0): node.scalar}
    if not depth or node.op not in _ARITHMETIC:
        return None
    args = [p for arg in node.args if (p := _expand(arg, x, f, depth - 1)) is not None]
    if len(args) < len(node.args):
        return None
    number = node.args[-1].scalar
    if node.op == "add":
        return {power: args[0].get(power, 0) + args[1].get(power, 0) for power in {*args[0], *args[1]}}
    if node.op == "divide":
        return _product(args[0], {(0, 0): 1 / number}) if number else None
    if node.op == "power":
        return _product(*args[:1] * int(number)) if number in (2, 3) else None
    return _product(args[0], args[-1])


def _product(*factors: Polynomial) -> Polynomial:
    total: Polynomial = defaultdict(float)
    for terms in itertools.product(*(factor.items() for factor in factors)):
        powers = sum(power[0] for power, _ in terms), sum(power[1] for power, _ in terms)
        total[powers] += math.prod(coefficient for _, coefficient in terms)
    return total


def _equal(found: Polynomial | None, wanted: Polynomial) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[power], wanted[power], rel_tol=_TOLERANCE) for power in wanted)


RULES = [(tuple(_FORMS), recognise)]
