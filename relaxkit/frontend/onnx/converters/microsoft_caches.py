"""GroupQueryAttention, whose caches may be full, padded, preallocated, borrowed or a sliding window."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from relaxkit.base.errors import BrokenAssumption
from relaxkit.base.signature import WHOLE_CACHES
from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.converters import attention as core
from relaxkit.frontend.onnx.converters.indexing import gather
from relaxkit.frontend.onnx.converters.reductions import softmax
from relaxkit.frontend.onnx.converters.registry import MICROSOFT, choice, converter
from relaxkit.frontend.onnx.errors import Unsupported, expect
from relaxkit.frontend.onnx.integers import integer, sizes
from relaxkit.frontend.onnx.symbols import Dim
from relaxkit.frontend.onnx.values import Value, constant, scalar

_PARTLY_FILLED = "a cache is partly filled"
_REFUSED_OPTIONS = {
    "kv_cache_bit_width": 0,
    **dict.fromkeys(("k_quant_type", "v_quant_type"), "NONE"),
    # These only matter with inputs that are refused.
    **dict.fromkeys(("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"), ...),
}


def _assume_full(expected: list[tuple[Value, Dim]]) -> bool:
    """Whether to take it that the new keys go after all the past ones. A call that differs gets new code."""
    builder = current()
    given = [(item, size) for x, size in expected if x.small is not None for item in x.small.ravel().tolist()]
    if _PARTLY_FILLED in builder.symbols.stretched or any(
        sym.proves(tirx.NE(sym.prim(item), sym.prim(size))) for item, size in given
    ):
        return False
    for x, size in expected:
        builder.require_all_equal(x, size, BrokenAssumption.message("full caches", _PARTLY_FILLED))
    return True


class _FullCache:
    """Every sequence has `total` keys, and the queries are its last `length` tokens."""

    def __init__(self, total: Dim, length: Dim) -> None:
        current().require(length <= total, "no more queries than keys")
        self.total, self.offset = total, sym.simplify(total - length)
        self.positions = ops.unsqueeze(ops.arange(self.offset, length), 0)

    def updated(self, past: Value | None, new: Value) -> tuple[Value, Value]:
        """The rows that the queries attend to, and the present."""
        return (present := core.after(past, new)), present

    def visible(self, scores: Value, causal: int, reach: int) -> list[Value]:
        return core.in_window(scores, self.offset, reach, 0) if causal else []

    def columns(self, bias: Value) -> Value:
        return bias


def _rows(past: Value | None, new: Value, size: Dim, first: Value, seam: Value, end: Value) -> Value:
    """`size` rows from `first` on, of each sequence's past up to `seam`, `new` up to `end`, and zeros."""

    def element(index: list[Any], first: Any, seam: Any, end: Any, new: Any, past: Any) -> Any:
        row, result = index[2] + first[index[0]], tirx.const(0, dtype)
        for source, start, stop in ((new, seam[index[0]], end[index[0]]), (past, 0, seam[index[0]])):
            if isinstance(source, te.Tensor):
                inside = tirx.all(row >= start, row < stop, row - start < source.shape[2])
                result = tirx.if_then_else(inside, source(*ops.replaced(index, 2, row - start)), result)
        return result

    dtype, past = new.dtype, past and ops.conform(past, ops.replaced(new.shape, 2, None), "the past")
    sources = [0 if x is None or ops.is_empty(x.shape) else x for x in (new, past)]
    return ops.compute("write_cache", ops.replaced(new.shape, 2, size), element, first, seam, end, *sources)


