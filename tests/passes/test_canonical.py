import numpy as np
import pytest
from tvm import relax

import relaxkit
from relaxkit.passes import Canonicalize
from tests.support import apply, check_onnx, check_relax, onnx_model, operators, rand, relax_module

NUMBERS = dict(
    half=0.5, one=1.0, two=2.0, three=3.0, root=2**0.5, inv=0.5**0.5, near=1.4, cubic=0.044715,
    scale=(2 / np.pi) ** 0.5, eps=1e-5, last=[-1], first=[0],
)  # fmt: skip
CENTRE = "m = ReduceMean(x, last)  d = Sub(x, m)"
SPELLINGS = [
    ("gelu", "a = Div(x, root)  e = Erf(a)  p = Add(e, one)  t = Mul(x, p)  y = Mul(t, half)"),
    ("gelu", "h = Mul(half, x)  a = Mul(x, inv)  e = Erf(a)  p = Add(one, e)  y = Mul(h, p)"),
    ("gelu_tanh", """h = Mul(x, half)  c = Pow(x, three)  k = Mul(c, cubic)  s = Add(x, k)  a = Mul(s, scale)
        t = Tanh(a)  p = Add(t, one)  y = Mul(h, p)"""),
    ("gelu_tanh", """q = Mul(x, x)  k = Mul(q, cubic)  s = Add(one, k)  b = Mul(x, scale)  a = Mul(b, s)
        t = Tanh(a)  p = Add(t, one)  h = Mul(p, half)  y = Mul(x, h)"""),
    ("silu", "s = Sigmoid(x)  y = Mul(s, x)"),
    ("layer_norm", CENTRE + " q = Pow(d, two)  v = ReduceMean(q, last)  e = Add(v, eps)  "
        "r = Sqrt(e)  y = Div(d, r)"),
    ("rms_norm", "q = Mul(x, x)  v = ReduceMean(q, last)  e = Add(eps, v)  "
        "r = Sqrt(e)  i = Reciprocal(r)  y = Mul(x, i)"),
]  # fmt: skip
LOOK_ALIKES = [
    "a = Div(x, near)  e = Erf(a)  p = Add(e, one)  t = Mul(x, p)  y = Mul(t, half)",
    "a = Div(x, root)  e = Erf(a)  p = Add(e, two)  t = Mul(x, p)  y = Mul(t, half)",
    "a = Mul(x, near)  s = Sigmoid(a)  y = Mul(s, x)",
    "q = Mul(x, x)  v = ReduceMean(q, first)  e = Add(v, eps)  r = Sqrt(e)  y = Div(x, r)",
    "q = Mul(x, x)  v = ReduceMean(q, last)  r = Sqrt(v)  e = Add(r, eps)  y = Div(x, e)",
    CENTRE + " q = Pow(d, two)  v = ReduceMean(q, last)  e = Add(v, eps)  r = Sqrt(e)  y = Div(x, r)",
]


def canonical(nodes):
    model = onnx_model(f"(float[N,24] x) => (float[N,24] y) {{ {nodes} }}", **NUMBERS)
    check_onnx(model, [2 * rand(5, 24)])
    return operators(apply(relaxkit.from_onnx(model), Canonicalize())[0])


@pytest.mark.parametrize(("name", "nodes"), SPELLINGS)
def test_spellings_become_one_operator(name, nodes):
    assert canonical(nodes) == [name]


@pytest.mark.parametrize("nodes", LOOK_ALIKES)
def test_look_alikes_are_left_alone(nodes):
    assert not {name for name, _ in SPELLINGS} & set(canonical(nodes))


def test_transposes_that_cancel_become_a_reshape():
    op = relax.op

    def body(_, x):
        planes = op.reshape(op.permute_dims(x, [0, 3, 1, 2]), [x.ty.shape[0], 6, 20])
        return op.permute_dims(planes, [0, 2, 1])

    mod = relax_module(body, x=("n", 4, 5, 6))
    assert operators(apply(mod, Canonicalize())[0]) == ["reshape"]
    check_relax(mod, [rand(2, 4, 5, 6)])


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_folds_into_a_convolution_unless_it_is_training(training):
    statistics = [relax.const(array) for array in (rand(8), rand(8, seed=1), rand(8, seed=2), rand(8) ** 2)]

    def body(emit, x):
        padded = relax.op.nn.pad(x, [0, 0, 0, 0, 1, 0, 2, 1])
        conv = relax.op.nn.conv2d(padded, relax.const(rand(8, 3, 3, 3))) + relax.const(rand(8, 1, 1))
        return emit(relax.op.nn.batch_norm(conv, *statistics, axis=1, epsilon=0.01, training=training))[0]

    mod = relax_module(body, x=(2, 3, 6, 6))
    assert operators(apply(mod, Canonicalize())[0]) == ["conv2d", "add", *["batch_norm"] * training]
    check_relax(mod, [rand(2, 3, 6, 6)])


def test_a_constant_is_not_broadcast_into_a_large_one():
    mod = relax_module(
        lambda _, x: x + relax.op.broadcast_to(relax.const(rand(100)), [100, 100]), x=(100, 100)
    )
    assert "broadcast_to" in operators(apply(mod, Canonicalize())[0])


@pytest.mark.parametrize(("make", "offset"), [(relax.op.tril, -1), (relax.op.triu, 2)])
def test_triangles_become_comparisons(make, offset):
    mod = relax_module(lambda _, x: make(x, offset), x=(2, "n", "m"))
    assert operators(apply(mod, Canonicalize())[0])[-1] == "where"
    check_relax(mod, [rand(2, 4, 6)])
