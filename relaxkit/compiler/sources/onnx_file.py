"""Finds where an ONNX file's large tensors lie, without reading them. Protobuf would read it all."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from relaxkit.storage.recipes import WEIGHT_BYTES

# The key of an `external_data` entry whose value is the offset and size of the data in the model's own file.
PLACE = "relaxkit.place"

# For each message on the way to a tensor, the fields of onnx.proto that lead on.
_WAYS = {
    "model": {7: "graph"},
    "graph": {5: "tensor", 1: "node"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
# More field numbers, and protobuf's wire types.
_RAW_DATA, _EXTERNAL_DATA, _KEY, _VALUE = 9, 13, 1, 2
_DESCRIPTIVE = (1, 2, 8, 12, 16)  # dims, data_type, name, doc_string, metadata_props
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


@dataclass(frozen=True)
class _Field:
    """Offsets in the file: of the tag, of the content if it has a size, and of the next field."""

    number: int
    start: int
    content: int | None
    end: int


def skim(path: Path) -> bytes | None:
    """The model with a `PLACE` for each large tensor's data. None if it is malformed: protobuf says how."""
    try:
        with path.open("rb") as file:
            return _Reader(file).message(0, path.stat().st_size, "model")
    except (OSError, ValueError, LookupError, RecursionError):
        return None


class _Reader:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def message(self, start: int, end: int, kind: str) -> bytes:
        if kind == "tensor":
            return self._tensor(start, end)
        pieces = []
        for field in self._fields(start, end):
            if field.number in _WAYS[kind] and field.content and field.end - field.content >= WEIGHT_BYTES:
                pieces.append(self._bytes(start, field.start))
                inner = self.message(field.content, field.end, _WAYS[kind][field.number])
                pieces.append(_sized(field.number, inner))
                start = field.end
        return b"".join([*pieces, self._bytes(start, end)])

    def _tensor(self, start: int, end: int) -> bytes:
        others = (field for field in self._fields(start, end) if field.number not in _DESCRIPTIVE)
        raw = next(others, None)
        plain = raw and raw.number == _RAW_DATA and not next(others, None)
        if not (plain and raw and raw.content and raw.end - raw.content >= WEIGHT_BYTES):
            return self._bytes(start, end)
        entry = _sized(_KEY, PLACE.encode()) + _sized(_VALUE, b"%d %d" % (raw.content, raw.end - raw.content))
        return self._bytes(start, raw.start) + self._bytes(raw.end, end) + _sized(_EXTERNAL_DATA, entry)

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
