"""Convolutions and pools on a CPU."""

import dataclasses
from typing import Any

from tvm import te, tirx
from tvm.relax import op

from relaxkit.base import weight_transforms
from relaxkit.base.weights import derive
from relaxkit.passes.core.graph import Expr, require
from relaxkit.passes.lower.common.matches import Convolution
from relaxkit.passes.lower.cpu.precision import arithmetic_for, bits_for_channels, exact_format
from relaxkit.passes.lower.cpu.sharing import with_numbers_passed, with_open_sizes
from relaxkit.passes.lower.site import Site
from relaxkit.passes.patterns.window import read_window
from relaxkit.tir_kernels.cpu.conv import Plan, conv, merged_groups, supports
from relaxkit.tir_kernels.cpu.depthwise import WIDEST_WINDOW, depthwise, pool
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.winograd import fastest_form, transforms, winograd
from relaxkit.tir_kernels.cpu.winograd_lines import SIDE, Lines, winograd_lines
from relaxkit.tir_kernels.dims import Dim, ceil_div, is_static, unravel
from relaxkit.tir_kernels.formats.float32 import Float32
from relaxkit.tir_kernels.formats.format import Format, Tile
from relaxkit.tir_kernels.formula import NO_EPILOGUE, Epilogue
from relaxkit.tir_kernels.specs import Window


def lower_conv(site: Site) -> Expr:
    site.require_dtype("float32")
    match: Convolution = site.match
    x, weights, window, tail = match.x, match.weights, match.window, match.tail
    machine, (epilogue, operands) = Machine.of(site.target), with_numbers_passed(tail)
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
        return site.call(depthwise, machine, *_for_sliding(window, epilogue), args=[x, packed, *operands])
    if weights.op != "constant":
        packed = _packed_at_run_time(site, machine, window, site.value_of(weights))
        return call_conv(site, Float32(machine), window, epilogue, [x, packed, *operands])
    inputs = window.channels // window.groups
    exact, math = Float32(machine), arithmetic_for(site, inputs, bits=bits_for_channels(inputs))
    if window.groups > 1 and window.out_channels == 8 * window.groups and machine.lanes > 8:
        # Half a vector wastes less on narrow groups than zero weights do.
        machine = dataclasses.replace(machine, lanes=8)
        exact = math = Float32(machine)
    math, merged = math if supports(math, window) else exact, merged_groups(machine, window)
    if form := fastest_form(math, window):
        math, side = form
        points = derive(weight_transforms.winograd_points, weights.expr, matrix=transforms(side)[1].tolist())
        tile = math.tile(window.out_channels)
        packed = derive(weight_transforms.pack_panels, math.words(points), width=tile.width)
        units = (math.lanes, _column_unit(tile, window)) if math == exact else ()
        opened_window, epilogue = with_open_sizes(window, epilogue, *units)
        return site.call(winograd, math, opened_window, side, epilogue, tile, args=[x, packed, *operands])
    if math == exact and (cut := Lines.if_faster(math, window)):
        matrix, tile = transforms(SIDE, cut.taps)[1].tolist(), math.tile(window.out_channels)
        points = derive(weight_transforms.winograd_line_points, weights.expr, matrix=matrix)
        packed = derive(weight_transforms.pack_panels, points, width=tile.width)
        opened_window, epilogue = with_open_sizes(window, epilogue)
        return site.call(winograd_lines, tile, opened_window, cut, epilogue, args=[x, packed, *operands])
    math = exact_format(machine, weights.array) if math == exact else math
    taps = derive(weight_transforms.conv_matrices, weights.expr, groups=window.groups, merged=merged)
    width = math.tile(window.out_channels // merged).width
    packed = derive(weight_transforms.pack_taps, math.words(taps), width=width)
    return call_conv(site, math, window, epilogue, [x, packed, *operands])


def call_conv(
    site: Site, math: Format, window: Window, epilogue: Epilogue, args: list[Any], dtype: str = "float32"
) -> Expr:
    plan, is_pointwise = Plan.fitting(math, window), window.kernel == window.strides == (1, 1)
    unit = _column_unit(plan.tile, window)
    few_products = (window.channels < math.lanes and not is_pointwise) or (
        not unit and is_static(*window.size)
    )
    if window.groups > 1 or math.stages or few_products:
        opened = _for_sliding(window, epilogue)
    else:
        staged_in_vectors = any(window.before + window.after) and window.channels % math.lanes == 0
        opened = with_open_sizes(window, epilogue, math.lanes if staged_in_vectors else 1, unit)
    return site.call(conv, math, *opened, dtype, plan, args=args)


def _for_sliding(window: Window, epilogue: Epilogue) -> tuple[Window, Epilogue]:
    """With few products for each pixel, sizes known only at run time cost a fifth: none is given up."""
    return (window, epilogue) if is_static(*window.size) else with_open_sizes(window, epilogue)


def _column_unit(tile: Tile, window: Window) -> int | None:
    """What the output channels are a multiple of. Those of one narrow panel stay known, which is faster."""
    if window.out_channels <= tile.width < tile.format.machine.widest_tile * tile.format.lanes:
        return None
    return next(unit for unit in (tile.width, tile.format.lanes, 1) if window.out_channels % unit == 0)


def _packed_at_run_time(site: Site, machine: Machine, window: Window, weights: Expr) -> Expr:
    """What `conv_matrices` and `pack_taps` do for constants."""
    merged, taps = merged_groups(machine, window), window.kernel[0] * window.kernel[1]
    joined, outputs = window.groups // merged, window.out_channels // merged
    inputs, width = window.channels // window.groups, Float32(machine).tile(outputs).width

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
    require(max(window.kernel) <= WIDEST_WINDOW, "the general schedule serves a window this large")
    kind = (
        "max"
        if node.op.startswith("max")
        else "mean_with_padding"
        if node.attrs.count_include_pad
        else "mean"
    )
    return site.call(
        pool, Machine.of(site.target), _for_sliding(window, NO_EPILOGUE)[0], kind, args=node.args
    )
