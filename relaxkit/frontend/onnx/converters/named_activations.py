"""The activations that an operator names in an attribute."""

from collections.abc import Mapping

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx.converters.elementwise import expm1
from relaxkit.frontend.onnx.converters.registry import CONVERTERS, choice
from relaxkit.frontend.onnx.values import Value

# Each with its parameters, in the order in which they are listed.
PARAMETERS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu", "Celu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "Affine", "ScaledTanh", "ParametricSoftplus"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def activated(x: Value, name: str, parameters: Mapping[str, float | None]) -> Value:
    """A parameter that is missing or None has the operator's default."""
    choice("the activation", name, list(PARAMETERS))
    options = {key: value for key in PARAMETERS[name] if (value := parameters.get(key)) is not None}
    if name == "Celu":  # ONNX's definition of it needs a node to expand.
        alpha = options.get("alpha", 1.0)
        return ops.where(x < 0, expm1(x / alpha) * alpha, x)
    return CONVERTERS["", name]([x], options, 22, [True])[0]
