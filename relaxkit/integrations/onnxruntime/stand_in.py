"""Reads ONNX Runtime's options, which take tensors, files and sizes, and have no way to give them back.

A stand-in model, which has no operators, is opened with them in ONNX Runtime, and shows what they do.
"""

import contextlib
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from onnxruntime.capi import _pybind_state as core

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_lock = threading.Lock()


def config_entry(options: Any, key: str) -> str:
    with contextlib.suppress(RuntimeError):  # It is not set.
        return options.get_session_config_entry(key)
    return ""


def _model(tensors: Sequence[onnx.TensorProto], inputs: Sequence[onnx.ValueInfoProto] = ()) -> bytes:
    outputs = [onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, None) for tensor in tensors]
    graph = onnx.helper.make_graph([], "stand-in", inputs, outputs, tensors)
    opsets = [onnx.helper.make_opsetid("", 13)]
    return onnx.helper.make_model(graph, ir_version=8, opset_imports=opsets).SerializeToString()


def placeholder(name: str) -> onnx.TensorProto:
    """A tensor of a shape that no replacement has."""
    return onnx.TensorProto(name=name, data_type=onnx.TensorProto.UINT8, dims=[0, 1, 0])


def _quiet_copy(options: Any) -> Any:
    """Options that write no file and no log. Only a session can copy them."""
    quiet = {"optimized_model_filepath": "", "enable_profiling": False, "log_severity_level": 4}
    with _lock, contextlib.ExitStack() as restore:
        for name, value in quiet.items():
            restore.callback(setattr, options, name, getattr(options, name))
            setattr(options, name, value)
        copy = core.InferenceSession(options, _model([placeholder("nothing")]), False, False).session_options
    copy.graph_optimization_level, copy.intra_op_num_threads = core.GraphOptimizationLevel.ORT_DISABLE_ALL, 1
    return copy


def open_with(
    options: Any,
    tensors: Sequence[onnx.TensorProto],
    inputs: Sequence[onnx.ValueInfoProto] = (),
    folder: Path | None = None,
) -> Any:
    """A session whose outputs are these tensors. External data lies in `folder`, unless the options say."""
    options = _quiet_copy(options)
    if folder and not config_entry(options, DATA_FOLDER):
        options.add_session_config_entry(DATA_FOLDER, str(folder))
    session = core.InferenceSession(
        options, _model(tensors or [placeholder("nothing")], inputs), False, False
    )
    session.initialize_session(["CPUExecutionProvider"], [{}], set())
    return session


def supplies_external_data(options: Any) -> bool:
    """Whether they hold a folder, files or tensors for it: then a byte of this file is no longer found."""
    byte = onnx.TensorProto(name="relaxkit.byte", data_type=onnx.TensorProto.UINT8, dims=[1])
    byte.data_location, here = byte.EXTERNAL, Path(__file__).resolve()
    for key, value in {"location": here.name, "length": "1"}.items():
        byte.external_data.add(key=key, value=value)
    try:
        open_with(options, [byte], folder=here.parent)
    except Exception:  # Its errors share no base class.
        return True
    return bool(config_entry(options, DATA_FOLDER))


def can_tell() -> bool:
    """False where ONNX Runtime will not read this file at all, and so all options seem to supply data."""
    return not supplies_external_data(core.SessionOptions())