@dataclass
class _RaggedCache:
    """Each sequence has its own length. The vectors count rows of its past, after `evicted` positions."""

    total: Dim
    positions: Value
    # How many rows the queries attend to, and how many the present has.
    span: Dim
    capacity: Dim
    evicted: Value
    # The row of the first query, of the first new key, and after the last key that counts or is stored.
    start: Value
    seam: Value
    end: Value
    stored: Value
    # The rows that this step evicts.
    shift: Value
    slides: bool

    def updated(self, past: Value | None, new: Value) -> tuple[Value, Value]:
        """The rows that are attended to have no padding, which a weight of zero would not silence if NaN."""
        attended = _rows(past, new, self.span, ops.full(self.end.shape, 0, "int64"), self.seam, self.end)
        return attended, _rows(past, new, self.capacity, self.shift, self.seam, self.stored)

    def visible(self, scores: Value, causal: int, reach: int) -> list[Value]:
        start, last = (ops.unsqueeze(x, 1, 2, 3) for x in (self.start, self.end - 1))
        if not causal:
            return [ops.arange(0, self.span) <= last]
        # A query in the padding sees what the last real one sees.
        queries = ops.unsqueeze(ops.arange(0, scores.shape[2]), 1)
        return core.in_window(scores, ops.minimum(start, last - queries), reach, 0)

    def columns(self, bias: Value) -> Value:
        """The bias has a column for each position, also for the evicted ones."""
        if not self.slides:
            return bias

        def element(index: list[Any], bias: te.Tensor, evicted: te.Tensor) -> Any:
            return bias(*index[:3], tirx.min(evicted[index[0]] + index[3], bias.shape[3] - 1))

        bias = ops.broadcast_to(bias, [*self.end.shape, *bias.shape[1:3], self.total])
        return ops.compute("resident_columns", [*bias.shape[:3], self.span], element, bias, self.evicted)


def _ragged_cache(
    lengths: Value, counts: Value | None, total: Dim, past: Dim, length: Dim, fresh: Dim, window: int
) -> _RaggedCache:
    """`counts` of `length` queries are real, and `fresh` keys are new. A cache with a `window` slides."""
    # A cache too small for the window, such as an empty one, grows to it.
    least = window or total
    capacity, span = sizes([sym.select(past < least, least, past), past + length], "the cache's length")

    def evicted(tokens: Value) -> Value:
        """A sliding cache that overflows drops all but the window's rows at once."""
        if not window:
            return ops.full(tokens.shape, 0, "int64")
        rounded_up = ops.maximum(tokens - window, 0)
        return rounded_up - ops.elementwise("mod", rounded_up, capacity - window + 1)

    real = counts or ops.minimum(lengths, length)
    before = lengths - real
    gone = evicted(before)
    start, end = before - gone, lengths - gone
    seam = ops.where(scalar(sym.equals(fresh, 0), "bool"), end, start)
    bounds: Any = (1, lengths), (lengths, total), (0, real), (real, length), (0, before), (seam, past)
    fits = ops.combine("logical_and", [low <= high for low, high in bounds])
    also = ", and query_seqlens within it" if counts else ""
    current().require_all_equal(fits, 1, f"seqlens_k within the past and total_sequence_length{also}")
    return _RaggedCache(
        total=total,
        positions=ops.minimum(ops.unsqueeze(before, 1) + ops.arange(0, length), total - 1),
        span=span if window else total,
        capacity=capacity,
        evicted=gone,
        start=start,
        seam=seam,
        end=end,
        stored=end if counts else seam + fresh,
        shift=evicted(lengths) - gone,
        slides=bool(window),
    )


def _weights(scores: Value, sink: Value | None) -> Value:
    """A sink is one more key, which has no value."""
    if sink is None:
        return softmax(scores)
    extended = ops.concat([scores, ops.broadcast_to(sink, [*scores.shape[:3], 1])], 3)
    return ops.window(softmax(extended), 3, 0, scores.shape[3])


def _given_positions(ids: Value, batch: Dim, length: Dim, is_prompt: sym.Condition) -> Value:
    """The positions of a first prompt count on from the first id."""
    ids = ops.conform(ids, [batch, length], "position_ids")
    current().require(batch * length > 0, "a token")
    counted = ops.window(ops.window(ids, 0, 0, 1), 1, 0, 1) + ops.arange(0, length)
    return ops.where(scalar(is_prompt, "bool"), counted, ids)


