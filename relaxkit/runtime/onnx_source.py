"""ONNX models as sources."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from relaxkit.errors import RelaxkitError
from relaxkit.runtime.recipes import WEIGHT_BYTES, digest
from relaxkit.runtime.source import Source, file_digest

_NAMED = "relaxkit.tensor"


def _tensors_in(holder: Any) -> Iterator[onnx.TensorProto]:
    """The tensors of a model, graph or function, at any depth."""
    if isinstance(holder, onnx.ModelProto):
        for part in (holder.graph, *holder.functions):
            yield from _tensors_in(part)
        return
    yield from getattr(holder, "initializer", ())
    for node in holder.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from _tensors_in(attribute.g)


def _read(given: Path | bytes | onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, str]]:
    """A model of our own, and the digests of the files it came from."""
    model = onnx.ModelProto()
    if isinstance(given, onnx.ModelProto):
        model.CopyFrom(given)
        return model, {}
    try:
        model.ParseFromString(given if isinstance(given, bytes) else given.read_bytes())
    except (OSError, DecodeError) as error:
        raise RelaxkitError(f"cannot read the model as an ONNX model: {error}") from error
    if isinstance(given, bytes):
        return model, {}
    names = {e.value for t in _tensors_in(model) for e in t.external_data if e.key == "location"}
    onnx.load_external_data_for_model(model, str(given.parent))
    return model, {name: file_digest(given.parent / name) for name in sorted(names)}


def _use_raw_data(tensor: onnx.TensorProto) -> None:
    """Weights are matched by their bytes, so one written as a list of floats is rewritten."""
    if (
        tensor.data_type == tensor.FLOAT
        and 4 * len(tensor.float_data) >= WEIGHT_BYTES
        and not tensor.raw_data
    ):
        tensor.raw_data = np.array(tensor.float_data, "<f4").tobytes()
        tensor.ClearField("float_data")


def take_apart(given: Path | bytes | onnx.ModelProto) -> Source:
    model, files = _read(given)
    tensors: dict[str, bytes] = {}
    for tensor in _tensors_in(model):
        _use_raw_data(tensor)
        if len(data := tensor.raw_data) >= WEIGHT_BYTES:
            tensors[name := digest(data)] = data
            tensor.ClearField("raw_data")
            tensor.external_data.add(key=_NAMED, value=name)
    return Source("onnx", model.SerializeToString(deterministic=True), tensors, files)


def put_together(source: Source) -> onnx.ModelProto:
    model = onnx.ModelProto.FromString(source.graph)
    for tensor in _tensors_in(model):
        last = tensor.external_data[-1] if tensor.external_data else None
        if last is not None and last.key == _NAMED and last.value in source.tensors:
            tensor.raw_data = source.tensors[last.value]
            del tensor.external_data[-1]
    return model


def metadata(model: onnx.ModelProto) -> dict[str, Any]:
    """What ONNX Runtime's `get_modelmeta` reports."""
    return {
        "producer_name": model.producer_name,
        "graph_name": model.graph.name,
        "graph_description": model.graph.doc_string,
        "domain": model.domain,
        "description": model.doc_string,
        "version": model.model_version if model.HasField("model_version") else None,
        "custom_metadata_map": {entry.key: entry.value for entry in model.metadata_props},
    }
