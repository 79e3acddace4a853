"""Text generation with decoder models."""

from relaxkit.generation.batch import generate_batch
from relaxkit.generation.loop import generate

__all__ = ["generate", "generate_batch"]
