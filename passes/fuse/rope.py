"""Rotary position embedding becomes `fused_rope`."""

from relaxkit.passes.core.graph import Graph, Node
from relaxkit.passes.core.rule import Match, fusion
from relaxkit.passes.patterns.rope import read_rotation


@fusion("rope", anchors=["add", "concat", "reshape"])
def FuseRoPE(graph: Graph, node: Node) -> Match | None:
    """Lift a rotation, half-split or interleaved, with the slices and transposes that feed it."""
    found = read_rotation(node)
    if found is None:
        return None
    return Match("rope_interleaved" if found.spec.interleaved else "rope", found.nodes, found.shared)
