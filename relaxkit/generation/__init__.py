"""Text generation with decoder models."""

from relaxkit.generation.loop import generate

__all__ = ["generate"]
