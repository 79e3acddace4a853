"""Weights by content: each is stored, or has a recipe that makes it from stored ones."""

import hashlib
import importlib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from relaxkit.base import tensors
from relaxkit.base.signature import numpy_dtype
from relaxkit.base.weights import Derivation
from relaxkit.storage.archive import Archive

# A smaller constant stays inside the graph or the code.
WEIGHT_BYTES = 4096


def digest(data: Any) -> str:
    """The name of a flat buffer of bytes."""
    return hashlib.sha256(data).hexdigest()[:32]


def section(name: str) -> str:
    return f"tensor/{name}"


class Ledger:
    """Names the tensors of one build, and works out which of them need not be stored."""

    def __init__(self, named: Mapping[str, np.ndarray]) -> None:
        self.contents: dict[str, np.ndarray] = {}
        # Each array is held, so that its address is not used again.
        self._named = {(data.ctypes.data, len(data)): (name, data) for name, data in named.items()}
        self._recipes: dict[str, Any] = {}

    def note(self, step: Derivation) -> None:
        """Learn how a tensor was made. It is named after that recipe, which saves reading it."""
        if _replayable(step):
            transform = f"{step.transform.__module__}:{step.transform.__name__}"
            sources = [self.describe(tensor) for tensor in step.sources]
            recipe = {"transform": transform, "sources": sources, "options": step.options}
            data = tensors.as_bytes(step.result)
            if (place := (data.ctypes.data, len(data))) not in self._named:  # A reshape keeps its name.
                self._named[place] = (name := digest(json.dumps(recipe).encode())), data
                self._recipes[name] = recipe

    def name_of(self, data: np.ndarray) -> str:
        if (place := (data.ctypes.data, len(data))) not in self._named:
            self._named[place] = digest(data), data
        return self._named[place][0]

    def describe(self, tensor: Any) -> dict[str, Any]:
        name = self.name_of(data := tensors.as_bytes(tensor))
        self.contents.setdefault(name, data)
        return {"name": name, "dtype": str(tensor.dtype), "shape": list(tensor.shape), "bytes": len(data)}

    def recipes(self, wanted: Iterable[str]) -> dict[str, Any]:
        """The recipes that lead to these tensors from those that have none."""
        return {
            name: self._recipes[name] for name in ingredients(self._recipes, wanted) if name in self._recipes
        }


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
