"""What ONNX Runtime's options say that changes a model's results.

Its options take initializers and adapters, and have no way to give them back. So a stand-in model, which has
no operators, is opened with them in ONNX Runtime, and shows what they do.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from relaxkit.base.errors import RelaxkitError
from relaxkit.compiler.sources.origins import Source
from relaxkit.storage.archive import Archive

# Entries that change what the inputs and outputs mean, with their defaults.
_REFUSED_ENTRIES = {"session.gqa_value_layout": "BNSH"}
_UNTOUCHED = np.zeros((0, 1, 0), np.uint8)
_lock = threading.Lock()


def is_onnxruntime(options: Any, kind: str) -> bool:
    return isinstance(options, getattr(sys.modules.get("onnxruntime"), kind, ()))


def _open_stand_in(tensors: Sequence[Any], options: Any) -> Any:
    """A session whose outputs are these initializers."""
    import onnx
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

    tensors = tensors or [onnx.numpy_helper.from_array(_UNTOUCHED, "relaxkit.nothing")]
    outputs = [onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, None) for tensor in tensors]
    graph = onnx.helper.make_graph([], "stand-in", [], outputs, tensors)
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 13)])
    with _without_side_effects(options):
        return InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0
        )


@contextlib.contextmanager
def _without_side_effects(options: Any) -> Iterator[None]:
    quiet = {"optimized_model_filepath": "", "enable_profiling": False, "log_severity_level": 4}
    quiet["graph_optimization_level"] = type(options.graph_optimization_level)(0)
    with _lock, contextlib.ExitStack() as restore:
        for name, value in quiet.items():
            restore.callback(setattr, options, name, getattr(options, name))
            setattr(options, name, value)
        yield


def source_with(options: Any, archive: Archive) -> Source | None:
    """A model's source with the initializers that `options` replace, or None if they replace none."""
    import onnx

    from relaxkit.compiler.sources import onnx_source

    for key, default in _REFUSED_ENTRIES.items():
        with contextlib.suppress(RuntimeError):  # It is not set.
            if options.get_session_config_entry(key) != default:
                raise RelaxkitError(f"the session option {key} is not supported")
    if getattr(archive.manifest.source, "kind", None) != "onnx":
        return None
    names = onnx_source.initializer_names(archive.read("graph"))
    try:
        stand_in = _open_stand_in([onnx.numpy_helper.from_array(_UNTOUCHED, name) for name in names], options)
        found = dict(zip(names, stand_in.run(None, {}), strict=False))
    except Exception as error:  # Its errors share no base class.
        raise RelaxkitError(
            f"these session options are not supported; of initializers, only add_initializer is: {error}"
        ) from error
    replaced = {name: array for name, array in found.items() if array.shape != _UNTOUCHED.shape}
    return onnx_source.with_replaced(Source.stored_in(archive), replaced) if replaced else None


@functools.cache
def _empty_stand_in() -> Any:
    return _open_stand_in([], sys.modules["onnxruntime"].SessionOptions())


def refuse_adapters(run_options: Any) -> None:
    """An active LoRA adapter feeds inputs by itself, which the stand-in does not have."""
    try:
        _empty_stand_in().run(None, {}, run_options)
    except Exception as error:
        raise RelaxkitError(
            f"these run options are not supported; feed adapters as inputs: {error}"
        ) from error
