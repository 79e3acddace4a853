"""Products of 8-bit or 4-bit operands become `fused_quantized_*` and `fused_linear_4bit`.

No rounding moves: a sub-function starts at the quantized operands and ends before the next quantization.
"""

from dataclasses import dataclass

from relaxkit.passes.epilogue import grow, suffix
from relaxkit.passes.fuse_linear import Product
from relaxkit.passes.graph import CONVOLUTIONS, Graph, Node, require
from relaxkit.passes.rule import FUSION, Match, fusion

_BYTES = ("int8", "uint8")


@dataclass(frozen=True)
class Centred:
    """An int32 operand that is `values` less `zero`, perhaps with its channels then moved last."""

    values: Node
    zero: Node | None
    permutation: Node | None
    nodes: list[Node]

    @staticmethod
    def read(node: Node) -> "Centred":
        nodes, permutation, zero = [], None, None
        if node.op == "permute_dims":
            nodes, permutation, node = [node], node, node.args[0]
        if node.op == "subtract":
            nodes.append(node)
            node, zero = node.args
            if zero.op == "astype":
                nodes.append(zero)
                zero = zero.args[0]
            require(zero.dtype in _BYTES, f"the zero point {zero.name!r} is not 8-bit")
        require(
            node.op == "astype" and node.args[0].dtype in _BYTES,
            f"{node.name!r} is not a widened 8-bit tensor",
        )
        return Centred(node.args[0], zero, permutation, [*nodes, node])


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
    """Lift a linear layer whose weights are unpacked from 4 bits, so that they can stay packed."""
    transposed = matmul.args[1]
    unpack = transposed.args[0] if transposed.op == "permute_dims" else transposed
    if unpack is transposed or unpack.op != "function":
        return None
    if graph.builder.get()[unpack.value.op].attrs.get(FUSION) != "unpack_4bit":
        return None
    require(all(arg.op == "constant" for arg in unpack.args), "the 4-bit weights are not constant")
    tail, shared = grow(matmul), [*Product.read(matmul).left.nodes, unpack, transposed]
    return Match(f"linear_4bit{suffix(tail.nodes)}", [matmul, *tail.nodes], shared, refusal=tail.refusal)
