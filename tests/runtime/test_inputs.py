"""What `run` accepts and refuses, and who owns the outputs."""

import gc

import ml_dtypes
import numpy as np
import pytest
import tvm
import tvm_ffi
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.helper import make_node
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

import relaxkit
from relaxkit import RelaxkitError
from tests.frontend.support import model as parsed
from tests.runtime.models import WIDTH, assert_right, compiled_encoder, feed, make

GOOD = feed(3)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": GOOD["x"]}, "missing input 'token.ids'"),
        (GOOD | {"z": 1}, r"unknown input 'z': expected \['token.ids', 'x'\]"),
        ({"x": GOOD["x"], "ids": GOOD["token.ids"]}, "missing input 'token.ids' and unknown input 'ids'"),
        (list(GOOD.values()), "must be a dict.*got list"),
        (GOOD | {"x": GOOD["x"][0]}, r"'x': expected rank 2 \[rows, 256\], got rank 1 \[256\]"),
        (GOOD | {"x": GOOD["x"][:, :7]}, "'x': expected size 256 on axis 1.*got 7"),
        (GOOD | {"x": GOOD["x"][:2]}, "'x': expected rows = 3 on axis 0, as in input 'token.ids', got 2"),
        (GOOD | {"x": GOOD["x"].astype(float)}, "'x': expected dtype float32, got float64"),
        (GOOD | {"x": GOOD["x"].astype(object)}, "expected dtype float32, got object"),
        (GOOD | {"x": tvm.runtime.tensor(GOOD["x"].astype("int32"))}, "expected dtype float32, got int32"),
        (GOOD | {"x": None}, "'x': expected dtype float32, got a NoneType"),
        (GOOD | {"x": "text"}, "'x': expected dtype float32, got a str"),
        (GOOD | {"x": [[1.0], [1.0, 2.0]]}, "'x': expected an array"),
        (GOOD | {"token.ids": [0.5, 1, 2]}, "expected dtype int64, got a list of float64"),
        (GOOD | {"token.ids": [2**63] * 3}, "do not fit"),
        (GOOD | {"token.ids": [0, 1, 100]}, r"size of 100.*token.ids \[3\]"),
        (GOOD | {"token.ids": [0, 1, -101]}, "size of 100"),
    ],
)
def test_a_bad_input_is_named_and_the_model_works_afterwards(model, inputs, message):
    assert_right(model, GOOD)
    with pytest.raises(RelaxkitError, match=message):
        model.run(inputs)
    assert_right(model, GOOD)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def at_offset(array, offset):
    memory = np.empty(array.nbytes + 128, np.uint8)
    moved = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64 + offset)
    moved[...] = array
    return moved


def read_only(array):
    array = at_offset(array, 0)
    array.flags.writeable = False
    return array


def strided(array):
    return np.repeat(array, 2, axis=-1)[..., ::2]


FORMS = [
    lambda a: at_offset(a, 0),
    lambda a: at_offset(a, 1),
    lambda a: at_offset(a, 8),
    lambda a: a[::-1].copy()[::-1],
    lambda a: a.astype(a.dtype.newbyteorder()),
    lambda a: a.tolist() if len(a) else a,
    lambda a: OnlyDLPack(strided(a)),
    lambda a: tvm.runtime.from_dlpack(at_offset(a, 0)),
    lambda a: tvm_ffi.from_dlpack(at_offset(a, 16)),
    lambda a: tvm_ffi.from_dlpack(strided(a)),
    np.asfortranarray,
    read_only,
    strided,
]


@settings(max_examples=150)
@given(
    st.sampled_from([0, 1, 3, 3, 64, 130]), st.sampled_from(FORMS), st.sampled_from(FORMS), st.integers(0, 9)
)
def test_every_form_of_array_gives_the_same_answer(rows, one, other, seed):
    inputs, model = feed(rows, seed), compiled_encoder()
    assert_right(model, inputs)
    reshaped = {"token.ids": one(inputs["token.ids"]), "x": other(inputs["x"])}
    np.testing.assert_array_equal(model.run(reshaped)[0], model.run(inputs)[0])


@pytest.mark.parametrize(
    ("form", "copied"),
    [(read_only, False), (lambda a: at_offset(a, 4), False), (lambda a: at_offset(a, 1), True)],
)
def test_a_large_input_is_copied_only_if_it_must_be(model, form, copied):
    inputs = feed(500)
    inputs["x"] = form(inputs["x"])
    binder = model._compiled.program()._idle[-1][0]
    assert (binder.bind(inputs)[1].data_ptr() != inputs["x"].ctypes.data) == copied


