"""The other runtimes, each as a function from named inputs to the first output."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

Runner = Callable[[Mapping[str, np.ndarray]], np.ndarray]


def onnxruntime(model: Path | bytes, threads: int) -> Runner:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


def openvino(model: Path | bytes, threads: int, precision: str = "f32") -> Runner:
    sys.modules.setdefault("openvino_telemetry", None)  # Importing OpenVINO would report usage.
    import openvino as ov

    core = ov.Core()
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": precision,
    }
    request = core.compile_model(core.read_model(model), "CPU", config).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def inductor(name: str, threads: int) -> Runner:
    """`torch.compile` of the module that a suite model was exported from."""
    import torch
    from torch._inductor import config

    from benchmarks.exports import EXPORTS

    torch.set_num_threads(threads)
    config.freezing = True
    module = torch.compile(EXPORTS[name].make().eval(), dynamic=False)

    def run(inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        with torch.no_grad():
            return module(*map(torch.from_numpy, inputs.values())).numpy()

    return run
