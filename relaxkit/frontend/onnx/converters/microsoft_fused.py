"""Products and convolutions into which ONNX Runtime's optimizer has folded an activation."""

from collections.abc import Sequence
from typing import Any

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx.converters.convolution import conv
from relaxkit.frontend.onnx.converters.linear import gemm
from relaxkit.frontend.onnx.converters.named_activations import PARAMETERS, activated
from relaxkit.frontend.onnx.converters.registry import MICROSOFT, converter
from relaxkit.frontend.onnx.errors import expect
from relaxkit.frontend.onnx.values import Value


@converter("FusedConv", domain=MICROSOFT, like=conv)
def fused_conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Value:
    y = conv(x, weight, bias, **geometry)
    y = y if residual is None else y + ops.conform(residual, y.shape, "Z")
    names = PARAMETERS.get(activation, ())
    expect(len(names) in (0, len(activation_params)), f"{activation} needs {len(names)} activation_params")
    parameters = dict(zip(names, activation_params, strict=False))
    return activated(y, activation, parameters) if activation else y


@converter("FusedGemm", domain=MICROSOFT, like=gemm)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **options: Any,
) -> Value:
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    y = gemm(a, b, c, **options)
    return activated(y, activation, given) if activation else y
