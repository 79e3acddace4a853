"""matmul, then bias, activation and residual in any order, become `fused_linear_*`."""

from relaxkit.passes.core.epilogue import grow, suffix
from relaxkit.passes.core.graph import Graph, Node
from relaxkit.passes.core.rule import Match, fusion
from relaxkit.passes.patterns.product import Product


@fusion("linear", anchors=["matmul"])
def FuseLinear(graph: Graph, matmul: Node) -> Match:
    """Lift each matmul, with the elementwise operators that follow it, into a sub-function."""
    product, tail = Product.read(matmul), grow(matmul)
    return Match(f"linear{suffix(tail.nodes)}", [matmul, *tail.nodes], product.views, refusal=tail.refusal)
