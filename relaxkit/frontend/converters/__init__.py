"""ONNX operators to Relax, one family a file. `stock` lists those left to TVM's own converters."""

from relaxkit.frontend.converters import (  # noqa: F401
    convolution,
    elementwise,
    indexing,
    linear,
    normalization,
    pooling,
    quantization,
    reductions,
    shapes,
    stock,
)
from relaxkit.frontend.converters.registry import CONVERTERS, Subgraph

__all__ = ["CONVERTERS", "Subgraph"]
