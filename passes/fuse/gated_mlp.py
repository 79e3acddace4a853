"""activation(x @ gate) * (x @ up) becomes `fused_gated_*`, whose kernel never stores the two products."""

from relaxkit.passes.core.epilogue import grow, suffix
from relaxkit.passes.core.graph import Graph, Node, require
from relaxkit.passes.core.rule import Match, fusion
from relaxkit.passes.patterns.product import Product


@fusion("gated", anchors=["matmul"])
def FuseGatedMLP(graph: Graph, first: Node) -> Match | None:
    """Lift two constant projections of one input, and the elementwise operators that combine them."""
    x, weights = first.args
    if weights.op != "constant" or len(weights.shape) != 2:
        return None
    for second in x.users:
        if second.op != "matmul" or second.position <= first.position or second.args[0] is not x:
            continue
        if second.args[1].op == "constant" and second.args[1].shape == weights.shape:
            product, _ = Product.read(first), Product.read(second)
            tail = grow(first, second)
            meet = _followers(first) & _followers(second)
            require(tail.nodes or not meet, tail.refusal or "the two products are not combined elementwise")
            if tail.nodes:
                return Match(f"gated{suffix(tail.nodes)}", [first, second, *tail.nodes], product.left.nodes)
    return None


def _followers(node: Node, depth: int = 3) -> set[Node]:
    """The products that this value soon reaches."""
    further = (_followers(user, depth - 1) for user in node.users if depth)
    return {user for user in node.users if user.op == "multiply"}.union(*further)
