"""The table of converters.

A converter's signature says what it handles. Positional parameters are the node's inputs, and keyword-only
parameters its attributes; a node with any other is refused, and so is an input whose parameter has the type
`None`. An attribute that ONNX's later opsets turned into an input arrives in the positional parameter of its
name, as a constant. Two keywords are special, if they have no default: `opset`, and `wanted`, which tells for
each output whether anything reads it.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx

from relaxkit.frontend.onnx.errors import Unsupported
from relaxkit.frontend.onnx.values import Value, constant

MICROSOFT = "com.microsoft"
# A hint about reusing memory, in opset 1.
_WITHOUT_EFFECT = {"consumed_inputs": ...}

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Subgraph:
    """The value of a graph attribute. `run(inputs)` emits its nodes and returns its outputs."""

    proto: onnx.GraphProto
    run: Callable[[Sequence[Value]], list[Any]]


class Converter:
    def __init__(
        self,
        function: Callable[..., Any],
        standard: bool,
        passed_on: Iterable[str] = (),
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        parameters = inspect.signature(function).parameters.values()
        self.function = function
        self.standard = standard
        self.defaults = {**(_WITHOUT_EFFECT if standard else {}), **(defaults or {})}
        self.inputs = [p for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        # Only a schema tells a former attribute from an unknown one that happens to have a parameter's name.
        self.former_attributes = {p.name for p in self.inputs if standard}
        self.variadic = any(p.kind == p.VAR_POSITIONAL for p in parameters)
        self.special = {p.name for p in parameters if p.name in ("opset", "wanted") and p.default is p.empty}
        self.keywords = {p.name for p in parameters if p.kind == p.KEYWORD_ONLY} - self.special
        self.keywords |= set(passed_on)
        self.attributes = {*self.keywords, *self.former_attributes, *self.defaults}

    def _handles(self, name: str, value: Any) -> bool:
        return name in self.attributes and self.defaults.get(name, ...) in (..., value)

    def unhandled(self, node: onnx.NodeProto) -> Iterator[str]:
        for attribute in node.attribute:
            # What a function's caller gives is not known yet.
            value = self.defaults.get(attribute.name)
            if attribute.name in self.defaults and not attribute.ref_attr_name:
                value = attribute.s.decode(errors="replace") or attribute.i
            if not self._handles(attribute.name, value):
                yield f"the attribute {attribute.name}"
        for index, name in enumerate(node.input):
            if name and index >= len(self.inputs) and not self.variadic:
                yield f"input {index}"
            elif name and index < len(self.inputs) and self.inputs[index].annotation is None:
                yield f"the input {self.inputs[index].name}"

    def lacking(self, node: onnx.NodeProto) -> Iterator[str]:
        """The inputs that are needed and not given, for an operator without a schema."""
        for parameter, name in zip(self.inputs, [*node.input, *[""] * len(self.inputs)], strict=False):
            if not name and parameter.annotation is Value:
                yield parameter.name

    def __call__(
        self, inputs: list[Any], attributes: Mapping[str, Any], opset: int, wanted: list[bool]
    ) -> list[Any]:
        if unknown := [name for name, value in attributes.items() if not self._handles(name, value)]:
            raise Unsupported(f"the attribute {min(unknown)} is not supported")
        options = {name: {"opset": opset, "wanted": wanted}[name] for name in self.special}
        for name, value in attributes.items():
            if name in self.former_attributes:
                array = np.asarray(value, "int64" if value == [] else None)
                options[name] = constant(array, "float32" if array.dtype.kind == "f" else None)
            elif name not in self.defaults:
                options[name] = value
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        results = self.function(*inputs, **options)
        return list(results) if isinstance(results, list) else [results]


CONVERTERS: dict[tuple[str, str], Converter] = {}


def converter(
    *op_types: str,
    domain: str = "",
    standard: bool = True,
    like: Callable[..., Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> Callable[[Function], Function]:
    """Register a converter. It returns a Value, or a list of them in which None is an unsupported output.

    `standard` is False for operators that ONNX Runtime puts in ONNX's own domain. A converter that
    passes its `**attributes` on to another function names that function in `like`. The attributes in
    `defaults` are accepted at these values only, or at any where that is `...`, and are not passed.
    """

    def register(function: Function) -> Function:
        # A converter may itself pass attributes on.
        inner = like and (
            next((c for c in CONVERTERS.values() if c.function is like), None) or Converter(like, standard)
        )
        made = Converter(function, standard and not domain, inner.keywords if inner else (), defaults)
        CONVERTERS.update({(domain, op_type): made for op_type in op_types})
        return function

    return register


def choice(name: str, value: Any, options: Sequence[Any]) -> None:
    """Refuse a value of an attribute that the converter does not know."""
    if value not in options:
        raise Unsupported(f"{name}={value!r} is not supported, only {', '.join(map(repr, options))}")
