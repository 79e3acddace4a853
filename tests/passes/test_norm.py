import numpy as np
import pytest
from tvm import relax

from tests.support import TARGETS, build, check_onnx, check_relax, close, onnx_model, rand, relax_module

LAYER_NORM = "(float[N,{0}] x) => (float[N,{0}] y) {{ y = LayerNormalization(x, g, b) }}"


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("width", [3, 149])
def test_layer_norm(width, target):
    model = onnx_model(LAYER_NORM.format(width), g=rand(width), b=rand(width, seed=1))
    built = check_onnx(model, [rand(1, width)], [rand(300, width)], target=target)
    assert built.fused == ["fused_layer_norm"] and built.kernels == ["norm"]


@pytest.mark.parametrize("disable", [[], ["FuseNorm"]])
def test_a_large_mean_does_not_cancel_the_variance(disable):
    ones, zeros = relax.const(np.ones(64, "float32")), relax.const(np.zeros(64, "float32"))
    mod = relax_module(lambda _, x: relax.op.nn.layer_norm(x, ones, zeros, -1), x=(2, 64))
    x = np.round(3 * rand(2, 64)) + np.float32(30000)
    exact = (x - x.mean(-1, float, keepdims=True)) / np.sqrt(x.var(-1, float, keepdims=True) + 1e-5)
    close(build(mod, disable=disable).run(x)[0], exact.astype(np.float32))


@pytest.mark.parametrize("outputs", ["float[N,40] y", "float[N,40] y, float[N,40] z"])
def test_the_residual_add_joins_and_is_returned_if_needed(outputs):
    text = f"""(float[N,40] x, float[N,40] r) => ({outputs}) {{
        s = Add(x, r)  y = RMSNormalization(s, g)  {"z = Neg(s)" if "z" in outputs else ""} }}"""
    built = check_onnx(onnx_model(text, 23, g=rand(40)), [rand(5, 40), rand(5, 40, seed=1)])
    assert built.fused == ["fused_add_rms_norm"] and built.kernels == ["norm"]


def test_a_sum_that_is_needed_earlier_stays_outside():
    def body(emit, x, r):
        total = emit(x + r)
        return relax.op.nn.rms_norm(total, emit(relax.op.max(total, 0)), -1)

    built = check_relax(relax_module(body, x=(3, 8), r=(3, 8)), [rand(3, 8), rand(3, 8, seed=1)])
    assert built.fused == ["fused_rms_norm"] and "before the rest" in built.reasons


def test_two_axes_with_a_symbolic_one():
    mod = relax_module(lambda _, x, g: relax.op.nn.rms_norm(x, g, [1, 2]), x=(2, "n", 5), g=("n", 5))
    x, g = rand(2, 7, 5), rand(7, 5)
    built = build(mod)
    close(built.run(x, g)[0], x / np.sqrt((x * x).mean((1, 2), keepdims=True) + 1e-5) * g)
    assert built.kernels == ["norm"]


def test_a_norm_over_a_middle_axis_is_left_alone():
    mod = relax_module(lambda _, x, g: relax.op.nn.layer_norm(x, g, g, 1), x=(2, 6, 6), g=(6,))
    built = check_relax(mod, [rand(2, 6, 6), rand(6)])
    assert not built.fused and "last axes" in built.reasons


def test_softmax_of_extreme_rows():
    x = np.stack(
        [rand(70) * 3e11, np.full(70, -np.inf), np.full(70, np.finfo("f").min), rand(70), rand(70)]
    ).astype("f")
    x[3, :60], x[4, 5] = -np.inf, np.nan
    built = build(relax_module(lambda _, x: relax.op.nn.softmax(x), x=("n", "m")))
    with np.errstate(invalid="ignore"):
        weights = np.exp(x - x.max(-1, keepdims=True))
        close(built.run(x)[0], weights / weights.sum(-1, keepdims=True), 1e-6)
    assert built.kernels == ["softmax"]
