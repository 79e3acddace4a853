"""A model's outputs as ONNX Runtime describes them: completed by ONNX's shape inference."""

import contextlib
import dataclasses
from collections.abc import Collection, Sequence

import onnx

from relaxkit.base.errors import RelaxkitError
from relaxkit.base.signature import Dimension, TensorSpec
from relaxkit.frontend import OnnxModel, TensorInfo


def inferred_outputs(graph: bytes, imported: Sequence[TensorSpec]) -> list[TensorSpec]:
    """`imported` are the importer's. It goes on where inference stops, but takes equal sizes for granted."""
    declared = inferred = OnnxModel(proto := onnx.ModelProto.FromString(graph))
    names = {dim for info in declared.inputs for dim in info.shape or () if isinstance(dim, str)}
    for info in proto.graph.output:
        info.ClearField("type")
    proto.graph.ClearField("value_info")
    with contextlib.suppress(
        onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RelaxkitError
    ):
        inferred = OnnxModel(onnx.shape_inference.infer_shapes(proto))
    return [
        _merged(*views, names) for views in zip(declared.outputs, inferred.outputs, imported, strict=True)
    ]


def _merged(
    declared: TensorInfo, inferred: TensorInfo, imported: TensorSpec, names: Collection[str]
) -> TensorSpec:
    """A dimension is a size, the file's name for it, or one of the inputs' `names`."""

    def merged(said: Dimension, found: Dimension, own: Dimension) -> Dimension:
        if isinstance(found, int):
            return found
        if found in names:
            return found if said is None else said
        if isinstance(own, int):
            return own
        return own if said is None and inferred.shape is None and own in names else said

    if (shape := inferred.shape if imported.shape is None else imported.shape) is not None:
        unknown = [None] * len(shape)
        views = (view.shape or () for view in (declared, inferred, imported))
        shape = tuple(map(merged, *(dims if len(dims) == len(shape) else unknown for dims in views)))
    return dataclasses.replace(imported, dtype=imported.dtype or inferred.dtype, shape=shape)
