"""Tells whether the weights that were packed into a program are still those that a call brings."""

import operator
import zlib
from collections.abc import Sequence

import numpy as np
import torch

_version = operator.attrgetter("_version")


def can_watch(tensor: torch.Tensor) -> bool:
    """Whether a change to it would be seen."""
    if not tensor.is_inference():
        return True
    try:
        _mark(tensor)
    except RuntimeError:  # Its memory is not PyTorch's own.
        return False
    return True


def _mark(tensor: torch.Tensor) -> None:
    """An inference tensor counts no versions. Mark it copy-on-write: whatever may write clears the mark.

    The clone is dropped at once, so nothing is ever copied.
    """
    torch._lazy_clone(tensor)


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(np.from_dlpack(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)).data)


class Snapshot:
    """The state of some tensors. It holds them, so that no others can take their place in memory."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        self._counted = [tensor for tensor in tensors if not tensor.is_inference()]
        self._storages = [tensor.untyped_storage() for tensor in self._counted]
        self._state = self._read()
        self._marked = [(tensor, _checksum(tensor)) for tensor in tensors if tensor.is_inference()]
        for tensor, _ in self._marked:
            _mark(tensor)

    def _read(self) -> tuple[list[int], list[int]]:
        return list(map(_version, self._counted)), list(map(torch.Tensor.data_ptr, self._counted))

    def is_of(self, tensors: Sequence[torch.Tensor]) -> bool:
        return all(map(operator.is_, tensors, self._tensors))

    def is_current(self) -> bool:
        for tensor, checksum in self._marked:
            if not torch._C._is_cow_tensor(tensor):  # Some operators that only read clear the mark too.
                if _checksum(tensor) != checksum or not can_watch(tensor):
                    return False
        return self._read() == self._state
