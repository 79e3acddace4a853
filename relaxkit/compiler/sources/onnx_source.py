"""ONNX models as sources."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from relaxkit import frontend
from relaxkit.base import tensors
from relaxkit.compiler.sources.onnx_file import NAMED, Skimmed
from relaxkit.compiler.sources.origins import Source, file_digest
from relaxkit.frontend.tensors import external_file, to_array
from relaxkit.storage.recipes import WEIGHT_BYTES, digest

_LISTS = ("float_data", "double_data", "int32_data", "int64_data", "uint64_data")


def tensors_in(holder: Any) -> Iterator[tuple[str, onnx.TensorProto]]:
    """The dense tensors of a model, graph or function, at any depth, each with its name as a value or ""."""
    if isinstance(holder, onnx.ModelProto):
        yield from tensors_in(holder.graph)
        yield from (("", tensor) for function in holder.functions for _, tensor in tensors_in(function))
        return
    yield from ((tensor.name, tensor) for tensor in getattr(holder, "initializer", ()))
    for node in holder.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield node.output[0] if node.op_type == "Constant" and node.output else "", attribute.t
            if attribute.HasField("g"):
                yield from tensors_in(attribute.g)


def _raw_data(tensor: onnx.TensorProto, path: Path | None) -> bytes:
    """Weights are matched by their bytes, so a tensor in another file or written as a list is rewritten."""
    listed = sum(len(getattr(tensor, field)) for field in _LISTS)
    if tensor.data_location != tensor.EXTERNAL and listed * 4 < WEIGHT_BYTES:
        return tensor.raw_data
    data = onnx.numpy_helper.from_array(to_array(tensor, path)).raw_data
    for field in (*_LISTS, "external_data", "data_location"):
        tensor.ClearField(field)
    if len(data) < WEIGHT_BYTES:
        tensor.raw_data = data
    return data


def take_apart(given: Path | bytes | onnx.ModelProto, skimmed: Skimmed | None = None) -> Source:
    return source_of(*read_copy(given, skimmed))


def read_copy(
    given: Path | bytes | onnx.ModelProto, skimmed: Skimmed | None = None
) -> tuple[frontend.OnnxModel, dict[str, np.ndarray]]:
    """A model that may be changed, and the tensors that it names. `skimmed` has been read of a path."""
    if isinstance(given, onnx.ModelProto):
        given, original = onnx.ModelProto(), given
        given.CopyFrom(original)
    model = None
    if skimmed and isinstance(given, Path):
        with contextlib.suppress(DecodeError):
            model = frontend.OnnxModel(onnx.ModelProto.FromString(skimmed.model), given.absolute())
    return model or frontend.read_model(given), dict(skimmed.tensors if skimmed else {})


def source_of(model: frontend.OnnxModel, contents: dict[str, np.ndarray]) -> Source:
    """Move the model's large tensors to `contents`, which has those that it names already."""
    files: dict[str, str] = {}
    for _, tensor in tensors_in(model.proto):
        if tensor.data_location == tensor.EXTERNAL:
            file = external_file(tensor, model.path)[0]
            location = [entry.value for entry in tensor.external_data if entry.key == "location"][-1]
            files[location] = files.get(location) or file_digest(file)
        if len(data := _raw_data(tensor, model.path)) >= WEIGHT_BYTES:
            _set_aside(tensor, data, contents)
    return Source("onnx", model.proto.SerializeToString(deterministic=True), contents, files)


def with_initializers(model: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> Source:
    """The source of a model whose initializers have no data yet. Protobuf could not hold over 2 GB."""
    contents: dict[str, np.ndarray] = {}
    for tensor in model.graph.initializer:
        put_data(tensor, arrays[tensor.name].tobytes(), contents)
    return Source("onnx", model.SerializeToString(deterministic=True), contents)


def put_data(tensor: onnx.TensorProto, data: bytes, contents: dict[str, np.ndarray]) -> None:
    """Give a tensor other raw data, which goes to a source's `contents` if it is large."""
    tensor.CopyFrom(onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
    if len(data) >= WEIGHT_BYTES:
        _set_aside(tensor, data, contents)
    else:
        tensor.raw_data = data


def _set_aside(tensor: onnx.TensorProto, data: bytes, contents: dict[str, np.ndarray]) -> None:
    contents[name := digest(data)] = tensors.aligned_copy(data)
    tensor.ClearField("raw_data")
    tensor.external_data.add(key=NAMED, value=name)


def _stored_data(tensor: onnx.TensorProto, source: Source) -> np.ndarray | None:
    last = tensor.external_data[-1] if tensor.external_data else None
    return source.tensors.get(last.value) if last is not None and last.key == NAMED else None


def put_together(source: Source) -> frontend.OnnxModel:
    from relaxkit.frontend.values import FOLD_LIMIT  # It imports TVM's compiler.

    proto = onnx.ModelProto.FromString(source.graph)
    weights = {}
    for tensor in proto.graph.initializer:  # Most of a model's bytes can be used where they lie.
        data, count = _stored_data(tensor, source), math.prod(tensor.dims)
        plain = tensor.data_type == tensor.FLOAT and count > FOLD_LIMIT and min(tensor.dims) > 0
        if data is not None and plain and len(data) == 4 * count:
            weights[tensor.name] = tensors.reinterpret(tensors.borrow(data), tensor.dims, "float32")
            del tensor.external_data[-1]
    for _, tensor in tensors_in(proto):
        if (data := _stored_data(tensor, source)) is not None:
            tensor.raw_data = data.tobytes()
            del tensor.external_data[-1]
    return frontend.OnnxModel(proto, None, weights)


def metadata(model: onnx.ModelProto) -> dict[str, Any]:
    """What ONNX Runtime's `get_modelmeta` reports. Protobuf gives text that is not UTF-8 as bytes."""

    def text(value: str | bytes) -> str:
        return value if isinstance(value, str) else value.decode(errors="replace")

    return {
        "producer_name": text(model.producer_name),
        "graph_name": text(model.graph.name),
        "graph_description": text(model.graph.doc_string),
        "domain": text(model.domain),
        "description": text(model.doc_string),
        "version": model.model_version if model.HasField("model_version") else None,
        "custom_metadata_map": {text(entry.key): text(entry.value) for entry in model.metadata_props},
    }
