"""activation(x @ gate) * (x @ up) becomes `fused_gated_*`, whose kernel never stores the two products."""

from collections.abc import Callable

from relaxkit.passes.core.epilogue import LONGEST, grow, suffix
from relaxkit.passes.core.graph import Graph, Node, require
from relaxkit.passes.core.rule import Match, fusion
from relaxkit.passes.patterns.product import Product, is_fixed_matrix


@fusion("gated", anchors=["matmul"])
def FuseGatedMLP(graph: Graph, first: Node) -> Match | None:
    """Lift two constant projections of one input, and the elementwise operators that combine them."""
    x, weights = first.args
    if not is_fixed_matrix(weights):
        return None
    for second in sorted(_nearby_products(first), key=lambda node: node.position):
        if second.position <= first.position or second.args[0] is not x:
            continue
        if is_fixed_matrix(second.args[1]) and second.args[1].shape == weights.shape:
            product, _ = Product.read(first), Product.read(second)
            tail = grow(first, second)
            meet = _followers(first) & _followers(second)
            require(tail.nodes or not meet, tail.refusal or "the two products are not combined elementwise")
            if tail.nodes:
                return Match(f"gated{suffix(tail.nodes)}", [first, second, *tail.nodes], product.left.nodes)
    return None


def _nearby_products(first: Node) -> set[Node]:
    """Those that flow into what follows `first`. To try all of an input's products would be quadratic."""
    later = _reached([first], lambda node: node.users)
    return {
        arg
        for node in _reached(later[1:], lambda node: node.args)
        for arg in node.args[:3]
        if arg.op == "matmul"
    }


def _reached(starts: list[Node], neighbours: Callable[[Node], list[Node]]) -> list[Node]:
    """The nearest nodes on this side of any other product."""
    nodes = list(starts)
    for node in nodes:
        room = len(starts) + LONGEST - len(nodes)
        nodes += [n for n in neighbours(node)[:room] if n.op != "matmul" and n.args and n not in nodes]
    return nodes


def _followers(node: Node, depth: int = 3) -> set[Node]:
    """The products that this value soon reaches."""
    further = (_followers(user, depth - 1) for user in node.users if depth)
    return {user for user in node.users if user.op == "multiply"}.union(*further)
