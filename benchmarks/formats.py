"""One linear layer in each weight format: `python -m benchmarks.formats`."""

import functools

import ml_dtypes
import numpy as np
import onnx

import relaxkit
from benchmarks import timing

_DEPTH, _COLUMNS, _BLOCK = 2048, 4096, 32
_ROWS = (1, 4, 8, 16, 64, 512)


def _layers() -> dict[str, tuple[str, dict[str, np.ndarray], np.ndarray]]:
    """For each format: the node that widens its weights, the initializers, and the weights in float32."""
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((_DEPTH, _COLUMNS), np.float32)
    layers = {
        np.dtype(dtype).name: ("Cast<to=1>(w)", {"w": weights.astype(dtype)}, weights.astype(dtype))
        for dtype in (np.float32, np.float16, ml_dtypes.bfloat16)
    }
    for dtype, block in ((np.int8, _DEPTH), (ml_dtypes.int4, _BLOCK)):
        limits = ml_dtypes.iinfo(dtype)
        values = rng.integers(limits.min, limits.max + 1, weights.shape)
        scales = rng.random((_DEPTH // block, _COLUMNS), np.float32)
        layers[np.dtype(dtype).name] = (
            f"DequantizeLinear<axis=0, block_size={block}>(w, s)",
            {"w": values.astype(dtype), "s": scales},
            values * scales.repeat(block, 0),
        )
    return layers


def _compiled(widening: str, constants: dict[str, np.ndarray]) -> relaxkit.Model:
    graph = f"g (float[m,{_DEPTH}] x) => (float[m,{_COLUMNS}] y) {{ v = {widening}  y = MatMul(x, v) }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in constants.items())
    return relaxkit.compile(model, cache=False)


def main() -> None:
    layers = _layers()
    models = {name: _compiled(widening, constants) for name, (widening, constants, _) in layers.items()}
    inputs = {m: np.random.default_rng(m).standard_normal((m, _DEPTH), np.float32) for m in _ROWS}
    for name, model in models.items():
        for x in inputs.values():
            timing.checked_error(name, model.run({"x": x})[0], x @ layers[name][2].astype(np.float32))
    rows = []
    for m, x in inputs.items():
        calls = {name: functools.partial(model.run, {"x": x}) for name, model in models.items()}
        times = timing.interleaved(calls, rounds=11, seconds=0.05, settle=0)
        speedups = {name: times["float32"] / time for name, time in times.items() if name != "float32"}
        rows.append({"Rows": m, "float32 (ms)": times["float32"] * 1e3, **speedups})
    timing.report("formats", rows)


if __name__ == "__main__":
    main()
