import re

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.script import relax as R
from tvm.script import tirx as T

import relaxkit
from relaxkit import passes
from tests.support import (
    HOST,
    apply,
    build,
    check_onnx,
    check_relax,
    close,
    onnx_model,
    operators,
    rand,
    relax_module,
    runner,
)

W, B = relax.const(rand(7, 19)), relax.const(rand(19))
op = relax.op


def linear_relu():
    return relax_module(lambda _, x: op.nn.relu(op.matmul(x, W) + B), x=("n", 7))


@pytest.mark.parametrize("lower", [False, True])
def test_passes_work_alone_and_build_with_stock_tvm(lower):
    mod, _ = apply(linear_relu(), passes.FuseLinear(), *[passes.LowerToKernels(HOST)] * lower)
    assert operators(mod) == ["call_tir" if lower else "fused_linear_relu"]
    x = rand(11, 7)
    close(runner(relax.build(mod, HOST))(x)[0], np.maximum(x @ rand(7, 19) + rand(19), 0))


def test_equal_layers_share_one_function():
    square = [relax.const(rand(7, 7, seed=seed)) for seed in range(3)]

    def body(_, x):
        for weights in square:
            x = op.nn.relu(op.matmul(x, weights))
        return x

    mod, _ = apply(relax_module(body, x=("n", 7)), passes.FuseLinear())
    assert operators(mod) == ["fused_linear_relu"] * 3


@pytest.mark.parametrize(
    ("nodes", "name"),
    [
        ("y = Gelu(s)", "gelu"),
        ('y = Gelu<approximate="tanh">(s)', "gelu_tanh"),
        ("g = Sigmoid(s)  y = Mul(g, s)", "silu"),
        ("t = Tanh(s)  y = Add(r, t)", "tanh_residual"),
        ("t = Add(s, r)  y = LeakyRelu<alpha=0.2>(t)", "residual_leakyrelu"),
        ("t = Mul(s, b)  y = HardSwish(t)", "clip"),
    ],
)
def test_activations_and_residuals_join(nodes, name):
    text = f"""(float[A,S,7] x, float[A,S,19] r) => (float[A,S,19] y) {{
        p = MatMul(x, w)  s = Add(b, p)  {nodes} }}"""
    feeds = [[rand(a, s, 7), rand(a, s, 19)] for a, s in ((1, 1), (3, 50))]
    built = check_onnx(onnx_model(text, w=rand(7, 19), b=rand(19)), *feeds)
    assert built.fused == [f"fused_linear_{name}"] and built.kernels == ["linear"]


def test_gemm_with_run_time_weights():
    text = """(float[M,K] x, float[N,K] w, float[N] b) => (float[M,N] y) {
        g = Gemm<transB=1, alpha=0.5, beta=2.0>(x, w, b)  y = Relu(g) }"""
    feeds = [[rand(m, k), rand(n, k), rand(n)] for m, k, n in ((1, 1, 1), (9, 35, 70), (20, 1100, 33))]
    built = check_onnx(onnx_model(text), *feeds)
    assert built.fused == ["fused_linear_relu"] and built.kernels == ["matmul"]


@pytest.mark.parametrize(
    ("a", "b"),
    [((7,), (7, 19)), ((2, 1, 3, 7), (5, 7, 19)), ((3, 7), (2, 7, 19)), ((2, 3, 7), (1, 1, 7, 19))],
)
def test_leading_axes_broadcast(a, b):
    mod = relax_module(lambda _, x, w: op.matmul(x, w) + B, x=a, w=b)
    assert check_relax(mod, [rand(*a), rand(*b)]).kernels == ["matmul"]


@pytest.mark.parametrize("order", [[0, 1, 2], [0, 2, 1]])
def test_a_batch_of_matrices_packed_task_by_task(order):
    def matrices(batch, columns):
        return tuple((batch, 7, columns)[axis] for axis in order)

    mod = relax_module(
        lambda emit, x, w: op.matmul(x, emit(op.permute_dims(w, order))),
        x=("b", "m", 7),
        w=matrices("b", "n"),
    )
    feeds = [[rand(b, m, 7), rand(*matrices(b, n))] for b, m, n in ((1, 1, 1), (3, 13, 70), (2, 401, 129))]
    assert check_relax(mod, *feeds).kernels == ["matmul"]


