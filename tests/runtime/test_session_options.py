"""Session options that change results, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import OrtValue

import relaxkit
from tests.runtime.models import in_new_process
from tests.runtime.test_session import KINDS, assert_same_clause
from tests.support import close, onnx_model, rand

X, W = {"x": rand(2, 64)}, rand(64, 64)
FOLDER = "session.model_external_initializers_file_folder_path"


def write(folder, scale):
    folder.mkdir()
    text = "(float[n, 64] x) => (float[n, 64] y) { p = MatMul(x, w)  y = Add(p, b) }"
    proto = onnx_model(text, w=W * scale, b=W[0] * scale)
    onnx.save(proto, folder / "m.onnx", save_as_external_data=True, location="data", size_threshold=0)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The same model with three sets of weights, and without any."""
    home = tmp_path_factory.mktemp("models")
    for scale, name in enumerate(("own", "folder", "memory", "none"), 1):
        write(home / name, scale)
    (home / "none/data").unlink()
    return home


@pytest.fixture
def options_for(home):
    """ONNX Runtime keeps only the addresses of what it is given."""
    data = (home / "memory/data").read_bytes()
    w, b, added = (OrtValue.ortvalue_from_numpy(array) for array in (W * 5, W[0] * 6, W * 7))
    changes = {
        "folder": lambda o: o.add_session_config_entry(FOLDER, str(home / "folder")),
        "empty-folder": lambda o: o.add_session_config_entry(FOLDER, str(home / "none")),
        "file": lambda o: o.add_external_initializers_from_files_in_memory(["data"], [data], [len(data)]),
        "short-file": lambda o: o.add_external_initializers_from_files_in_memory(["data"], [data], [8]),
        "other-file": lambda o: o.add_external_initializers_from_files_in_memory(["z"], [data], [len(data)]),
        "w": lambda o: o.add_external_initializers(["w"], [w]),
        "b": lambda o: o.add_external_initializers(["b"], [b]),
        "narrow-w": lambda o: o.add_external_initializers(["w"], [b]),
        "z": lambda o: o.add_external_initializers(["z"], [b]),
        "added": lambda o: o.add_initializer("w", added),
        "n": lambda o: o.add_free_dimension_override_by_name("n", 2),
        "cancel": lambda o: o.set_load_cancellation_flag(True),
        "ort-format": lambda o: o.add_session_config_entry("session.load_model_format", "ORT"),
    }

    def options_for(words):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        for word in words.split():
            changes[word](options)
        return options

    return options_for


def test_the_weights_are_those_that_the_options_name(home, options_for, cache_folder):
    """With one cache, which must not answer with other weights."""
    own, bare = home / "own/m.onnx", home / "none/m.onnx"
    cases = [(own, words) for words in ("", "folder", "file", "w", "b added", "")]
    cases += [(source, words) for source in (bare, own.read_bytes()) for words in ("folder", "file", "w b")]
    for source, words in (*cases, (own, "folder file"), (bare, "folder w"), (bare, "file n added")):
        options = options_for(words)
        close(*(kind(source, options).run(None, X)[0] for kind in KINDS), 1e-3)


@pytest.mark.parametrize(
    "words", ["empty-folder", "short-file", "other-file", "narrow-w", "z", "cancel", "ort-format"]
)
def test_what_onnx_runtime_refuses_is_refused(home, options_for, words):
    assert_same_clause(lambda kind: kind(home / "own/m.onnx", options_for(words)), KINDS)


def test_a_saved_model_takes_sizes_and_no_external_data(home, options_for, tmp_path):
    relaxkit.compile(home / "own/m.onnx").save(saved := tmp_path / "m.rkx")
    session = relaxkit.InferenceSession(saved, options_for("n"))
    assert session.get_inputs()[0].shape == [2, 64]
    close(session.run(None, X)[0], X["x"] @ W + W[0])
    for words in ("folder", "file", "w"):
        with pytest.raises(relaxkit.RelaxkitError, match="external"):
            relaxkit.InferenceSession(saved, options_for(words))


