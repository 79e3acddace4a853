"""The com.microsoft operators, which ONNX's operator tests do not cover."""

import numpy as np
import pytest

from relaxkit import RelaxkitError
from tests.frontend.support import check, model, rand

ANGLES = np.outer(np.arange(32), 10.0 ** -np.linspace(0, 2, 8))
TABLES = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}


def decoder_feed(batch, past, length):
    return {
        "x": rand(0, batch, length, 128),
        "pk": rand(1, batch, 2, past, 16),
        "pv": rand(2, batch, 2, past, 16),
        "last": np.full(batch, past + length - 1, "int32"),
        "total": np.array(past + length, "int32"),
    }


@pytest.mark.parametrize(
    ("attributes", "rest"),
    [
        ("do_rotary=1", ""),
        ("do_rotary=1, rotary_interleaved=1, local_window_size=3, softcap=2.0", ', "", "", sink'),
    ],
)
def test_group_query_attention(attributes, rest):
    proto = model(
        f"""(float[B,S,128] x, float[B,2,P,16] pk, float[B,2,P,16] pv, int32[B] last, int32 total)
        => (float[B,S,64] y, float[B,2,T,16] k, float[B,2,T,16] v) {{
        y, k, v = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, {attributes}>(
            x, "", "", pk, pv, last, total, cos, sin{rest}) }}""",
        sink=rand(3, 4), **TABLES,
    )  # fmt: skip
    ours = check(proto, decoder_feed(2, 0, 5), decoder_feed(2, 6, 1), decoder_feed(1, 3, 4))
    with pytest.raises(RelaxkitError, match="padded batches"):
        ours.run({**decoder_feed(2, 6, 1), "last": np.int32([6, 3])})


def test_rotary_embedding_and_the_skip_norms():
    proto = model("""(float[B,S,32] x, int64[B,S] at) => (float[B,S,32] y, float[B,S,32] total) {
        r = com.microsoft.RotaryEmbedding(x, at, cos, sin)
        n = com.microsoft.SkipLayerNormalization<epsilon=1e-5>(r, x, g, b, b)
        m, "", "", total = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>(n, x, g)
        s = SimplifiedLayerNormalization(m, g)  f = com.microsoft.FastGelu(s, b)
        q = com.microsoft.QuickGelu<alpha=1.5>(f)  e = com.microsoft.BiasGelu(q, g)
        y = com.microsoft.Gelu(e) }""", g=rand(1, 32), b=rand(2, 32), **TABLES)  # fmt: skip
    check(proto, {"x": rand(0, 2, 3, 32), "at": [[0, 1, 2], [7, 9, 31]]})


def test_an_optimized_bert_layer():
    proto = model("""(int32[B,S] ids, int32[B,S] mask) => (float[B,S,16] y) {
        e, lengths = com.microsoft.EmbedLayerNormalization(ids, mask, words, places, words, g, g, mask)
        a = com.microsoft.Attention<num_heads=2>(e, w, b, lengths)
        y = com.microsoft.MultiHeadAttention<num_heads=4, scale=0.1>(a, e, e, b, mask) }""",
        words=rand(0, 9, 16), places=rand(1, 8, 16), g=rand(2, 16),
        w=rand(3, 16, 48) / 4, b=rand(4, 48))  # fmt: skip
    check(proto, {"ids": np.int32([[1, 8, 3], [4, 0, 0]]), "mask": np.int32([[1, 1, 1], [1, 0, 0]])})


@pytest.mark.parametrize(("depth", "zeros"), [(64, ""), (80, ", zeros")])
def test_four_bit_weights(depth, zeros):
    blocks, rng = -(-depth // 32), np.random.default_rng(0)
    proto = model(
        f"""(float[B,{depth}] x) => (float[B,200] y) {{
        y = com.microsoft.MatMulNBits<K={depth}, N=200, bits=4, block_size=32>(x, w, scales{zeros}) }}""",
        w=rng.integers(0, 256, (200, blocks, 16), "uint8"),
        scales=rand(1, 200 * blocks),
        zeros=rng.integers(0, 256, 200 * -(-blocks // 2), "uint8"),
    )
    check(proto, {"x": rand(0, 1, depth)}, {"x": rand(0, 9, depth)})
