"""Weights by content: each is stored, or has a recipe that makes it from stored ones."""

import hashlib
import importlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from typing import Any

import numpy as np

from relaxkit.base import tensors
from relaxkit.base.signature import numpy_dtype
from relaxkit.base.weights import Derivation
from relaxkit.storage.archive import Archive

# A smaller constant stays inside the graph or the code.
WEIGHT_BYTES = 4096
WORTH_A_THREAD = 1 << 18


def digest(data: Any) -> str:
    """The name of a flat buffer of bytes."""
    return hashlib.sha256(data).hexdigest()[:32]


def section(name: str) -> str:
    return f"tensor/{name}"


class Ledger:
    """Names the tensors of one build, and works out which of them need not be stored."""

    def __init__(self, named: Mapping[str, np.ndarray] | None = None) -> None:
        self.contents: dict[str, np.ndarray] = {}
        # Each array is held, so that its address is not used again.
        self._named: dict[tuple[int, int], tuple[str | Future[str], np.ndarray]] = {
            (data.ctypes.data, len(data)): (name, data) for name, data in (named or {}).items()
        }

    def expect(self, tensor: Any, workers: Executor) -> None:
        """Have a large tensor's name worked out meanwhile."""
        data = tensors.as_bytes(tensor)
        if len(data) >= WORTH_A_THREAD and (place := (data.ctypes.data, len(data))) not in self._named:
            self._named[place] = workers.submit(digest, data), data

    def name_of(self, data: np.ndarray) -> str:
        if (place := (data.ctypes.data, len(data))) not in self._named:
            self._named[place] = digest(data), data
        name = self._named[place][0]
        return name if isinstance(name, str) else name.result()

    def describe(self, tensor: Any) -> dict[str, Any]:
        name = self.name_of(data := tensors.as_bytes(tensor))
        self.contents.setdefault(name, data)
        return {"name": name, "dtype": str(tensor.dtype), "shape": list(tensor.shape), "bytes": len(data)}

    def recipes(
        self, log: Sequence[Derivation], stored: Iterable[str], wanted: Iterable[str]
    ) -> dict[str, Any]:
        """The recipes that lead from `stored` tensors, and others with no known origin, to `wanted` ones."""
        known = set(stored)
        every = {}
        for step in filter(_replayable, log):
            sources = [self.describe(tensor) for tensor in step.sources]
            # Only a tensor's first origin counts, so that no recipe can need its own result.
            known.update(source["name"] for source in sources)
            if (name := self.describe(step.result)["name"]) not in known:
                known.add(name)
                transform = f"{step.transform.__module__}:{step.transform.__name__}"
                every[name] = {"transform": transform, "sources": sources, "options": step.options}
        return {name: every[name] for name in ingredients(every, wanted) if name in every}


def _replayable(step: Derivation) -> bool:
    module, name = getattr(step.transform, "__module__", ""), getattr(step.transform, "__name__", "")
    try:
        json.dumps(step.options)
    except TypeError:
        return False
    return module.startswith("relaxkit.") and _transform(f"{module}:{name}") is step.transform


def _transform(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(module), name, None) if module.startswith("relaxkit.") else None


def ingredients(recipes: Mapping[str, Any], names: Iterable[str]) -> Iterator[str]:
    """Each of `names` and everything it is made from, once."""
    seen, waiting = set(), list(names)
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            yield name
            waiting += [source["name"] for source in recipes.get(name, {}).get("sources", ())]


def fill(archive: Archive, recipes: Mapping[str, Any], name: str, buffer: np.ndarray) -> None:
    """Put a tensor's bytes into `buffer`, from its section or by its recipe."""
    if section(name) in archive:
        archive.read_into(section(name), buffer)
        return
    recipe = recipes[name]
    sources = []
    for source in recipe["sources"]:
        data = np.empty(source["bytes"], np.uint8)
        fill(archive, recipes, source["name"], data)
        sources.append(data.view(numpy_dtype(source["dtype"])).reshape(source["shape"]))
    result = _transform(recipe["transform"])(*sources, **recipe["options"])
    buffer.view(result.dtype).reshape(result.shape)[...] = result
