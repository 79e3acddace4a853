"""Convolutions."""

import itertools
import math
from typing import Any

from tvm import relax, te, tirx

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.converters.registry import choice, converter
from relaxkit.frontend.onnx.converters.shapes import padded
from relaxkit.frontend.onnx.converters.windows import Ints, Sliding, make_window
from relaxkit.frontend.onnx.errors import expect
from relaxkit.frontend.onnx.integers import constant_integers, sizes
from relaxkit.frontend.onnx.values import Value, constant


def _weight_shape(x: Value, weight: Value, kernel_shape: Ints, group: int) -> list[int]:
    choice("the number of spatial axes", x.rank - 2, [1, 2, 3])
    shape = [current().static(dim, "the shape of the weight") for dim in weight.shape]
    expect(len(shape) == x.rank and min(shape) > 0, f"a weight of shape {shape} does not fit rank {x.rank}")
    expect(not kernel_shape or kernel_shape == shape[2:], f"kernel_shape is not the weight's {shape[2:]}")
    expect(group > 0 and shape[0] % group == 0, f"{shape[0]} channels do not make {group} groups")
    return shape


def _biased(y: Value, bias: Value | None) -> Value:
    return y if bias is None else y + ops.per_channel(bias, y, "the bias")


@converter("Conv", like=make_window)
def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    **geometry: Any,
) -> Value:
    _, depth, *kernel = _weight_shape(x, weight, kernel_shape, group)
    x = ops.conform(x, ops.replaced(x.shape, 1, depth * group), "the input")
    window = make_window(x, kernel, **geometry)
    window.output_sizes(x.shape[2:])
    widths = window.before + window.after
    if not window.is_static:
        x = padded(x, [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)], constant(0, x.dtype))
        widths = [0] * len(widths)
    operator = getattr(relax.op.nn, f"conv{len(kernel)}d")
    return _biased(ops.apply(operator, x, weight, window.strides, widths, window.dilations, group), bias)


@converter("ConvTranspose", like=make_window)
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    **geometry: Any,
) -> Value:
    channels, _, *kernel = _weight_shape(x, weight, kernel_shape, group)
    x = ops.conform(x, ops.replaced(x.shape, 1, channels), "the input")
    window = make_window(x, kernel, auto_pad="VALID" if auto_pad.startswith("SAME") else auto_pad, **geometry)
    rank, extra = len(kernel), output_padding or [0] * len(kernel)
    expect(len(extra) == rank and min(extra) >= 0, "output_padding does not fit the input")
    whole = [
        (n - 1) * s + k + e
        for n, s, k, e in zip(x.shape[2:], window.strides, window.spans, extra, strict=True)
    ]
    if output_shape or auto_pad.startswith("SAME"):
        wanted = (output_shape or [n * s for n, s in zip(x.shape[2:], window.strides, strict=True)])[-rank:]
        for axis, (have, want) in enumerate(zip(whole, wanted, strict=True)):
            total = sym.simplify(have - want)
            window.pad_evenly(axis, sym.at_least(total, 0), auto_pad != "SAME_UPPER")
            if output_shape:
                window.after[axis] = total - window.before[axis]

    y = _interleaved_phases(x, weight, group, window)
    widths: list[Any] = [(0, 0), (0, 0)]
    for have, want, before, after in zip(y.shape[2:], whole, window.before, window.after, strict=True):
        sizes([want - before - after], "the size of the output")
        widths.append((-before, sym.simplify(want - after - have)))
    return _biased(padded(y, widths, constant(0, y.dtype)), bias)


