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
from relaxkit.base.errors import RelaxkitError
from relaxkit.compiler.sources.onnx_file import NAMED, Skimmed
from relaxkit.compiler.sources.origins import Source, file_digest
from relaxkit.frontend.tensors import dtype_name, external_file, to_array
from relaxkit.frontend.values import FOLD_LIMIT
from relaxkit.storage.recipes import WEIGHT_BYTES, digest

_LISTS = ("float_data", "double_data", "int32_data", "int64_data", "uint64_data")


def _tensors_in(holder: Any) -> Iterator[onnx.TensorProto]:
    """The dense tensors of a model, graph or function, at any depth."""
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
    """`skimmed` is what has already been read of a path."""
    if isinstance(given, onnx.ModelProto):
        given, original = onnx.ModelProto(), given
        given.CopyFrom(original)
    model = None
    if skimmed and isinstance(given, Path):
        with contextlib.suppress(DecodeError):
            model = frontend.OnnxModel(onnx.ModelProto.FromString(skimmed.model), given.absolute())
    model = model or frontend.read_model(given)
    files: dict[str, str] = {}
    contents = dict(skimmed.tensors if skimmed else {})
    for tensor in _tensors_in(model.proto):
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
        if len(data := arrays[tensor.name].tobytes()) >= WEIGHT_BYTES:
            _set_aside(tensor, data, contents)
        else:
            tensor.raw_data = data
    return Source("onnx", model.SerializeToString(deterministic=True), contents)


def initializer_names(graph: bytes) -> list[str]:
    """At any depth of a source's graph."""
    return list(dict.fromkeys(t.name for t in _tensors_in(onnx.ModelProto.FromString(graph)) if t.name))


def with_replaced(source: Source, arrays: Mapping[str, np.ndarray]) -> Source:
    """The source with other values for some initializers."""
    model, contents = onnx.ModelProto.FromString(source.graph), dict(source.tensors)
    for tensor in _tensors_in(model):
        if tensor.name in arrays:
            new = onnx.numpy_helper.from_array(arrays[tensor.name], tensor.name)
            if (new.data_type, new.dims) != (tensor.data_type, tensor.dims):
                raise RelaxkitError(
                    f"initializer {tensor.name!r} is {dtype_name(tensor.data_type)} {list(tensor.dims)}, and "
                    f"cannot be replaced by {dtype_name(new.data_type)} {list(new.dims)}"
                )
            tensor.CopyFrom(new)
            if len(new.raw_data) >= WEIGHT_BYTES:
                _set_aside(tensor, new.raw_data, contents)
    return Source("onnx", model.SerializeToString(deterministic=True), contents)


def _set_aside(tensor: onnx.TensorProto, data: bytes, contents: dict[str, np.ndarray]) -> None:
    contents[name := digest(data)] = tensors.aligned_copy(data)
    tensor.ClearField("raw_data")
    tensor.external_data.add(key=NAMED, value=name)


def _stored_data(tensor: onnx.TensorProto, source: Source) -> np.ndarray | None:
    last = tensor.external_data[-1] if tensor.external_data else None
    return source.tensors.get(last.value) if last is not None and last.key == NAMED else None


def put_together(source: Source) -> frontend.OnnxModel:
    proto = onnx.ModelProto.FromString(source.graph)
    weights = {}
    for tensor in proto.graph.initializer:  # Most of a model's bytes can be used where they lie.
        data, count = _stored_data(tensor, source), math.prod(tensor.dims)
        plain = tensor.data_type == tensor.FLOAT and count > FOLD_LIMIT and min(tensor.dims) > 0
        if data is not None and plain and len(data) == 4 * count:
            weights[tensor.name] = tensors.reinterpret(tensors.borrow(data), tensor.dims, "float32")
            del tensor.external_data[-1]
    for tensor in _tensors_in(proto):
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
