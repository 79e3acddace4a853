import json
import pickle

import numpy as np
import pytest
import tvm
from tvm import relax

import relaxkit
from relaxkit import RelaxkitError
from relaxkit.api.choosing import search
from relaxkit.api.choosing.search import relative_l2
from relaxkit.cli import main
from relaxkit.debug import explain
from relaxkit.passes.cpu.precision import native_precisions
from tests.frontend.support import model, rand

pytestmark = pytest.mark.skipif("int8" not in native_precisions(relaxkit.host_target()), reason="no int8")

# "fragile" takes the small difference of two large products, and "sturdy" only adds a little to the result.
TEXT = """(float[n, 128] x) => (float[n, 128] y) {
    wide = MatMul(x, A)  a, b = Split<axis=1, num_outputs=2>(wide)  d = Sub(a, b)
    sturdy = MatMul(x, B)  little = Sin(sturdy)  y = Add(d, little)
}"""
BASE = rand(0, 128, 128)
PROTO = model(TEXT, 18, A=np.hstack([BASE * 30, BASE * 30 + rand(1, 128, 128)]), B=rand(2, 128, 128) / 99)
SAMPLES = [{"x": rand(seed, 64, 128)} for seed in range(4)]
UNSEEN = {"x": rand(9, 301, 128)}


