"""x / sqrt(mean(x²) + ε) is `rms_norm`, and `layer_norm` when x is centred first.

Both get a scale of one: the model's own scale and shift stay behind them, as an epilogue.
"""

import numpy as np
from tvm import relax

from relaxkit.passes.core.graph import Expr, Graph, Node
from relaxkit.tir_kernels.dims import is_static, same_shape


def recognise(graph: Graph, node: Node) -> Expr:
    for x, other in (node.args, node.args[::-1]) if node.op == "multiply" else (node.args,):
        total = _under_root(other, inverse=node.op == "multiply")
        if total is None or total.op != "add" or not x.known_shape or not node.known_shape:
            continue
        for mean, epsilon in (total.args, total.args[::-1]):
            axes = _mean_axes(mean, x)
            if axes and epsilon.scalar is not None and same_shape(x.shape, node.shape):
                if (norm := _norm(x, _squared(mean.args[0]), axes, epsilon.scalar)) is not None:
                    return norm
    return None


def _norm(x: Node, squared: Node | None, axes: list[int], epsilon: float) -> Expr:
    shape = [x.shape[axis] for axis in axes]
    if squared is None or not is_static(*shape) or x.dtype not in ("float16", "float32"):
        return None
    ones, zeros = (relax.const(np.full(shape, value, x.dtype)) for value in (1, 0))
    source = _centred(x, axes)
    if source is not None and source is _centred(squared, axes):
        return relax.op.nn.layer_norm(source.expr, ones, zeros, axes, epsilon)
    return relax.op.nn.rms_norm(x.expr, ones, axes, epsilon) if squared is x else None


def _under_root(node: Node, inverse: bool) -> Node | None:
    """v, where the node is sqrt(v), or 1 / sqrt(v) if `inverse`."""
    exponent = node.args[1].scalar if node.op == "power" else {"sqrt": 0.5, "rsqrt": -0.5}.get(node.op)
    if exponent == (-0.5 if inverse else 0.5):
        return node.args[0]
    if inverse and node.op == "divide" and node.args[0].scalar == 1:
        return _under_root(node.args[1], inverse=False)
    return None


def _squared(node: Node) -> Node | None:
    is_square = node.op == "square" or (node.op == "power" and node.args[1].scalar == 2)
    return node.args[0] if is_square or (node.op == "multiply" and node.args[0] is node.args[1]) else None


def _mean_axes(mean: Node, like: Node) -> list[int] | None:
    """The axes of a mean that keeps its dimensions, if they are the last ones."""
    if mean.op != "mean" or not mean.attrs.keepdims or mean.attrs.axis is None:
        return None
    if mean.args[0].known_shape is None or not same_shape(mean.args[0].shape, like.shape):
        return None
    axes = sorted(like.axis(axis) for axis in mean.attrs.axis)
    return axes if axes == list(range(len(like.shape)))[len(like.shape) - len(axes) :] else None


def _centred(node: Node, axes: list[int]) -> Node | None:
    """y, where the node is y - mean(y)."""
    if node.op != "subtract":
        return None
    source, mean = node.args
    return source if _mean_axes(mean, node) == axes and mean.args[0] is source else None


RULES = [(("divide", "multiply"), recognise)]
