"""InferenceSession, against ONNX Runtime's own."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest

import relaxkit
from tests.runtime.models import encoder, feed
from tests.support import close, onnx_model, rand

W = rand(64, 64)


@pytest.fixture(scope="module")
def sessions():
    proto = encoder()
    proto.graph.output.append(
        onnx.helper.make_tensor_value_info("sum", onnx.TensorProto.FLOAT, ["rows", 256])
    )
    proto.graph.input.append(onnx.helper.make_tensor_value_info("weight", onnx.TensorProto.FLOAT, [256, 256]))
    proto.producer_name, proto.doc_string = "a test", "two outputs"
    onnx.helper.set_model_props(proto, {"labels": "a\nb"})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    kinds = (relaxkit.InferenceSession, onnxruntime.InferenceSession)
    return [
        kind(proto.SerializeToString(), options, providers=[("CPUExecutionProvider", {})]) for kind in kinds
    ]


def test_it_describes_the_model_as_onnx_runtime_does(sessions):
    def describe(session):
        groups = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        meta = session.get_modelmeta()
        fields = {name: getattr(meta, name) for name in vars(sessions[0].get_modelmeta())}
        return (
            [[(a.name, a.type, a.shape) for a in group] for group in groups],
            fields,
            session.get_providers(),
        )

    assert describe(sessions[0]) == describe(sessions[1])
    assert sessions[0]._model.threads == 3


@pytest.mark.parametrize("names", [None, [], ["sum"], ["sum", "y"]])
def test_outputs_are_chosen_by_name(sessions, names):
    for ours, theirs in zip(*(s.run(output_names=names, input_feed=feed(4)) for s in sessions), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_an_unknown_output(sessions):
    with pytest.raises(relaxkit.RelaxkitError, match=r"\['y', 'sum'\], got \['z'\]"):
        sessions[0].run(["z"], feed(1))


def test_it_opens_a_saved_model_and_pickles(model, saved):
    session = pickle.loads(pickle.dumps(relaxkit.InferenceSession(saved)))
    np.testing.assert_array_equal(session.run(None, feed(2))[0], model.run(feed(2))[0])


@pytest.mark.parametrize("opened", ["bytes", "saved"])
def test_an_added_initializer_is_honoured(tmp_path, opened):
    proto = onnx_model(
        "(float[n, 64] x) => (float[n, 64] y) { p = MatMul(x, w)  y = Add(p, b) }", w=W, b=W[0]
    )
    source = proto.SerializeToString()
    if opened == "saved":
        relaxkit.compile(source).save(source := tmp_path / "model.rkx")
    options, arrays = onnxruntime.SessionOptions(), {"w": -W.T.copy(), "b": W[1], "other": W}
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}
    for name, value in values.items():
        options.add_initializer(name, value)
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    (y,) = relaxkit.InferenceSession(source, options).run(None, {"x": W})
    close(y, W @ -W.T + W[1])
    assert options.optimized_model_filepath and not (tmp_path / "optimized.onnx").exists()


def test_other_options_that_change_results_are_refused(tmp_path):
    proto = onnx_model("(float[n, 64] x, float[64, 64] w) => (float[n, 64] y) { y = MatMul(x, w) }", w=W)
    value, narrow = (onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in (-W, W[:2]))
    for change, reason in [
        (lambda options: options.add_initializer("w", narrow), r"cannot be replaced by float32 \[2, 64\]"),
        (lambda options: options.add_external_initializers(["w"], [value]), "only add_initializer"),
        (lambda options: options.add_session_config_entry("session.gqa_value_layout", "BNHS"), "layout"),
    ]:
        change(options := onnxruntime.SessionOptions())
        with pytest.raises(relaxkit.RelaxkitError, match=reason):
            relaxkit.InferenceSession(proto.SerializeToString(), options)

    session, running = relaxkit.InferenceSession(proto.SerializeToString()), onnxruntime.RunOptions()
    close(session.run(None, {"x": W}, running)[0], W @ W)
    stored, adapter = onnxruntime.AdapterFormat(), onnxruntime.LoraAdapter()
    stored.set_parameters({"w": value})
    stored.export_adapter(str(tmp_path / "adapter"))
    adapter.Load(str(tmp_path / "adapter"))
    running.add_active_adapter(adapter)
    with pytest.raises(relaxkit.RelaxkitError, match="adapters"):
        session.run(None, {"x": W}, running)
    running.terminate = True
    with pytest.raises(relaxkit.RelaxkitError, match="terminate"):
        session.run(None, {"x": W}, running)


@pytest.fixture
def on_both(monkeypatch):
    """Uses a third-party package twice: on ONNX Runtime, then with our session in its place."""

    def call(use, holder):
        theirs, calls, real = use(), [], relaxkit.Model.run
        monkeypatch.setattr(holder, "InferenceSession", relaxkit.InferenceSession)
        monkeypatch.setattr(relaxkit.Model, "run", lambda *arguments: calls.append(1) or real(*arguments))
        ours = use()
        assert calls
        return ours, theirs

    return call


@pytest.mark.slow
def test_magika_runs_on_it_unmodified(on_both):
    magika = pytest.importorskip("magika")
    files = [__file__, np._core._multiarray_umath.__file__, onnx.__path__[0] + "/onnx-ml.proto"]

    def identify():
        return [(r.output.label, r.score) for r in magika.Magika().identify_paths(files)]

    ours, theirs = on_both(identify, onnxruntime)
    assert ours[0][0] == "python"
    assert ours == [(label, pytest.approx(score, abs=1e-4)) for label, score in theirs]


@pytest.mark.slow
def test_rapidocr_runs_on_it_unmodified(on_both):
    ocr, cv2 = pytest.importorskip("rapidocr_onnxruntime"), pytest.importorskip("cv2")
    page = np.full((200, 640, 3), 255, np.uint8)
    for row, text in enumerate(["Compile once", "run 1024 times"]):
        cv2.putText(page, text, (20, 70 + 80 * row), cv2.FONT_HERSHEY_SIMPLEX, 1.6, (0, 0, 0), 3)
    ours, theirs = on_both(lambda: ocr.RapidOCR()(page)[0], ocr.utils.infer_engine)
    assert "1024" in ours[1][1]
    assert ours == [[box, text, pytest.approx(score, abs=1e-3)] for box, text, score in theirs]
