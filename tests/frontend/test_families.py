"""The general kernels behind families of operators, on awkward and symbolic sizes."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax

import relaxkit
from benchmarks.operator_cases import CASES
from relaxkit.frontend.onnx.converters.registry import CONVERTERS
from tests.frontend.support import assert_same, check, compiled, model, oracle, rand


def integers(seed, low, high, *shape, dtype=np.int64):
    return np.random.default_rng(seed).integers(low, high, shape, dtype)


def kernels(proto):
    mod = relaxkit.get_pipeline("llvm")(relaxkit.from_onnx(proto))
    return [var.name_hint.rstrip("0123456789") for var in relax.analysis.all_global_vars(mod["main"])]


@pytest.mark.slow
@settings(max_examples=14, derandomize=True, deadline=None)
@given(st.data(), st.integers(1, 3), st.sampled_from([0, 1, 5, 19]))
def test_pools_of_any_rank_and_layout(data, rank, channels):
    def each(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    kernel = each(1, 4)
    pads = [min(pad, size - 1) for pad, size in zip(each(0, 2) + each(0, 2), kernel * 2, strict=True)]
    window = f"kernel_shape={kernel}, strides={each(1, 3)}, pads={pads}"
    # After a convolution, the channels are last.
    text = f"""(float[n, 3, {", ".join("abc"[:rank])}] x) => (p, q, r) {{
        y = {"Conv(x, W)" if channels else "Identity(x)"}
        p = MaxPool<{window}>(y)  q = AveragePool<{window}>(y)
        r = AveragePool<{window}, count_include_pad=1>(y)
    }}"""
    sizes = [(4, 5, 4)[-rank:], (5, 9, 75)[-rank:], (4, 4, 9001)[-rank:]]
    check(model(text, W=rand(0, channels, 3, *[1] * rank)), *({"x": rand(1, 2, 3, *size)} for size in sizes))


def test_a_nan_reaches_only_its_own_windows_of_a_pool():
    x = rand(0, 1, 2, 6, 70)
    x[0, 1, 2, 33] = np.nan
    text = "(float[n, 2, 6, 70] x) => (y) { y = MaxPool<kernel_shape=[3, 3], strides=[1, 2]>(x) }"
    wanted = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))[:, :, :, ::2].max((-2, -1))
    np.testing.assert_array_equal(compiled(model(text)).run({"x": x})[0], wanted)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("weights", "attributes"),
    [
        ((5, 6, 3, 3, 3), "pads=[1,1,1,1,1,1]"),
        ((9, 6, 2, 3, 1), "pads=[0,2,1,3,0,0], strides=[2,1,3], dilations=[2,1,1]"),
        ((4, 6, 3, 1, 2), "pads=[4,0,1,1,2,0], strides=[1,2,1], dilations=[2,1,2]"),
        ((6, 2, 3, 3, 3), "pads=[1,1,1,1,1,1], group=3"),
        ((12, 1, 1, 3, 3), "pads=[1,0,0,0,1,1], group=6"),
        ((7, 6, 1, 1, 1), "group=1"),
    ],
)
def test_volumes_go_through_the_image_kernels(weights, attributes):
    text = f"(float[n, 6, d, h, 11] x) => (y) {{ c = Conv<{attributes}>(x, W, B)  y = Relu(c) }}"
    proto = model(text, W=rand(0, *weights), B=rand(1, weights[0]))
    check(proto, {"x": rand(2, 2, 6, 5, 7, 11)}, {"x": rand(3, 1, 6, 3, 12, 11)})
    assert {"conv", "winograd", "depthwise"} & set(kernels(proto))


@pytest.mark.parametrize(
    ("taps", "attributes"),
    [
        ((3, 3), "pads=[1,1,1,1]"),
        ((2, 5), "pads=[3,0,0,6], strides=[2,3], dilations=[2,1]"),
        ((7,), "pads=[9,2]"),
    ],
)
def test_a_lone_filter_keeps_its_channels_first(taps, attributes):
    text = f"""(float[n, 3, {", ".join("hw"[: len(taps)])}] x) => (y) {{
        c = Conv<group=3, {attributes}>(x, W, B)  y = Relu(c)
    }}"""
    proto = model(text, W=rand(0, 3, 1, *taps), B=rand(1, 3))
    check(proto, *({"x": rand(2, 2, 3, *size[-len(taps) :])} for size in [(3, 5), (71, 400), (3, 9001)]))
    assert "filter_planes" in kernels(proto) and "transpose" not in kernels(proto)


@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", ["float", "double", "int64"])
def test_top_k_is_a_stable_sort_cut_short(kind):
    text = f"""({kind}[a, b, c] x, int64[1] k) => (v, i, w, j) {{
        v, i = TopK<axis=1>(x, k)  w, j = TopK<axis=1, largest=0>(x, K)
    }}"""
    run = compiled(model(text, K=[3])).run
    for length in (3, 6, 64, 65, 1000, 70001):
        wide = integers(length, -(2**62), 2**62, 2, length, 3)
        for x in (wide, wide >> 60, np.sort(wide >> 45, 1), np.zeros_like(wide)):
            x = x.astype({"float": "f4", "double": "f8"}.get(kind, kind))
            for k in {1, length // 3, length}:
                _, largest, _, least = run({"x": x, "k": np.array([k])})
                np.testing.assert_array_equal(largest, np.argsort(-x, 1, kind="stable")[:, :k])
                np.testing.assert_array_equal(least, np.argsort(x, 1, kind="stable")[:, :3])


def test_the_ends_of_the_integers_sort():
    x = np.tile(np.array([0, 2**63 - 1, -(2**63), -1, 1]), 30)
    found = compiled(model("(int64[n] x) => (v, i) { v, i = TopK(x, K) }", K=[150])).run({"x": x})[0]
    np.testing.assert_array_equal(found, np.sort(x)[::-1])


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("reduction", "kind"), [("none", "float"), ("add", "float"), ("max", "int32"), ("mul", "double")]
)
def test_scatters_apply_updates_in_order_on_any_threads(reduction, kind):
    text = f"""({kind}[n, 3, w] x, int64[m, 3, w] i, {kind}[m, 3, w] u) => (a, b, c) {{
        a = ScatterElements<reduction="{reduction}">(x, i, u)
        rows = Slice(i, Zeros, Ones, Axes)  r = Squeeze(rows, Last)
        b = ScatterND<reduction="{reduction}">(x, r, u)
        s = Shape(u)  e = Expand(rows, s)  c = ScatterElements<reduction="{reduction}">(x, e, u)
    }}"""
    proto = model(text, 18, Zeros=[0, 0], Ones=[1, 1], Axes=[1, 2], Last=[2])
    ours, dtype = (
        relaxkit.compile(proto, threads=2, cache=False),
        {"float": "f4", "double": "f8"}.get(kind, kind),
    )
    for n, m, w in [(1, 1, 1), (5, 40, 17), (700, 300, 35), (63, 0, 2)]:
        x, u = ((rand(seed, rows, 3, w) * 3).astype(dtype) for seed, rows in enumerate((n, m)))
        feed = {"x": x, "i": integers(2, -n, n, m, 3, w), "u": u}
        assert_same(ours.run(feed), oracle(proto).run(None, feed), tolerance=0)


@pytest.mark.parametrize("width", [50, 40_000])  # Checked as they are copied, and in place.
def test_one_bad_index_among_many_is_refused(width):
    text = f"""(float[n, {width}] x, int64[n, {width}] i) => (y, z) {{
        y = GatherElements<axis=1>(x, i)  j = Abs(i)  z = GatherElements<axis=1>(y, j)
    }}"""
    run, rows = relaxkit.compile(model(text), threads=2, cache=False).run, 200_000 // width
    x, i = rand(0, rows, width), integers(0, 1 - width, width, rows, width)
    y = np.take_along_axis(x, i, 1)
    np.testing.assert_array_equal(run({"x": x, "i": i}), [y, np.take_along_axis(y, abs(i), 1)])
    for bad in (width, -width, -width - 1, -(2**63)):  # The second is bad only for z.
        i[-2, 7] = bad
        with pytest.raises(relaxkit.RelaxkitError, match="every index to be in range"):
            run({"x": x, "i": i})


MESSAGES = """(float[n, 21] x, int64[e] s, int64[e] t, float[e, 1] w) => (y{}) {{
    a = Gather(x, s)  b = Gather(x, t)  d = Sub(a, b)  r = Tanh(d)  m = Mul(r, w)
    c = Unsqueeze(t, One)  shape = Shape(m)  i = Expand(c, shape)
    y = ScatterElements<reduction="add">(x, i, m)
}}"""


@pytest.mark.sample(2)
@pytest.mark.parametrize(("kept", "lookups"), [("", False), (", a", True), (", m", True)])
def test_messages_are_scattered_without_being_stored_unless_they_are_needed(kept, lookups):
    proto = model(MESSAGES.format(kept), 18, One=[1])
    feeds = [
        {"x": rand(0, n, 21), "s": integers(1, -n, n, e), "t": integers(2, 0, n, e), "w": rand(3, e, 1)}
        for n, e in [(1, 3), (130, 999), (4, 0)]
    ]
    check(proto, *feeds)
    assert ("take" in kernels(proto), "scatter_rows" in kernels(proto)) == (lookups, True)


@pytest.mark.sample(2)
@pytest.mark.parametrize("length", [1, 7, 128, 129, 400, 1031, 2 * 1031, 3**7, 40000, "n"])
def test_fourier_transforms_of_any_length(length):
    text = f"""(float[b, {length}, 2] z, float[b, {length}, 1] x) => (f, g, h) {{
        f = DFT(z)  g = DFT<inverse=1>(z)  h = DFT<onesided=1>(x)
    }}"""
    run = compiled(model(text, 20)).run
    for n in (1, 6, 97, 20000) if length == "n" else (length,):
        z, x = rand(0, 2, n, 2), rand(1, 2, n, 1)
        wide = z.astype("f8").view("c16")
        wanted = np.fft.fft(wide, axis=1), np.fft.ifft(wide, axis=1), np.fft.rfft(x.astype("f8"), axis=1)
        found = run({"z": z, "x": x})
        assert_same(found, [np.ascontiguousarray(each).view("f8").astype("f4") for each in wanted], 2e-6)
        assert not found[2][:, [0, -1] if n % 2 == 0 else [0], 1].any()


@pytest.mark.parametrize("kind", ["double", "int64", "int32"])
def test_products_of_other_types(kind):
    text = f"""({kind}[b, m, k] x, {kind}[k, n] w, {kind}[b, k, n] v) => (y, z) {{
        y = MatMul(x, w)  z = MatMul(x, v)
    }}"""
    run, dtype = compiled(model(text)).run, "f8" if kind == "double" else kind
    for b, m, k, n in [(1, 1, 1, 1), (2, 131, 257, 67), (3, 5, 0, 2), (1, 3, 600, 33)]:
        x, w, v = (
            integers(i, -99, 99, *s).astype(dtype) for i, s in enumerate([(b, m, k), (k, n), (b, k, n)])
        )
        assert_same(run({"x": x, "w": w, "v": v}), [x @ w, x @ v], tolerance=0)


def test_running_totals_and_log_softmax():
    text = """(float[a, b, c] x) => (p, q, r, s) {
        p = CumSum<exclusive=1>(x, One)  q = CumSum<reverse=1>(x, Two)  r = CumSum(x, Zero)  s = LogSoftmax(x)
    }"""
    shapes = (1, 1, 1), (2, 7, 131), (3, 300, 2), (2, 0, 3)
    check(model(text, Zero=0, One=1, Two=2), *({"x": rand(0, *shape)} for shape in shapes))


def test_the_benchmark_has_each_operator_that_computes():
    structure = {"Constant", "If", "Loop", "Scan"}
    # ONNX Runtime does not run these: ONNX has withdrawn them, never had them, or has only just added them.
    unlisted = {name for _, name in CONVERTERS if not onnx.defs.has(name)} | {"Expm1", "Log1p"}
    untimed = {name for domain, name in CONVERTERS if not domain} - {case.operator for case in CASES}
    assert {name for name in untimed - structure - unlisted if "Sequence" not in name} == set()
