"""The transformer operators of ONNX Runtime's com.microsoft domain."""

import functools
from typing import Any

from relaxkit import _moved
from relaxkit.frontend import ops
from relaxkit.frontend import symbols as sym
from relaxkit.frontend.builder import current
from relaxkit.frontend.converters import attention as core
from relaxkit.frontend.converters.indexing import gather
from relaxkit.frontend.converters.microsoft_quantized import matmul_integer_to_float
from relaxkit.frontend.converters.normalization import layer_norm
from relaxkit.frontend.converters.quantization import dequantize
from relaxkit.frontend.converters.reductions import reduce, softmax
from relaxkit.frontend.converters.registry import MICROSOFT, choice, converter
from relaxkit.frontend.errors import Unsupported, expect
from relaxkit.frontend.symbols import Dim
from relaxkit.frontend.values import Value, constant, scalar


@converter("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Value:
    choice("is_packed_batching", is_packed_batching, [0])
    choice("scale", scale, [1.0])
    if x.rank == 3 and not num_heads:
        num_heads = current().static(x.shape[2] // (2 * cos.shape[-1]), "the number of heads")
    if position_ids.rank < 2:
        position_ids = ops.add(ops.unsqueeze(ops.arange(0, x.shape[-2]), 0), ops.reshape(position_ids, ()))
    options = {
        "interleaved": interleaved,
        "num_heads": num_heads,
        "rotary_embedding_dim": rotary_embedding_dim,
    }
    return core.rotary_embedding(x, cos, sin, position_ids, **options)


def _between_ends(mask: Value, batch: Dim, keys: Dim) -> Value:
    """The mask has each sequence's end. If it is twice as long as the batch, their starts follow."""
    places, count = ops.arange(0, keys), mask.shape[0]
    if current().symbols.same(count, batch):
        return ops.less(places, ops.view(mask, [batch, 1]))
    forms = (sym.equals(count, size) for size in (batch, 2 * batch, 3 * batch + 2))
    current().require(sym.any_of(*forms), "a mask with one, two or three numbers for each sequence")
    ends, last = (ops.unsqueeze(ops.window(mask, 0, at, batch), 1) for at in (0, count - batch))
    starts = ops.where(scalar(sym.equals(count, 2 * batch), "bool"), last, 0)
    return ops.logical_and(ops.less_equal(starts, places), ops.less(places, ends))


def _padding_bias(mask: Value, scores: Value, fill: float) -> Value:
    """From positions, or ones and zeros of (batch, keys), (batch, queries, keys) or (batch, 1, N, N)."""
    choice("the rank of the mask", mask.rank, [1, 2, 3, 4])
    (batch, _, queries, keys), mask = scores.shape, ops.cast(mask, "int64")
    if mask.rank == 4:
        for axis, start, count in ((2, keys - queries, queries), (3, 0, keys)):
            current().require(start >= 0, "no more queries than keys with a mask of rank 4")
            current().require(keys <= mask.shape[axis], "a mask as long as the keys")
            mask = ops.window(mask, axis, start, count)
    shown = _between_ends(mask, batch, keys) if mask.rank == 1 else ops.less(0, mask)
    shown = ops.broadcastable(ops.unsqueeze(shown, *range(1, 5 - shown.rank)), scores.shape, "the mask")
    return ops.where(shown, constant(0, scores.dtype), fill)


@converter("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    if key is None or value is None:
        raise Unsupported("packed queries, keys and values are not supported")
    parts = [query, key, value]
    if bias is not None:
        width = query.shape[-1]
        biases = ops.split(bias, 0, [width, width, bias.shape[0] - 2 * width])
        parts = [ops.add(x, own) if x.rank == 3 else x for x, own in zip(parts, biases, strict=True)]
    query, key, value = (core.split_heads(x, num_heads) if x.rank == 3 else x for x in parts)
    key, value = core.after(past_key, key), core.after(past_value, value)
    scores = core.scaled_scores(query, key, scale or None)
    if padding_mask is not None:
        padding = _padding_bias(padding_mask, scores, mask_filter_value)
        attention_bias = padding if attention_bias is None else ops.add(attention_bias, padding)
    visible = (
        core.in_window(scores, 0 if past_key is None else past_key.shape[2], -1, 0) if unidirectional else []
    )
    if (added := core.mask_bias(scores, visible, attention_bias)) is not None:
        scores = ops.add(scores, added)
    return [core.merge_heads(core.weighted_values(softmax(scores), value)), key, value]


def _attend_to_projection(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    wanted: list[bool],
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    query, key, value = ops.split(projected, 2, qkv_hidden_sizes or [projected.shape[2] // 3] * 3)
    pasts = [] if past is None else [ops.squeeze(part, 0) for part in ops.split(past, 0, [1, 1])]
    y, *presents = multi_head_attention(
        query,
        *(key, value, None, mask, attention_bias, *pasts),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    return [y, ops.concat([ops.unsqueeze(part, 0) for part in presents], 0)] if any(wanted[1:]) else [y]


# ONNX Runtime has these on GPUs only.
_NOT_ON_A_CPU = {"do_rotary": 0, "past_present_share_buffer": 0, "rotary_embedding_dim": ...}


@converter("Attention", domain=MICROSOFT, like=_attend_to_projection, defaults=_NOT_ON_A_CPU)
def projected_attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    wanted: list[bool],
    **options: Any,
) -> list[Value]:
    projected = ops.matmul(x, weights) if bias is None else ops.add(ops.matmul(x, weights), bias)
    return _attend_to_projection(projected, mask, past, attention_bias, wanted, **options)


@converter("QAttention", domain=MICROSOFT, like=_attend_to_projection, defaults=_NOT_ON_A_CPU)
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    wanted: list[bool],
    **options: Any,
) -> list[Value]:
    projected = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _attend_to_projection(projected, mask, past, None, wanted, **options)


@converter("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    token_ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    tables = [table and functools.partial(gather, table) for table in (words, positions, segments)]
    return _embedded(token_ids, position_ids, segment_ids, tables, gamma, beta, mask, epsilon)


@converter("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_norm(
    token_ids: Value, segment_ids: Value | None, *rest: Any, epsilon: float = 1e-12
) -> list[Value]:
    """`rest` is three tables, gamma and beta, then the mask, then their five scales and zero points."""
    stored = list(zip(rest[:5], rest[6:11], rest[11:], strict=True))

    def rows(table: Value, scale: Value, zero: Value, ids: Value) -> Value:
        return dequantize(gather(table, ids), scale, zero)

    tables = [parts[0] and functools.partial(rows, *parts) for parts in stored[:3]]
    gamma, beta = (dequantize(*parts) for parts in stored[3:])
    return _embedded(token_ids, None, segment_ids, tables, gamma, beta, rest[5], epsilon)


def _embedded(
    token_ids: Value,
    position_ids: Value | None,
    segment_ids: Value | None,
    tables: list[Any],
    gamma: Value,
    beta: Value,
    mask: Value | None,
    epsilon: float,
) -> list[Value]:
    """Each of `tables` looks up rows."""
    expect(token_ids.rank == 2, "input_ids must have rank 2")
    ids = token_ids, position_ids or ops.arange(0, token_ids.shape[1]), segment_ids
    total = ops.combine("add", [table(own) for table, own in zip(tables, ids, strict=True) if table and own])
    if mask is None:
        lengths = ops.full(token_ids.shape[:1], 0, "int32")
    else:
        lengths = reduce("sum", ops.cast(ops.equal(mask, 1), "int32"), [1], keep=False)
    return [layer_norm(total, gamma, beta, epsilon=epsilon, wanted=[True])[0], lengths, total]


__getattr__ = functools.partial(_moved.attribute, __name__)
