"""A huge value, an infinity or a NaN reaches only the outputs that it has a part in."""

import itertools

import numpy as np
import pytest

import relaxkit
from tests.support import HOST, TARGETS, build, onnx_model, oracle, rand

OUTLIERS = [1e6, -3.4e38, np.inf, np.nan]


def check_outliers(model, *cases, target=HOST):
    """A case is an input, and the places to spoil. Each output is judged by its own size, not the largest."""
    built, reference = build(relaxkit.from_onnx(model), target), oracle(model)
    for x, places in cases:
        for place, outlier in itertools.product(places, OUTLIERS):
            spoilt = x.copy()
            spoilt[place] = outlier
            np.testing.assert_allclose(built.run(spoilt)[0], reference(spoilt)[0], rtol=2e-4, atol=2e-4)
    return built


def convolution(inputs, outputs, window, attributes, groups=1):
    sizes, free = ",".join("HW"[: len(window)]), ",?" * len(window)
    text = f"""(float[N,{inputs},{sizes}] x) => (float[N,{outputs}{free}] y) {{
        y = Conv<{attributes}, group={groups}>(x, w, b) }}"""
    weights = rand(outputs, inputs // groups, *window)
    # No weight is near zero, so that an outlier's own outputs are large.
    weights = (weights + np.sign(weights)) / np.sqrt(8 * weights[0].size)
    return onnx_model(text, w=weights, b=rand(outputs))


@pytest.mark.sample(2)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("inputs", "pads"), [(64, "1,1,1,1"), (32, "2,0,1,2"), (512, "1,1,1,1")])
def test_winograd(inputs, pads, target):
    model = convolution(inputs, 48, (3, 3), f"pads=[{pads}]")
    places = [(1, 3 * i, i, (5 * i) % 13) for i in range(10)]
    cases = (rand(2, inputs, 10, 13), places), (rand(1, inputs, 70, 61), [(0, 0, 33, 60)])
    assert "winograd" in check_outliers(model, *cases, target=target).kernels


@pytest.mark.sample(2)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("taps", "dilation", "pads"), [(3, 1, "1,1"), (5, 1, "4,0"), (7, 3, "9,9"), (11, 5, "50,2")]
)
def test_winograd_along_one_axis(taps, dilation, pads, target):
    model = convolution(64, 80, (taps,), f"pads=[{pads}], dilations=[{dilation}]")
    places = [(1, i, i) for i in (0, 1, 2, 3, 17, 30, 43, 44)]
    cases = (rand(2, 64, 45), places), (rand(1, 64, 9), [(0, 0, 1)])
    assert "winograd_lines" in check_outliers(model, *cases, target=target).kernels


def test_winograd_keeps_zeros_beside_a_bright_region():
    model = onnx_model("(float[1,64,H,W] x) => (float[1,64,?,?] y) { y = Conv(x, w) }", w=rand(64, 64, 3, 3))
    x = np.zeros((1, 64, 20, 20), "float32")
    x[..., :7, :] = 1e-20 * rand(1, 64, 7, 20)
    (y,) = build(relaxkit.from_onnx(model)).run(x)
    assert y[..., :7, :].all() and not y[..., 7:, :].any()


def test_windows_that_lie_wholly_in_the_padding():
    model = convolution(64, 64, (3, 3), "pads=[3,0,0,4]")
    x = np.full((1, 64, 8, 8), 1e20, "float32")
    found, wanted = build(relaxkit.from_onnx(model)).run(x)[0], oracle(model)(x)[0]
    np.testing.assert_array_equal(found[..., 0, :], wanted[..., 0, :])


@pytest.mark.sample(3)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("groups", "inputs", "outputs"),
    [(8, 4, 4), (5, 1, 2), (7, 3, 3), (3, 8, 8), (9, 5, 1), (4, 20, 4), (3, 9, 2)],
)
def test_narrow_groups(groups, inputs, outputs, target):
    model = convolution(groups * inputs, groups * outputs, (3, 3), "pads=[1,1,1,0]", groups)
    places = [(0, 0, 4, 4), (1, -1, 0, 10)]
    check_outliers(model, (rand(2, groups * inputs, 9, 11), places), target=target)
