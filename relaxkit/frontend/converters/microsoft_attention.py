"""The transformer operators of ONNX Runtime's com.microsoft domain."""

from relaxkit.frontend import ops
from relaxkit.frontend.builder import Value, constant, current
from relaxkit.frontend.converters import attention as core
from relaxkit.frontend.converters.indexing import gather
from relaxkit.frontend.converters.normalization import layer_norm
from relaxkit.frontend.converters.reductions import reduce, softmax
from relaxkit.frontend.converters.registry import MICROSOFT, choice, converter
from relaxkit.frontend.errors import Unsupported, expect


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


@converter("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    bias: Value | None = None,
    head_sink: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    scale: float = 0.0,
    softcap: float = 0.0,
    smooth_softmax: int = 0,
    causal: int = 1,
    qk_output: int = 0,
) -> list[Value]:
    choice("causal", causal, [1])
    choice("qk_output", qk_output, [0])
    if key is None or value is None:
        size = query.shape[-1] // (num_heads + 2 * kv_num_heads)
        query, key, value = ops.split(
            query, 2, [size * heads for heads in (num_heads, kv_num_heads, kv_num_heads)]
        )
    query, key, value = map(core.split_heads, (query, key, value), (num_heads, kv_num_heads, kv_num_heads))
    past, length = 0 if past_key is None else past_key.shape[2], query.shape[2]
    need = "every sequence to fill its cache: padded batches and preallocated caches are not supported"
    current().require_all_equal(last_positions, past + length - 1, need)
    current().require_all_equal(total_length, past + length, need)
    if do_rotary:
        if cos is None or sin is None:
            raise Unsupported("do_rotary needs cos_cache and sin_cache")
        places = position_ids or ops.unsqueeze(ops.arange(past, length), 0)
        tables = gather(cos, places), gather(sin, places)
        query, key = (core.rotated(x, *tables, rotary_interleaved) for x in (query, key))
    key, value = core.after(past_key, key), core.after(past_value, value)
    scores = core.capped(core.scaled_scores(query, key, scale or None), softcap)
    visible = core.in_window(scores, past, local_window_size - 1 if local_window_size > 0 else -1, 0)
    scores = ops.add(scores, core.mask_bias(scores, visible, bias))
    if head_sink is None and smooth_softmax != 1:
        weights = softmax(scores)
    else:
        # The sink is one more key, which has no value.
        sink = (
            constant(0, scores.dtype)
            if head_sink is None
            else ops.per_channel(head_sink, scores, "head_sink")
        )
        extended = ops.concat([scores, ops.broadcast_to(sink, [*scores.shape[:3], 1])], 3)
        weights = ops.window(softmax(extended), 3, 0, scores.shape[3])
    return [core.merge_heads(core.weighted_values(weights, value)), key, value]


def _padding_bias(mask: Value, scores: Value, fill: float) -> Value:
    """From the lengths (batch,), or ones and zeros of (batch, keys) or (batch, queries, keys)."""
    choice("the rank of the mask", mask.rank, [1, 2, 3])
    mask = ops.cast(ops.conform(mask, [scores.shape[0], *mask.shape[1:]], "the mask"), "int64")
    shown = (
        ops.less(ops.arange(0, scores.shape[3]), ops.unsqueeze(mask, 1))
        if mask.rank == 1
        else ops.less(0, mask)
    )
    return ops.where(ops.unsqueeze(shown, *range(1, 5 - shown.rank)), constant(0, scores.dtype), fill)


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


@converter("Attention", domain=MICROSOFT)
def projected_attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float = 0.0,
    unidirectional: int = 0,
    wanted: list[bool],
) -> list[Value]:
    projected = ops.matmul(x, weights) if bias is None else ops.add(ops.matmul(x, weights), bias)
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
    expect(token_ids.rank == 2, "input_ids must have rank 2")
    total = ops.add(
        gather(words, token_ids), gather(positions, position_ids or ops.arange(0, token_ids.shape[1]))
    )
    if segment_ids is not None and segments is not None:
        total = ops.add(total, gather(segments, segment_ids))
    if mask is None:
        lengths = ops.full(token_ids.shape[:1], 0, "int32")
    else:
        lengths = reduce("sum", ops.cast(ops.equal(mask, 1), "int32"), [1], keep=False)
    return [layer_norm(total, gamma, beta, epsilon=epsilon, wanted=[True])[0], lengths, total]
