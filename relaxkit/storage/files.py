"""A source's tensors stay in the user's files, and are read one at a time when they are needed."""

import contextlib
import hashlib
import os
import stat
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from relaxkit.base.errors import NotAModel, RelaxkitError, file_errors
from relaxkit.base.tensors import aligned_bytes, aligned_copy
from relaxkit.storage.recipes import digest

# How long a file system's clock may stand still, if its times have fractions of a second and if not.
_FINE_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.02, 3.0
_KEPT_IN_MEMORY, _HASHED_AT_ONCE = 1 << 20, 1 << 20


@dataclass(frozen=True)
class Stored:
    """A tensor's bytes. `place` is its file and offset, if it lies in one of the user's."""

    size: int
    read: Callable[[], np.ndarray]
    place: "tuple[SourceFile, int] | None" = None
    in_memory: bool = False

    @staticmethod
    def of(data: np.ndarray) -> "Stored":
        return Stored(len(data), lambda: data, in_memory=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """For another process, which reads a file itself while that is as it was."""
        if self.place and self.place[0].is_reliable and self.place[0].is_unchanged():
            return SourceFile.tensor, (self.place[0], "", self.place[1], self.size)
        return _unpickled, (self.read().tobytes(),)


def _unpickled(data: bytes) -> Stored:
    return Stored.of(aligned_copy(data))


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class SourceFile:
    """A file as it was at one moment. Any later write changes its `stamp`, if that `is_reliable`.

    It is read, not mapped: a mapped file that is cut short would kill the process.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._as_given, self.is_reliable = path.absolute(), path, True
        self._held: int | bytes | None = None
        with file_errors("read", self._as_given, ValueError):
            if not stat.S_ISREG((status := path.stat()).st_mode):
                raise NotAModel(f"cannot read {path}: it is not a file")
        self.stamp, self.size = _stamp(status), status.st_size

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None}

    def settle(self) -> "SourceFile":
        """Before the content is read: see to it that no later write can leave the stamp as it is."""
        changed = self.stamp[-1] / 1e9
        tick = _FINE_TICK_SECONDS if self.stamp[-1] % 10**9 else _COARSE_TICK_SECONDS
        with (
            file_errors("read", self._as_given, ValueError),
            self.path.open("rb") as file,
            contextlib.suppress(OSError),
        ):
            os.fsync(file.fileno())  # A write to a mapped page that is dirty already sets no time.
        time.sleep(min(max(changed + tick - time.time(), 0), _FINE_TICK_SECONDS))
        self.is_reliable = time.time() >= changed + tick
        return self

    def hold(self) -> None:
        """Keep the content, though the file be deleted or replaced."""
        with file_errors("read", self._as_given, ValueError), self.path.open("rb") as file:
            if self.size <= _KEPT_IN_MEMORY:
                self._held = file.read()
            else:
                self._held = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._held).atexit = False

    def is_unchanged(self) -> bool:
        with contextlib.suppress(OSError):
            return _stamp(self.path.stat()) == self.stamp
        return False

    def name_at(self, offset: int, size: int) -> str:
        """`digest` of a part, which is never in memory whole."""
        hasher, buffer = hashlib.sha256(), np.empty(_HASHED_AT_ONCE, np.uint8)
        for done in range(0, size, _HASHED_AT_ONCE):
            self._fill(piece := buffer[: size - done], offset + done)
            hasher.update(piece.data)
        return hasher.hexdigest()[:32]

    def read(self, offset: int, size: int) -> np.ndarray:
        self._fill(data := aligned_bytes(size), offset)
        return data

    def tensor(self, name: str, offset: int, size: int) -> Stored:
        def read() -> np.ndarray:
            is_certain = self._fill(data := aligned_bytes(size), offset)
            if not (is_certain or digest(data) == name):
                raise self._changed()
            return data

        return Stored(size, read, (self, offset))

    def _fill(self, buffer: np.ndarray, offset: int) -> bool:
        """Whether the stamp vouches for what was read."""
        if isinstance(self._held, bytes):
            if len(content := self._held[offset : offset + len(buffer)]) < len(buffer):
                raise self._changed()
            buffer[:] = np.frombuffer(content, np.uint8)
            return False
        with file_errors("read", self._as_given, ValueError), contextlib.ExitStack() as opened:
            descriptor = (
                opened.enter_context(self.path.open("rb")).fileno() if self._held is None else self._held
            )
            while len(buffer):
                if not (count := os.preadv(descriptor, [buffer.data], offset)):
                    raise self._changed()
                buffer, offset = buffer[count:], offset + count
            return self.is_reliable and _stamp(os.fstat(descriptor)) == self.stamp

    def _changed(self) -> RelaxkitError:
        return RelaxkitError(f"{self.path} has changed since the model was read from it: compile it again")
