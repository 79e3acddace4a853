"""Programs that are compiled when a call needs them."""

import pickle

import numpy as np
import pytest
import tvm
from onnx.helper import make_node
from tvm import relax

import relaxkit
from relaxkit.api import variants
from relaxkit.compiler.options import Variant
from tests.frontend import support
from tests.runtime.models import assert_right, make

X = np.arange(24, dtype="float32").reshape(2, 3, 4)


def test_axes_that_arrive_as_an_input(monkeypatch, tmp_path):
    monkeypatch.setattr(variants, "KEPT", 2)
    nodes = [make_node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)]
    source = make(nodes, {"x": ("float32", ["a", 3, 4]), "axes": ("int64", [1])}, {"y": ("float32", None)})
    relaxkit.compile(source).save(tmp_path / "sum.rkx")
    model = pickle.loads(pickle.dumps(relaxkit.load(tmp_path / "sum.rkx")))
    for axis in (0, 1, 2, 1):
        np.testing.assert_array_equal(model.run({"x": X, "axes": [axis]})[0], X.sum(axis))
    assert len(model._variants._compiled) == 2
    with pytest.raises(relaxkit.RelaxkitError, match="7"):
        model.run({"x": X, "axes": [7]})
    with pytest.raises(relaxkit.RelaxkitError, match="missing input 'axes'"):
        model.run({"x": X})


def test_an_input_of_unknown_rank():
    model = relaxkit.compile(
        make([make_node("Neg", ["x"], ["y"])], {"x": ("float32", None)}, {"y": ("float32", None)})
    )
    for x in (X, X[0]):
        np.testing.assert_array_equal(model.run({"x": x})[0], -x)


def test_a_default_can_be_overridden_without_compiling_for_each_value():
    inputs = {"x": ("float32", [4]), "bias": ("float32", [4])}
    model = relaxkit.compile(
        make([make_node("Add", ["x", "bias"], ["y"])], inputs, {"y": ("float32", [4])}, {"bias": X[0, 0]})
    )
    assert [spec.name for spec in model.inputs] == ["x"]
    for bias in X[1]:
        np.testing.assert_array_equal(model.run({"x": X[0, 1], "bias": bias})[0], X[0, 1] + bias)
    np.testing.assert_array_equal(model.run({"x": X[0, 1]})[0], X[0, 1] + X[0, 0])
    assert len(model._variants._compiled) == 1


def test_a_symbolic_size_of_one_broadcasts():
    inputs = {"x": ("float32", ["n", 4]), "z": ("float32", ["m", 4])}
    model = relaxkit.compile(make([make_node("Add", ["x", "z"], ["y"])], inputs, {"y": ("float32", None)}))
    for n, m in ((1, 3), (1, 2), (3, 3), (2, 1), (3, 1), (1, 1), (1, 0), (0, 1)):
        x, z = X[0, :n], X[1, :m]
        np.testing.assert_array_equal(model.run({"x": x, "z": z})[0], x + z, strict=True)
    assert len(model._variants._compiled) == 2
    with pytest.raises(relaxkit.RelaxkitError, match=r"x \[2, 4\], z \[3, 4\]"):
        model.run({"x": X[0, :2], "z": X[1]})


def test_a_size_that_becomes_one_inside_broadcasts_with_one_more_program():
    proto = support.model("""(float[2,3,L] x) => (float[2,3,L] y) {
        p = AveragePool<kernel_shape=[8], strides=[8]>(x)  y = Sub(x, p) }""")
    model = support.check(proto, *({"x": support.rand(n, 2, 3, n)} for n in (8, 11, 15)))
    assert len(model._variants._compiled) <= 1
    with pytest.raises(relaxkit.RelaxkitError, match="broadcasting"):
        model.run({"x": support.rand(0, 2, 3, 16)})


def test_one_name_may_have_two_sizes():
    proto = support.model("""(float[B,S,4] x, float[B,S] mask) => (float[B,S,4] y) {
        n = ReduceSum(mask, one)  u = Unsqueeze(n, one)  y = Div(x, u) }""", one=[1])  # fmt: skip
    feeds = [{"x": X[:, :s], "mask": np.ones((2, t), "float32")} for s, t in ((3, 3), (1, 4), (2, 9), (2, 2))]
    model = support.check(proto, *feeds)
    assert len(model._variants._compiled) == 1
    with pytest.raises(relaxkit.RelaxkitError, match="expected B = 2 on axis 0"):
        model.run({"x": X, "mask": np.ones((3, 3), "float32")})


def test_a_prepared_variant_of_a_loaded_model_shares_its_weights(saved):
    def prepare(module):
        assert isinstance(module, tvm.IRModule) and isinstance(module["main"], relax.Function)
        return module.with_attr("relaxkit.notes", '{"layers": 1}')

    model = relaxkit.load(saved)
    program = model._variants.program(Variant("noted", prepare=prepare))
    assert_right(program)
    assert program.notes == {"layers": 1} and model._variants.program(Variant("noted")) is program
    own = model._compiled.program().weights
    assert own and all(program.weights[name].data_ptr() == own[name].data_ptr() for name in own)