@pytest.fixture(scope="module")
def chosen():
    """By their bits, so that no clock decides the test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("relaxkit.api.choosing.trials.keeps_a_past", lambda *_: True)
        return relaxkit.compile(PROTO, precision="auto", samples=SAMPLES, tolerance=2e-2)


def test_a_fragile_layer_stays_wide_and_the_tolerance_holds_on_unseen_inputs(chosen):
    assert chosen.plan.layers["sturdy"] == "int8" and chosen.plan.layers["wide"] in ("int16", "float32")
    exact = relaxkit.compile(PROTO).run(UNSEEN)
    assert 0 < relative_l2(chosen.run(UNSEEN), exact) < 2e-2
    assert relative_l2(relaxkit.compile(PROTO, precision="int8").run(UNSEEN), exact) > 0.1
    assert chosen.plan.error == pytest.approx(
        max(relative_l2(chosen.run(s), relaxkit.compile(PROTO).run(s)) for s in SAMPLES)
    )


def test_the_plan_is_kept_shown_and_taken_by_the_pipeline(chosen, tmp_path, monkeypatch):
    (wanted,), target = chosen.run(UNSEEN), relaxkit.host_target()
    chosen.save(tmp_path / "m.rkx")
    monkeypatch.setattr("relaxkit.api.model._reason_to_recompile", lambda _: "this is another CPU")
    plan = json.loads(json.dumps(chosen.plan.to_json()))
    for other in (
        relaxkit.load(tmp_path / "m.rkx"),
        pickle.loads(pickle.dumps(chosen)),
        relaxkit.compile(PROTO, precision=plan),
    ):
        assert other.plan == chosen.plan
        np.testing.assert_array_equal(other.run(UNSEEN)[0], wanted)
    pipeline = relaxkit.get_pipeline(target, precision=chosen.plan)
    machine = relax.VirtualMachine(
        relax.build(relaxkit.from_onnx(PROTO), target, relax_pipeline=pipeline), tvm.cpu()
    )
    np.testing.assert_array_equal(machine["main"](tvm.runtime.tensor(UNSEEN["x"])).numpy(), wanted)
    assert "1 in int8: sturdy" in (report := str(explain(chosen))) and "largest error" in report


def test_if_nothing_fits_the_answer_is_float32():
    def differs(found, wanted):
        return float((found[0] != wanted[0]).any())

    plan = relaxkit.compile(PROTO, precision="auto", samples=SAMPLES[:1], metric=differs).plan
    assert (plan.precisions, plan.error) == ({"float32"}, 0)


def test_the_cache_knows_the_samples_and_holds_no_trial(cache_folder, monkeypatch):
    def open_session(samples):
        return relaxkit.InferenceSession(
            PROTO.SerializeToString(), precision="auto", samples=iter(samples), tolerance=1e-3
        )

    first = open_session(SAMPLES)._model.plan
    assert len(list(cache_folder.glob("*.entry"))) == 1
    monkeypatch.setattr(search.Search, "run", lambda _: 1 / 0)
    assert open_session(SAMPLES)._model.plan == first
    with pytest.raises(ZeroDivisionError):
        open_session(SAMPLES[1:])


@pytest.mark.sample(1)
@pytest.mark.parametrize(("precision", "gain"), [("int8", 1.5), ("int4", 4)])
def test_samples_make_rounding_more_accurate(precision, gain):
    """Inputs with large means, outliers and few directions, before a gated layer of awkward sizes."""
    text = """(float[n, 200] x) => (y) {
        g = MatMul(x, G)  u = MatMul(x, U)  t = Tanh(g)  h = Mul(t, u)  y = MatMul(h, D)
    }"""
    proto = model(text, G=rand(0, 200, 170) / 300, U=rand(1, 200, 170), D=rand(2, 170, 37))

    def feed(seed):
        x = rand(seed, 256, 12) @ rand(3, 12, 200) + rand(seed + 1, 256, 200)
        return {"x": x * np.exp(rand(4, 200)) + 9 * rand(5, 200)}

    exact = relaxkit.compile(proto).run(feed(50))
    plain, calibrated = (
        relative_l2(relaxkit.compile(proto, precision=precision, samples=samples).run(feed(50)), exact)
        for samples in (None, [feed(10), feed(20)])
    )
    assert calibrated < plain / gain


@pytest.mark.sample(8)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs samples"),
        ({"samples": []}, "the list is empty"),
        ({"samples": SAMPLES[0]}, "a list of what run takes; got a dict"),
        ({"samples": [np.zeros(3)]}, r"samples\[0\] must map"),
        (
            {"samples": [SAMPLES[0], {"x": rand(0, 2, 3)}], "tolerance": 1e-9},
            r"samples\[1\] does not fit.*'x'",
        ),
        *(
            ({"samples": SAMPLES, "tolerance": bad}, "above zero")
            for bad in (0, -1, np.nan, np.inf, "1", True)
        ),
        ({"samples": SAMPLES, "metric": "cosine"}, "metric must be a function"),
        ({"samples": SAMPLES, "precision": "float32"}, "samples are only for"),
        ({"tolerance": 0.1, "precision": "int8"}, "only for precision=.auto"),
        ({"precision": relaxkit.Plan({"wide": "int7"})}, "not 'int7'"),
        ({"precision": {"layers": 3}}, "name or a Plan"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(RelaxkitError, match=message):
        relaxkit.compile(PROTO, **{"precision": "auto"} | options)


def test_the_command_line_takes_files_and_folders(tmp_path, capsys):
    (tmp_path / "m.onnx").write_bytes(PROTO.SerializeToString())
    for number, sample in enumerate(SAMPLES):
        np.savez(tmp_path / f"{number}.npz", **sample)
    options = ["--precision", "auto", "--tolerance", "1e-3", "--samples", str(tmp_path)]
    assert not main(["explain", str(tmp_path / "m.onnx"), *options, "--samples", str(tmp_path / "0.npz")])
    assert "for a tolerance of 0.001" in capsys.readouterr().out


def test_the_margin_grows_with_the_spread_of_the_errors():
    alike, spread, wild = map(
        search._worst_to_expect, ([0.98, 1, 0.99, 1], [0.7, 1, 0.8, 0.6], [1e-9, 1, 1, 1])
    )
    assert 1 < alike < 1.1 and 1.5 < spread < wild == 3


def test_outputs_that_are_not_finite_floats_must_be_equal():
    x = np.float32([3, np.nan, 4, np.inf])
    assert relative_l2([x * np.float32(1.25)], [x]) == 0.25
    others = [
        (x[::-1], x),
        (x[:2], x),
        (np.int64([1]), np.int64([2])),
        (np.ones(1), np.zeros(1)),
        (x[1:2], x[:1]),
    ]
    assert [relative_l2([found], [wanted]) for found, wanted in others] == [np.inf] * 5
