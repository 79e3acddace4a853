"""Attention and rotary embeddings, in the plain spellings that the fusions look for."""

import numpy as np

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.converters.indexing import gather
from relaxkit.frontend.onnx.converters.reductions import reduce, softmax
from relaxkit.frontend.onnx.converters.registry import choice, converter
from relaxkit.frontend.onnx.converters.shapes import padded
from relaxkit.frontend.onnx.errors import expect
from relaxkit.frontend.onnx.symbols import Dim
from relaxkit.frontend.onnx.values import Value, constant


def split_heads(x: Value, heads: int) -> Value:
    """(batch, length, heads * size) to (batch, heads, length, size)."""
    expect(x.rank == 3 and heads > 0, "a packed input needs rank 3 and a number of heads")
    size = x.shape[2] // heads if ops.is_empty(x.shape) else -1
    return ops.transpose(ops.reshape(x, [*x.shape[:2], heads, size]), [0, 2, 1, 3])


def merge_heads(x: Value) -> Value:
    batch, heads, length, size = x.shape
    return ops.view(ops.transpose(x, [0, 2, 1, 3]), [batch, length, sym.product([heads, size])])


def after(past: Value | None, new: Value) -> Value:
    return new if past is None else ops.concat([past, new], 2)


def _for_each_query_head(x: Value, heads: Dim) -> Value:
    if sym.identical(x.shape[1], heads):
        return x
    groups, heads = (current().static(dim, "the number of heads") for dim in (x.shape[1], heads))
    expect(groups and heads % groups == 0, f"{heads} query heads cannot share {groups} key heads")
    repeated = ops.broadcast_to(ops.unsqueeze(x, 2), ops.replaced(x.shape, 1, groups, heads // groups))
    return ops.view(repeated, ops.replaced(x.shape, 1, heads))


def scaled_scores(query: Value, key: Value, scale: float | None) -> Value:
    expect(query.rank == key.rank == 4, "queries and keys differ in rank")
    key = _for_each_query_head(
        ops.conform(key, [query.shape[0], None, None, query.shape[3]], "the keys"), query.shape[1]
    )
    scores = query @ ops.transpose(key, [0, 1, 3, 2])
    if scale is None and sym.is_symbolic(size := query.shape[3]):
        return scores / ops.sqrt(constant(0, scores.dtype) + size)
    return scores * (query.shape[3] ** (-0.5) if scale is None else scale)


def capped(scores: Value, softcap: float) -> Value:
    if softcap <= 0:
        return scores
    return ops.elementwise("tanh", scores / softcap) * softcap


def weighted_values(weights: Value, value: Value) -> Value:
    value = ops.conform(
        ops.cast(value, weights.dtype), [weights.shape[0], None, weights.shape[3], None], "the values"
    )
    return weights @ _for_each_query_head(value, weights.shape[1])


def in_window(scores: Value, offset: Value | Dim, left: int, right: int) -> list[Value]:
    """Masks of the keys at most `left` before and `right` after each query; -1 sets no limit."""
    keys = ops.unsqueeze(ops.arange(0, scores.shape[3]), 0)
    queries = ops.unsqueeze(ops.arange(0 if isinstance(offset, Value) else offset, scores.shape[2]), 1)
    queries = queries + offset if isinstance(offset, Value) else queries
    masks = [keys <= (queries + right if right else queries)] if right >= 0 else []
    return masks + ([queries - left <= keys] if left >= 0 else [])


def mask_bias(scores: Value, visible: list[Value], additive: Value | None) -> Value | None:
    """One tensor to add to the scores."""
    bias = additive and ops.broadcastable(ops.cast(additive, scores.dtype), scores.shape, "the mask")
    if visible:
        shown = ops.combine(
            "logical_and", [ops.broadcastable(mask, scores.shape, "the mask") for mask in visible]
        )
        bias = ops.where(shown, bias or constant(0, scores.dtype), -np.inf)
    return bias


# Softmax is never computed in less than float32, whatever `softmax_precision` allows.
@converter("Attention")
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    opset: int,
) -> list[Value]:
    choice("qk_matmul_output_mode", qk_matmul_output_mode, [0, 1, 2, 3])
    expect((past_key is None) == (past_value is None), "past_key and past_value come together")
    expect(past_key is None or lengths is None, "nonpad_kv_seqlen cannot be used with past_key")
    packed = query.rank == 3
    if packed:
        query, key, value = map(split_heads, (query, key, value), (q_num_heads, kv_num_heads, kv_num_heads))
    key, value = after(past_key, key), after(past_value, value)
    stages = [scaled_scores(query, key, scale)]
    stages.append(scores := capped(stages[0], softcap))
    batch, _, queries, keys = scores.shape

    offset, visible = 0 if past_key is None else past_key.shape[2], []
    if lengths is not None:
        lengths = ops.view(ops.conform(lengths, [batch], "nonpad_kv_seqlen"), [batch, 1, 1, 1])
        offset, visible = lengths - queries, [ops.arange(0, keys) < lengths]
    if mask is not None and opset >= 24 and mask.rank and sym.proves(mask.shape[-1] < keys):
        hidden = constant(False if mask.dtype == "bool" else -np.inf, mask.dtype)
        mask = padded(mask, [(0, 0)] * (mask.rank - 1) + [(0, keys - mask.shape[-1])], hidden)
    may_hide_a_row = mask is not None or lengths is not None or left_window_size >= 0
    if mask is not None and mask.dtype == "bool":
        visible, mask = [*visible, mask], None
    visible += in_window(scores, offset, left_window_size, 0 if is_causal else right_window_size)
    bias = mask_bias(scores, visible, mask)
    stages.append(scores if bias is None else scores + bias)
    wide = "float64" if softmax_precision == 11 else scores.dtype
    stages.append(ops.cast(softmax(ops.cast(stages[2], wide)), scores.dtype))
    y = weighted_values(stages[3], value)
    if bias is not None and may_hide_a_row:
        # A query that sees no key gives zeros, where softmax gives NaN.
        blind = ops.equal(reduce("max", bias, range(bias.rank)[-1:]), -np.inf)
        y, stages[3] = ops.where(blind, 0, y), ops.where(blind, 0, stages[3])
    return [merge_heads(y) if packed else y, key, value, stages[qk_matmul_output_mode]]


def rotated(x: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """Rotate (batch, heads, length, size) by tables of (batch, length, half the size that is rotated)."""
    expect(x.rank == 4 and cos.rank == sin.rank == 3, "the input or the tables have the wrong rank")
    half = current().static(cos.shape[2], "the width of the rotary tables")
    current().require(2 * half <= x.shape[3], "heads as wide as the rotary tables")
    x, rest = ops.split(x, 3, [2 * half, x.shape[3] - 2 * half])

    def joined(first: Value, second: Value) -> Value:
        if not interleaved:
            return ops.concat([first, second], -1)
        return ops.view(ops.stack([first, second], -1), [*first.shape[:-1], 2 * half])

    first, second = (
        [ops.window(x, 3, i, half, 2) for i in (0, 1)] if interleaved else ops.split(x, 3, [half, half])
    )
    tables = (ops.conform(table, [None, x.shape[2], half], "the rotary table") for table in (cos, sin))
    cos, sin = (
        ops.broadcastable(ops.unsqueeze(joined(t, t), 1), x.shape, "the rotary table") for t in tables
    )
    y = x * cos + joined(-second, first) * sin
    return ops.concat([y, rest], 3)


@converter("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = split_heads(x, num_heads) if x.rank == 3 else x
    current().unify(
        2 * cos.shape[-1], rotary_embedding_dim or heads.shape[-1], "the width of the rotary tables"
    )
    if position_ids is not None:
        cos, sin = gather(cos, position_ids), gather(sin, position_ids)
    y = rotated(heads, cos, sin, interleaved)
    return merge_heads(y) if x.rank == 3 else y
