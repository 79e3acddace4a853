"""softmax(mask(scale(q @ kᵀ))) @ v becomes `fused_attention`, with the transposes on both sides of it."""

from relaxkit.passes.core.graph import Graph, Node
from relaxkit.passes.core.rule import Match, fusion
from relaxkit.passes.patterns.attention import read_attention


@fusion("attention", anchors=["softmax"])
def FuseAttention(graph: Graph, softmax: Node) -> Match | None:
    """Lift attention, with any elementwise mask, bias or cap, grouped heads, and the merging of heads."""
    found = read_attention(softmax)
    return Match("attention", found.nodes, found.shared) if found else None
