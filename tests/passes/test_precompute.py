import numpy as np
import pytest

import relaxkit
from tests.runtime.models import in_new_process, write
from tests.support import build, check_onnx, close, onnx_model, oracle, rand

PLACES = np.random.default_rng(0).integers(-50, 50, (130, 130))
BIAS = "(float[N,130,130,2] x) => (float[N,130,130,2] y) { b = Gather(table, places)  y = Add(x, b) }"


def precomputed(built):
    return [
        name for d in built.decisions if (d.rule, d.outcome) == ("Precompute", "fused") for name in d.nodes
    ]


def test_a_table_of_biases_is_looked_up_once():
    model = onnx_model(BIAS, table=rand(50, 2), places=PLACES)
    assert len(precomputed(check_onnx(model, [rand(3, 130, 130, 2)]))) == 1
    assert not precomputed(check_onnx(model, [rand(3, 130, 130, 2)], disable=["Precompute"]))


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.filterwarnings("ignore:this target has no")
def test_a_low_rank_update_is_merged_into_the_weights(precision):
    text = """(float[N,128] x) => (float[N,192] y, float[N,192] z) {
        d = MatMul(a, b)  m = Add(w, d)  y = MatMul(x, m)  z = MatMul(x, d) }"""
    model = onnx_model(text, a=rand(128, 4), b=rand(4, 192), w=rand(128, 192))
    tolerance = 1e-5 if precision == "float32" else 2e-2
    built = check_onnx(model, [rand(5, 128)], precision=precision, tolerance=tolerance)
    assert len(precomputed(built)) == 2 and set(built.kernels) == {"linear"}


@pytest.mark.parametrize(
    ("nodes", "width"),
    [
        ("s = Add(a, x)  d = MatMul(s, b)", 192),  # It depends on the input.
        ("s = Shape<end=1>(x)  t = Slice(tall, zero, s)  d = MatMul(t, b)", 192),  # On its shape.
        ("d = MatMul(a, wide)", 9000),  # The result dwarfs its sources.
        ("q = QuantizeLinear(a, scale)  i = MatMulInteger(q, bytes)  d = Cast<to=1>(i)", 192),
        ("d = MatMul(a, narrow)", 3),  # Not worth a second compilation.
    ],
)
def test_look_alikes_are_left_alone(nodes, width):
    text = f"(float[N,1] x) => (float[?,{width}] y) {{ {nodes}  y = Mul(d, x) }}"
    shapes = dict(a=(128, 4), b=(4, 192), tall=(200, 4), wide=(4, 9000), narrow=(4, 3))
    constants = {name: rand(*shape) for name, shape in shapes.items()}
    model = onnx_model(text, **constants, zero=[0], scale=0.5, bytes=(9 * rand(4, 192)).astype(np.int8))
    assert not precomputed(check_onnx(model, [rand(128, 1)]))


def test_an_index_out_of_range_is_left_for_the_run_to_report():
    text = BIAS.replace("b = Gather(table, places)", "i = Max(places, places)  b = Gather(table, i)")
    built = build(relaxkit.from_onnx(onnx_model(text, table=rand(40, 2), places=PLACES)))
    assert "range" in built.reasons and not precomputed(built)
    with pytest.raises(Exception, match="range"):
        built.run(rand(1, 130, 130, 2))


def test_the_results_are_saved_and_compiling_starts_no_threads(tmp_path):
    model, x = onnx_model(BIAS, table=rand(50, 2), places=PLACES), rand(1, 130, 130, 2)
    script = """import os, sys, relaxkit, relaxkit.passes
before = len(os.listdir("/proc/self/task")), os.sched_getaffinity(0)
relaxkit.compile(sys.argv[1]).save(sys.argv[2])
assert (len(os.listdir("/proc/self/task")), os.sched_getaffinity(0)) == before"""
    in_new_process(script, write(model, tmp_path / "model.onnx"), tmp_path / "model.rkx")
    close(relaxkit.load(tmp_path / "model.rkx").run({"x": x})[0], oracle(model)(x)[0])
