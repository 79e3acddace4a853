"""The product for one row, as in decoding.

Such a product waits for memory, and a CPU fetches several long streams faster than one. So each task takes
panels that lie far apart, and the next task goes on where each of them ends. Prefetching only hinders that.
"""

import dataclasses

from relaxkit.tir_kernels.cpu.blockwise import Blockwise
from relaxkit.tir_kernels.cpu.loops import CACHE_LINE, announce_weights, tasks
from relaxkit.tir_kernels.cpu.micro import Tile
from relaxkit.tir_kernels.cpu.product import Depth, panel_sums
from relaxkit.tir_kernels.cpu.writer import Writer
from relaxkit.tir_kernels.dims import Dim, ceil_div, is_static, least
from relaxkit.tir_kernels.script import Buffer, address, scratch, serial, store, when

# Fewer weights stay in the cache, and are not worth the code.
_FEWEST_WORDS = 1 << 16


def suits_single_row(columns: Dim, depth: Depth) -> bool:
    return is_static(columns, depth.total) and columns * depth.total >= _FEWEST_WORDS


def multiply_single_row(
    tile: Tile,
    columns: int,
    depth: Depth,
    left: Buffer,
    start: Dim,
    right: Buffer,
    writer: Writer,
    products: int,
) -> None:
    """Emit the product of the row at word `start` of `left`. The rest is as for `product.multiply`."""
    math, part = tile.arithmetic, tile.width // products
    panels = ceil_div(columns, part)
    # Wide panels keep enough lines on their way with two, and then divide better among the threads.
    streams = 4 if 4 * tile.width <= CACHE_LINE else 2
    each = ceil_div(panels, streams)
    announce_weights(address(right), each * streams * depth.total * tile.width, streams)
    for task in tasks(each, columns * depth.total):
        offsets, sums = (
            scratch("offsets", 1 + streams, "int64"),
            scratch("sums", streams * tile.width, math.result),
        )
        store(offsets, 0, start)
        with serial(streams) as stream:
            store(offsets, 1 + stream, least(stream * each + task, panels - 1) * (depth.total * tile.width))
        dataclasses.replace(tile, panels=streams).multiply(
            1,
            address(left),
            offsets,
            address(right),
            address(sums),
            depth.run if isinstance(math, Blockwise) else depth.total,
            segments=depth.segments,
            a_segment=depth.segment_stride,
        )
        with serial(streams) as stream, when(stream * each + task < panels):
            for j, results in panel_sums(
                tile, products, columns, stream * each + task, sums, stream * tile.width
            ):
                writer.write(0, j, results)
