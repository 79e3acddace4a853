"""Operators on weights run at compile time, through `derive`, unless the result would be larger."""

import math

from relaxkit import weight_transforms
from relaxkit.passes import views
from relaxkit.passes.graph import Expr, Graph, Node
from relaxkit.tir_kernels.dims import is_static
from relaxkit.weights import derive

_ARITHMETIC = ("add", "subtract", "multiply", "divide", "negative", "sqrt")
_FLOATS = ("float16", "float32", "float64")
# A result this small is worth folding even if it is larger than its sources.
_SMALL = 4096
_MOST_PADDING = 8


def _foldable(node: Node, args: list[Node]) -> bool:
    if not args or any(arg.op != "constant" for arg in args) or node.known_shape is None:
        return False
    if not is_static(*node.shape) or not all(
        arg.dtype.startswith(("float", "int", "uint", "bool")) for arg in args
    ):
        return False
    return 0 < math.prod(node.shape) <= max(_SMALL, sum(math.prod(arg.shape) for arg in args))


def fold_view(graph: Graph, node: Node) -> Expr:
    is_part = node.op == "getitem" and node.args[0].op == "split"
    sources = node.args[0].args if is_part else node.args
    if len(sources) != 1 or not _foldable(node, sources):
        return None
    view = views.apply(node, views.whole(sources[0]))
    strides = [view.stride(axis) for axis in range(len(node.shape))] if view else [None]
    if view is None or not is_static(view.start, *strides):
        return None
    return derive(
        weight_transforms.strided, sources[0].expr, shape=node.shape, strides=strides, start=view.start
    )


def fold_arithmetic(graph: Graph, node: Node) -> Expr:
    if not _foldable(node, node.args) or node.dtype not in _FLOATS:
        return None
    sources = [arg.expr for arg in node.args]
    if node.op == "astype":
        return (
            derive(weight_transforms.astype, *sources, dtype=node.dtype)
            if node.args[0].dtype in _FLOATS
            else None
        )
    if node.op == "concat":
        return derive(weight_transforms.concat, *sources, axis=node.axis(node.attrs.axis or 0))
    return derive(weight_transforms.elementwise, *sources, op=node.op)


def fold_rearrangement(graph: Graph, node: Node) -> Expr:
    """The flips and zero padding that turn a transposed convolution's weights into an ordinary one's."""
    if [arg.op for arg in node.args] != ["constant"] or not node.dtype.startswith("float"):
        return None
    source, attrs = node.args[0].expr, node.attrs
    if node.op == "flip":
        return None if attrs.axis is None else derive(weight_transforms.flip, source, axis=int(attrs.axis))
    widths = [int(width) for width in attrs.pad_width]
    modest = math.prod(node.shape) <= max(_SMALL, _MOST_PADDING * math.prod(node.args[0].shape))
    if attrs.pad_mode == "constant" and attrs.pad_value == 0 and min(widths, default=-1) >= 0 and modest:
        return derive(weight_transforms.pad, source, widths=widths)
    return None


RULES = [
    (("flip", "pad"), fold_rearrangement),
    ((*views.VIEWS, "getitem"), fold_view),
    ((*_ARITHMETIC, "astype", "concat"), fold_arithmetic),
]
