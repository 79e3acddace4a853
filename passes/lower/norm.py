"""A fused norm, described for the kernels of any target."""

from dataclasses import dataclass

from relaxkit.passes.epilogue import FormulaReader
from relaxkit.passes.fuse_norm import normalized_axes
from relaxkit.passes.graph import NORMS, Node
from relaxkit.passes.lower.site import Site
from relaxkit.passes.views import whole
from relaxkit.tir_kernels.dims import Shape


@dataclass(frozen=True)
class Norm:
    """tail(norm(sum of addends)); the tail includes the operator's own scale and shift."""

    addends: list[Node]
    keep_sum: bool
    centre: bool
    axes: int
    epsilon: float
    shape: Shape
    tail: FormulaReader

    @staticmethod
    def read(site: Site) -> "Norm":
        node = site.find(*NORMS)
        x, centre = node.args[0], node.op == "layer_norm"
        tail = FormulaReader(node)
        used = (node.attrs.scale, node.attrs.center) if centre else (True,)
        for op, neutral, weight, wanted in zip(
            ("multiply", "add"), (1, 0), node.args[1:], used, strict=False
        ):
            if wanted and not (weight.op == "constant" and (weight.array == neutral).all()):
                tail.apply(node, op, weight, whole(weight).broadcast_to(node.shape))
        tail.read(site.nodes[site.nodes.index(node) + 1 :])
        addends = x.args if x.op == "add" else [x]
        keep_sum = site.call_node.known_shape is None
        return Norm(
            addends, keep_sum, centre, normalized_axes(node), float(node.attrs.epsilon), node.shape, tail
        )
