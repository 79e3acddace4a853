"""The .rkx container: a header, named sections and a JSON manifest, with every byte under a checksum."""

import contextlib
import functools
import io
import json
import mmap
import os
import secrets
import stat
import struct
import weakref
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from relaxkit.base import tensors
from relaxkit.base.errors import RelaxkitError, file_errors
from relaxkit.storage.manifest import Manifest

MAGIC = b"\x89RKX\r\n\x1a\n"
FORMAT_VERSION = 1
# Magic, format version, and the manifest's CRC-32, offset and size. The manifest ends the file.
_HEADER = struct.Struct("<8sIIQQ")
_STEP = 1 << 20  # Checksummed while still in the cache.
_KEPT_IN_MEMORY = 1 << 20  # A smaller file does not hold a descriptor.

# What fields of the wrong form raise as they are used.
MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError)

Sections = Iterable[tuple[str, Any]]


class ArchiveWriter:
    """Writes an archive piece by piece. Each section is a name and a flat buffer of bytes.

    If it is `for_mapping`, sections of padding align the others, and the file is written in whole huge pages,
    which Linux can then map as such.
    """

    def __init__(self, file: IO[bytes], for_mapping: bool = False) -> None:
        self._file, self._alignment = file, tensors.ALIGNMENT if for_mapping else 1
        self._index: dict[str, list[int]] = {}
        self._page, self._size = bytearray(_HEADER.size), _HEADER.size

    def add(self, sections: Sections) -> None:
        for name, data in sections:
            if padding := -self._size % self._alignment:
                self._append(f"padding/{len(self._index)}", bytes(padding))
            self._append(name, data)

    def _append(self, name: str, data: Any) -> None:
        self._index[name] = [self._size, len(data), zlib.crc32(data)]
        self._size += len(rest := memoryview(data))
        if len(rest) >= (room := tensors.HUGE_PAGE - len(self._page)):
            self._page += rest[:room]
            self._file.write(self._page)
            whole = len(rest) - (len(rest) - room) % tensors.HUGE_PAGE
            self._file.write(rest[room:whole])
            self._page, rest = bytearray(), rest[whole:]
        self._page += rest

    def finish(self, manifest: dict[str, Any]) -> None:
        text, file = json.dumps(manifest | {"sections": self._index}).encode(), self._file
        file.write(self._page + text)
        file.seek(0)
        file.write(_HEADER.pack(MAGIC, FORMAT_VERSION, zlib.crc32(text), self._size, len(text)))
        file.flush()


def write(file: IO[bytes], manifest: dict[str, Any], sections: Sections) -> None:
    writer = ArchiveWriter(file)
    writer.add(sections)
    writer.finish(manifest)