@pytest.mark.parametrize("rows", [2, 200])
def test_outputs_share_memory_with_nothing(rows):
    weight = np.arange(2048, dtype="float32")
    nodes = [make_node("Identity", ["x"], ["same"]), make_node("Identity", ["w"], ["weight"])]
    nodes += [make_node("Neg", ["x"], ["y"]), make_node("Flatten", ["y"], ["view"], axis=0)]
    outputs = dict.fromkeys(["same", "weight", "y", "view"], ("float32", None))
    model = relaxkit.compile(make(nodes, {"x": ("float32", ["n", WIDTH])}, outputs, {"w": weight}))
    x = at_offset(np.ones((rows, WIDTH), "float32"), 0)
    first, second = model.run({"x": x}), model.run({"x": x})
    for value, array in enumerate([x, *first], 10):
        array[...] = value
    third = model.run({"x": np.ones_like(x)})
    del model
    gc.collect()
    assert [np.unique(array).tolist() for array in (x, *first)] == [[10], [11], [12], [13], [14]]
    for later in (second, third):
        np.testing.assert_array_equal(later[1], weight)
        assert [np.unique(later[n]).tolist() for n in (0, 2, 3)] == [[1], [-1], [-1]]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "float64", ml_dtypes.bfloat16])
def test_other_dtypes_and_scalars(dtype):
    nodes = [make_node("Where", ["c", "x", "z"], ["y"])]
    inputs = {"c": ("bool", ["n"]), "x": (dtype, ["n"]), "z": (dtype, [])}
    model = relaxkit.compile(make(nodes, inputs, {"y": (dtype, ["n"])}))
    (y,) = model.run({"c": [True, False], "x": np.ones(2, dtype), "z": np.zeros((), dtype)[()]})
    assert y.dtype == dtype and y.tolist() == [1, 0]


def test_relax_shapes_numbers_and_nested_tuples():
    @I.ir_module
    class Module:
        @R.function
        def main(x: R.Tensor(("n",), "float32"), shape: R.Shape(["a", "b"]), count: T.int64):
            a, b = T.int64(), T.int64()
            return (R.reshape(x, (a, b)), (R.shape_of(x), count))

    model = relaxkit.compile(Module)
    outputs = model.run({"x": [1, 2, 3, 4], "shape": (2, 2), "count": 7})
    assert [output.tolist() for output in outputs] == [[[1, 2], [3, 4]], [4], 7]
    with pytest.raises(RelaxkitError, match="expected sizes"):
        model.run({"x": [1, 2, 3, 4], "shape": (-2, -2), "count": 7})


def test_a_result_too_large_for_memory_is_an_error():
    nodes = [make_node("Expand", ["x", "shape"], ["y"])]
    model = relaxkit.compile(
        make(nodes, {"x": ("float32", [1]), "shape": ("int64", [2])}, {"y": ("float32", None)})
    )
    with pytest.raises(RelaxkitError, match="memory"):
        model.run({"x": [1], "shape": [2**21, 2**21]})
    assert model.run({"x": [1], "shape": [1, 2]})[0].tolist() == [[1, 1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": 3}, "expected the path of an ONNX file.*got int"),
        ({"source": "absent.onnx"}, "cannot read absent.onnx: No such file"),
        ({"source": "."}, "neither model.safetensors nor an ONNX file"),
        ({"source": tvm.IRModule()}, "no Relax function named main"),
        ({"threads": 0}, "threads must be"),
        ({"threads": 1.5}, "threads must be"),
        ({"target": "gpu9000"}, "not a TVM target"),
        ({"target": {"kind": "llvm", "mcpu": "pentium9"}}, "pentium9"),
        ({"precision": "float7"}, "float7"),
        ({"disable": ["FuseNothing"]}, "FuseNothing"),
    ],
)
def test_bad_arguments_to_compile(arguments, message):
    source = make([make_node("Neg", ["x"], ["y"])], {"x": ("float32", [1])}, {"y": ("float32", [1])})
    with pytest.raises(RelaxkitError, match=message):
        relaxkit.compile(**{"source": source} | arguments)


def test_only_the_results_of_a_branch_that_are_shared_are_copied():
    proto = parsed("""(float[N] x, bool c) => (float[N] own, float[N] maybe_input, float[N] maybe_own) {
        own, maybe_input, maybe_own = If(c) <
            then_branch = t () => (float[N] a, float[N] b, float[N] d) {
                a = Neg(x)  b = Identity(x)  d = Exp(x) },
            else_branch = e () => (float[N] f, float[N] g, float[N] h) {
                f = Abs(x)  g = Exp(x)  h = Identity(f) }> }""")
    assert relaxkit.compile(proto)._compiled.archive.manifest.program.fresh == [True, False, False]
