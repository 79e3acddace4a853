"""The parameters of `main`, and which of them to fix when a model cannot be imported without."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from tvm import relax

from relaxkit.base.errors import RelaxkitError
from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.errors import NeedsSpecializing, NotConstant, Unsupported
from relaxkit.frontend.onnx.model import OnnxModel, TensorInfo
from relaxkit.frontend.onnx.validate import validate
from relaxkit.frontend.onnx.values import Value, check_size, constant, shape_expr, storage_type

# Larger inputs are data: a model compiled for their values would be compiled for every call.
_MOST_TO_SPECIALIZE = 64


class Signature:
    def __init__(
        self,
        model: OnnxModel,
        shapes: Mapping[str, Sequence[int]],
        values: Mapping[str, Any],
        overridden: Collection[str],
        loosened: Collection[str] = (),
        stretched: Collection[str] = (),
    ) -> None:
        # A body is converted again when its shapes turn out to vary, which nesting multiplies.
        self.budget = 20 * validate(model.proto, model.obstacles) + 10_000
        inputs = {info.name: info for info in model.inputs}
        if unknown := [name for name in (*shapes, *values, *overridden) if name not in inputs]:
            raise RelaxkitError(f"the model has no input {unknown[0]!r}; its inputs are {list(inputs)}")
        self.symbols, self._loosened = sym.Symbols(stretched), loosened
        self._fixed = {name: _as_array(inputs[name], value) for name, value in values.items()}
        self._named: dict[str, sym.Dim] = {}
        shapes = {**shapes, **{name: array.shape for name, array in self._fixed.items()}}
        for name, shape in shapes.items():
            self._fix_shape(inputs[name], shape)

        fed = [
            i for i in model.inputs if i.name not in values and (i.name in overridden or not i.has_default)
        ]
        if unranked := [info.name for info in fed if info.shape is None and info.name not in shapes]:
            raise NeedsSpecializing("the model does not give the rank of every input", shapes=unranked)
        self._shapes = {
            i.name: [int(n) for n in shapes[i.name]] if i.name in shapes else self._dims(i) for i in fed
        }
        self.symbols.data_inputs = frozenset(i.name for i in fed if not _is_setting(i, self._shapes[i.name]))
        self.params = {}
        for info in fed:
            check_size(self._shapes[info.name])
            ty = relax.TensorType(shape_expr(self._shapes[info.name]), info.dtype)
            self.params[info.name] = relax.Var(sym.identifier(info.name), ty)

    def _declared(self, info: TensorInfo) -> list[int | str | None]:
        return [None if dim in self._loosened else dim for dim in info.shape or ()]

    def _fix_shape(self, info: TensorInfo, shape: Sequence[int]) -> None:
        declared = [None] * len(shape) if info.shape is None else self._declared(info)
        expected = [
            self._named.setdefault(dim, int(size)) if isinstance(dim, str) else size if dim is None else dim
            for dim, size in zip(declared, shape, strict=False)
        ]
        if len(declared) != len(shape) or expected != list(shape):
            raise RelaxkitError(
                f"input {info.name!r} has the shape {list(declared)}, which {list(shape)} does not fit"
            )

    def _dims(self, info: TensorInfo) -> list[sym.Dim]:
        dims = []
        for axis, dim in enumerate(self._declared(info)):
            if dim is None:
                dim = self.symbols.new(f"{info.name}_dim{axis}", None)
            elif isinstance(dim, str):
                if dim not in self._named:
                    self._named[dim] = self.symbols.new(dim, None)
                dim = self._named[dim]
            dims.append(dim)
        return dims

    def values(self) -> dict[str, Value]:
        """The inputs as the graph sees them, with their dimensions in the simplest terms learnt so far."""
        builder, symbols = current(), self.symbols
        result = {name: constant(array) for name, array in self._fixed.items()}
        for name, param in self.params.items():
            builder.node_name = param.name
            value = builder.wrap(param, frozenset([name]))
            value = ops.view(
                value, [sym.simplify(sym.substitute(dim, symbols.replaced)) for dim in value.shape]
            )
            result[name] = dataclasses.replace(value, dtype=storage_type(value.dtype), declared=value.dtype)
        return result

    def remedy(self, error: NotConstant) -> RelaxkitError:
        """What to tell the caller when a converter needs a constant."""
        if error.sources and all(map(self._is_small, error.sources)):
            return NeedsSpecializing(str(error), values=error.sources)
        symbolic = [name for name, shape in self._shapes.items() if any(map(sym.is_symbolic, shape))]
        if symbolic and not error.sources:
            return NeedsSpecializing(str(error), shapes=symbolic)
        return Unsupported(f"{error}, but is computed as it runs")

    def _is_small(self, name: str) -> bool:
        shape = self._shapes[name]
        if any(map(sym.is_symbolic, shape)):
            return len(shape) == 1
        return math.prod(shape) <= _MOST_TO_SPECIALIZE


def _is_setting(info: TensorInfo, shape: Sequence[sym.Dim]) -> bool:
    """A few integers, or a flag."""
    most = _MOST_TO_SPECIALIZE if "int" in str(info.dtype) else 1 if info.dtype == "bool" else 0
    return not any(map(sym.is_symbolic, shape)) and math.prod(shape) <= most


def _as_array(info: TensorInfo, value: Any) -> np.ndarray:
    try:
        return np.asarray(value).astype(info.dtype, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise RelaxkitError(f"the value given for input {info.name!r} is not {info.dtype}: {error}") from None
