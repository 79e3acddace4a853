"""Compile a model and run it safely."""

from relaxkit.runtime.model import Model, compile

__all__ = ["Model", "compile"]
