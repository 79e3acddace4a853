"""InferenceSession, against ONNX Runtime's own."""

import pickle
import queue
import threading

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


def test_it_has_all_of_onnx_runtimes_methods_and_what_packages_read(sessions):
    ours, theirs = sessions
    assert not {name for name in dir(theirs) if name[0] != "_"} - set(dir(ours))
    assert not {name for name in dir(theirs.io_binding()) if name[0] != "_"} - set(dir(ours.io_binding()))
    for session in sessions:
        session.set_providers(["CPUExecutionProvider"])
    for name in ("_model_path", "_providers", "_provider_options"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert ours.get_provider_options() == theirs.get_provider_options()


def test_ort_values(sessions):
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in feed(3).items()}
    ours, theirs = (s.run_with_ort_values(["sum"], values)[0].numpy() for s in sessions)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    np.testing.assert_array_equal(sessions[0].run(["sum"], values)[0], ours)


def test_binding_reads_and_writes_the_callers_buffers(sessions):
    def use(session):
        binding, inputs, out = session.io_binding(), feed(3), np.zeros((3, 256), "float32")
        for name, x in inputs.items():
            binding.bind_input(name, "cpu", 0, x.dtype.type, x.shape, x.ctypes.data)
        binding.bind_output("sum", "cpu", 0, np.float32, out.shape, out.ctypes.data)
        binding.bind_output("y")
        for x in inputs.values():
            x[...] = x[::-1].copy()
        session.run_with_iobinding(binding)
        return [out, binding.get_outputs()[1].numpy().copy(), *binding.copy_outputs_to_cpu()], binding

    (ours, binding), (theirs, _) = map(use, sessions)
    for pair in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-4)
    binding.bind_ortvalue_output("y", onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(2, "float32")))
    for name, x in feed(3).items():
        binding.bind_cpu_input(name, x)
    with pytest.raises(relaxkit.RelaxkitError, match=r"its buffer float32 \[2\]"):
        sessions[0].run_with_iobinding(binding)


def test_run_async_reports_results_and_errors(sessions):
    ended = queue.Queue()
    for data, inputs in (("good", feed(2)), ("bad", {})):
        sessions[0].run_async(["y"], inputs, lambda *arguments: ended.put(arguments), data)
    results = {data: (outputs, error) for outputs, data, error in (ended.get(timeout=60) for _ in "12")}
    np.testing.assert_array_equal(results["good"][0][0], sessions[0].run(["y"], feed(2))[0])
    assert results["good"][1] == "" and "missing input" in results["bad"][1]


def test_terminate_ends_a_call_that_is_under_way():
    proto = onnx_model("""(int64 n, float[4] x) => (float[4] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[4] a) => (bool d, float[4] t) {
            d = Identity(c)  t = Neg(a) }> }""")
    session, options = relaxkit.InferenceSession(proto.SerializeToString()), onnxruntime.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(relaxkit.RelaxkitError, match="terminate is set"):
        session.run(None, {"n": 2**40, "x": W[0, :4]}, options)
    np.testing.assert_array_equal(session.run(None, {"n": 3, "x": W[0, :4]})[0], -W[0, :4])
