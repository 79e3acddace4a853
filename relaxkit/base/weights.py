"""Compile-time transforms of weights, recorded so that a saved model need not store them twice.

A transform is a pure NumPy function of arrays and JSON options. This module and the transforms
import nothing of the compiler, so a saved model can replay them when it is loaded.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from relaxkit.base import block_transforms, tensors, weight_transforms

_LARGE_BYTES = 1 << 16

Transform = Callable[..., np.ndarray]


@dataclass(frozen=True)
class Derivation:
    """`result` is `transform(*sources, **options)`; the arrays are TVM tensors."""

    transform: Transform
    sources: tuple[Any, ...]
    options: dict[str, Any]
    result: Any


@dataclass
class _Log:
    tell: Callable[[Derivation], object]
    # Each holds its sources, so their addresses are not used again.
    made: dict[Any, Derivation] = field(default_factory=dict)


_log: contextvars.ContextVar[_Log | None] = contextvars.ContextVar("derivations", default=None)


@contextlib.contextmanager
def recording(tell: Callable[[Derivation], object]) -> Iterator[None]:
    """`tell` is given every derivation made inside the block. A repeated one is made only once."""
    token = _log.set(_Log(tell))
    try:
        yield
    finally:
        _log.reset(token)


def derive(transform: Transform, *sources: Any, **options: Any) -> Any:
    """Apply a function of `relaxkit.base.weight_transforms` to Relax constants, giving a Relax constant."""
    import tvm

    values, log = tuple(source.value for source in sources), _log.get()
    places = tuple((tensor.data_ptr(), tuple(tensor.shape), str(tensor.dtype)) for tensor in values)
    own = getattr(transform, "__module__", "") in (weight_transforms.__name__, block_transforms.__name__)
    key = (transform, places, repr(options)) if own else None
    if log and key in log.made:
        return tvm.relax.const(log.made[key].result)
    step = Derivation(transform, values, options, _as_tensor(transform(*map(view, values), **options)))
    if log:
        log.made |= {key: step} if key else {}
        log.tell(step)
    return tvm.relax.const(step.result)


def _as_tensor(array: np.ndarray) -> Any:
    """Large arrays stay where they are, or go to huge pages: TVM's copy would fault on every small one."""
    import tvm

    if not isinstance(array, np.ndarray) or array.nbytes < _LARGE_BYTES or array.dtype.isbuiltin != 1:
        return tvm.runtime.tensor(array)
    if array.ctypes.data % tensors.ALIGNMENT or not (array.flags.c_contiguous and array.flags.writeable):
        array, given = tensors.aligned_array(array.shape, array.dtype), array
        array[...] = given
    return tensors.borrow(array.reshape(-1).reshape(array.shape))  # NumPy's strides of unit axes are free.


def view(tensor: Any) -> np.ndarray:
    """A TVM tensor as a NumPy array, without a copy where NumPy has its dtype."""
    try:
        return np.from_dlpack(tensor)
    except (BufferError, RuntimeError, TypeError):
        return tensor.numpy()
