"""Further programs from one model's source, compiled when a call needs them."""

import contextlib
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from relaxkit.api import programs
from relaxkit.api.programs import Compiled
from relaxkit.base import tensors
from relaxkit.base.errors import RelaxkitError
from relaxkit.base.signature import check_names, check_shape, numpy_dtype
from relaxkit.compiler.options import Options, Variant
from relaxkit.compiler.sources.origins import Origin
from relaxkit.runtime import native
from relaxkit.runtime.inputs import to_array
from relaxkit.runtime.program import Program
from relaxkit.storage import recipes
from relaxkit.storage.manifest import Needs

KEPT = 16


class Variants:
    """The most recently used programs of a model besides its first. They share equal weights."""

    def __init__(self, base: Compiled, options: Options, threads: int, use_cache: bool) -> None:
        self._base, self._options, self._threads, self._use_cache = base, options, threads, use_cache
        self._compiled: OrderedDict[Any, Compiled] = OrderedDict()
        self._lock, interface = native.ForkSafeLock(), base.archive.manifest.interface
        self._required, self._optional = interface.inputs, interface.optional

    def _get(self, variant: Variant) -> Compiled:
        with contextlib.suppress(KeyError):
            self._compiled.move_to_end(variant.name)
            return self._compiled[variant.name]
        with self._lock:
            if (compiled := self._compiled.get(variant.name)) is None:
                programs.require_same_passes(self._base.archive, self._options, "this call needs new code")
                origin = Origin.stored_in(self._base.archive)
                siblings = [other.loaded for other in (self._base, *self._compiled.values()) if other.loaded]
                compiled = programs.obtain(
                    origin, self._options, self._threads, self._use_cache, variant, siblings
                )
                self._compiled[variant.name] = compiled
                if len(self._compiled) > KEPT:
                    self._compiled.popitem(last=False)
            return compiled

    def first(self) -> Compiled:
        """The model's own program, which is compiled now if that was deferred."""
        deferred = self._base.needs and self._base.needs.is_deferred
        return self._get(Variant("first")) if deferred else self._base

    def program(self, variant: Variant) -> Program:
        compiled = self._get(variant)
        if compiled.needs:
            raise RelaxkitError(f"the model cannot be compiled before its inputs are known: {compiled.needs}")
        return compiled.program([self._base.loaded] if self._base.loaded else [])

    def _checked(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        check_names(inputs, [spec.name for spec in self._required], [spec.name for spec in self._optional])
        arrays: dict[str, Any] = {}
        bound: dict[str, tuple[int, str]] = {}
        for spec in (*self._required, *self._optional):
            if spec.name in inputs:
                arrays[spec.name] = to_array(spec, inputs[spec.name], numpy_dtype(spec.dtype or ""))
                check_shape(spec, arrays[spec.name].shape, bound)
        return arrays

    def run(self, inputs: Mapping[str, Any], every_shape: bool = False) -> list[np.ndarray]:
        """Run a program in which the values and shapes that the importer asks for are constants."""
        arrays = self._checked(inputs)
        fed = tuple(spec.name for spec in self._optional if spec.name in arrays)
        needs = self._base.needs or Needs([], [], "")
        by_value, by_shape = set(needs.values), set(arrays if every_shape else needs.shapes)
        while True:
            values = {name: _on_host(arrays[name]) for name in sorted(by_value)}
            shapes = {name: tuple(arrays[name].shape) for name in sorted(by_shape - by_value)}
            contents = tuple(
                (name, value.shape, recipes.digest(value.tobytes())) for name, value in values.items()
            )
            imports = {"values": values, "shapes": shapes, "overridden": fed}
            compiled = self._get(Variant((contents, tuple(shapes.items()), fed), imports))
            if not compiled.needs:
                break
            if by_value.issuperset(compiled.needs.values) and by_shape.issuperset(compiled.needs.shapes):
                raise RelaxkitError(
                    f"the model cannot be compiled even for these inputs: {compiled.needs.reason}"
                )
            by_value.update(compiled.needs.values)
            by_shape.update(compiled.needs.shapes)
        try:
            return compiled.program().run(
                {name: array for name, array in arrays.items() if name not in values}
            )
        except RelaxkitError as error:
            if every_shape or not self.might_broadcast(error, arrays):
                raise
        return self.run(arrays, every_shape=True)

    def might_broadcast(self, error: RelaxkitError, inputs: Mapping[str, Any]) -> bool:
        """Whether two sizes that the code takes as equal differ, and ONNX may allow it because one is 1."""
        hint = self._base.archive.manifest.interface.broadcast_hint
        return bool(hint and hint in str(error) and any(1 in a.shape for a in self._checked(inputs).values()))


def _on_host(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else tensors.to_numpy(array)
