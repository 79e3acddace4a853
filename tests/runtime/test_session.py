"""InferenceSession, against ONNX Runtime's own."""

import pickle
import queue
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidProtobuf, NoSuchFile

import relaxkit
from tests.runtime.models import encoder, expected, feed
from tests.support import close, onnx_model, rand

W = rand(64, 64)
KINDS = (relaxkit.InferenceSession, onnxruntime.InferenceSession)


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
    return [
        kind(proto.SerializeToString(), options, providers=[("CPUExecutionProvider", {})]) for kind in KINDS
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


@pytest.mark.parametrize("in_a_buffer", [False, True])
def test_a_fetched_output_follows_later_runs_until_it_is_bound_anew(sessions, in_a_buffer):
    def use(session):
        def run(seed):
            for name, x in feed(3, seed).items():
                binding.bind_cpu_input(name, x)
            session.run_with_iobinding(binding)
            return fetched and fetched.numpy().copy()

        binding, fetched, out = session.io_binding(), None, np.zeros((3, 256), "float32")
        binding.bind_output("y", *("cpu", 0, np.float32, out.shape, out.ctypes.data) * in_a_buffer)
        run(0)
        (fetched,) = binding.get_outputs()
        seen = [fetched.numpy().copy(), run(1), run(2)]
        assert binding.get_outputs()[0].data_ptr() == (out.ctypes.data if in_a_buffer else fetched.data_ptr())
        binding.bind_output("y")
        return [*seen, run(3), *binding.copy_outputs_to_cpu()]

    ours, theirs = map(use, sessions)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert (ours[0] != ours[1]).any() and (ours[2] == ours[3]).all()


def test_copies_and_outputs_of_another_shape_are_left_alone(sessions):
    binding, kept = sessions[0].io_binding(), []
    binding.bind_output("y")
    for rows, seed in ((3, 0), (3, 1), (2, 2)):
        for name, x in feed(rows, seed).items():
            binding.bind_cpu_input(name, x)
        sessions[0].run_with_iobinding(binding)
        kept.append((binding.copy_outputs_to_cpu()[0], binding.get_outputs()[0]))
    close(kept[0][0], expected(feed(3, 0)))
    close(kept[1][1].numpy(), expected(feed(3, 1)))
    close(kept[2][1].numpy(), expected(feed(2, 2)))


def test_output_shapes_are_inferred():
    source = onnx_model("""(float["a b", 2, ?] x) => (float[?,?,?] u, float[P,Q,R] v, float[] w, int64[] z,
        float[?,?,?] c) { u = Neg(x)  v = Transpose<perm=[1,0,2]>(x)  w = Flatten<axis=0>(x)  z = Shape(x)
        c = Concat<axis=1>(x, x) }""").SerializeToString()
    ours, theirs = ([a.shape for a in kind(source).get_outputs()] for kind in KINDS)
    assert ours == theirs == [["a b", 2, None], [2, "Q", "R"], [1, None], [3], ["a b", 4, None]]


@pytest.mark.parametrize(
    "text",
    [
        "(float[N,64] x) => (float[N,64] y, float[N,64] z, float[] v) {y=Add(x, w) z=Neg(x) v=Abs(x)}",
        "(float[N] x, float[M] u) => (float[?] y, float[?] z) { y = Add(x, u)  z = Neg(u) }",
        "(float[N,4] x, int64[1] axes) => (float[] y, float[] z) { y = ReduceSum(x, axes)  z = Neg(x) }",
        "(float[2,4] x) => (float[A,B] y) { s = Shape(x)  t = Transpose(x)  y = Reshape(t, s) }",
        "(float[N,4] x) => (float[] y) { y = com.microsoft.Gelu(x) }",
    ],
)
def test_output_shapes_hold_for_every_call(text):
    proto = onnx_model(text, w=W)
    proto.opset_import.add(domain="com.microsoft", version=1)
    ours, theirs = ([a.shape for a in kind(proto.SerializeToString()).get_outputs()] for kind in KINDS)
    assert ours == theirs


def assert_same_clause(use, kinds):
    """Returns relaxkit's error."""
    with pytest.raises(Exception) as theirs:
        use(kinds[1])
    with pytest.raises(theirs.type) as ours:
        use(kinds[0])
    copy = pickle.loads(pickle.dumps(ours.value))
    assert isinstance(copy, relaxkit.RelaxkitError) and (type(copy), str(copy)) == (
        ours.type,
        str(ours.value),
    )
    return ours.value


def bound(session, inputs, *outputs):
    binding = session.io_binding()
    for name, x in inputs.items():
        binding.bind_cpu_input(name, x)
    for name in outputs:
        binding.bind_output(name)
    session.run_with_iobinding(binding)


BAD_CALLS = {
    "missing": lambda s: s.run(None, {}),
    "missing and unknown output": lambda s: s.run(["z"], {}),
    "missing, asynchronously": lambda s: s.run_async(None, {}, print, None),
    "unknown input": lambda s: s.run(None, feed(1) | {"z": W}),
    "unknown output": lambda s: s.run(["z"], feed(1)),
    "one name": lambda s: s.run("y", feed(1)),
    "dtype": lambda s: s.run(None, feed(1) | {"x": np.zeros((1, 256))}),
    "rank": lambda s: s.run(None, feed(1) | {"x": W[0]}),
    "size": lambda s: s.run(None, feed(1) | {"x": W[:1]}),
    "text": lambda s: s.run(None, feed(1) | {"x": "a"}),
    "ragged": lambda s: s.run(None, feed(1) | {"x": [[1], [1, 2]]}),
    "index": lambda s: s.run(None, feed(1) | {"token.ids": np.array([1000])}),
    "provider": lambda s: type(s)(encoder().SerializeToString(), providers=[3], enable_fallback=0),
    "bound name": lambda s: bound(s, {"z": W}, "y"),
    "bound size": lambda s: bound(s, feed(1) | {"x": W[:1]}, "y"),
    "nothing bound": lambda s: bound(s, feed(1)),
}


@pytest.mark.parametrize("call", BAD_CALLS)
def test_a_bad_call_is_caught_as_onnx_runtime_s_is(sessions, call):
    error = assert_same_clause(BAD_CALLS[call], sessions)
    assert isinstance(error, ValueError) == call.startswith(("missing", "provider"))


@pytest.mark.parametrize("body", ["Nope(x)", "Neg(z)", "Neg(x, x)", "MatMul(x, w)"])
def test_a_bad_model_is_caught_as_onnx_runtime_s_is(body):
    source = onnx_model(f"(float[3] x) => (float[?] y) {{ y = {body} }}", w=W).SerializeToString()
    error = assert_same_clause(lambda kind: kind(source), KINDS)
    assert not isinstance(error, InvalidProtobuf | NoSuchFile)


@pytest.mark.parametrize("options", [None, onnxruntime.SessionOptions()])
@pytest.mark.parametrize("name", ["missing", "junk", "empty", ".", b"junk junk", 3])
def test_a_bad_file_is_caught_as_onnx_runtime_s_is(name, options, tmp_path):
    (tmp_path / "junk").write_text("junk junk")
    (tmp_path / "empty").touch()
    assert_same_clause(lambda kind: kind(tmp_path / name if isinstance(name, str) else name, options), KINDS)


def test_an_ort_file_is_called_by_its_name(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path := tmp_path / "model.ort")
    onnxruntime.InferenceSession(encoder().SerializeToString(), options)
    for source in (path, path.read_bytes()):
        for opening in (relaxkit.compile, lambda source: relaxkit.InferenceSession(source, options)):
            with pytest.raises(relaxkit.RelaxkitError, match=r"ORT format.*use the \.onnx file"):
                opening(source)


def test_run_async_reports_results_and_errors(sessions):
    ended = queue.Queue()
    for data, inputs in (("good", feed(2)), ("bad", feed(2) | {"z": W})):
        sessions[0].run_async(["y"], inputs, lambda *arguments: ended.put(arguments), data)
    results = {data: (outputs, error) for outputs, data, error in (ended.get(timeout=60) for _ in "12")}
    np.testing.assert_array_equal(results["good"][0][0], sessions[0].run(["y"], feed(2))[0])
    assert results["good"][1] == "" and "unknown input" in results["bad"][1]


def test_terminate_ends_a_call_that_is_under_way():
    proto = onnx_model("""(int64 n, float[4] x) => (float[4] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[4] a) => (bool d, float[4] t) {
            d = Identity(c)  t = Neg(a) }> }""")
    session, options = relaxkit.InferenceSession(proto.SerializeToString()), onnxruntime.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(relaxkit.RelaxkitError, match="terminate is set"):
        session.run(None, {"n": 2**40, "x": W[0, :4]}, options)
    np.testing.assert_array_equal(session.run(None, {"n": 3, "x": W[0, :4]})[0], -W[0, :4])
