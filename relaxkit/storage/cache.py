"""Compiled models on disk, found again by a key. Nothing that goes wrong here stops a compilation."""

import contextlib
import functools
import importlib.metadata
import io
import json
import os
import re
import stat
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any

import relaxkit
from relaxkit.base import cpu
from relaxkit.base.errors import RelaxkitError
from relaxkit.base.workers import Workers
from relaxkit.storage import archive as rkx
from relaxkit.storage.archive import Archive
from relaxkit.storage.recipes import digest

_DEFAULT_MEGABYTES = 8192
_ABANDONED_AFTER_SECONDS = 3600  # A partial file this old belongs to a process that was killed.
_SUFFIX = ".entry"
# The folder may hold the user's files too.
_OWN_NAME = re.compile(r"[0-9a-f]{32}\.entry|\.[0-9a-f]{16}\.partial")
_SMALL_BYTES = 16 << 20  # Room for less is made after it is written.
# The folder, inside the cache's, of the many small entries that models share.
KERNELS = "kernels"


def _code_digest() -> str:
    """Changes with relaxkit's own source, also between two releases."""
    root = Path(relaxkit.__file__).parent
    files = sorted(
        Path(folder, name)
        for folder, _, names in os.walk(root, followlinks=True)
        for name in names
        if name.endswith((".py", ".c"))
    )
    return digest(b"\0".join(file.read_bytes() for file in files))


# What must be the same for compiled code, and the recipes of its weights, to be used again.
VERSIONS = {
    "relaxkit": relaxkit.__version__,
    "relaxkit_code": _code_digest(),
    "tvm": importlib.metadata.version("apache-tvm"),
    "tvm_ffi": importlib.metadata.version("apache-tvm-ffi"),
    "system": sys.platform,
}


def size_limit() -> int:
    """The most bytes that the cache may hold; 0 switches it off."""
    text = os.environ.get("RELAXKIT_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    try:
        return max(0, int(float(text) * 2**20))
    except (ValueError, OverflowError):
        raise RelaxkitError(f"RELAXKIT_CACHE_MB must be a number of megabytes, got {text!r}") from None


def folder() -> Path:
    if chosen := os.environ.get("RELAXKIT_CACHE_DIR"):
        return Path(chosen)
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(default), "relaxkit")


def key_for(*parts: Any) -> str:
    libraries = [importlib.metadata.version(name) for name in ("numpy", "onnx")]
    return digest(json.dumps([VERSIONS, libraries, cpu.identity(), parts]).encode())


def _new_partial(path: Path, cleanup: contextlib.ExitStack) -> IO[bytes]:
    """The file that becomes the entry at `path`. It holds the user's weights, so only they can read it."""
    folder().mkdir(0o700, parents=True, exist_ok=True)
    path.parent.mkdir(0o700, exist_ok=True)
    cleanup.callback((partial := rkx.partial_beside(path)).unlink, missing_ok=True)
    return cleanup.enter_context(open(partial, "x+b", opener=functools.partial(os.open, mode=0o600)))


def _make_private(path: Path) -> None:
    """A file from an earlier release, or from a copy of the folder, has the mode that the umask gave it."""
    if stat.S_ISREG(mode := path.lstat().st_mode) and mode & 0o077:
        path.chmod(0o600)


def find(key: str, within: str = "") -> Archive | None:
    path = folder() / within / (key + _SUFFIX)
    try:
        # An entry is native code, so another user's is not run.
        if hasattr(os, "geteuid") and path.stat().st_uid not in (0, os.geteuid()):
            return None
        entry = Archive.open(path)
    except (OSError, RelaxkitError):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
        _make_private(path)
    entry.disposable = True
    return entry


def make_room(needed: int) -> None:
    """Delete the entries used longest ago, and what killed processes left. The rest become private."""
    files = []
    for path in (*folder().iterdir(), *(folder() / KERNELS).glob("*")):
        if _OWN_NAME.fullmatch(path.name):
            with contextlib.suppress(OSError):
                files.append((path.stat(), path))
                _make_private(path)
    excess = needed + sum(status.st_size for status, _ in files) - size_limit()
    for status, path in sorted(files, key=lambda file: file[0].st_mtime):
        abandoned = path.suffix != _SUFFIX and time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS
        if excess > 0 or abandoned:
            excess -= status.st_size
            path.unlink(missing_ok=True)


class Draft(contextlib.ExitStack):
    """An archive that another thread writes while its last sections are still being made.

    It goes into the cache; without a key, or if that fails, it is spilled.
    """

    def __init__(self, key: str | None) -> None:
        super().__init__()
        self._path = folder() / (key + _SUFFIX) if key else None
        self._partial: Path | None = None
        self._writer: rkx.Writer | None = None
        self._sections: dict[str, Any] = {}
        self._size, self._lock = 0, threading.Lock()
        self._room = _SMALL_BYTES
        self._steps: list[Future[None]] = []
        self._thread = Workers(1, "relaxkit-store")

    def __exit__(self, *error: Any) -> None:
        self._thread.shutdown(cancel_futures=True)
        with contextlib.suppress(OSError):
            super().__exit__(*error)

    def add(self, sections: Mapping[str, Any]) -> None:
        """From any thread. A name that is already there is skipped."""
        with self._lock:
            new = {name: data for name, data in sections.items() if name not in self._sections}
            self._sections |= new
            self._size += sum(map(len, new.values()))
            self._steps.append(self._thread.submit(self._write, new, self._size))

    def _write(self, sections: Mapping[str, Any], total: int) -> None:
        if self._writer is None:
            if self._path and total <= size_limit():
                self._file = _new_partial(self._path, self)
                self._partial = Path(self._file.name)
            else:
                self._file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._writer = rkx.Writer(self._file)
        if self._partial and total > size_limit():  # It goes on without a name.
            self._partial.unlink()
            self._partial = None
        if self._partial and total > self._room:
            make_room(size := sum(map(len, sections.values())))
            self._room = total + max(size, _SMALL_BYTES)
        self._writer.add(sections.items())

    def finish(self, manifest: dict[str, Any], sections: Mapping[str, Any], keep: bool = True) -> Archive:
        self.add(sections)
        with contextlib.suppress(OSError):
            for step in self._steps:
                step.result()
            assert self._writer is not None
            self._writer.finish(manifest)
            # If relaxkit was edited while this process ran, the result belongs to neither version.
            if not (keep and self._partial and self._path and _code_digest() == VERSIONS["relaxkit_code"]):
                return Archive(self._file, "the compiled model")
            entry = Archive(self._file, str(self._path))
            self._partial.replace(self._path)
            make_room(0)
            return entry
        return spill(lambda file: rkx.write(file, manifest, self._sections.items()), "the compiled model")


def store(key: str | None, manifest: dict[str, Any], sections: Mapping[str, Any]) -> Archive:
    with Draft(key) as draft:
        return draft.finish(manifest, sections)


def keep_small(key: str, sections: Mapping[str, Any]) -> None:
    """Write an entry into KERNELS. Whoever writes these makes room afterwards, once for all of them."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        file = _new_partial(path := folder() / KERNELS / (key + _SUFFIX), cleanup)
        rkx.write(file, {}, sections.items())
        os.replace(file.name, path)


def spill(write: Callable[[IO[bytes]], object], name: str) -> Archive:
    """The archive that `write` writes, kept in a nameless file or, failing that, in memory."""
    with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
        write(file)
        file.flush()
        return Archive(file, name)
    memory = io.BytesIO()
    write(memory)
    return Archive(memory, name)
