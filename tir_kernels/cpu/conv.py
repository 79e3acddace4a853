"""Convolution as a product whose rows are output pixels, read in place from a channel-last image."""

import tvm
from tvm import tirx

from relaxkit.tir_kernels.cpu.linear import tile_for
from relaxkit.tir_kernels.cpu.loops import elements, tasks
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.micro import Tile
from relaxkit.tir_kernels.cpu.product import Depth, Writer, block_words, multiply
from relaxkit.tir_kernels.dims import Dim, as_expr, ceil_div, least, product, unravel
from relaxkit.tir_kernels.formula import Epilogue
from relaxkit.tir_kernels.script import Buffer, Kernel, define, either, scratch, store
from relaxkit.tir_kernels.specs import Window


def merged_groups(machine: Machine, window: Window) -> int:
    """Groups narrower than a vector are joined, with zero weights between them, until they fill one."""
    groups = window.groups
    fitting = (
        n
        for n in range(1, groups + 1)
        if groups % n == 0 and n * window.out_channels <= groups * machine.lanes
    )
    return groups // max(fitting, default=1)


def conv(machine: Machine, window: Window, epilogue: Epilogue) -> tvm.IRModule:
    """main(x, packed weights, *operands, out): dense, pointwise, grouped, strided and dilated forms."""
    groups = merged_groups(machine, window)
    inputs, outputs = window.channels // groups, window.out_channels // groups
    tile = tile_for(machine, outputs)
    panels, total = ceil_div(outputs, tile.width), product(window.kernel) * inputs
    height, width = (
        size + a + b for size, a, b in zip(window.size, window.before, window.after, strict=True)
    )
    with Kernel() as kernel:
        image = kernel.input("x", window.in_shape)
        weights = kernel.input("weights", (groups, panels, total, tile.width))
        operands = kernel.operands(epilogue.operands)
        writer = Writer(
            epilogue, operands, kernel.output("out", window.out_shape), window.out_channels, machine.lanes
        )
        if any(window.before + window.after):
            image = _padded(machine, window, image, height, width)

        def row_offset(group: Dim, row: Dim) -> Dim:
            n, y, x = unravel(row, [window.batch, *window.out_size])
            pixel = (n * height + y * window.strides[0]) * width + x * window.strides[1]
            is_pointwise = window.kernel == window.strides == (1, 1)
            return (row if is_pointwise else pixel) * window.channels + group * inputs

        multiply(
            machine,
            tile,
            batches=groups,
            rows=product([window.batch, *window.out_size]),
            panels=panels,
            depth=_depth(machine, tile, window, inputs, width),
            left=image,
            row_offset=row_offset,
            right=weights,
            batch_offset=lambda group: group * (panels * total * tile.width),
            finish=lambda group, row, panel, sums: writer.row(
                row,
                group * outputs + panel * tile.width,
                tile.width
                if outputs % tile.width == 0
                else define("count", least(tile.width, outputs - panel * tile.width)),
                lambda j: [sums(j)],
                outputs % machine.lanes == 0,
            ),
        )
    return kernel.module


def _depth(machine: Machine, tile: Tile, window: Window, inputs: int, width: Dim) -> Depth:
    rows, columns = window.kernel
    total, line = rows * columns * inputs, width * window.channels * window.dilation[0]
    if columns > 1 and (inputs < window.channels or window.dilation[1] > 1):
        return Depth(total, inputs, columns, window.channels * window.dilation[1], rows, line)
    if rows == 1:
        return Depth.contiguous(total, tile, machine)
    if total <= block_words(tile, machine):  # The taps of one row of the window are neighbours.
        return Depth(total, columns * inputs, rows, line)
    return Depth(total, columns * inputs, blocks=rows, block_stride=line)


def _padded(machine: Machine, window: Window, image: Buffer, height: Dim, width: Dim) -> Buffer:
    channels, zero = window.channels, tirx.const(0, "float32")
    lines, length, inside = window.batch * height, width * channels, window.size[1] * channels
    left, whole = window.before[1] * channels, channels % machine.lanes == 0
    padded = scratch("padded", lines * length + 1)
    for line in tasks(lines, lines * length):
        n, y = unravel(line, [window.batch, height])
        y, start = define("y", y - window.before[0]), define("start", line * length)
        for is_image in either(tirx.all(as_expr(y) >= 0, as_expr(y) < window.size[0])):
            margins = [(0, left), (left + inside, window.after[1] * channels)] if is_image else [(0, length)]
            for first, count in margins:
                for i in elements(count, machine.lanes, whole):
                    store(padded, start + first + i, zero)
            source = define("source", (n * window.size[0] + y) * inside)
            for i in elements(inside, machine.lanes, whole) if is_image else ():
                store(padded, start + left + i, image[source + i])
    return padded
