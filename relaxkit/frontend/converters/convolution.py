"""Convolutions."""

import math
from typing import Any

from tvm import relax

from relaxkit.frontend import ops
from relaxkit.frontend.builder import current
from relaxkit.frontend.converters.registry import choice, converter
from relaxkit.frontend.converters.shapes import padded
from relaxkit.frontend.converters.windows import make_window
from relaxkit.frontend.errors import expect
from relaxkit.frontend.integers import constant_integers, sizes
from relaxkit.frontend.values import Value, constant

Ints = list[int] | None


def _weight_shape(x: Value, weight: Value, kernel_shape: Ints, group: int) -> list[int]:
    choice("the number of spatial axes", x.rank - 2, [1, 2, 3])
    shape = [current().static(dim, "the shape of the weight") for dim in weight.shape]
    expect(len(shape) == x.rank and min(shape) > 0, f"a weight of shape {shape} does not fit rank {x.rank}")
    expect(not kernel_shape or kernel_shape == shape[2:], f"kernel_shape is not the weight's {shape[2:]}")
    expect(group > 0 and shape[0] % group == 0, f"{shape[0]} channels do not make {group} groups")
    return shape


def _biased(y: Value, bias: Value | None) -> Value:
    return y if bias is None else ops.add(y, ops.per_channel(bias, y, "the bias"))


@converter("Conv")
def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    _, depth, *kernel = _weight_shape(x, weight, kernel_shape, group)
    x = ops.conform(x, ops.replaced(x.shape, 1, depth * group), "the input")
    window = make_window(x, kernel, strides, dilations, pads, auto_pad)
    window.output_sizes(x.shape[2:])
    widths = window.before + window.after
    if not window.is_static:
        x = padded(x, [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)], constant(0, x.dtype))
        widths = [0] * len(widths)
    operator = getattr(relax.op.nn, f"conv{len(kernel)}d")
    return _biased(ops.apply(operator, x, weight, window.strides, widths, window.dilations, group), bias)


@converter("ConvTranspose")
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    """One ordinary convolution computes every phase of the stride, and the phases are then interleaved.

    Output s * q + r is the sum over j of x[q - j] * w[s * j + r], so no zeros need be inserted.
    """
    channels, depth, *kernel = _weight_shape(x, weight, kernel_shape, group)
    x = ops.conform(x, ops.replaced(x.shape, 1, channels), "the input")
    window = make_window(
        x, kernel, strides, dilations, pads, "VALID" if auto_pad.startswith("SAME") else auto_pad
    )
    rank, extra = len(kernel), output_padding or [0] * len(kernel)
    expect(len(extra) == rank and min(extra) >= 0, "output_padding does not fit the input")
    whole = [
        (n - 1) * s + k + e
        for n, s, k, e in zip(x.shape[2:], window.strides, window.spans, extra, strict=True)
    ]
    if output_shape or auto_pad.startswith("SAME"):
        wanted = (
            output_shape[-rank:]
            if output_shape
            else [n * s for n, s in zip(x.shape[2:], window.strides, strict=True)]
        )
        for axis, (have, want) in enumerate(zip(whole, wanted, strict=True)):
            total = current().symbols.simplify(have - want)
            window.pad_evenly(axis, current().symbols.at_least(total, 0), auto_pad != "SAME_UPPER")
            if output_shape:
                window.after[axis] = total - window.before[axis]

    taps = [-(-span // stride) for span, stride in zip(window.spans, window.strides, strict=True)]
    phases = _phase_weights(weight, group, window.strides, window.dilations, taps)
    y = conv(x, phases, group=group, pads=[count - 1 for count in taps] * 2)
    batch, _, *steps = y.shape
    y = ops.view(y, [batch, group, *window.strides, depth, *steps])
    y = ops.transpose(y, [0, 1, 2 + rank, *(axis for i in range(rank) for axis in (3 + rank + i, 2 + i))])
    y = ops.reshape(y, [batch, group * depth, *(n * s for n, s in zip(steps, window.strides, strict=True))])

    widths: list[Any] = [(0, 0), (0, 0)]
    for have, want, before, after in zip(y.shape[2:], whole, window.before, window.after, strict=True):
        sizes([want - before - after], "the size of the output")
        widths.append((-before, current().symbols.simplify(want - after - have)))
    return _biased(padded(y, widths, constant(0, y.dtype)), bias)


@converter("Col2Im")
def columns_to_image(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    """A transposed convolution whose weight puts each element of a block in its place."""
    image, block = (
        constant_integers(image_shape, "image_shape"),
        constant_integers(block_shape, "block_shape"),
    )
    expect(x.rank == 3 and min(block) > 0, "the input must have rank 3, and the block a size")
    window = make_window(Value((1, 1, *image), x.dtype), block, strides, dilations, pads)
    steps, size = window.output_sizes(image), math.prod(block)
    columns = ops.reshape(ops.reshape(x, [x.shape[0], -1, size, x.shape[2]]), [-1, size, *steps])
    places = ops.arange(0, size)
    weight = ops.view(ops.cast(ops.equal(ops.unsqueeze(places, 1), places), x.dtype), [size, 1, *block])
    geometry = zip(image, window.before, window.after, window.spans, window.strides, strict=True)
    spare = [(n + before + after - span) % stride for n, before, after, span, stride in geometry]
    y = conv_transpose(columns, weight, dilations=dilations, output_padding=spare, pads=pads, strides=strides)
    return ops.reshape(y, [x.shape[0], -1, *image])


def _phase_weights(
    weight: Value, group: int, strides: list[int], dilations: list[int], taps: list[int]
) -> Value:
    """(C, M / group, *kernel) to (phases * M, C / group, *taps); a group's M stay neighbours."""
    zero, rank = constant(0, weight.dtype), len(taps)
    for axis, (stride, dilation, count) in enumerate(zip(strides, dilations, taps, strict=True), 2):
        none, size = [(0, 0)] * weight.rank, weight.shape[axis] * dilation
        spread = padded(
            ops.unsqueeze(weight, axis + 1), ops.replaced(none, axis, (0, 0), (0, dilation - 1)), zero
        )
        weight = ops.view(spread, ops.replaced(weight.shape, axis, size))
        weight = padded(weight, ops.replaced(none, axis, (0, count * stride - size)), zero)
    channels, depth = weight.shape[:2]
    pairs = [n for pair in zip(taps, strides, strict=True) for n in pair]
    weight = ops.view(weight, [group, channels // group, depth, *pairs])
    weight = ops.transpose(weight, [0, *range(4, 3 + 2 * rank, 2), 2, 1, *range(3, 3 + 2 * rank, 2)])
    weight = ops.reshape(weight, [-1, channels // group, *taps])
    for axis in range(2, weight.rank):
        weight = ops.flip(weight, axis)
    return weight
