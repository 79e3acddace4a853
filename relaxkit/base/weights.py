"""Compile-time transforms of weights, recorded so that a saved model need not store them twice.

A transform is a pure NumPy function of arrays and JSON options. This module and the transforms
import nothing of the compiler, so a saved model can replay them when it is loaded.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

Transform = Callable[..., np.ndarray]


@dataclass(frozen=True)
class Derivation:
    """`result` is `transform(*sources, **options)`; the arrays are TVM tensors."""

    transform: Transform
    sources: tuple[Any, ...]
    options: dict[str, Any]
    result: Any


_log: contextvars.ContextVar[list[Derivation] | None] = contextvars.ContextVar("derivations", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[Derivation]]:
    """Collect every derivation made inside the block, in order."""
    log: list[Derivation] = []
    token = _log.set(log)
    try:
        yield log
    finally:
        _log.reset(token)


def derive(transform: Transform, *sources: Any, **options: Any) -> Any:
    """Apply a function of `relaxkit.base.weight_transforms` to Relax constants, giving a Relax constant."""
    import tvm

    tensors = tuple(source.value for source in sources)
    result = tvm.runtime.tensor(transform(*map(view, tensors), **options))
    if (log := _log.get()) is not None:
        log.append(Derivation(transform, tensors, options, result))
    return tvm.relax.const(result)


def view(tensor: Any) -> np.ndarray:
    """A TVM tensor as a NumPy array, without a copy where NumPy has its dtype."""
    try:
        return np.from_dlpack(tensor)
    except (BufferError, RuntimeError, TypeError):
        return tensor.numpy()
