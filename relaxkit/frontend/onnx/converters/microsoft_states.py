"""ONNX Runtime's layers that carry a state of fixed size from one call to the next."""

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.converters.convolution import conv
from relaxkit.frontend.onnx.converters.registry import MICROSOFT, choice, converter
from relaxkit.frontend.onnx.errors import expect
from relaxkit.frontend.onnx.values import Value

# ONNX Runtime has other values on GPUs only.
_NOT_ON_A_CPU = {
    "ndim": 1,
    "state_channels_last": -1,
    **dict.fromkeys(("state_window", "state_length", "state_update_capacity"), 0),
    **dict.fromkeys(("input_channels", "input_channel_offset"), 0),
}


@converter("CausalConvWithState", domain=MICROSOFT, defaults=_NOT_ON_A_CPU)
def causal_conv_with_state(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
) -> list[Value]:
    """A depthwise convolution over the state followed by the input, whose end is the next state."""
    choice("activation", activation, ["none", "silu", "swish"])
    expect(weight.rank == 3 and (x.rank == 3 or (channels_last and x.rank > 3)), "the ranks must be 3")
    expect(dilation > 0, "dilation must be positive")
    channels, _, taps = (current().static(dim, "the shape of the weight") for dim in weight.shape)
    axis, kept = 1 if channels_last else 2, (taps - 1) * dilation
    shape = ops.replaced(x.shape, axis, kept)
    state = ops.full(shape, 0, x.dtype) if past is None else ops.conform(past, shape, "past_state")
    joined = line = ops.concat([state, x], axis)
    if channels_last:
        line = ops.move_axis(ops.reshape(joined, [*joined.shape[:2], channels]), 2, 1)
    y = conv(line, weight, bias, group=channels, dilations=[dilation])
    y = y if activation == "none" else y * ops.elementwise("sigmoid", y)
    y = ops.view(ops.move_axis(y, 2, axis), x.shape)
    return [y, ops.window(joined, axis, x.shape[axis], kept)]
