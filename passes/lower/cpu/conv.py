"""Convolutions and pools on a CPU."""

import dataclasses

from tvm import te, tirx
from tvm.relax import op

from relaxkit.base import weight_transforms
from relaxkit.base.weights import derive
from relaxkit.passes.core.graph import Expr, require
from relaxkit.passes.lower.common.matches import Convolution
from relaxkit.passes.lower.cpu.precision import arithmetic_for, as_words
from relaxkit.passes.lower.site import Site
from relaxkit.passes.patterns.window import read_window
from relaxkit.tir_kernels.cpu.arithmetic import Arithmetic
from relaxkit.tir_kernels.cpu.conv import conv, merged_groups, supports
from relaxkit.tir_kernels.cpu.depthwise import WIDEST_WINDOW, depthwise, pool
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.micro import Tile
from relaxkit.tir_kernels.cpu.winograd import fastest_form, transforms, winograd
from relaxkit.tir_kernels.dims import Dim, ceil_div, is_static, unravel
from relaxkit.tir_kernels.specs import Window


def lower_conv(site: Site) -> Expr:
    site.require_dtype("float32")
    match: Convolution = site.match
    x, weights, window, tail = match.x, match.weights, match.window, match.tail
    machine = Machine.of(site.target)
    require(x.dtype == weights.dtype == "float32", "the operands are not float32")
    require(is_static(*weights.shape), "the shape of the weights is symbolic")
    if 1 < window.groups == window.channels == window.out_channels and window.kernel[1] <= WIDEST_WINDOW:
        packed = (
            derive(weight_transforms.pack_depthwise, weights.expr)
            if weights.op == "constant"
            else site.emit(
                op.permute_dims(site.emit(op.reshape(site.value_of(weights), [window.channels, -1])))
            )
        )
        return site.call(depthwise, machine, window, tail.epilogue, args=[x, packed, *tail.operands])
    if weights.op != "constant":
        packed = _packed_at_run_time(site, machine, window, site.value_of(weights))
        return site.call(conv, Arithmetic(machine), window, tail.epilogue, args=[x, packed, *tail.operands])
    exact, math = Arithmetic(machine), arithmetic_for(site, window.channels // window.groups)
    if window.groups > 1 and window.out_channels == 8 * window.groups and machine.lanes > 8:
        # Half a vector wastes less on narrow groups than zero weights do.
        machine = dataclasses.replace(machine, lanes=8)
        exact = math = Arithmetic(machine)
    math, merged = math if supports(math, window) else exact, merged_groups(machine, window)
    if form := fastest_form(math, window):
        math, side = form
        points = derive(weight_transforms.winograd_points, weights.expr, matrix=transforms(side)[1].tolist())
        width = Tile.fitting(math, window.out_channels).width
        packed = derive(weight_transforms.pack_panels, as_words(math, points), width=width)
        return site.call(winograd, math, window, side, tail.epilogue, args=[x, packed, *tail.operands])
    taps = derive(weight_transforms.conv_matrices, weights.expr, groups=window.groups, merged=merged)
    width = Tile.fitting(math, window.out_channels // merged).width
    packed = derive(weight_transforms.pack_taps, as_words(math, taps), width=width)
    return site.call(conv, math, window, tail.epilogue, args=[x, packed, *tail.operands])


def _packed_at_run_time(site: Site, machine: Machine, window: Window, weights: Expr) -> Expr:
    """What `conv_matrices` and `pack_taps` do for constants."""
    merged, taps = merged_groups(machine, window), window.kernel[0] * window.kernel[1]
    joined, outputs = window.groups // merged, window.out_channels // merged
    inputs, width = window.channels // window.groups, Tile.fitting(Arithmetic(machine), outputs).width

    def panels(flat: te.Tensor) -> te.Tensor:
        def element(group: Dim, panel: Dim, row: Dim, lane: Dim) -> Expr:
            column, (tap, part, channel) = panel * width + lane, unravel(row, [taps, joined, inputs])
            present = tirx.all(column < outputs, part == column // (outputs // joined))
            return tirx.if_then_else(present, flat[group * outputs + column, channel, tap], 0.0)

        return te.compute(
            (merged, ceil_div(outputs, width), taps * joined * inputs, width), element, "packed"
        )

    flat = site.emit(op.reshape(weights, [window.out_channels, inputs, taps]))
    return site.emit(site.graph.builder.call_te(panels, flat, primfunc_name_hint="pack_taps"))


def lower_pool(site: Site) -> Expr:
    site.require_dtype("float32")
    node = site.result
    window = read_window(node, node.shape)
    require(window.kernel[1] <= WIDEST_WINDOW, "the general schedule serves a window this wide")
    kind = (
        "max"
        if node.op.startswith("max")
        else "mean_with_padding"
        if node.attrs.count_include_pad
        else "mean"
    )
    return site.call(pool, Machine.of(site.target), window, kind, args=node.args)
