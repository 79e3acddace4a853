"""LayerNorm or RMSNorm, with the residual add before it and the scale and shift after it."""

from relaxkit.passes.core.epilogue import grow, suffix
from relaxkit.passes.core.graph import NORMS, Graph, Node, Refusal, require
from relaxkit.passes.core.rule import Match, check, fusion
from relaxkit.passes.patterns.norm import normalized_axes
from relaxkit.tir_kernels.dims import same_shape


@fusion("norm", anchors=NORMS)
def FuseNorm(graph: Graph, norm: Node) -> Match:
    """Lift each norm into `fused_layer_norm` or `fused_rms_norm`; with an add, into `fused_add_*`.

    If the sum is needed elsewhere, as the next residual, the sub-function returns it too.
    """
    tail, total = grow(norm, kept_axes=normalized_axes(norm)), norm.args[0]
    nodes, name = [norm, *tail.nodes], f"{norm.op}{suffix(tail.nodes)}"
    if total.op != "add" or not all(
        arg.known_shape and same_shape(arg.shape, norm.shape) for arg in total.args
    ):
        return Match(name, nodes, refusal=tail.refusal)
    outputs = nodes[-1:] if total.only_user is norm else [total, nodes[-1]]
    try:
        require(
            all(total not in node.args for node in tail.nodes), f"{total.name!r} is used again after the norm"
        )
        check(graph, [total, *nodes], outputs)
    except Refusal as refusal:
        return Match(name, nodes, refusal=str(refusal))
    return Match(f"add_{name}", [total, *nodes], outputs=outputs, refusal=tail.refusal)
