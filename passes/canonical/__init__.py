"""Each exporter's spelling of an idea becomes one form, so that a fusion needs one pattern."""

import tvm

from relaxkit.passes.canonical import (
    activations,
    attention,
    composites,
    constants,
    convolutions,
    masks,
    norms,
    quantized,
    scaled,
    shapes,
)
from relaxkit.passes.core.graph import Graph
from relaxkit.passes.core.rule import apply_rule, graph_pass

_RULES = [
    *attention.RULES,
    *composites.RULES,
    *constants.RULES,
    *scaled.RULES,
    *quantized.RULES,
    *shapes.RULES,
    *activations.RULES,
    *norms.RULES,
    *convolutions.RULES,
    *masks.RULES,
]
# One rewrite can uncover another, but real graphs settle in two or three rounds.
_ROUNDS = 8


def Canonicalize() -> tvm.transform.Pass:
    """Fold weights, shorten chains of reshapes, and spell GELU, SiLU and the norms as single operators."""
    return graph_pass("Canonicalize", canonicalize)


def WidenWeights() -> tvm.transform.Pass:
    """Dequantize the weights that `Canonicalize` left packed, where no kernel would read them so."""

    def widen(graph: Graph) -> None:
        if apply_rule(graph, "WidenWeights", ["dequantize"], quantized.fold):
            canonicalize(graph)

    return graph_pass("WidenWeights", widen)


def canonicalize(graph: Graph) -> None:
    for _ in range(_ROUNDS):
        if not any([apply_rule(graph, "Canonicalize", anchors, rule) for anchors, rule in _RULES]):
            break
