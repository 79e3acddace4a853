"""Fusion passes and scheduled kernels that make Apache TVM fast without tuning."""

import importlib
from typing import TYPE_CHECKING, Any

from relaxkit.errors import RelaxkitError

__version__ = "0.1.0"

# Imported on first use: running a saved model needs neither the passes nor onnx.
_HOMES = {
    "InferenceSession": "relaxkit.runtime",
    "Model": "relaxkit.runtime",
    "compile": "relaxkit.runtime",
    "from_onnx": "relaxkit.frontend",
    "generate": "relaxkit.generation",
    "get_pipeline": "relaxkit.pipeline",
    "host_target": "relaxkit.target",
    "load": "relaxkit.runtime",
}
_SUBMODULES = ("backend", "debug", "passes", "tir_kernels")

__all__ = ["RelaxkitError", *_HOMES]

if TYPE_CHECKING:
    from relaxkit.frontend import from_onnx as from_onnx
    from relaxkit.generation import generate as generate
    from relaxkit.pipeline import get_pipeline as get_pipeline
    from relaxkit.runtime import InferenceSession as InferenceSession
    from relaxkit.runtime import Model as Model
    from relaxkit.runtime import compile as compile
    from relaxkit.runtime import load as load
    from relaxkit.target import host_target as host_target


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"relaxkit.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'relaxkit' has no attribute {name!r}")
    if _HOMES[name] not in ("relaxkit.runtime", "relaxkit.generation"):
        importlib.import_module("relaxkit.tvm_import").import_tvm()
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBMODULES])
