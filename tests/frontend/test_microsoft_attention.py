"""ONNX Runtime's attention operators, on drawn attributes and inputs."""

import numpy as np
import pytest

from relaxkit import RelaxkitError
from tests.frontend.drawn import Draw, agree, both, one_node
from tests.frontend.support import assert_same, compiled, oracle

FLOATS = ["float32"] * 4
CACHES = ["growing", "preallocated", "padded", "borrowed", "sliding", "chunked", "sliding chunks", "none"]


def resident(tokens, capacity, window):
    """How many rows of a sliding cache hold a key, by ONNX Runtime's documentation."""
    gap = capacity - window + 1
    return tokens if tokens <= capacity else tokens - gap * -((capacity - tokens) // gap)


def grouped(cache, seed):
    """The model, its feed, and how many of each sequence's queries and present rows are specified."""
    d = Draw(CACHES.index(cache) * 1000 + seed)
    slides, chunked, is_prompt = "sliding" in cache, "chunk" in cache, cache in ("padded", "none")
    length = d.pick(1, 2, 7)
    batch = d.pick(1, 3) if length == 1 or chunked or is_prompt else 1
    counts = d.integers(1, length + 1, batch) if chunked or is_prompt else np.int32([length] * batch)
    counts[0] = counts[0] if chunked else length
    before = d.integers(0, 12, batch) * (not is_prompt)
    ends = (before.max() + counts) if d.maybe(True) and not chunked else before + counts
    total = int(max((ends - counts).max() + length, ends.max()))
    causal = 1 if slides or chunked else d.pick(0, 1, 1)
    window = d.pick(1, 3, 4) if slides or (causal and d.maybe(True)) else None
    past = (
        window + d.pick(0, 2)
        if slides
        else total - length
        if cache in ("growing", "none")
        else total + d.pick(0, 3)
    )
    fresh, rotates = length * (cache != "borrowed"), d.pick(0, 1)

    def given(array, axes):
        return array, axes if seed % 3 else ""

    qkv = [given(d.floats(batch, length, 64), "BS")]
    qkv += [given(d.floats(batch, fresh, 32), d.pick("BS", "BK") if fresh else d.pick("B", "BK"))] * 2
    if fresh and d.maybe(True):
        qkv = [given(d.floats(batch, length, 128), "BS"), None, None]
    pasts = [given(d.floats(batch, 2, past, 16), "B.P") if cache != "none" else None for _ in "kv"]
    angles, bias_batch = d.floats(32, 8), d.pick("B", ".")
    bias = d.floats(batch if bias_batch == "B" else 1, d.pick(1, 4), length, total)
    shown = 0 if slides or chunked else d.pick(0, 0, 1, 2)
    proto, feed = one_node(
        "GroupQueryAttention",
        [
            *qkv, *pasts, given(np.int32(ends - 1), "B"), (np.int32(total), ""),
            *((np.cos(angles), np.sin(angles)) if rotates else (None, None)),
            d.maybe(given(d.integers(0, 20, batch, length, dtype="int64"), "BS"), 0.4 * rotates),
            d.maybe(given(bias, f"{bias_batch}.ST")), d.maybe(d.floats(4)),
            *[None] * 4, given(counts, "B") if chunked else None,
        ],
        FLOATS[: 3 + bool(shown)],
        num_heads=4, kv_num_heads=2, causal=causal, local_window_size=window,
        sliding_window_cache=int(slides),
        do_rotary=rotates, rotary_interleaved=d.pick(0, 1), scale=d.maybe(0.4), softcap=d.maybe(1.5),
        smooth_softmax=d.maybe(1, 0.2), qk_output=shown,
    )  # fmt: skip
    rows = [resident(end, past, window) if slides else end if chunked else None for end in ends]
    return proto, feed, counts, rows


@pytest.mark.sample(1)
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("cache", CACHES)
def test_group_query_attention(cache, seed):
    proto, feed, counts, rows = grouped(cache, seed)
    results = both(proto, feed)
    for y, keys, values, *scores in results:
        for i, (count, row) in enumerate(zip(counts, rows, strict=True)):
            for padded in (y[i], *(x[i] for x in scores)):
                padded[..., count:, :] = 0
            if row is not None:
                keys[i, :, row:] = values[i, :, row:] = 0
    assert_same(*results)


def step(length, fresh, past, last, *rest, **attributes):
    d, batch = Draw(0), len(last)
    inputs = [(d.floats(batch, length, 64), "BS"), *((d.floats(batch, fresh, 32), "BK") for _ in "kv")]
    inputs += [*((d.floats(batch, 2, past, 16), "B.P") for _ in "kv"), (np.int32(last), "B")]
    inputs += [(np.int32(max(last) + 1), ""), *rest]
    return one_node("GroupQueryAttention", inputs, FLOATS[:3], num_heads=4, kv_num_heads=2, **attributes)


def test_a_layer_that_borrows_its_cache():
    proto, feed = step(4, 0, 4, [3])
    ours = compiled(proto)
    for call in (feed, step(1, 0, 6, [5, 2])[1], step(2, 2, 3, [4])[1]):
        assert_same(ours.run(call), oracle(proto).run(None, call))
    with pytest.raises(RelaxkitError, match="a key for each query, or none"):
        ours.run(step(2, 3, 2, [4])[1])
    with pytest.raises(RelaxkitError, match="seqlens_k within the past"):
        ours.run(step(2, 0, 3, [4])[1])


@pytest.mark.slow
def test_an_empty_sliding_cache_grows_to_its_window():
    """ONNX Runtime wants the room from the start, and gives the same with it."""
    proto, roomy = step(5, 5, 3, [4], local_window_size=3, sliding_window_cache=1)
    empty = roomy | {name: roomy[name][:, :, :0] for name in ("x3", "x4")}
    assert_same(compiled(proto).run(empty), oracle(proto).run(None, roomy))


@pytest.mark.slow
def test_neither_padding_nor_a_masked_row_gives_nan():
    bias = np.zeros((2, 1, 3, 3), "float32")
    bias[0, :, 0] = -np.inf
    proto, feed = step(3, 3, 0, [2, 1], None, None, None, (bias, "B.ST"))
    feed["x1"][1, 2] = feed["x2"][1, 2] = np.nan
    ours, theirs = both(proto, feed)
    assert np.isfinite(ours[0]).all()
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("rest", "attributes", "message"),
    [
        ([], {"causal": 0, "local_window_size": 2}, "local_window_size needs causal=1"),
        ([], {"local_window_size": 0}, "local_window_size=0"),
        ([], {"sliding_window_cache": 1}, "sliding_window_cache needs local_window_size"),
        ([], {"k_quant_type": "PER_TENSOR"}, "the attribute k_quant_type"),
        ([], {"bias": 1.0}, "the attribute bias"),
        ([*[None] * 7, np.ones(16, "float32")], {}, "the input q_norm_weight"),
    ],
)
def test_what_group_query_attention_refuses(rest, attributes, message):
    with pytest.raises(RelaxkitError, match=message):
        compiled(step(2, 2, 3, [4], *rest, **attributes)[0])


