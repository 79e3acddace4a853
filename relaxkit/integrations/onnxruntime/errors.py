"""A session's errors are RelaxkitErrors that the clauses written for ONNX Runtime's catch too."""

import builtins
import functools
import sys
from collections.abc import Sequence
from typing import Any

from relaxkit.base.errors import BadArgument, MissingInput, NotAModel, NotAnArray, RelaxkitError

_HOME = "onnxruntime.capi.onnxruntime_pybind11_state"
# ONNX Runtime's class for a refused model or a failed kernel depends on the operator. Ours are all of these.
WHILE_OPENING = ("Fail", "InvalidArgument", "InvalidGraph", "NotImplemented", "RuntimeException")
WHILE_RUNNING = ("Fail", "InvalidArgument", "RuntimeException")
_BY_KIND = {
    FileNotFoundError: "NoSuchFile",
    NotAModel: "InvalidProtobuf",
    MissingInput: "ValueError",
    BadArgument: "InvalidArgument",
    NotAnArray: "RuntimeError",
}


def make(message: str, *names: str) -> RelaxkitError:
    """An error that is also of these classes: Python's, and ONNX Runtime's if the program has imported it."""
    known = vars(builtins) | getattr(sys.modules.get(_HOME), "__dict__", {})
    return _derived(tuple(known[name] for name in names if isinstance(known.get(name), type)))(message)


@functools.cache
def _derived(classes: tuple[type, ...]) -> type[RelaxkitError]:
    def reduce(error: RelaxkitError) -> tuple[Any, ...]:
        return _unpickle, (classes, error.args)

    members = {"__module__": __name__, "__reduce__": reduce}
    return type(classes[0].__name__, (RelaxkitError, *classes), members) if classes else RelaxkitError


def _unpickle(classes: tuple[type, ...], arguments: tuple[Any, ...]) -> RelaxkitError:
    return _derived(classes)(*arguments)


def translated(error: RelaxkitError, otherwise: Sequence[str]) -> RelaxkitError:
    """`error` in the class that ONNX Runtime raises for its kind or its cause."""
    names = [name for kind, name in _BY_KIND.items() if kind in (type(error), type(error.__cause__))]
    if type(error.__cause__).__module__ == _HOME:
        names = [type(error.__cause__).__name__]
    return make(str(error), *names or otherwise).with_traceback(error.__traceback__)
