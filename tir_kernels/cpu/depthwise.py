"""Windows that keep channels apart: depthwise convolution and pooling.

Channels are the lanes. A few neighbouring pixels are summed at once, so each input is loaded once a row.
"""

from collections.abc import Callable
from typing import Literal

import tvm
from tvm import tirx

from relaxkit.tir_kernels.cpu.loops import elements, load, splat, tasks
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.writer import Writer
from relaxkit.tir_kernels.dims import Dim, as_expr, ceil_div, is_static, least, most, product, unravel
from relaxkit.tir_kernels.formula import NO_EPILOGUE, Epilogue
from relaxkit.tir_kernels.script import (
    Buffer,
    Expr,
    Kernel,
    Variable,
    define,
    either,
    scratch,
    serial,
    span,
    store,
    when,
)
from relaxkit.tir_kernels.specs import Window

# The columns of a window are unrolled.
WIDEST_WINDOW = 32

# step(total, input, tap, first channel) -> the new total
Step = Callable[[Expr, Expr, Dim, Dim], Expr]


def depthwise(machine: Machine, window: Window, epilogue: Epilogue) -> tvm.IRModule:
    """main(x, weights (taps, channels), *operands, out)."""
    lanes = _lanes(machine, window)
    with Kernel() as kernel:
        image = kernel.input("x", window.in_shape)
        weights = kernel.input("weights", (product(window.kernel), window.channels))
        operands = kernel.operands(epilogue.operands)
        writer = Writer(epilogue, operands, kernel.output("out", window.out_shape), window.channels, lanes)

        def step(total: Expr, value: Expr, tap: Dim, channel: Dim) -> Expr:
            return value * load(weights, tap * window.channels + channel, lanes) + total

        _slide(machine, window, image, 0.0, step, writer, lambda total, y, x: total)
    return kernel.module


def pool(machine: Machine, window: Window, kind: Literal["max", "mean", "mean_with_padding"]) -> tvm.IRModule:
    """main(x, out)."""

    def taps(axis: int, index: Dim) -> Dim:
        before, after = (window.before[axis], window.after[axis]) if kind == "mean_with_padding" else (0, 0)
        first, last = _taps_between(window, axis, index, -before, window.size[axis] + after)
        return most(last - first, 1)

    def finish(total: Expr, y: Dim, x: Dim) -> Expr:
        return total if kind == "max" else total / tirx.Cast("float32", as_expr(taps(0, y) * taps(1, x)))

    with Kernel() as kernel:
        image, out = kernel.input("x", window.in_shape), kernel.output("out", window.out_shape)
        writer = Writer(NO_EPILOGUE, [], out, window.channels, _lanes(machine, window))
        combine, initial = (_larger, float("-inf")) if kind == "max" else (tirx.Add, 0.0)
        _slide(
            machine, window, image, initial, lambda total, value, *_: combine(value, total), writer, finish
        )
    return kernel.module


def _larger(value: Expr, total: Expr) -> Expr:
    """TVM's max answers its second operand if either is NaN."""
    return tirx.Select(tirx.isnan(value), value, tirx.Max(value, total))


def _lanes(machine: Machine, window: Window) -> int:
    return min(machine.lanes, 1 << (window.channels.bit_length() - 1))


def _taps_between(window: Window, axis: int, index: Dim, low: Dim, high: Dim) -> tuple[Dim, Dim]:
    """The range of taps, for output `index`, that fall on inputs from `low` up to `high`."""
    origin, dilation = index * window.strides[axis] - window.before[axis], window.dilation[axis]
    return most(ceil_div(low - origin, dilation), 0), least(
        ceil_div(high - origin, dilation), window.kernel[axis]
    )


def _pixels_at_once(machine: Machine, width: Dim) -> int:
    choices = range(machine.registers // 4, 0, -1)
    return min(choices, key=lambda n: ceil_div(width, n) * (n + 2)) if is_static(width) else choices[0]


def _slide(
    machine: Machine,
    window: Window,
    image: Buffer,
    initial: float,
    step: Step,
    writer: Writer,
    finish: Callable[[Expr, Dim, Dim], Expr],
) -> None:
    height, (out_height, out_width), channels = window.size[0], window.out_size, window.channels
    lanes, pixels, columns = writer.lanes, _pixels_at_once(machine, out_width), window.kernel[1]
    neutral = splat(tirx.const(initial, "float32"), lanes)
    extents = [window.batch, out_height, ceil_div(out_width, pixels)]
    reach = {
        (p, tap): p * window.strides[1] + tap * window.dilation[1]
        for p in range(pixels)
        for tap in range(columns)
    }
    for task in tasks(
        product(extents), product([window.batch, out_height, out_width, channels, window.kernel[0]])
    ):
        n, y, block = (define("at", i) for i in unravel(task, extents))
        first_row, last_row = (define("rows", i) for i in _taps_between(window, 0, y, 0, height))
        left = define("left", block * (pixels * window.strides[1]) - window.before[1])
        top = define("top", n * height + y * window.strides[0] - window.before[0])
        width = define("width", window.size[1])
        results = scratch("results", pixels * lanes)
        with serial(ceil_div(channels, lanes)) as vector:
            channel = define("channel", least(vector * lanes, channels - lanes))  # The last vector overlaps.
            totals = [Variable("total", neutral) for _ in range(pixels)]
            for interior in either(tirx.all(as_expr(left) >= 0, as_expr(left) + max(reach.values()) < width)):
                with serial(last_row - first_row) as i:
                    row = first_row + i
                    start = define(
                        "start", ((top + row * window.dilation[0]) * width + left) * channels + channel
                    )
                    for column in sorted(set(reach.values())):
                        with when(
                            True
                            if interior
                            else tirx.all(as_expr(left) + column >= 0, as_expr(left) + column < width)
                        ):
                            value = Variable("value", load(image, start + column * channels, lanes)).get()
                            for (pixel, tap), where in reach.items():
                                if where == column:
                                    totals[pixel].set(
                                        step(totals[pixel].get(), value, row * columns + tap, channel)
                                    )
            for pixel, total in enumerate(totals):
                store(results, span(pixel * lanes, lanes), total.get())
            with serial(least(pixels, out_width - block * pixels)) as pixel:
                x = block * pixels + pixel
                row = (n * out_height + y) * out_width + x
                for j in elements(lanes, lanes):
                    writer.write(row, channel + j, [finish(results[pixel * lanes + j], y, x)])
