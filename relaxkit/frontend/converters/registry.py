"""The table of converters.

A converter's signature says what it handles. Positional parameters are the node's inputs, and keyword-only
parameters its attributes; a node with any other is refused. An attribute that later opsets turned into an
input arrives in the positional parameter of its name, as a constant. Two keywords are special: `opset`,
and `wanted`, which tells for each output whether anything reads it.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx

from relaxkit.frontend.builder import Value, constant
from relaxkit.frontend.errors import Unsupported

MICROSOFT = "com.microsoft"
# A hint about reusing memory, in opset 1.
_WITHOUT_EFFECT = ("consumed_inputs",)

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Subgraph:
    """The value of a graph attribute. `run(inputs)` emits its nodes and returns its outputs."""

    proto: onnx.GraphProto
    run: Callable[[Sequence[Value]], list[Any]]


class Converter:
    def __init__(self, function: Callable[..., Any], standard: bool, attributes: Sequence[str] = ()) -> None:
        parameters = inspect.signature(function).parameters.values()
        self.function = function
        self.standard = standard
        self.inputs = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        self.variadic = any(p.kind == p.VAR_POSITIONAL for p in parameters)
        self.keywords = {p.name for p in parameters if p.kind == p.KEYWORD_ONLY}
        self.attributes = {*self.keywords, *self.inputs, *attributes, *_WITHOUT_EFFECT} - {"opset", "wanted"}

    def unhandled(self, node: onnx.NodeProto) -> Iterator[str]:
        yield from (f"the attribute {a.name}" for a in node.attribute if a.name not in self.attributes)
        if not self.variadic:
            yield from (f"input {i}" for i, name in enumerate(node.input) if name and i >= len(self.inputs))

    def __call__(
        self, inputs: list[Any], attributes: Mapping[str, Any], opset: int, wanted: list[bool]
    ) -> list[Any]:
        if unknown := attributes.keys() - self.attributes:
            raise Unsupported(f"the attribute {min(unknown)} is not supported")
        options = {
            name: value for name, value in {"opset": opset, "wanted": wanted}.items() if name in self.keywords
        }
        for name, value in attributes.items():
            if name in self.inputs:
                array = np.asarray(value, "int64" if value == [] else None)
                options[name] = constant(array, "float32" if array.dtype.kind == "f" else None)
            elif name not in _WITHOUT_EFFECT:
                options[name] = value
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        results = self.function(*inputs, **options)
        return list(results) if isinstance(results, list) else [results]


CONVERTERS: dict[tuple[str, str], Converter] = {}


def converter(
    *op_types: str, domain: str = "", standard: bool = True, like: Callable[..., Any] | None = None
) -> Callable[[Function], Function]:
    """Register a converter. It returns a Value, or a list of them in which None is an unsupported output.

    `standard` is False for operators that ONNX Runtime puts in ONNX's own domain. A converter that
    passes its `**attributes` on to another function names that function in `like`.
    """

    def register(function: Function) -> Function:
        for op_type in op_types:
            CONVERTERS[domain, op_type] = Converter(
                function, standard, sorted(Converter(like, standard).keywords) if like else ()
            )
        return function

    return register


def choice(name: str, value: Any, options: Sequence[Any]) -> None:
    """Refuse a value of an attribute that the converter does not know."""
    if value not in options:
        raise Unsupported(f"{name}={value!r} is not supported, only {', '.join(map(repr, options))}")