def test_another_folder_serves_subgraphs_constants_and_narrow_types(tmp_path):
    def model(scale):
        proto = onnx_model(
            """(float[n, 64] x, bool c) => (float[n, 64] y) {
            k = Constant<value = float[1] {0}>()  f = Cast<to=1>(h)  s = Add(x, k)  t = Mul(s, f)
            y = If(c) <then_branch = a () => (float[n, 64] u) { u = Add(t, v) },
                       else_branch = b () => (float[n, 64] w) { w = Sub(t, v) }> }"""
        )
        tensor = onnx.numpy_helper.from_array
        proto.graph.initializer.append(tensor((W[1] * scale).astype(ml_dtypes.bfloat16), "h"))
        proto.graph.node[0].attribute[0].t.CopyFrom(tensor(W[2] * scale))
        for row, branch in enumerate(proto.graph.node[-1].attribute, 3):
            branch.g.initializer.append(tensor(W[row] * scale, "v"))
        (folder := tmp_path / str(scale)).mkdir()
        settings = {"location": "data", "size_threshold": 0, "convert_attribute": True}
        onnx.save(proto, folder / "m.onnx", save_as_external_data=True, **settings)
        return folder / "m.onnx"

    (options := onnxruntime.SessionOptions()).add_session_config_entry(FOLDER, str(model(2).parent))
    path = model(1)
    ours, theirs = (kind(path, options) for kind in KINDS)
    for choice in (True, False):
        close(*(session.run(None, X | {"c": np.array(choice)})[0] for session in (ours, theirs)))


def test_free_dimensions_are_fixed_by_name_and_by_denotation():
    proto = onnx_model("""(float[n, k] x, float[3, ?] z) => (float[?, k] y, float[a, b] t) {
        y = Concat<axis=0>(x, x)  t = Neg(z) }""")
    rows, columns = proto.graph.input[1].type.tensor_type.shape.dim
    rows.denotation, columns.denotation = "DATA_BATCH", "DATA_CHANNEL"
    source, options = proto.SerializeToString(), onnxruntime.SessionOptions()
    options.add_free_dimension_override_by_name("n", 2)
    options.add_free_dimension_override_by_name("a", 9)
    options.add_free_dimension_override_by_denotation("data_channel", 5)
    sessions = [kind(source, options) for kind in KINDS]
    ours, theirs = ([arg.shape for arg in (*s.get_inputs(), *s.get_outputs())] for s in sessions)
    assert ours == theirs == [[2, "k"], [3, 5], [4, "k"], [3, 5]]
    close(sessions[0].run(["t"], X | {"z": rand(3, 5)})[0], -rand(3, 5))
    assert_same_clause(lambda session: session.run(None, X | {"z": rand(3, 4)}), sessions)
    options.add_free_dimension_override_by_denotation("DATA_BATCH", 4)
    assert_same_clause(lambda kind: kind(source, options), KINDS)


def test_options_that_only_tune_change_nothing(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options, running = onnxruntime.SessionOptions(), onnxruntime.RunOptions()
    options.enable_profiling, options.intra_op_num_threads = True, 2
    options.add_session_config_entry("session.intra_op_thread_affinities", "1")
    options.add_session_config_entry(FOLDER, "")
    running.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
    close(relaxkit.InferenceSession(home / "own/m.onnx", options).run(None, X, running)[0], X["x"] @ W + W[0])
    assert options.enable_profiling and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_cached_model_opens_with_options_without_the_compiler(home, cache_folder):
    relaxkit.compile(home / "own/m.onnx")
    script = """
    import sys, onnxruntime, relaxkit
    relaxkit.InferenceSession(sys.argv[1], onnxruntime.SessionOptions())
    print("tvm" in sys.modules)
    """
    assert in_new_process(script, home / "own/m.onnx") == "False"
