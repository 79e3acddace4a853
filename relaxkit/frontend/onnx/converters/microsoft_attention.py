"""The transformer operators of ONNX Runtime's com.microsoft domain."""

import functools
from typing import Any

import numpy as np

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.converters import attention as core
from relaxkit.frontend.onnx.converters.indexing import gather, gather_elements
from relaxkit.frontend.onnx.converters.microsoft_quantized import matmul_integer_to_float
from relaxkit.frontend.onnx.converters.normalization import layer_norm
from relaxkit.frontend.onnx.converters.quantization import dequantize
from relaxkit.frontend.onnx.converters.reductions import reduce, softmax
from relaxkit.frontend.onnx.converters.registry import MICROSOFT, choice, converter
from relaxkit.frontend.onnx.errors import expect
from relaxkit.frontend.onnx.integers import integer, sizes
from relaxkit.frontend.onnx.symbols import Dim
from relaxkit.frontend.onnx.values import Value, constant, scalar


# is_packed_batching only lets a row be longer than the tables.
@converter(
    "RotaryEmbedding",
    domain=MICROSOFT,
    like=core.rotary_embedding,
    defaults={"is_packed_batching": ...},
)
def rotary_embedding(
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    scale: float = 1.0,
    **width: int,
) -> Value:
    choice("scale", scale, [1.0])
    if x.rank == 3 and not num_heads:
        num_heads = current().static(x.shape[2] // (2 * cos.shape[-1]), "the number of heads")
    if position_ids.rank < 2:
        position_ids = ops.unsqueeze(ops.arange(0, x.shape[-2]), 0) + ops.reshape(position_ids, ())
    return core.rotary_embedding(
        x, cos, sin, position_ids, interleaved=interleaved == 1, num_heads=num_heads, **width
    )


def _between_ends(mask: Value, batch: Dim, keys: Dim) -> Value:
    """The mask has each sequence's end. If it is twice as long as the batch, their starts follow."""
    places, count = ops.arange(0, keys), mask.shape[0]
    if sym.same(count, batch):
        return places < ops.view(mask, [batch, 1])
    forms = (sym.equals(count, size) for size in (batch, 2 * batch, 3 * batch + 2))
    current().require(sym.any_of(*forms), "a mask with one, two or three numbers for each sequence")
    ends, last = (ops.unsqueeze(ops.window(mask, 0, at, batch), 1) for at in (0, count - batch))
    starts = ops.where(scalar(sym.equals(count, 2 * batch), "bool"), last, 0)
    return (starts <= places) & (places < ends)


def _padding_bias(mask: Value, scores: Value, fill: float) -> Value:
    """From positions, or ones and zeros of (batch, keys), (batch, queries, keys) or (batch, 1, N, N)."""
    choice("the rank of the mask", mask.rank, [1, 2, 3, 4])
    (batch, _, queries, keys), mask = scores.shape, ops.cast(mask, "int64")
    if mask.rank == 4:
        for axis, start, count in ((2, keys - queries, queries), (3, 0, keys)):
            current().require(start >= 0, "no more queries than keys with a mask of rank 4")
            current().require(keys <= mask.shape[axis], "a mask as long as the keys")
            mask = ops.window(mask, axis, start, count)
    shown = _between_ends(mask, batch, keys) if mask.rank == 1 else mask > 0
    shown = ops.broadcastable(ops.unsqueeze(shown, *range(1, 5 - shown.rank)), scores.shape, "the mask")
    return ops.where(shown, constant(0, scores.dtype), fill)


def _separate(query: Value, key: Value | None, value: Value | None) -> list[Value]:
    """A packed input is (batch, length, heads, 3 or 2, size)."""
    *parts, last = [x for x in (query, key, value) if x is not None]
    if len(parts) == 2:
        return [*parts, last]
    count = 3 - len(parts)
    packed = ops.conform(last, [None, None, None, count, None], "an input that is packed with the value")
    shape = [*packed.shape[:2], sym.product(packed.shape[2::2])]
    return [*parts, *(ops.view(part, shape) for part in ops.split(packed, 3, [1] * count))]


def _in_shared_buffer(buffer: Value, new: Value, used: Dim, beams: Value | None) -> tuple[Value, Value]:
    """The rows to attend to, and the buffer with `new` after its first `used` rows.

    `beams` is (sequences, beams, rows), and says in which beam of its sequence each row of the past lies.
    """
    builder, (batch, _, room, _) = current(), buffer.shape
    builder.require(used + new.shape[2] <= room, "past_sequence_length to leave room for the new keys")
    past, _, rest = ops.split(
        buffer, 2, [used, new.shape[2], *sizes([room - used - new.shape[2]], "the room")]
    )
    present = ops.concat([past, new, rest], 2)
    if beams is not None:
        width = ops.conform(beams, [None, None, room], "cache_indirection").shape[1]
        beams = ops.cast(ops.window(ops.reshape(beams, [batch, room]), 1, 0, used), "int64")
        inside = (beams >= 0) & (beams < width)
        builder.require_all_equal(inside, 1, "cache_indirection within the number of beams")
        first = ops.unsqueeze(ops.arange(0, batch) / width * width, 1)
        past = gather_elements(past, ops.broadcast_to(ops.unsqueeze(first + beams, 1, 3), past.shape))
    return core.after(past, new), present


def _causal(scores: Value, past: Dim) -> Value:
    """Each query sees the past and as many new keys as its place. The last sees all the keys."""
    (visible,), (queries, keys) = core.in_window(scores, past, -1, 0), scores.shape[2:]
    if sym.same(past + queries, keys):
        return visible
    is_last = ops.equal(ops.unsqueeze(ops.arange(0, queries), 1), queries - 1)
    return visible | is_last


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
    past_length: Value | None = None,
    beams: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    expect(key is not None or value is None, "a value needs a key")
    expect((past_key is None) == (past_value is None), "past_key and past_value come together")
    expect(beams is None or past_key is None or past_length, "cache_indirection needs past_sequence_length")
    parts = _separate(query, key, value)
    if bias is not None:
        width = parts[0].shape[-1]
        biases = ops.split(bias, 0, [width, width, bias.shape[0] - 2 * width])
        parts = [x + own if x.rank == 3 else x for x, own in zip(parts, biases, strict=True)]
    query, key, value = (core.split_heads(x, num_heads) if x.rank == 3 else x for x in parts)
    if past_key and past_value and past_length:
        (past,) = sizes([integer(past_length, "past_sequence_length")], "past_sequence_length")
        key, present_key = _in_shared_buffer(past_key, key, past, beams)
        value, present_value = _in_shared_buffer(past_value, value, past, beams)
    else:
        past = 0 if past_key is None else past_key.shape[2]
        key, value = present_key, present_value = core.after(past_key, key), core.after(past_value, value)
    scores = core.scaled_scores(query, key, scale or None)
    mask = padding_mask and _padding_bias(padding_mask, scores, mask_filter_value)
    if unidirectional == 1:
        # Not minus infinity, so that a query whose past is all padding gives no NaN.
        mask = ops.where(
            _causal(scores, past), mask or constant(0, scores.dtype), float(np.finfo(scores.dtype).min)
        )
    for added in filter(None, (attention_bias, mask)):
        scores = scores + core.mask_bias(scores, [], added)
    y = core.merge_heads(core.weighted_values(softmax(scores), value))
    return [y, present_key, present_value, scores]


def _attend_to_projection(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    wanted: list[bool],
    widths: Any,
    options: Any,
) -> list[Value]:
    parts = ops.split(projected, 2, widths or [projected.shape[2] // 3] * 3)
    y, *presents, _ = multi_head_attention(
        parts[0], *parts[1:], *(None, mask, bias, *(ops.unstack(past, 2) if past else ())), **options
    )
    return [y, ops.stack(presents)] if any(wanted[1:]) else [y]


# ONNX Runtime has these on GPUs only.
_NOT_ON_A_CPU = {"do_rotary": 0, "past_present_share_buffer": 0, "rotary_embedding_dim": ...}


@converter("Attention", domain=MICROSOFT, like=multi_head_attention, defaults=_NOT_ON_A_CPU)
def projected_attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: None = None,
    *,
    wanted: list[bool],
    qkv_hidden_sizes: list[int] | None = None,
    **options: Any,
) -> list[Value]:
    projected = x @ weights if bias is None else x @ weights + bias
    return _attend_to_projection(projected, mask, past, attention_bias, wanted, qkv_hidden_sizes, options)


@converter("QAttention", domain=MICROSOFT, like=multi_head_attention, defaults=_NOT_ON_A_CPU)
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
    qkv_hidden_sizes: list[int] | None = None,
    **options: Any,
) -> list[Value]:
    projected = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _attend_to_projection(projected, mask, past, None, wanted, qkv_hidden_sizes, options)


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
    expect((segment_ids is None) == (tables[2] is None), "segment_ids and their table come together")
    segment_ids = segment_ids and ops.conform(segment_ids, token_ids.shape, "segment_ids")
    position_ids = position_ids and ops.broadcastable(position_ids, token_ids.shape, "position_ids")
    # Gather would count them from the end.
    lowest = ops.combine("minimum", [*filter(None, (token_ids, position_ids, segment_ids))])
    current().require_all_equal(lowest < 0, 0, "ids that are not negative")
    ids = token_ids, position_ids or ops.arange(0, token_ids.shape[1]), segment_ids
    total = ops.combine("add", [table(own) for table, own in zip(tables, ids, strict=True) if table and own])
    if mask is None:
        lengths = ops.full(token_ids.shape[:1], 0, "int32")
    else:
        mask = ops.conform(mask, token_ids.shape, "the mask")
        lengths = reduce("sum", ops.cast(ops.equal(mask, 1), "int32"), [1], keep=False)
    return [layer_norm(total, gamma, beta, epsilon=epsilon, wanted=[True])[0], lengths, total]
