"""Tiny models, each showing a kind of fault that people have reported in model compilers."""

import numpy as np
import pytest

import relaxkit
from tests.frontend.support import check, model, rand


def bn(c: int) -> dict[str, np.ndarray]:
    """BatchNorm parameters far from the identity, with scales of both signs."""
    gamma = np.linspace(-1.5, 2.0, c)
    return dict(gamma=gamma, beta=rand(91, c), mean=rand(92, c), var=rand(93, c) ** 2 + 0.05)


def qkv(*shape: int) -> dict[str, np.ndarray]:
    return {name: rand(i, *shape) for i, name in enumerate("qkv")}


def case_resize_fractional_scale():
    """Size times scale is not whole, so the given scale differs from out/in."""
    m = model(
        """(float[1,2,5,7] x) => (float[1,2,7,10] y) {
        y = Resize<mode="linear">(x, "", scales) }""",
        scales=[1.0, 1.0, 1.5, 1.5],
    )
    return m, [{"x": rand(0, 1, 2, 5, 7)}]


def case_maxpool_same_lower_odd():
    """SAME_LOWER pooling over an extent that the stride does not divide."""
    m = model("""(float[1,2,7,9] x) => (float[1,2,4,5] y) {
        y = MaxPool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_LOWER">(x) }""")
    return m, [{"x": rand(0, 1, 2, 7, 9)}]


def case_nan_through_relu():
    """One NaN input must leave Linear+ReLU as a row of NaNs, not zeros."""
    m = model(
        """(float[3,8] x) => (float[3,5] y) {
        p = MatMul(x, w)  s = Add(p, b)  y = Relu(s) }""",
        w=rand(1, 8, 5),
        b=rand(2, 5),
    )
    x = rand(0, 3, 8)
    x[1, 2] = np.nan
    return m, [{"x": x}]


def case_reshape_runtime_target():
    """The Reshape target is a graph input, and a Linear consumes the result."""
    m = model(
        """(float[4,6] x, int64[3] to) => (float[A,B,5] y) {
        r = Reshape(x, to)  y = MatMul(r, w) }""",
        w=rand(1, 3, 5),
    )
    return m, [{"x": rand(0, 4, 6), "to": np.array(t)} for t in ([2, 4, 3], [-1, 1, 3])]


def case_topk_clamped_k():
    """k is min(4, number of candidates), as in detector post-processing."""
    m = model(
        """(float[N] x) => (float[K] best, int64[K] index) {
        n = Shape(x)  k = Min(n, limit)  best, index = TopK(x, k) }""",
        limit=[4],
    )
    return m, [{"x": rand(n, n)} for n in (3, 9)]


def case_slice_by_shape_difference():
    """A slice starts at the difference of two symbolic lengths (new tokens after a cache)."""
    m = model(
        """(float[S,4] x, float[T,4] table) => (float[S,4] y) {
        xs = Shape(x)  ts = Shape(table)  s = Gather(xs, i)  t = Gather(ts, i)  d = Sub(t, s)
        lo = Unsqueeze(d, ax)  hi = Unsqueeze(t, ax)
        rows = Slice(table, lo, hi, ax)  y = Add(x, rows) }""",
        i=0,
        ax=[0],
    )
    return m, [{"x": rand(0, s, 4), "table": rand(1, t, 4)} for s, t in ((3, 3), (1, 6), (2, 7))]


def case_layernorm_two_axes():
    """The LayerNormalization operator normalises over the last two axes together."""
    m = model(
        """(float[2,3,4] x) => (float[2,3,4] y) {
        y = LayerNormalization<axis=1>(x, g, b) }""",
        g=rand(1, 3, 4),
        b=rand(2, 3, 4),
    )
    return m, [{"x": rand(0, 2, 3, 4)}]


def case_layernorm_statistics_outputs():
    """The optional Mean and InvStdDev outputs of LayerNormalization are used."""
    m = model(
        """(float[3,8] x) => (float[3,8] y, float[3,8] z) {
        y, mu, inv = LayerNormalization(x, g, b)  d = Sub(x, mu)  z = Mul(d, inv) }""",
        g=rand(1, 8),
        b=rand(2, 8),
    )
    return m, [{"x": rand(0, 3, 8)}]


