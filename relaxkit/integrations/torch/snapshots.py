"""Tells which weights no longer have the values that were packed, whoever wrote to them.

PyTorch's own signs will not do. Fused optimizers, `.data` and inference tensors count no versions. Its
copy-on-write mark misses older views and pointers, and cannot be put on a mapped checkpoint. So bytes are
compared, except on pages that the kernel knows to be untouched.
"""

import ctypes
import hashlib
import mmap
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from relaxkit.integrations.torch.pages import Pages, Survey
from relaxkit.runtime.native import ForkSafeLock

_LEAST_WATCHED = 16 << 10  # Comparing this many bytes costs about as much as asking the kernel.
_GPU_BATCH = 256 << 20
_lock = ForkSafeLock()


class _OnCpu:
    """One weight, read by its address. Dynamo guards its type, shape and strides."""

    def __init__(self, place: int, weight: torch.Tensor, survey: Survey) -> None:
        self.places, self._storage = [place], weakref.ref(weight.untyped_storage())
        self._start = start = weight.const_data_ptr()
        count = 1 + sum((size - 1) * step for size, step in zip(weight.shape, weight.stride(), strict=True))
        end = start + count * weight.itemsize
        memory = memoryview((ctypes.c_char * (end - start)).from_address(start))
        # The first and last pages hold other data too.
        first, last = -start % mmap.PAGESIZE, len(memory) - end % mmap.PAGESIZE
        self._pages = Pages(start + first, start + last) if last - first >= _LEAST_WATCHED else None
        if not self._watch(weight, survey):
            self._pages, first, last = None, len(memory), len(memory)
        self._head, self._body, self._tail = memory[:first], memory[first:last], memory[last:]
        self._head_copy, self._tail_copy = bytearray(self._head), bytearray(self._tail)
        self._digest, self._is_verified = hashlib.sha256(self._body).digest(), True

    def _watch(self, weight: torch.Tensor, survey: Survey) -> bool:
        """A GPU writes pinned memory without the page table."""
        return self._pages is not None and not weight.is_pinned() and self._pages.watch(survey)

    def is_current(self, arguments: Sequence[Any], survey: Survey) -> bool:
        weight, storage = arguments[self.places[0]], self._storage()  # Held, so that no thread frees it.
        if storage is None or weight.const_data_ptr() != self._start:
            return False
        if self._pages and not (self._is_verified and self._pages.is_untouched(survey)):
            self._is_verified = False  # The same values may have been written, or this is a forked child.
            if not self._watch(weight, survey) or hashlib.sha256(self._body).digest() != self._digest:
                return False
            self._is_verified = True
        return self._head_copy == self._head and self._tail_copy == self._tail


class _OnGpu:
    """Many weights at once, since each comparison waits for the GPU."""

    def __init__(self, places: list[int], arguments: Any) -> None:
        self.places = places
        self._copy = self._bytes(arguments)

    def _bytes(self, arguments: Any) -> torch.Tensor:
        return torch.cat([arguments[p].detach().contiguous().view(-1).view(torch.uint8) for p in self.places])

    def is_current(self, arguments: Sequence[Any], survey: Survey) -> bool:
        return torch.equal(self._bytes(arguments), self._copy)


class Snapshot:
    """Weights, by their places among a call's arguments. It keeps none alive, and says when one is freed."""

    def __init__(self, weights: Mapping[int, torch.Tensor], when_freed: Callable[[Any], Any] | None) -> None:
        self._storages = {place: weakref.ref(x.untyped_storage(), when_freed) for place, x in weights.items()}
        self._parts: list[_OnCpu | _OnGpu] = []
        batches, total, survey = defaultdict(list), 0, Survey()
        with _lock:
            for place, weight in weights.items():
                if weight.is_cpu:
                    self._parts.append(_OnCpu(place, weight, survey))
                else:
                    batches[weight.device, (total := total + weight.nbytes) // _GPU_BATCH].append(place)
        self._parts += [_OnGpu(places, weights) for places in batches.values()]

    def is_of(self, arguments: Sequence[Any]) -> bool:
        """Whether the call brings the same module, which may have had some of its weights replaced."""
        same = sum(ref() is arguments[place].untyped_storage() for place, ref in self._storages.items())
        return 2 * same >= len(self._storages)

    def is_current(self, arguments: Sequence[Any]) -> bool:
        with _lock:
            survey = Survey()
            return all(part.is_current(arguments, survey) for part in self._parts)

    def unchanged(self, arguments: Sequence[Any]) -> list[int]:
        with _lock:
            survey = Survey()
            return [p for part in self._parts if part.is_current(arguments, survey) for p in part.places]