def partial_beside(path: Path) -> Path:
    """A name for the file while it is being written."""
    return path.with_name(f".{secrets.token_hex(8)}.partial")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path`, with its owner and mode, only if the block completes."""
    path = Path(os.path.realpath(path))
    partial, old = partial_beside(path), path.stat() if path.exists() else None
    try:
        with open(partial, "x+b", opener=functools.partial(os.open, mode=0o600 if old else 0o666)) as file:
            if old:
                _inherit(partial, old)
            yield file
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _inherit(path: Path, old: os.stat_result) -> None:
    for owner in (old.st_uid, -1):  # Only root can give a file away.
        with contextlib.suppress(OSError, AttributeError):
            os.chown(path, owner, old.st_gid)
    same_group = path.stat().st_gid == old.st_gid
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        path.chmod(old.st_mode & (0o777 if same_group else 0o707))


def is_archive(path: Any) -> bool:
    """Whether `path` is named or begins as a saved model."""
    if not isinstance(path, str | os.PathLike):
        return False
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                if file.read(len(MAGIC)) == MAGIC:
                    return True
    return Path(path).suffix == ".rkx"


class Archive:
    """An open archive. It holds its own descriptor, so the file may be replaced or deleted meanwhile."""

    def __init__(self, content: IO[bytes], name: str) -> None:
        self.name = name
        # Set for a cache entry: one found damaged, however late, is deleted and so made again.
        self.disposable = False
        # Only a file that nobody rewrites in place may be mapped.
        self.is_mappable = False
        # The archives that hold those of its weights which it shares with other programs.
        self.lenders: list[Archive] = []
        self._memory: bytes | None = None
        size = content.seek(0, os.SEEK_END)
        if isinstance(content, io.BytesIO):
            self._memory = content.getvalue()
        elif size <= _KEPT_IN_MEMORY or not hasattr(os, "preadv"):
            content.seek(0)
            self._memory = content.read()
        else:
            self._descriptor = os.dup(content.fileno())
            weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._size = size
        self.fields, self._index = self._read_manifest(size)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Archive":
        with file_errors("read", path, ValueError):
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise RelaxkitError(f"cannot read {path}: it is not a file")
            with open(path, "rb") as file:
                return cls(file, os.fspath(path))

    @functools.cached_property
    def manifest(self) -> Manifest:
        """`fields`, for an archive that holds a model."""
        try:
            return Manifest.from_json(self.fields)
        except MALFORMED as error:
            raise self.damaged(f"the manifest is malformed ({error!r})") from error

    def damaged(self, reason: str) -> RelaxkitError:
        if self.disposable:
            reason += "; compile the model again"
            with contextlib.suppress(OSError):
                os.unlink(self.name)
        return RelaxkitError(f"{self.name} is damaged: {reason}")

    def _read_manifest(self, file_size: int) -> tuple[dict[str, Any], dict[str, list[int]]]:
        header = bytearray(min(_HEADER.size, file_size))
        self._fill(memoryview(header), 0)
        if not header.startswith(MAGIC):
            raise RelaxkitError(f"{self.name} is not a relaxkit model: it does not start as a .rkx file does")
        if len(header) < _HEADER.size:
            raise self.damaged("it is cut short")
        _, version, checksum, offset, size = _HEADER.unpack(header)
        if version != FORMAT_VERSION:
            raise RelaxkitError(
                f"{self.name} has format version {version}, and this relaxkit reads {FORMAT_VERSION}: "
                "it is damaged, or needs a newer relaxkit"
            )
        if offset + size != file_size:
            raise self.damaged(f"it has {file_size} bytes and should have {offset + size}")
        text = bytearray(size)
        if self._fill(memoryview(text), offset) != checksum:
            raise self.damaged("the manifest fails its checksum")
        try:
            manifest = json.loads(text)
            index = manifest.pop("sections")
            end = _HEADER.size
            for start, length, _ in index.values():
                if type(start) is not int or type(length) is not int or start != end or length < 0:
                    raise ValueError("the sections do not follow one another")
                end += length
            if end != offset:
                raise ValueError("the sections do not fill the file")
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise self.damaged(f"the manifest is malformed ({error})") from error
        return manifest, index

    def _fill(self, buffer: memoryview, offset: int, checksum: int = 0) -> int:
        """Fill `buffer` from `offset`, and return the running checksum."""
        done = 0
        while done < len(buffer):
            piece = buffer[done : done + _STEP]
            if self._memory is not None:
                data = memoryview(self._memory)[offset + done : offset + done + len(piece)]
                piece[: len(data)], count = data, len(data)
            else:
                with file_errors("read", self.name):
                    count = os.preadv(self._descriptor, [piece], offset + done)
            if not count:
                raise self.damaged("it is cut short")
            checksum = zlib.crc32(piece[:count], checksum)
            done += count
        return checksum

    def __contains__(self, name: str) -> bool:
        return name in self._index

    def __iter__(self) -> Iterator[str]:
        return iter(self._index)

    def _entry(self, name: str) -> list[int]:
        if name not in self._index:
            raise self.damaged(f"it lacks the section {name!r}")
        return self._index[name]

    def size_of(self, name: str) -> int:
        return self._entry(name)[1]

    def read_into(self, name: str, buffer: Any) -> None:
        """Fill a flat buffer of the section's size, and check it."""
        offset, size, checksum = self._entry(name)
        if len(buffer) != size or self._fill(memoryview(buffer), offset) != checksum:
            raise self.damaged(f"the section {name!r} fails its checksum")

    def array(self, name: str) -> np.ndarray:
        """A section, checked, in aligned memory."""
        self.read_into(name, data := tensors.aligned_bytes(self.size_of(name)))
        return data

    def home_of(self, name: str) -> "Archive | None":
        return next((each for each in (self, *self.lenders) if name in each), None)

    def can_map(self, name: str) -> bool:
        return self.is_mappable and self._memory is None and self._entry(name)[0] % tensors.ALIGNMENT == 0

    def mapped(self, name: str) -> np.ndarray:
        """A section, checked, on pages that all processes share."""
        offset, size, checksum = self._entry(name)
        if zlib.crc32((data := self._mapping[offset : offset + size]).data) != checksum:
            raise self.damaged(f"the section {name!r} fails its checksum")
        return data

    @functools.cached_property
    def _mapping(self) -> np.ndarray:
        with file_errors("map", self.name, ValueError):  # A user's kernel may write to a weight.
            mapping = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_COPY)
        with contextlib.suppress(OSError, AttributeError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(mapping, np.uint8)

    def read(self, name: str) -> bytes:
        """A section, checked."""
        buffer = bytearray(self.size_of(name))
        self.read_into(name, buffer)
        return bytes(buffer)

    def copy_to(self, file: IO[bytes]) -> None:
        scratch = memoryview(bytearray(_STEP))
        for done in range(0, self._size, _STEP):
            self._fill(piece := scratch[: self._size - done], done)
            file.write(piece)

    def verify(self, names: Iterable[str] | None = None) -> None:
        """Check these sections, or all."""
        scratch = memoryview(bytearray(_STEP))
        for name in self._index if names is None else names:
            offset, size, expected = self._entry(name)
            checksum = 0
            for done in range(0, size, _STEP):
                checksum = self._fill(scratch[: size - done], offset + done, checksum)
            if checksum != expected:
                raise self.damaged(f"the section {name!r} fails its checksum")
