"""The experimental operators that ONNX dropped in opset 10. ONNX Runtime still runs them."""

from collections.abc import Sequence

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.converters.elementwise import softplus
from relaxkit.frontend.onnx.converters.registry import CONVERTERS, converter
from relaxkit.frontend.onnx.errors import expect
from relaxkit.frontend.onnx.values import Value, constant


@converter("Affine", standard=False)
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


@converter("Scale", standard=False)
def scaled(x: Value, *, scale: float = 1.0) -> Value:
    return x * scale


@converter("ScaledTanh", standard=False)
def scaled_tanh(x: Value, *, alpha: float, beta: float) -> Value:
    return ops.elementwise("tanh", x * beta) * alpha


@converter("ParametricSoftplus", standard=False)
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    return softplus(x * beta) * alpha


@converter("ImageScaler", standard=False)
def image_scaler(x: Value, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Value:
    expect(x.rank >= 2, "the input must have channels")
    y = x * scale
    return y + ops.per_channel(constant(bias, x.dtype), x, "the bias") if bias else y


@converter("Crop", standard=False)
def crop(x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    """`border` is left, top, right and bottom. `scale` is the height and width, in place of the last two."""
    expect(x.rank == len(border) == 4 and len(scale) in (0, 2), "an image has four borders and two sizes")
    expect(min(*border, *scale) >= 0, "border and scale must not be negative")
    for axis, before, after in ((2, border[1], border[3]), (3, border[0], border[2])):
        current().require(before + (scale[axis - 2] if scale else after) <= x.shape[axis], "a larger image")
        x = ops.window(x, axis, before, scale[axis - 2] if scale else x.shape[axis] - before - after)
    return x


@converter("DynamicSlice", standard=False)
def dynamic_slice(x: Value, starts: Value, ends: Value, axes: Value | None = None) -> Value:
    return CONVERTERS["", "Slice"]([x, starts, ends, axes], {}, 10, [True])[0]
