"""Reads what a norm runs over."""

from relaxkit.passes.core.graph import Node, require


def normalized_axes(norm: Node) -> int:
    """How many trailing axes a norm covers."""
    axes, rank = [norm.axis(axis) for axis in norm.attrs.axes], len(norm.shape)
    require(axes == list(range(rank - len(axes), rank)), f"{norm.name!r} does not run over the last axes")
    return len(axes)