def test_a_reshape_may_come_before_the_residual():
    def body(_, x, r):
        return op.reshape(op.matmul(op.reshape(x, [-1, 7]), W) + B, [*list(x.ty.shape)[:2], 19]) + r

    built = check_relax(relax_module(body, x=("a", "s", 7), r=("s", 19)), [rand(2, 5, 7), rand(5, 19)])
    assert built.fused == ["fused_linear"] and built.kernels == ["linear"]


def test_a_bias_down_the_rows_stays_one():
    mod = relax_module(lambda _, x: op.matmul(x, W) + relax.const(rand(19, 1)), x=(19, 7))
    assert check_relax(mod, [rand(19, 7)]).kernels == ["linear"]


def test_nan_passes_through_relu_fused_or_not():
    x = rand(3, 7)
    x[1, 2] = np.nan
    text = "(float[3,7] x) => (float[3,19] y) { p = MatMul(x, w)  y = Relu(p) }"
    for disable in ([], ["FuseLinear"]):
        built = check_onnx(onnx_model(text, w=rand(7, 19)), [x], disable=disable)
        assert np.isnan(built.run(x)[0][1]).all()


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda emit, x: relax.Tuple([p := emit(op.matmul(x, W)), emit(op.nn.relu(p))]), "is an output"),
        (lambda emit, x: op.concat([op.nn.relu(p := emit(op.matmul(x, W))), p]), "also used by"),
        (lambda _, x: op.nn.relu(op.matmul(x, W) + relax.const(rand(2, 1, 19))), "broadcasts"),
    ],
)
def test_the_tail_stays_outside_when_it_must(body, reason):
    built = check_relax(relax_module(body, x=(4, 7)), [rand(4, 7)])
    assert built.fused == ["fused_linear"] and reason in built.reasons


def test_float64_is_fused_and_has_a_kernel():
    mod = relax_module(
        lambda _, x, w: op.nn.relu(op.matmul(x, w)), x=((3, 7), "float64"), w=((7, 5), "float64")
    )
    built = check_relax(mod, [rand(3, 7).astype(float), rand(7, 5).astype(float)], tolerance=1e-14)
    assert built.fused == ["fused_linear_relu"] and built.kernels == ["plain_matmul"]


def test_a_product_is_not_moved_past_a_write_to_its_input():
    @tvm.script.ir_module
    class Module:
        @T.prim_func(s_tir=True, private=True)
        def clear(x: T.Buffer((4, 4), "float32")):
            for i, j in T.grid(4, 4):
                x[i, j] = T.float32(0)

        @R.function
        def main(x: R.Tensor((4, 4), "float32"), w: R.Tensor((4, 4), "float32")):
            with R.dataflow():
                p = R.matmul(x, w)
                z = R.call_tir_inplace(Module.clear, (x,), [0], R.Tensor((4, 4), "float32"))
                y = R.add(p, z)
                R.output(y)
            return y

    mod, log = apply(Module, passes.FuseLinear())
    assert operators(mod)[0] == "matmul" and "overwritten in place" in log.reasons


def test_a_slice_that_is_both_the_input_and_the_residual():
    def body(emit, x):
        part = emit(op.strided_slice(x, [1], [2], [9]))
        return op.matmul(part, relax.const(rand(7, 7))) + part

    assert check_relax(relax_module(body, x=("n", 12)), [rand(3, 12)]).fused == ["fused_linear_residual"]


def test_a_product_over_nothing_is_zero():
    built = build(relax_module(lambda _, x, w: op.matmul(x, w) + B, x=(3, 0), w=(0, 19)))
    close(built.run(rand(3, 0), rand(0, 19))[0], np.tile(rand(19), (3, 1)))


@pytest.mark.parametrize("tied", [True, False])
def test_an_embedding_that_is_also_the_output_layer_is_held_once(tied):
    text = f"""(int64[B,S] i) => (float[B,S,3001] y) {{
        e = Gather(w, i)  h = Relu(e)  t = Transpose({"w" if tied else "v"})  y = MatMul(h, t) }}"""
    model = onnx_model(text, w=rand(3001, 24), v=rand(3001, 24, seed=1))
    built = check_onnx(model, [np.array([[0, 3000, -1], [64, 63, 7]])])
    assert built.kernels == ["packed_lookup"] * tied + ["linear"]
    executable = relax.build(relaxkit.from_onnx(model), HOST, relax_pipeline=relaxkit.get_pipeline(HOST))
    assert len(re.findall(r"\[(3001, 24|\d+, 24, \d+)\]", executable.stats())) == 2 - tied
