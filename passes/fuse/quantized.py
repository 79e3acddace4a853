"""Products of 8-bit or 4-bit operands become `fused_quantized_*` and `fused_linear_4bit`.

No rounding moves: a sub-function starts at the quantized operands and ends before the next quantization.
"""

from relaxkit.passes.core.epilogue import grow, suffix
from relaxkit.passes.core.graph import CONVOLUTIONS, Graph, Node, require
from relaxkit.passes.core.rule import Match, fusion
from relaxkit.passes.patterns.product import Product
from relaxkit.passes.patterns.quantized import Centred, Scaled


@fusion("quantized", anchors=["matmul", *CONVOLUTIONS])
def FuseQuantized(graph: Graph, node: Node) -> Match | None:
    """Lift an integer product with its zero points, and the rescaling and elementwise operators after it."""
    if node.dtype != "int32":
        return None
    x, weights = map(Centred.read, node.args)
    require(weights.values.op == "constant", f"the weights {weights.values.name!r} are not constant")
    tail, kind = grow(node), "linear" if node.op == "matmul" else "conv"
    name = f"quantized_{kind}{suffix(tail.nodes)}"
    return Match(name, [node, *tail.nodes], [*x.nodes, *weights.nodes], refusal=tail.refusal)


@fusion("linear_4bit", anchors=["matmul"])
def FuseLinear4Bit(graph: Graph, matmul: Node) -> Match | None:
    """Lift a linear layer whose weights are scaled integers of 2, 4 or 8 bits, which can then stay packed."""
    if not (weights := Scaled.read(graph, matmul.args[1])):
        return None
    tail = grow(matmul)
    shared = [*Product.read(matmul).left.nodes, weights.matrix.base, *weights.matrix.nodes]
    return Match(f"linear_4bit{suffix(tail.nodes)}", [matmul, *tail.nodes], shared, refusal=tail.refusal)
