"""GroupQueryAttention, whose caches may be full, padded or preallocated."""

from typing import Any

from tvm import te, tirx

from relaxkit.frontend import ops
from relaxkit.frontend import symbols as sym
from relaxkit.frontend.builder import current
from relaxkit.frontend.converters import attention as core
from relaxkit.frontend.converters.indexing import gather
from relaxkit.frontend.converters.reductions import softmax
from relaxkit.frontend.converters.registry import MICROSOFT, choice, converter
from relaxkit.frontend.errors import BROADCAST_HINT, Unsupported
from relaxkit.frontend.integers import integer, sizes
from relaxkit.frontend.symbols import Dim
from relaxkit.frontend.values import Value, constant, scalar

_PARTLY_FILLED = "a cache is partly filled"
_GPU_OPTIONS = {
    "sliding_window_cache": 0,
    **dict.fromkeys(("k_quant_type", "v_quant_type"), "NONE"),
    # These only matter with inputs that are refused.
    **dict.fromkeys(("kv_cache_bit_width", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"), ...),
}


def _assume_full(last_positions: Value, total_length: Value, length: Dim) -> bool:
    """Whether to take it that the new keys go after all the past ones. A call that differs gets new code."""
    builder, expected = current(), ((last_positions, length - 1), (total_length, length))
    given = [(item, size) for x, size in expected if x.small is not None for item in x.small.ravel().tolist()]
    if _PARTLY_FILLED in builder.symbols.stretched or any(
        builder.symbols.proves(tirx.NE(sym.prim(item), sym.prim(size))) for item, size in given
    ):
        return False
    for x, size in expected:
        builder.require_all_equal(x, size, f"full caches, but {_PARTLY_FILLED} {BROADCAST_HINT}")
    return True


def _written(past: Value | None, new: Value, starts: Value, size: Dim) -> Value:
    """Each sequence's past up to its start, then `new`, then zeros."""

    def element(index: list[Any], new: te.Tensor, starts: te.Tensor, *past: te.Tensor) -> Any:
        place, zero = index[2] - starts[index[0]], tirx.const(0, new.dtype)
        fresh = tirx.if_then_else(
            tirx.all(place >= 0, place < new.shape[2]), new(*ops.replaced(index, 2, place)), zero
        )
        if not past:
            return fresh
        return tirx.if_then_else(tirx.all(place < 0, index[2] < past[0].shape[2]), past[0](*index), fresh)

    pasts = (
        []
        if past is None or ops.is_empty(past.shape)
        else [ops.conform(past, ops.replaced(new.shape, 2, None), "the past")]
    )
    return ops.compute("write_cache", ops.replaced(new.shape, 2, size), element, new, starts, *pasts)


def _extents(last_positions: Value, total: Dim, past: Dim, length: Dim) -> tuple[Value, Value]:
    """Where each sequence's new keys start, and the place of each query. Padding repeats the last place."""
    last = ops.cast(last_positions, "int64")
    # A prompt is padded on the right, and later tokens are not padded.
    starts = ops.where(scalar(sym.equals(total, length), "bool"), 0, ops.add(last, 1 - length))
    bounds = (0, last), (last, total - 1), (0, starts), (starts, past)
    fits = ops.combine("logical_and", [ops.less_equal(*pair) for pair in bounds])
    current().require_all_equal(fits, 1, "seqlens_k within the past and total_sequence_length")
    places = ops.add(ops.unsqueeze(starts, 1), ops.arange(0, length))
    return starts, ops.minimum(places, ops.unsqueeze(last, 1))


@converter("GroupQueryAttention", domain=MICROSOFT, defaults=_GPU_OPTIONS)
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
    batch, length, past = query.shape[0], query.shape[2], 0 if past_key is None else past_key.shape[2]
    offset: Value | Dim = past
    if is_full := _assume_full(last_positions, total_length, past + length):
        places = ops.unsqueeze(ops.arange(past, length), 0)
    else:
        (total,) = sizes([integer(total_length, "total_sequence_length")], "total_sequence_length")
        starts, places = _extents(ops.reshape(last_positions, [batch]), total, past, length)
        offset = ops.view(ops.subtract(places, ops.arange(0, length)), [batch, 1, length, 1])
    if do_rotary:
        if cos is None or sin is None:
            raise Unsupported("do_rotary needs cos_cache and sin_cache")
        tables = gather(cos, position_ids or places), gather(sin, position_ids or places)
        query, key = (core.rotated(x, *tables, rotary_interleaved) for x in (query, key))
    if is_full:
        key, value = presents = [core.after(past_key, key), core.after(past_value, value)]
    else:
        (size,) = sizes([current().symbols.select(total < past, past, total)], "the length of the cache")
        presents = [_written(*pair, starts, size) for pair in ((past_key, key), (past_value, value))]
        key, value = (ops.window(present, 2, 0, total) for present in presents)
    scores = core.capped(core.scaled_scores(query, key, scale or None), softcap)
    visible = core.in_window(scores, offset, local_window_size - 1 if local_window_size > 0 else -1, 0)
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
    return [core.merge_heads(core.weighted_values(weights, value)), *presents]
