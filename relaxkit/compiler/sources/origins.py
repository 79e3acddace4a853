"""A model's graph, held apart from its weights so that they are stored once."""

import contextlib
import hashlib
import os
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from relaxkit.base import interrupts
from relaxkit.base.errors import NotAModel, RelaxkitError
from relaxkit.base.tensors import aligned_bytes
from relaxkit.base.tvm_import import import_tvm
from relaxkit.base.workers import side_by_side
from relaxkit.compiler.sources import onnx_file
from relaxkit.storage import recipes
from relaxkit.storage.archive import Archive, is_archive

_PART_BYTES = 1 << 20
_COARSEST_TICK_SECONDS = 3


@dataclass
class Source:
    """`graph` is an ONNX model or a Relax module's JSON, naming its large `tensors` by digest."""

    kind: str
    graph: bytes
    tensors: Mapping[str, Any]
    # The digest of each file that was read for it, by path from the model's folder.
    files: dict[str, str] = field(default_factory=dict)
    # The IRModule, where it is already at hand.
    whole: Any = None

    @classmethod
    def stored_in(cls, archive: Archive) -> "Source":
        if (stored := archive.manifest.source) is None:
            raise archive.damaged("it holds no source")
        tensors = {name: _aligned(archive, recipes.section(name)) for name in stored.tensors}
        return cls(stored.kind, archive.read("graph"), tensors)


def _aligned(archive: Archive, section: str) -> Any:
    archive.read_into(section, data := aligned_bytes(archive.size_of(section)))
    return data


def file_digest(path: Path) -> str:
    """Of the digests of its parts, so that several cores can work on it."""

    def part(start: int) -> bytes:
        with path.open("rb") as file:
            file.seek(start)
            return hashlib.sha256(file.read(_PART_BYTES)).digest()

    try:
        starts = range(0, path.stat().st_size, _PART_BYTES)
        if not path.is_file():
            raise NotAModel(f"cannot read {path}: it is not a file")
        return recipes.digest(b"".join(side_by_side(part, starts)))
    except (OSError, ValueError) as error:
        raise RelaxkitError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def _stamp(path: Path) -> tuple[int, ...] | None:
    """What any later write to the file changes. None if its clock may not have ticked yet."""
    with contextlib.suppress(OSError, ValueError):
        status = path.stat()
        if time.time() - status.st_ctime > _COARSEST_TICK_SECONDS:
            return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


@dataclass(frozen=True)
class Origin:
    """Where a source comes from. A file's `identity` is known without parsing it or importing onnx."""

    identity: str
    read: Callable[[], Source]
    path: Path | None = None
    stamp: tuple[int, ...] | None = None

    @classmethod
    def of(cls, given: Any) -> "Origin":
        """The origin of what was passed to `compile`."""
        if isinstance(given, str | os.PathLike):
            path = Path(given)
            if is_archive(path):
                raise RelaxkitError(
                    f"{path} is not a source to compile: read a saved model with relaxkit.load"
                )
            stamp = _stamp(path)
            return cls(file_digest(path), lambda: _take_apart(path), path, stamp)
        source = _take_apart(given)
        return cls(recipes.digest(source.graph), lambda: source)

    @classmethod
    def stored_in(cls, archive: Archive) -> "Origin":
        return cls(recipes.digest(archive.read("graph")), lambda: Source.stored_in(archive))

    def start_reading(self, workers: Executor) -> Callable[[], Source]:
        """`read`, of which the part that needs no compiler begins now."""
        if (path := self.path) is None or path.suffix == ".pt2":
            return self.read
        skimmed = workers.submit(onnx_file.skim, path)
        return lambda: _take_apart(path, skimmed.result())

    def is_unchanged(self) -> bool:
        """False if the file was rewritten since its identity was taken."""
        if self.path and self.stamp and self.stamp == _stamp(self.path):
            return True
        return not self.path or self.still_has({self.path.name: self.identity})

    def still_has(self, files: Mapping[str, str]) -> bool:
        """Whether the weight files beside the model are those that an entry was compiled from."""
        try:
            return not self.path or all(file_digest(self.path.parent / n) == d for n, d in files.items())
        except RelaxkitError:
            return False


def chosen(source: Any, entry: str | None, params: Any = None) -> Any:
    """A source with `compile`'s `entry` and `params` applied."""
    if entry is None and params is None:
        return source
    if not _is_a(source, "tvm", "IRModule"):
        raise RelaxkitError(f"entry and params are for an IRModule, not for {type(source).__name__}")
    from relaxkit.compiler.sources import relax_source

    return relax_source.with_entry(source, entry, params)


def _is_a(value: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


@interrupts.kept()
def _take_apart(given: Any, skimmed: onnx_file.Skimmed | None = None) -> Source:
    if isinstance(given, Source):
        return given
    import_tvm()
    if _is_a(given, "torch.export", "ExportedProgram") or (
        isinstance(given, Path) and given.suffix == ".pt2"
    ):
        try:
            from relaxkit.compiler.sources import torch_source
        except ImportError as error:
            raise RelaxkitError(f"a .pt2 file needs PyTorch: pip install torch ({error})") from error
        return torch_source.take_apart(torch_source.load(given) if isinstance(given, Path) else given)
    if isinstance(given, Path | bytes) or _is_a(given, "onnx", "ModelProto"):
        with interrupts.postponed():
            from relaxkit.compiler.sources import onnx_source

        return onnx_source.take_apart(given, skimmed)
    from relaxkit.compiler.sources import relax_source

    if _is_a(given, "tvm", "IRModule"):
        return relax_source.take_apart(given)
    raise RelaxkitError(
        "expected the path of an ONNX file or .pt2 file, a ModelProto, an IRModule or a torch.export "
        f"program, got {type(given).__name__}"
    )
