"""Reads an operand of an integer product."""

from dataclasses import dataclass

from relaxkit.passes.core.graph import Node, require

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
