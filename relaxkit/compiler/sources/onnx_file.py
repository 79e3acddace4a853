"""Reads an ONNX file's large initializers straight into memory that kernels can use.

Protobuf would copy each of them three times and hold the GIL meanwhile. This needs neither it nor TVM,
so it can run while those are imported.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from relaxkit.base import tensors
from relaxkit.storage.recipes import WEIGHT_BYTES, digest

# The key of an `external_data` entry whose value is a tensor's digest.
NAMED = "relaxkit.tensor"

# Field numbers of onnx.proto, and protobuf's wire types.
_GRAPH, _INITIALIZER, _RAW_DATA, _EXTERNAL_DATA, _KEY, _VALUE = 7, 5, 9, 13, 1, 2
_DESCRIPTIVE = (1, 2, 8, 12, 16)  # dims, data_type, name, doc_string, metadata_props
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


@dataclass(frozen=True)
class Skimmed:
    """A model's bytes without the data of `tensors`, which it names by their digests."""

    model: bytes
    tensors: dict[str, np.ndarray]


@dataclass(frozen=True)
class _Field:
    """Offsets in the file: of the tag, of the content if it has a size, and of the next field."""

    number: int
    start: int
    content: int | None
    end: int


def skim(path: Path, with_data: bool = True) -> Skimmed | None:
    """None for a file that is not well formed: protobuf then says what is wrong."""
    try:
        with path.open("rb") as file:
            reader = _Reader(file, with_data)
            return Skimmed(reader.message(0, path.stat().st_size, [_GRAPH, _INITIALIZER]), reader.tensors)
    except (OSError, ValueError, LookupError):
        return None


class _Reader:
    def __init__(self, file: IO[bytes], with_data: bool) -> None:
        self._file, self._with_data = file, with_data
        self.tensors: dict[str, np.ndarray] = {}

    def message(self, start: int, end: int, way: list[int]) -> bytes:
        """A message, in which the fields of these numbers lead to tensors."""
        if not way:
            return self._tensor(start, end)
        pieces = []
        for field in self._fields(start, end):
            if field.number == way[0] and field.content and field.end - field.content >= WEIGHT_BYTES:
                pieces.append(self._bytes(start, field.start))
                pieces.append(_sized(field.number, self.message(field.content, field.end, way[1:])))
                start = field.end
        return b"".join([*pieces, self._bytes(start, end)])

    def _tensor(self, start: int, end: int) -> bytes:
        others = (field for field in self._fields(start, end) if field.number not in _DESCRIPTIVE)
        raw = next(others, None)
        plain = raw and raw.number == _RAW_DATA and not next(others, None)
        if not (plain and raw and raw.content and raw.end - raw.content >= WEIGHT_BYTES):
            return self._bytes(start, end)
        description = self._bytes(start, raw.start) + self._bytes(raw.end, end)
        if not self._with_data:
            return description
        data = tensors.aligned_bytes(raw.end - raw.content)
        self._file.seek(raw.content)
        if self._file.readinto(data) != len(data):  # type: ignore[attr-defined]
            raise ValueError("the file is cut short")
        self.tensors[name := digest(data)] = data
        entry = _sized(_KEY, NAMED.encode()) + _sized(_VALUE, name.encode())
        return description + _sized(_EXTERNAL_DATA, entry)

    def _fields(self, start: int, end: int) -> Iterator[_Field]:
        while start < end:
            self._file.seek(start)
            number, kind = divmod(self._varint(), 8)
            value = self._varint() if kind in (_VARINT, _SIZED) else _FIXED_BYTES[kind]
            here = self._file.tell()
            if (after := here if kind == _VARINT else here + value) > end:
                raise ValueError("a field is longer than its message")
            yield _Field(number, start, here if kind == _SIZED else None, after)
            start = after

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            value |= ((byte := self._file.read(1)[0]) & 127) << shift
            if byte < 128:
                return value
        raise ValueError("a number has no end")

    def _bytes(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(end - start)


def _sized(number: int, content: bytes) -> bytes:
    size, header = len(content), [number * 8 + _SIZED]
    while size >= 128:
        size, low = divmod(size, 128)
        header.append(low + 128)
    return bytes([*header, size]) + content
