"""Compile, save, load and run models. Only compiling imports TVM's compiler and onnx."""

from relaxkit.runtime.model import Model, compile, load
from relaxkit.runtime.session import InferenceSession

__all__ = ["InferenceSession", "Model", "compile", "load"]
