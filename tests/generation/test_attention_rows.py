"""The decoding form of the attention kernel, against NumPy."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import relaxkit
from tests.generation.decoders import Builder
from tests.support import build, close, onnx_model, rand


@pytest.fixture(scope="module", params=[(3, 3, 64, False), (1, 14, 48, True)], ids=str)
def attention(request):
    groups, sharing, width, zero_nan_rows = request.param
    b, heads = Builder(), groups * sharing
    q = b.input("q", ["batch", heads, "new", width])
    k, v = (b.Unsqueeze(b.input(name, ["batch", groups, "keys", width]), [2]) for name in "kv")
    k, v = (b.Reshape(b.Expand(x, [1, 1, sharing, 1, 1]), [0, heads, -1, width]) for x in (k, v))
    scores = b.MatMul(q, b.Transpose(k, perm=[0, 1, 3, 2]))
    weights = b.Softmax(b.Add(scores, b.input("bias", ["batch", heads, "new", "keys"])), axis=-1)
    weights = b.Where(b.IsNaN(weights), 0.0, weights) if zero_nan_rows else weights
    b.output("out", b.MatMul(weights, v), None)
    return relaxkit.compile(b.model()), *request.param


@settings(max_examples=30)
@given(st.integers(1, 2), st.integers(1, 4), st.integers(1, 700), st.floats(0, 1), st.booleans())
@example(1, 1, 1, 0, False)
@example(1, 1, 256, 0.6, True)
@example(1, 1, 257, 1, False)
def test_matches_numpy(attention, batch, new, keys, hidden, poisoned):
    model, groups, sharing, width, zero_nan_rows = attention
    random = np.random.default_rng(keys)
    q = random.standard_normal((batch, groups * sharing, new, width), np.float32)
    k, v = random.standard_normal((2, batch, groups, keys, width), np.float32)
    bias = random.standard_normal((*q.shape[:3], keys), np.float32)
    bias[:, 1, :, : int(hidden * keys)] = -np.inf
    bias[:, 2, :, int(hidden * keys) :] = np.finfo(np.float32).min
    bias[0, 0, 0, keys // 2] = np.nan if poisoned else 0

    scores = q.astype(np.float64) @ k.repeat(sharing, 1).swapaxes(2, 3) + bias
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    wanted = (np.nan_to_num(weights) if zero_nan_rows else weights) @ v.repeat(sharing, 1)
    np.testing.assert_allclose(model.run({"q": q, "k": k, "v": v, "bias": bias})[0], wanted, atol=5e-5)


@pytest.mark.parametrize("own", [5, 100, 300])
def test_hidden_keys_at_the_end_change_no_bit(attention, own):
    """With activations of 8 bits, the least change of rounding soon changes a token."""
    model, groups, sharing, width, _ = attention
    random = np.random.default_rng(own)
    q = random.standard_normal((1, groups * sharing, 1, width), np.float32)
    k, v = random.standard_normal((2, 1, groups, 700, width), np.float32)
    bias = np.tile(np.where(np.arange(700) < own, 0, -np.inf).astype(np.float32), (*q.shape[:3], 1))
    padded, alone = (
        model.run({"q": q, "k": k[:, :, :n], "v": v[:, :, :n], "bias": bias[..., :n]})[0] for n in (700, own)
    )
    np.testing.assert_array_equal(padded, alone)


@pytest.mark.parametrize("width", [8, 16])
def test_so_small_a_problem_that_llvm_sees_both_loops_whole(width):
    shape, mask = f"float[1,2,2,{width}]", np.array([[True, False], [False, False]])
    text = f"""({shape} q, {shape} k, {shape} v, bool[2,2] mask) => ({shape} y) {{
        y = Attention<is_causal=1>(q, k, v, mask) }}"""
    q, k, v = (rand(1, 2, 2, width, seed=seed) for seed in range(3))
    close(build(relaxkit.from_onnx(onnx_model(text, 24))).run(q, k, v, mask)[0], v * mask[:, :1])
