"""Small ONNX models from text, compared with ONNX Runtime."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from tvm import relax

import relaxkit


def rand(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def model(text, opset=17, **constants):
    """Parse a graph. Keywords become initializers: arrays as they are, other numbers as float32 or int64."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    proto = onnx.parser.parse_model(f"{header} g {text}")
    for name, value in constants.items():
        array = np.asarray(value)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return proto


def oracle(proto):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def compiled(proto):
    return relaxkit.compile(proto, threads=1, cache=False)


def assert_same(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, list):
            assert isinstance(ours, list)
            assert_same(ours, theirs, tolerance)
            continue
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.kind == "f":
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(ours, theirs)


def check(proto, *feeds, tolerance=1e-5):
    """Compile once, and match ONNX Runtime on every feed."""
    ours, theirs = compiled(proto), oracle(proto)
    for feed in feeds:
        feed = {name: np.asarray(value) for name, value in feed.items()}
        assert_same(ours.run(feed), theirs.run(None, feed), tolerance)
    return ours


def operators(function):
    """The names of the Relax operators that a function calls."""
    names = []

    def note(expr):
        if isinstance(expr, relax.Call) and hasattr(expr.op, "name"):
            names.append(expr.op.name.removeprefix("relax."))

    relax.analysis.post_order_visit(function, note)
    return names
