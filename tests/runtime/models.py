"""Small ONNX models with known answers, and a way to run Python in a fresh process."""

import functools
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import relaxkit
from tests.isolation import environment_for

ROOT = Path(__file__).parents[2]
WIDTH, VOCABULARY = 256, 100
_random = np.random.default_rng(0)
TABLE = _random.standard_normal((VOCABULARY, WIDTH), np.float32)
WEIGHT = _random.standard_normal((WIDTH, WIDTH), np.float32) / 16


def make(nodes, inputs, outputs, initializers=None):
    """`inputs` and `outputs` map names to a dtype and a shape."""

    def infos(specs):
        to_onnx = helper.np_dtype_to_tensor_dtype
        return [helper.make_tensor_value_info(n, to_onnx(np.dtype(t)), s) for n, (t, s) in specs.items()]

    constants = [numpy_helper.from_array(array, name) for name, array in (initializers or {}).items()]
    graph = helper.make_graph(nodes, "small", infos(inputs), infos(outputs), constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def encoder(weight=WEIGHT):
    """relu((table[ids] + x) @ weight)."""
    nodes = [
        helper.make_node("Gather", ["table", "token.ids"], ["embedded"]),
        helper.make_node("Add", ["embedded", "x"], ["sum"]),
        helper.make_node("MatMul", ["sum", "weight"], ["product"]),
        helper.make_node("Relu", ["product"], ["y"]),
    ]
    inputs = {"token.ids": ("int64", ["rows"]), "x": ("float32", ["rows", WIDTH])}
    return make(
        nodes, inputs, {"y": ("float32", ["rows", weight.shape[1]])}, {"table": TABLE, "weight": weight}
    )


@functools.cache
def compiled_encoder():
    return relaxkit.compile(encoder(), threads=2)


def feed(rows, seed=0):
    random = np.random.default_rng(seed)
    return {
        "token.ids": random.integers(0, VOCABULARY, rows),
        "x": random.standard_normal((rows, WIDTH), "f"),
    }


def expected(inputs, weight=WEIGHT):
    return np.maximum((TABLE[np.asarray(inputs["token.ids"], int)] + inputs["x"]) @ weight, 0)


def assert_right(model, inputs=None, weight=WEIGHT):
    inputs = feed(70) if inputs is None else inputs
    np.testing.assert_allclose(model.run(inputs)[0], expected(inputs, weight), rtol=1e-4, atol=1e-4)


def write(model, path):
    onnx.save(model, path)
    return path


def in_new_process(script, *arguments, **environment):
    """Run a script, which must succeed, and return what it printed."""
    env = environment_for(script) | environment
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
