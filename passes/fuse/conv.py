"""A convolution, with its bias, activation and residual, becomes `fused_conv_*`."""

from relaxkit.passes.core.epilogue import grow, suffix
from relaxkit.passes.core.graph import CONVOLUTIONS, Graph, Node, require
from relaxkit.passes.core.rule import Match, fusion


@fusion("conv", anchors=CONVOLUTIONS)
def FuseConv(graph: Graph, conv: Node) -> Match:
    """Lift each convolution with the elementwise operators that follow it.

    `Canonicalize` folds BatchNorm into it, and `UseChannelsLast` gives it the layout that the kernels need.
    """
    require(conv.dtype.startswith("float"), f"{conv.name!r} is {conv.dtype}, not floating point")
    require(all(arg.dtype == conv.dtype for arg in conv.args), f"{conv.name!r} mixes types")
    tail = grow(conv)
    return Match(f"conv{suffix(tail.nodes)}", [conv, *tail.nodes], refusal=tail.refusal)