@converter("GroupQueryAttention", domain=MICROSOFT, defaults=_REFUSED_OPTIONS)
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
    k_scale: None = None,
    v_scale: None = None,
    q_norm_weight: None = None,
    k_norm_weight: None = None,
    query_lengths: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    sliding_window_cache: int = 0,
    scale: float = 0.0,
    softcap: float = 0.0,
    smooth_softmax: int = 0,
    causal: int = 1,
    qk_output: int = 0,
) -> list[Value | None]:
    builder = current()
    choice("causal", causal, [0, 1])
    choice("sliding_window_cache", sliding_window_cache, [0, 1])
    choice("qk_output", qk_output, [0] if sliding_window_cache else [0, 1, 2])
    expect(local_window_size, "local_window_size=0 hides every key")
    expect(causal or local_window_size < 0, "local_window_size needs causal=1")
    expect(local_window_size > 0 or not sliding_window_cache, "sliding_window_cache needs local_window_size")
    expect((key is None) == (value is None), "key and value come together")
    expect((past_key is None) == (past_value is None), "past_key and past_value come together")
    heads = num_heads, kv_num_heads, kv_num_heads
    if key is None or value is None:
        query, key, value = ops.split(query, 2, [query.shape[-1] // sum(heads) * count for count in heads])
    query, key, value = map(core.split_heads, (query, key, value), heads)
    batch, length, past = query.shape[0], query.shape[2], 0 if past_key is None else past_key.shape[2]
    # A layer that borrows another's cache has no new keys.
    fresh = builder.unify(key.shape[2], value.shape[2], "the lengths of key and value")
    if not sym.same(fresh, length):
        builder.require(
            sym.any_of(sym.equals(fresh, 0), sym.equals(fresh, length)), "a key for each query, or none"
        )

    window = (
        local_window_size if sliding_window_cache and WHOLE_CACHES not in builder.symbols.stretched else 0
    )
    added = 0 if sym.identical(fresh, 0) else length
    expected = [(scalar(fresh), added), (last_positions, past + added - 1), (total_length, past + added)]
    if bias is not None:
        expect(bias.rank == 4, "attention_bias must have rank 4")
        expected.append((scalar(bias.shape[3]), past + added))
    cache: _FullCache | _RaggedCache
    if not window and query_lengths is None and _assume_full(expected):
        key, value = (ops.view(x, ops.replaced(x.shape, 2, added)) for x in (key, value))
        cache = _FullCache(past + added, length)
    else:
        (total,) = sizes([integer(total_length, "total_sequence_length")], "total_sequence_length")
        last = ops.cast(ops.reshape(last_positions, [batch]), "int64")
        counts = query_lengths and ops.cast(ops.reshape(query_lengths, [batch]), "int64")
        cache = _ragged_cache(last + 1, counts, total, past, length, fresh, window)

    if do_rotary == 1:
        if cos is None or sin is None:
            raise Unsupported("do_rotary needs cos_cache and sin_cache")
        is_prompt = query_lengths is None and sym.equals(cache.total, length)
        positions = (
            _given_positions(position_ids, batch, length, is_prompt) if position_ids else cache.positions
        )
        cos, sin = gather(cos, positions), gather(sin, positions)
        query = core.rotated(query, cos, sin, rotary_interleaved == 1)
        cos, sin = (ops.window(table, 1, 0, key.shape[2]) for table in (cos, sin))
        key = core.rotated(key, cos, sin, rotary_interleaved == 1)
    key, present_key = cache.updated(past_key, key)
    value, present_value = cache.updated(past_value, value)

    scores = core.capped(core.scaled_scores(query, key, scale or None), softcap)
    visible = cache.visible(scores, causal, max(local_window_size - 1, -1))
    mask = core.mask_bias(scores, visible, bias and cache.columns(bias))
    scores = scores if mask is None else scores + mask
    sink = constant(0, scores.dtype) if smooth_softmax == 1 else None
    weights = _weights(scores, ops.per_channel(head_sink, scores, "head_sink") if head_sink else sink)
    y = core.weighted_values(weights, value)
    if bias and mask:
        # A query whose keys are all masked gives zeros.
        highest = ops.apply(relax.op.max, mask, [-1], True)
        y = ops.where(highest <= float(np.finfo(mask.dtype).min), 0, y)
    if qk_output == 1 and visible:
        scores = ops.where(ops.combine("logical_and", visible), scores, 0)
    return [core.merge_heads(y), present_key, present_value, [None, scores, weights][qk_output]]
