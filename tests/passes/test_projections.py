"""QKV, the gated MLP, RoPE, and slices that spare rows."""

import numpy as np
import pytest
from tvm import relax

from tests.support import TARGETS, check_onnx, check_relax, onnx_model, rand, relax_module

op = relax.op
QKV = """(float[N,8] x) => (float[N,?,4] q, float[N,?,4] k, float[N,?,4] v) {
    a = MatMul(x, wq)  aq = Add(a, bq)  q = Reshape(aq, heads)
    b = MatMul(x, wk)  k = Reshape(b, heads)
    c = MatMul(x, wv)  cv = Add(bv, c)  v = Reshape(cv, heads) }"""
WEIGHTS = dict(wq=rand(8, 12), wk=rand(8, 4), wv=rand(8, 4, seed=1), bq=rand(1, 12), heads=[0, -1, 4])


def test_qkv_of_unequal_widths_is_one_product():
    built = check_onnx(onnx_model(QKV, **WEIGHTS, bv=rand(4)), [rand(5, 8)])
    assert built.fused == ["fused_qkv_projection"] and built.kernels == ["linear"]


def test_a_projection_with_a_bias_down_the_rows_is_not_merged():
    built = check_onnx(onnx_model(QKV.replace("N", "4"), **WEIGHTS, bv=rand(4, 1)), [rand(4, 8)])
    assert built.fused == ["fused_qkv_projection", "fused_linear"]


GATED = """(float[N,9] x, float[N,9] z) => (float[N,37] y OUTPUT) {
    g = MatMul(x, wg)  h = Add(g, b)  s = Sigmoid(h)  a = Mul(h, s)  u = MatMul(INPUT, wu)  y = Mul(a, u) }"""


def gated(second_input="x", output="", **options):
    text = GATED.replace("INPUT", second_input).replace("OUTPUT", output)
    model = onnx_model(text, wg=rand(9, 37), wu=rand(9, 37, seed=1), b=rand(37))
    return check_onnx(model, *([rand(n, 9), rand(n, 9, seed=1)] for n in (1, 23)), **options)


@pytest.mark.parametrize("target", TARGETS)
def test_the_gate_is_applied_in_the_tile(target):
    built = gated(target=target)
    assert built.fused == ["fused_gated_silu"] and built.kernels == ["linear"]


@pytest.mark.parametrize("change", [{"second_input": "z"}, {"output": ", float[N,37] u"}])
def test_look_alikes_of_a_gate_stay_two_products(change):
    assert gated(**change).kernels == ["linear", "linear"]


def rotation(interleaved, axis=2):
    def body(emit, x, cos, sin):
        x = emit(op.permute_dims(x, [1, 0, 2]))
        cuts = [(0, 6, 2), (1, 6, 2)] if interleaved else [(0, 3, 1), (3, 6, 1)]
        first, second = (op.strided_slice(x, [axis], *([n] for n in cut)) for cut in cuts)
        if interleaved:
            pairs = op.concat([op.expand_dims(-second, -1), op.expand_dims(first, -1)], -1)
            return x * cos + op.reshape(pairs, x.ty.shape) * sin
        return x * cos + op.concat([-second, first], axis) * sin

    mod = relax_module(body, x=("n", 6, 6), cos=("n", 6), sin=("n", 6))
    return check_relax(mod, [rand(5, 6, 6), rand(5, 6), rand(5, 6, seed=1)])


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_as_a_rotated_copy(interleaved):
    built = rotation(interleaved)
    assert built.fused == ["fused_rope" + "_interleaved" * interleaved] and built.kernels == ["rope"]


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rope_as_onnx_defines_it(interleaved):
    text = f"""(float[1,2,S,40] x, float[1,S,20] c, float[1,S,20] s) => (float[1,2,S,40] y) {{
        y = RotaryEmbedding<interleaved={interleaved}>(x, c, s) }}"""
    built = check_onnx(onnx_model(text, 23), [rand(1, 2, 5, 40), rand(1, 5, 20), rand(1, 5, 20, seed=1)])
    assert built.kernels == ["rope"]


def test_a_rotation_of_another_axis_is_left_alone():
    assert "rope" not in rotation(False, axis=0).kernels


HEAD = """(float[B,S,8] x, float[B,S,8] r) => (float[B,?] y OUTPUT) {
    p = MatMul(x, w)  s = Add(p, r)  n = LayerNormalization<axis=-1>(s, g)
    t = Add(n, s)  y = Gather<axis=AXIS>(t, last) }"""


@pytest.mark.parametrize(
    ("axis", "output", "hoisted"), [(1, "", True), (2, "", False), (1, ", float[B,S,8] s", False)]
)
def test_only_rows_that_are_read_are_computed(axis, output, hoisted):
    text = HEAD.replace("AXIS", str(axis)).replace("OUTPUT", output)
    model = onnx_model(text, w=rand(8, 8), g=rand(8), last=np.int64(-1))
    built = check_onnx(model, [rand(2, 5, 8), rand(2, 5, 8, seed=1)])
    assert any(decision.rule == "HoistSlices" for decision in built.decisions) == hoisted