@converter("Col2Im", like=make_window)
def columns_to_image(x: Value, image_shape: Value, block_shape: Value, **geometry: Any) -> Value:
    image, block = (
        constant_integers(image_shape, "image_shape"),
        constant_integers(block_shape, "block_shape"),
    )
    expect(x.rank == 3 and min(block) > 0, "the input must have rank 3, and the block a size")
    window = make_window(Value((1, 1, *image), x.dtype), block, **geometry)
    steps, size = window.output_sizes(image), math.prod(block)
    columns = ops.reshape(x, [x.shape[0], -1, size, x.shape[2]])
    columns = ops.reshape(columns, [*columns.shape[:2], *block, *steps])

    def element(index: list[Any], data: te.Tensor) -> Any:
        """The sum over the blocks that cover a pixel."""
        loops, taps, places, covers = [], [], [], []
        axes = zip(
            index[2:], window.before, window.strides, window.dilations, window.spans, steps, strict=True
        )
        for i, before, stride, dilation, span, count in axes:
            loops.append(back := te.reduce_axis((0, sym.prim(-(-span // stride)))))
            place, offset = (i + before) // stride - back, (i + before) % stride + back * stride
            taps.append(offset // dilation)
            places.append(place)
            covers += [place >= 0, place < count, offset < span, sym.equals(offset % dilation, 0)]
        term = tirx.if_then_else(tirx.all(*covers), data(*index[:2], *taps, *places), tirx.const(0, x.dtype))
        return te.sum(term, loops)

    return ops.compute("col2im", [*columns.shape[:2], *image], element, columns)


def _interleaved_phases(x: Value, weight: Value, group: int, window: Sliding) -> Value:
    """Output s * q + r is the sum over j of x[q - j] * w[s * j + r], so no zeros need be inserted.

    Phases r that have the same taps j share an ordinary convolution. Zero weights would spread a NaN.
    """
    rank, depth, strides = x.rank - 2, weight.shape[1], window.strides
    counts = [-(-span // stride) for span, stride in zip(window.spans, strides, strict=True)]
    steps = [sym.simplify(n + count - 1) for n, count in zip(x.shape[2:], counts, strict=True)]
    table, parts = _phase_weights(weight, group, strides, window.dilations, counts), []
    for runs in itertools.product(*_phase_runs(window, group)):
        part, channels = table, group * depth * math.prod(len(phases) for phases, _ in runs)
        if not all(taps for _, taps in runs):
            parts.append(ops.full([x.shape[0], channels, *steps], 0, x.dtype))
            continue
        for axis, (phases, taps) in enumerate(runs):
            part = ops.window(part, 1 + axis, phases.start, len(phases))
            part = ops.window(part, axis - rank, taps.start, len(taps), taps.step)
        part = ops.reshape(part, [channels, *part.shape[-1 - rank :]])
        for axis in range(2, part.rank):
            part = ops.flip(part, axis)
        pads = [taps[-1] for _, taps in runs] + [n - 1 - t[0] for n, (_, t) in zip(counts, runs, strict=True)]
        parts.append(conv(x, part, group=group, pads=pads, dilations=[taps.step for _, taps in runs]))
    groups = (group, 1) if len(parts) == 1 else (1, group)
    y = ops.view(ops.concat(parts, 1), [x.shape[0], groups[0], *strides, groups[1] * depth, *steps])
    y = ops.transpose(y, [0, 1, 2 + rank, *(axis for i in range(rank) for axis in (3 + rank + i, 2 + i))])
    return ops.reshape(y, [x.shape[0], group * depth, *(n * s for n, s in zip(steps, strides, strict=True))])


def _phase_runs(window: Sliding, group: int) -> list[list[tuple[range, range]]]:
    """For each axis, runs of phases with their taps. Their channels concatenate in the phases' order."""
    axes = []
    for span, stride, dilation in zip(window.spans, window.strides, window.dilations, strict=True):
        step, runs = dilation // math.gcd(stride, dilation), list[tuple[range, range]]()
        for phase in range(stride):
            end = -((phase - span) // stride)
            taps = range(
                next((j for j in range(step) if (stride * j + phase) % dilation == 0), end), end, step
            )
            first = runs.pop()[0].start if runs and runs[-1][1] == taps else phase
            runs.append((range(first, phase + 1), taps if len(taps) != 1 else range(taps[0], taps[0] + 1)))
        axes.append(runs)
    last = max((axis for axis, runs in enumerate(axes) if len(runs) > 1), default=0)
    for axis in range(len(axes) if group > 1 and len(axes[last]) > 1 else last):
        axes[axis] = [(range(phase, phase + 1), taps) for phases, taps in axes[axis] for phase in phases]
    return axes


def _phase_weights(
    weight: Value, group: int, strides: list[int], dilations: list[int], taps: list[int]
) -> Value:
    """(C, M / group, *kernel) to (group, *phases, M / group, C / group, *taps), with zeros between."""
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
    return ops.transpose(weight, [0, *range(4, 3 + 2 * rank, 2), 2, 1, *range(3, 3 + 2 * rank, 2)])