def case_layernorm_large_mean():
    """The mean dwarfs the spread, so a one-pass E[x^2]-E[x]^2 variance cancels to noise."""
    m = model(
        """(float[2,8] x) => (float[2,8] y) {
        mu = ReduceMean<axes=[-1]>(x)  d = Sub(x, mu)  sq = Pow(d, two)
        v = ReduceMean<axes=[-1]>(sq)  ve = Add(v, eps)  sd = Sqrt(ve)  n = Div(d, sd)
        s = Mul(n, g)  y = Add(s, b) }""",
        two=2.0,
        eps=1e-5,
        g=rand(1, 8),
        b=rand(2, 8),
    )
    return m, [{"x": np.round(3 * rand(0, 2, 8)) + np.float32(30000)}]  # whole numbers: exact sums


def case_rmsnorm_integer_exponent():
    """An RMSNorm squares float32 data with an int64 exponent, which Pow allows."""
    m = model(
        """(float[3,8] x) => (float[3,8] y) {
        sq = Pow(x, two)  v = ReduceMean<axes=[-1]>(sq)  ve = Add(v, eps)  sd = Sqrt(ve)
        n = Div(x, sd)  y = Mul(n, g) }""",
        two=2,
        eps=1e-6,
        g=rand(1, 8),
    )
    return m, [{"x": rand(0, 3, 8)}]


def case_lstm():
    """A plain one-layer LSTM, as in speech and text-recognition models."""
    m = model(
        """(float[5,1,3] x) => (float[5,1,1,4] y) {
        y = LSTM<hidden_size=4>(x, w, r) }""",
        w=rand(1, 1, 16, 3),
        r=rand(2, 1, 16, 4),
    )
    return m, [{"x": rand(0, 5, 1, 3)}]


def case_bias_per_row():
    """The product is square and the bias has the right size, but it runs down the rows."""
    m = model(
        """(float[6,4] x) => (float[6,6] y) {
        p = MatMul(x, w)  s = Add(p, b)  y = Relu(s) }""",
        w=rand(1, 4, 6),
        b=rand(2, 6, 1),
    )
    return m, [{"x": rand(0, 6, 4)}]


def case_qkv_unlike_biases():
    """Three projections share an input, but their biases cannot be concatenated."""
    m = model(
        """(float[3,8] x) => (float[3,8] q, float[3,4] k, float[3,4] v) {
        a = MatMul(x, wq)  q = Add(a, bq)  b = MatMul(x, wk)  k = Add(b, bk)
        c = MatMul(x, wv)  v = Add(c, bv) }""",
        wq=rand(1, 8, 8),
        wk=rand(2, 8, 4),
        wv=rand(3, 8, 4),
        bq=rand(4, 1, 8),
        bk=rand(5, 3, 4),
        bv=rand(6, 3, 1),
    )
    return m, [{"x": rand(0, 3, 8)}]


def case_gelu_lookalike():
    """The operators are those of GELU, but the divisor is 1.4 and not the root of two."""
    m = model(
        """(float[4,16] x) => (float[4,16] y) {
        d = Div(x, c)  e = Erf(d)  p = Add(e, one)  t = Mul(x, p)  y = Mul(t, half) }""",
        c=1.4,
        one=1.0,
        half=0.5,
    )
    return m, [{"x": 2 * rand(0, 4, 16)}]


def case_intermediate_is_output():
    """Two values inside Linear+SiLU are also graph outputs."""
    m = model(
        """(float[3,8] x) => (float[3,5] y, float[3,5] p, float[3,5] gate) {
        p = MatMul(x, w)  s = Add(p, b)  gate = Sigmoid(s)  y = Mul(s, gate) }""",
        w=rand(1, 8, 5),
        b=rand(2, 5),
    )
    return m, [{"x": rand(0, 3, 8)}]


def case_attention_fully_masked_row():
    """A query with every key masked: uniform weights for a finite fill, NaN for -inf."""
    m = model(
        """(float[1,2,4,8] q, float[1,2,4,8] k, float[1,2,4,8] v, float[1,1,4,4] mask)
        => (float[1,2,4,8] y) {
        kt = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, kt)  z = Mul(s, scale)  a = Add(z, mask)
        p = Softmax<axis=-1>(a)  y = MatMul(p, v) }""",
        scale=8**-0.5,
    )
    hidden = ~np.tri(4, k=-1, dtype=bool).reshape(1, 1, 4, 4)
    fills = (np.finfo(np.float32).min, np.float32(-np.inf))
    return m, [{**qkv(1, 2, 4, 8), "mask": np.where(hidden, f, np.float32(0))} for f in fills]