def padding_mask(d, batch, queries, keys, forms):
    """Each query sees the first key: with none, a result shows how -10000 rounds."""
    form = d.choice(forms)
    if len(form) > 1:
        mask = d.integers(0, 3, *{"BT": (batch, keys), "BST": (batch, queries, keys)}[form])
        mask[..., 0] = 1
        return mask, form
    more = {"B": 0, "M": batch, "N": 2 * batch + 2}[form]
    return np.int32([*d.integers(1, keys + 1, batch), *[0] * more]), form


@pytest.mark.sample(1)
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("form", ["self", "cross", "heads first", "past", "shared buffer", "beams"])
def test_multi_head_attention(form, seed):
    d = Draw(seed * 10 + len(form))
    batch, queries = 4, 1 if form == "beams" else d.pick(1, 3)
    fresh = d.pick(2, 5) if form in ("cross", "heads first") else queries
    past, shares = (
        d.pick(2, 4) * (form in ("past", "shared buffer", "beams")),
        form in ("shared buffer", "beams"),
    )
    widths = 8, d.pick(8, 12) if form in ("self", "cross") else 8
    new = [(d.floats(batch, fresh, 2 * width), "BL") for width in widths]
    if form == "heads first":
        new = [(d.floats(batch, 2, fresh, width), "B.L") for width in widths]
    # With beams, ONNX Runtime reads no other masks, and takes a sequence's bias from the wrong row.
    masks, biases = (["BT"], 1) if form == "beams" else (["B", "N", "BT", "BST"], d.pick(1, batch))
    inputs = [
        (d.floats(batch, queries, 16), "BS"), *new, d.maybe(d.floats(32 + 2 * widths[1])),
        d.maybe(padding_mask(d, batch, queries, past + fresh, masks)),
        d.maybe((d.floats(biases, d.pick(1, 2), queries, past + fresh), "..ST")),
        *((d.floats(batch, 2, 8 if shares else past, 8), "B.P") if past else None for _ in "kv"),
        (np.int32([past]), "") if shares else None,
        (d.integers(0, 2, 2, 2, 8), "..P") if form == "beams" else None,
    ]  # fmt: skip
    options = {"scale": d.maybe(0.3), "unidirectional": d.pick(0, 1), "mask_filter_value": d.maybe(-3.0)}
    ours, theirs = both(
        *one_node("MultiHeadAttention", inputs, FLOATS[: d.pick(3, 4)], num_heads=2, **options)
    )
    for scores in (*ours[3:], *theirs[3:]):  # So that the masked scores do not set the tolerance.
        scores[scores < -1000] = np.log(-scores[scores < -1000])
    assert_same(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("apart", [0, 1])
def test_packed_inputs_of_multi_head_attention(apart):
    """ONNX Runtime has these on GPUs only, so the separate inputs are the oracle."""
    d = Draw(0)
    parts, bias = d.floats(3, 2, 5, 16), d.floats(48)
    packed = np.stack(parts[apart:].reshape(-1, 2, 5, 2, 8), 3)
    inputs = [(x, "BS") for x in (*parts[:apart], packed)]
    proto, feed = one_node("MultiHeadAttention", [*inputs, *[None] * (2 - apart), bias], num_heads=2)
    plain, plain_feed = one_node("MultiHeadAttention", [*((x, "") for x in parts), bias], num_heads=2)
    assert_same(compiled(proto).run(feed), oracle(plain).run(None, plain_feed))


@pytest.mark.slow
def test_multi_head_attention_without_keys_gives_zeros():
    d = Draw(0)
    inputs = [(d.floats(2, 3, 16), "BS"), *[(d.floats(2, 0, 16), "BL")] * 2]
    agree(*one_node("MultiHeadAttention", inputs, num_heads=2))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("op_type", ["Attention", "QAttention"])
def test_attention_with_its_projection(op_type, seed):
    d = Draw(seed)
    length, past = d.pick(1, 4), d.pick(0, 3)
    mask = d.maybe(padding_mask(d, 2, length, past + length, ["B", "M", "BT", "BST"]), 0.8)
    state = (d.floats(2, 2, 2, past, 8), ".B.P") if past else None
    options = {"scale": d.maybe(0.2), "unidirectional": d.pick(0, 1), "mask_filter_value": d.maybe(-3.0)}
    if op_type == "Attention":
        widths = None if past else d.maybe([16, 16, 24])
        columns, options["qkv_hidden_sizes"] = sum(widths or [48]), widths
        inputs = [(d.floats(2, length, 12), "BS"), d.floats(12, columns) / 3, d.floats(columns), mask, state]
        inputs.append(None if past else d.maybe((d.floats(d.pick(1, 2), 2, length, length), "..SS")))
    else:
        kind, each = d.pick("int8", "uint8"), d.pick((), (48,))
        inputs = [(d.bytes("uint8", 2, length, 12), "BS"), d.bytes(kind, 12, 48), d.floats(48)]
        inputs += [d.scales() / 9, d.scales(*each) / 9, mask, d.maybe(d.bytes("uint8"))]
        inputs += [d.maybe(d.bytes(kind, *each)), state]
    agree(*one_node(op_type, inputs, FLOATS[: 1 + bool(past)], num_heads=2, **options))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_rotary_embedding(seed):
    d = Draw(seed)
    part = d.maybe(8)
    angles = d.floats(20, (part or 16) // 2)
    x = d.pick((d.floats(2, 3, 32), "BS"), (d.floats(2, 2, 3, 16), "B.S"))
    at = d.pick((d.integers(0, 20, 2, 3, dtype="int64"), "BS"), (np.int64([4]), ""))
    options = {"rotary_embedding_dim": part, "num_heads": 2 if part else d.maybe(2)}
    options |= {"interleaved": d.pick(0, 1), "is_packed_batching": d.pick(0, 1)}
    agree(*one_node("RotaryEmbedding", [x, at, np.cos(angles), np.sin(angles)], **options))
