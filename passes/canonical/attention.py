"""Relax's attention operator is spelt out, so that `FuseAttention` takes it like any other attention.

TVM's own lowering gives grouped heads the wrong keys, has no window, and is slow.
"""

import math

from tvm import relax

from relaxkit.base.errors import RelaxkitError
from relaxkit.passes.core.graph import Expr, Graph, Node
from relaxkit.tir_kernels.dims import Dim, as_expr, is_static, most, same, simplify

op = relax.op


def spell_out(graph: Graph, node: Node) -> Expr:
    wide = "float64" if node.dtype == "float64" else "float32"
    q, k, v, *bias = (arg.expr if arg.dtype == wide else op.astype(arg.expr, wide) for arg in node.args)
    (_, queries, heads, width), keys = node.args[0].shape, node.args[1].shape[1]
    k, v = (_for_each_head(x, arg, heads) for x, arg in ((k, node.args[1]), (v, node.args[2])))
    scores = op.matmul(op.permute_dims(q, [0, 2, 1, 3]), op.permute_dims(k, [0, 1, 3, 2]))
    if node.attrs.scale is not None or is_static(width):
        scale = width**-0.5 if node.attrs.scale is None else node.attrs.scale.value
        scores = op.multiply(scores, relax.const(scale, wide))
    else:
        scores = op.divide(scores, op.sqrt(op.astype(_positions(width, 1), wide)))
    if bias:
        scores = op.add(scores, bias[0])
    if (visible := _visible(node, queries, keys)) is not None:
        scores = op.where(visible, scores, relax.const(-math.inf, wide))
    mixed = op.permute_dims(op.matmul(op.nn.softmax(scores), v), [0, 2, 1, 3])
    return mixed if node.dtype == wide else op.astype(mixed, node.dtype)


def _for_each_head(x: Expr, like: Node, heads: Dim) -> Expr:
    """(batch, length, groups, width) to (batch, heads, length, width)."""
    batch, length, groups, width = like.shape
    x = op.permute_dims(x, [0, 2, 1, 3])
    if same(groups, heads):
        return x
    grouped = [batch, groups, simplify(heads // groups), length, width]
    repeated = op.broadcast_to(op.expand_dims(x, 2), [*map(as_expr, grouped)])
    return op.reshape(repeated, [*map(as_expr, (batch, heads, length, width))])


def _positions(start: Dim, count: Dim) -> Expr:
    return op.reshape(op.arange(as_expr(start), as_expr(start + count), dtype="int64"), [as_expr(count)])


def _visible(node: Node, queries: Dim, keys: Dim) -> Expr:
    """A query sees the keys up to its diagonal; with a window, only the last so many of those."""
    mask, window = node.attrs.causal_mask, node.attrs.window_size
    if mask not in (None, "TopLeft", "BottomRight"):
        raise RelaxkitError(f"attention {node.name!r}: causal_mask is TopLeft or BottomRight, not {mask!r}")
    if window is not None and (mask is None or window.value < 1):
        raise RelaxkitError(
            f"attention {node.name!r}: a window needs a causal_mask, and a size of at least 1"
        )
    if mask is None:
        return None
    offset = 0 if mask == "TopLeft" else simplify(most(keys - queries, queries - keys))
    visible = op.less_equal(_positions(0, keys), op.expand_dims(_positions(offset, queries), 1))
    if window is None:
        return visible
    oldest = op.expand_dims(_positions(offset - window.value + 1, queries), 1)
    return op.logical_and(visible, op.less_equal(oldest, _positions(0, keys)))


RULES = [(("attention", "attention_bias"), spell_out)]