def case_attention_key_permutation():
    """K is permuted in one step, not by swapping its last axes; equal extents hide a mix-up."""
    m = model(
        """(float[1,4,4,4] q, float[1,4,4,4] k, float[1,4,4,4] v) => (float[1,4,4,4] y) {
        qh = Transpose<perm=[0,2,1,3]>(q)  kt = Transpose<perm=[0,2,3,1]>(k)
        vh = Transpose<perm=[0,2,1,3]>(v)  s = MatMul(qh, kt)  z = Mul(s, scale)
        p = Softmax<axis=-1>(z)  y = MatMul(p, vh) }""",
        scale=0.5,
    )
    return m, [qkv(1, 4, 4, 4)]


def case_fma_scaled_softmax():
    """x*c - max(x*c) must be exactly 0 at the maximum; an FMA leaves a residue that breaks exp."""
    m = model(
        """(float[6,8] x) => (float[6,8] y) {
        z = Mul(x, c)  y = Softmax<axis=-1>(z) }""",
        c=3e11,
    )
    return m, [{"x": rand(0, 6, 8)}]


def case_grouped_conv_bias_batchnorm():
    """A depthwise Conv has its own bias before BatchNorm (unusual epsilon) and ReLU."""
    m = model(
        """(float[1,4,6,6] x) => (float[1,8,6,6] y) {
        c = Conv<group=4, pads=[1,1,1,1]>(x, w, b)
        n = BatchNormalization<epsilon=0.01>(c, gamma, beta, mean, var)  y = Relu(n) }""",
        w=rand(1, 8, 1, 3, 3),
        b=rand(2, 8),
        **bn(8),
    )
    return m, [{"x": rand(0, 1, 4, 6, 6)}]


def case_initializer_also_input():
    """The bias has a default but is also an input; only the second feed overrides it."""
    m = model(
        """(float[3,8] x, float[5] b) => (float[3,5] y) {
        p = MatMul(x, w)  y = Add(p, b) }""",
        w=rand(1, 8, 5),
        b=rand(2, 5),
    )
    return m, [{"x": rand(0, 3, 8)}, {"x": rand(0, 3, 8), "b": rand(3, 5)}]


CASES = {name[5:]: f for name, f in list(globals().items()) if name.startswith("case_")}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnx_runtime(name):
    proto, feeds = CASES[name]()
    check(proto, *feeds)


def test_a_size_read_at_run_time_that_is_used_only_as_a_value():
    """FuseOps moved the use above the definition."""
    text = """(float[3] x, int64[1] n) => (float[3] y) {
        t = Tanh(x)  filled = ConstantOfShape(n)  s = Shape(filled)  f = Cast<to=1>(s)  y = Mul(t, f) }"""
    x = rand(0, 3)
    (y,) = relaxkit.compile(model(text)).run({"x": x, "n": np.array([5])})
    np.testing.assert_allclose(y, np.tanh(x) * 5, rtol=1e-6)


def test_reductions_over_a_symbolic_size_of_zero_give_their_starting_values():
    proto = model("""(float[N,3] x) => (float[1,1] s, float[1,1] p, float[1,1] m) {
        s = ReduceSum(x)  p = ReduceProd(x)  m = ReduceMax(x) }""")
    check(proto, {"x": rand(0, 4, 3)}, {"x": rand(0, 0, 3)})


@pytest.mark.parametrize("length", [6, 7])
def test_the_real_frequencies_of_a_real_signal_have_no_imaginary_part(length):
    proto = model(f"""(float[B,{length},1] x) => (float[B,{length},2] f, float[B,{length},2] y) {{
        f = DFT(x)  y = DFT<inverse=1>(f) }}""")
    x = rand(0, 20, length, 1)
    f, y = relaxkit.compile(proto).run({"x": x})
    assert not f[:, [0, 3] if length == 6 else [0], 1].any()
    np.testing.assert_allclose(f[..., 0] + 1j * f[..., 1], np.fft.fft(x[..., 0]), atol=1e-5)
    np.testing.assert_allclose(y, np.concatenate([x, 0 * x], -1), atol=1e-6)
