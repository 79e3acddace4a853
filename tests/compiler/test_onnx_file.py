"""The reader that takes weights straight out of an ONNX file agrees with protobuf."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relaxkit
from relaxkit.compiler.sources import onnx_file, onnx_source
from tests.runtime.models import encoder
from tests.support import onnx_model, rand


def mixed():
    model = onnx_model(
        "(float[1500] x) => (float[1500] y) { a = Add(x, big)  b = Add(a, listed)  y = Mul(b, small) }",
        big=rand(1500),
        twin=rand(1500),
        small=2.0,
        halves=rand(3, 1000).astype("float16"),
    )
    model.graph.initializer[0].doc_string = "described"
    model.graph.initializer.append(onnx.helper.make_tensor("listed", 1, [1500], rand(1500, seed=1).tolist()))
    return model.SerializeToString()


def both_ways(path):
    """What skimming gives, and what protobuf alone does: the graph and its tensors, or the error."""

    def outcome(read):
        try:
            source = onnx_source.source_of(read(path))
        except relaxkit.RelaxkitError as error:
            return str(error)
        return source.graph, {name: each.read().tobytes() for name, each in source.tensors.items()}

    return outcome(onnx_source.read_copy), outcome(relaxkit.frontend.read_model)


@pytest.mark.parametrize(
    "content", [mixed, lambda: encoder().SerializeToString(), lambda: mixed() + encoder().SerializeToString()]
)
def test_the_same_source_comes_out(tmp_path, content):
    (path := tmp_path / "model.onnx").write_bytes(content())
    found, wanted = both_ways(path)
    assert found == wanted and onnx_file.skim(path).count(onnx_file.PLACE.encode()) >= 2


@settings(max_examples=150)
@given(st.data())
def test_a_damaged_file_ends_the_same_way(tmp_path_factory, data):
    content = bytearray(mixed())
    # Most bytes are weights, so aim at the fields around them.
    starts = [content.index(name) for name in (b"big", b"twin", b"halves", b"listed", b"described")]
    place = max(0, data.draw(st.sampled_from([12, *starts])) + data.draw(st.integers(-12, 12)))
    if data.draw(st.booleans()):
        content[place] = data.draw(st.integers(0, 255))
    else:
        del content[place:]
    (path := tmp_path_factory.getbasetemp() / "damaged.onnx").write_bytes(content)
    found, wanted = both_ways(path)
    assert found == wanted


def test_a_skimmed_model_computes_with_its_weights(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(mixed())
    (y,) = relaxkit.compile(path).run({"x": np.zeros(1500, "float32")})
    np.testing.assert_allclose(y, 2 * (rand(1500) + rand(1500, seed=1)), atol=1e-6)
