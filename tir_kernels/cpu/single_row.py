"""The product for one row, as in decoding, where a tile is narrow.

Such a product waits for memory, and a CPU fetches several long streams faster than one. So each task takes
panels that lie far apart, and the next task goes on where each of them ends. Prefetching only hinders that.
"""

import dataclasses

from relaxkit.tir_kernels.cpu.blockwise import Blockwise
from relaxkit.tir_kernels.cpu.loops import CACHE_LINE, tasks
from relaxkit.tir_kernels.cpu.micro import Tile
from relaxkit.tir_kernels.cpu.product import Depth, panel_sums
from relaxkit.tir_kernels.cpu.writer import Writer
from relaxkit.tir_kernels.dims import Dim, ceil_div, is_static, least
from relaxkit.tir_kernels.script import Buffer, address, scratch, serial, store, when

_STREAMS = 4
# Fewer weights stay in the cache, and are not worth the code.
_FEWEST_WORDS = 1 << 16


def suits_single_row(tile: Tile, columns: Dim, depth: Depth) -> bool:
    narrow = (
        4 * tile.width <= CACHE_LINE and tile.vectors * _STREAMS <= tile.arithmetic.machine.registers // 2
    )
    return narrow and is_static(columns, depth.total) and columns * depth.total >= _FEWEST_WORDS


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
    each = ceil_div(panels, _STREAMS)
    for task in tasks(each, columns * depth.total):
        offsets, sums = (
            scratch("offsets", 1 + _STREAMS, "int64"),
            scratch("sums", _STREAMS * tile.width, math.result),
        )
        store(offsets, 0, start)
        with serial(_STREAMS) as stream:
            store(offsets, 1 + stream, least(stream * each + task, panels - 1) * (depth.total * tile.width))
        dataclasses.replace(tile, panels=_STREAMS).multiply(
            1,
            address(left),
            offsets,
            address(right),
            address(sums),
            depth.run if isinstance(math, Blockwise) else depth.total,
            segments=depth.segments,
            a_segment=depth.segment_stride,
        )
        with serial(_STREAMS) as stream, when(stream * each + task < panels):
            for j, results in panel_sums(
                tile, products, columns, stream * each + task, sums, stream * tile.width
            ):
                writer.write(0, j, results)
