"""Loads compiled programs and runs them. It needs neither TVM's compiler nor onnx."""

import functools

from relaxkit import _moved

__all__ = ["InferenceSession", "Model", "compile", "load"]
__getattr__ = functools.partial(_moved.attribute, __name__)
