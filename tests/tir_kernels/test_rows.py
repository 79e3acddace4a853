import numpy as np
import pytest
from tvm import relax

from tests.support import build, check_onnx, onnx_model, rand, relax_module


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int8"])
def test_transposes_on_awkward_sizes(dtype):
    mod = relax_module(lambda emit, x: emit(relax.op.permute_dims(x, [0, 2, 1])), x=((2, "m", "n"), dtype))
    built = build(mod)
    assert built.kernels == ["transpose"]
    for size in [(1, 1), (16, 16), (17, 131), (200, 65)]:
        x = np.random.default_rng(0).integers(-128, 128, (2, *size)).astype(dtype)
        np.testing.assert_array_equal(built.run(x)[0], x.transpose(0, 2, 1))


def test_dynamic_quantization_finds_the_extremes_anywhere():
    model = onnx_model(
        "(float[N] x) => (uint8[N] q, float s, uint8 z) { q, s, z = DynamicQuantizeLinear(x) }"
    )
    feeds = []
    for size, place in [(1, 0), (63, 62), (65, 64), (8193, 8191), (8193, 8192), (20011, 17), (20011, 20010)]:
        x = rand(size)
        x[place // 2], x[place] = -9, 13
        feeds.append([x])
    assert check_onnx(model, *feeds).kernels == ["dynamic_quantize"]
