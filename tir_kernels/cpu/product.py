"""Cache blocking and threading around the micro-kernel.

Weights are packed into panels one tile wide. Consecutive tasks go down the rows under one panel, which
stays in L2 while they prefetch the next; so each thread reads its own share of the weights, once.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from relaxkit.tir_kernels.cpu.blockwise import Blockwise
from relaxkit.tir_kernels.cpu.loops import coordinates, elements, tasks
from relaxkit.tir_kernels.cpu.micro import RowSplit, Tile
from relaxkit.tir_kernels.cpu.writer import Writer
from relaxkit.tir_kernels.dims import (
    Dim,
    as_expr,
    ceil_div,
    choose,
    is_static,
    least,
    most,
    product,
    same,
)
from relaxkit.tir_kernels.script import Buffer, Expr, address, define, scratch, serial, store, when

# Where a panel is too deep for L2, this many tiles share each block of it.
_TILES_PER_BLOCK = 6
# Shallow panels go side by side up to this many columns.
_COLUMNS_ABREAST = 128
# Shallow tiles are grouped until a task passes this many weights, to pay for setting it up.
_WORDS_PER_TASK = 32768
# A product takes as long as streaming one element does for every this many multiplications.
_PRODUCTS_PER_ELEMENT = 16
_COMPUTED_ONCE = ("total", "run", "blocks", "block_stride")


@dataclass(frozen=True, eq=False)
class Depth:
    """The K axis: `blocks` of `segments` of `run` steps. Strides count words of the left operand.

    The micro-kernel is called once for each block. `total` is the length of a packed column, with a
    `header` before each segment; it may cut the last block short.
    """

    total: Dim
    run: Dim
    segments: int = 1
    segment_stride: Dim = 0
    blocks: Dim = 1
    block_stride: Dim = 0
    header: int = 0

    @staticmethod
    def contiguous(values: Dim, tile: Tile) -> "Depth":
        """One row of `values` neighbours."""
        math = tile.arithmetic
        total, deepest = math.right_words(values), block_words(tile)
        if isinstance(math, Blockwise):
            return Depth(
                total, math.steps, ceil_div(values, math.block), math.left_words(1), header=math.right_header
            )
        blocks = most(ceil_div(total, deepest), 1)
        run = ceil_div(total, blocks)
        return Depth(total, run, blocks=blocks, block_stride=run)


def block_words(tile: Tile) -> int:
    """The depth at which a block fills a quarter of L2: it shares that with the next block and the rows."""
    return tile.arithmetic.machine.cache_bytes // 4 // (4 * tile.width)


def multiply(
    tile: Tile,
    *,
    batches: Dim,
    rows: Dim,
    columns: Dim,
    depth: Depth,
    left: Buffer,
    row_offset: Callable[[Dim, Dim], Dim],
    right: Buffer,
    batch_offset: Callable[[Dim], Dim],
    writer: Writer,
    place: Callable[[Dim, Dim], tuple[Dim, Dim]] = lambda _, row: (row, 0),
    panel_offset: Callable[[Dim], Dim] = lambda _: 0,
    products: int = 1,
) -> None:
    """Emit `batches` products. Under panel p, row r of batch b starts at word `row_offset(b, r)` +
    `panel_offset(p)` of `left`; the panels start at word `batch_offset(b)` of `right`. The result goes to the
    writer's row and first column `place(b, r)`. With several `products`, each has its part of every panel,
    and the epilogue gets them all.
    """
    part = tile.width // products
    panels, width, one_block = define("panels", ceil_div(columns, part)), tile.width, same(depth.blocks, 1)
    depth = replace(depth, **{name: define(name, getattr(depth, name)) for name in _COMPUTED_ONCE})
    panel_words, block_steps = depth.total * width, (depth.header + depth.run) * depth.segments
    split = RowSplit(rows, tile.rows)
    abreast = define("abreast", _panels_abreast(tile, depth, panels) if one_block else 1)
    per_task = define("per_task", _tiles_per_task(tile, depth, abreast) if one_block else _TILES_PER_BLOCK)
    single, slots = same(per_task, 1), abreast if one_block else per_task
    band_rows = define("band_rows", _band_rows(tile, panels * panel_words))
    bands = define("bands", most(ceil_div(rows, band_rows), 1))
    groups = define("groups", ceil_div(split.count, bands * per_task))

    # Fewer than four rows take as long as four: the weights must still be read.
    work = batches * panels * width * choose(rows > 0, most(rows, 4), 0) * most(depth.total, 16)
    # A convolution's groups share the cache lines of each output pixel, so they take a band of rows together.
    all_words = batches * panels * panel_words
    rows_first = is_static(all_words) and _fits_cache(tile, all_words)
    stripes = define("stripes", ceil_div(panels, abreast))
    extents = [*([bands, batches] if rows_first else [batches, bands]), stripes, groups]
    for task in tasks(product(extents), work // _PRODUCTS_PER_ELEMENT):
        batch, band, stripe, group = coordinates(task, extents)
        batch, band = (band, batch) if rows_first else (batch, band)
        share, first_panel = band * groups + group, stripe * abreast
        first = define("first", share if single else share * split.count // (bands * groups))
        last = least(share + 1, split.count) if single else (share + 1) * split.count // (bands * groups)
        count = define("count", last - first)
        across = (
            abreast
            if same(abreast, 1) or (is_static(panels, abreast) and panels % abreast == 0)
            else define("across", least(abreast, panels - first_panel))
        )
        weights = define("weights", batch_offset(batch) + first_panel * panel_words)
        sharers = groups * per_task if one_block else most(count, 1)
        ahead_step = define("ahead_step", least(ceil_div(4 * width, sharers), 64 * tile.prefetches))
        tile_size = tile.rows * width
        sums = scratch(
            "sums", (slots if is_static(slots) else _most_abreast(tile)) * tile_size, tile.arithmetic.result
        )
        offsets = scratch("offsets", tile.rows, "int64")

        with serial(depth.blocks) as block, serial(count) as t:
            start, height = define("start", split.start(first + t)), split.height(first + t)
            with serial(height) as i:
                store(offsets, i, row_offset(batch, start + i))
                with when(block == as_expr(depth.blocks - 1)), serial(across) as p:
                    row, column = place(batch, start + i)
                    writer.prefetch(row, column + (first_panel + p) * part, part)
            slot = 0 if one_block else t
            here = weights + block * block_steps * width
            run = depth.run if depth.segments > 1 else least(depth.run, depth.total - block * depth.run)
            upcoming = here + (depth.header + run) * depth.segments * width * abreast
            if not one_block:  # The next task starts this panel again, unless it is the band's last.
                upcoming = choose(tirx.all(block == depth.blocks - 1, group < groups - 1), weights, upcoming)
            ahead = least((group * per_task + t if one_block else t) * ahead_step // 4, width) * block_steps
            with serial(across) as p:
                left_word = block * depth.block_stride + panel_offset(first_panel + p)
                tile.multiply(
                    height,
                    address(left, left_word * tile.arithmetic.elements_per_word),
                    offsets,
                    address(right, here + p * panel_words),
                    address(sums, (slot + p) * tile_size),
                    run,
                    segments=depth.segments,
                    a_segment=depth.segment_stride,
                    accumulate=block,
                    ahead=address(right, upcoming + ahead + p * panel_words),
                    ahead_step=ahead_step,
                )
            with when(block == as_expr(depth.blocks - 1)), serial(height) as i, serial(across) as p:
                (row, column), line = place(batch, start + i), (slot + p) * tile_size + i * width
                for j, results in panel_sums(tile, products, columns, first_panel + p, sums, line):
                    writer.write(row, column + j, results)


def panel_sums(
    tile: Tile, products: int, columns: Dim, panel: Dim, sums: Buffer, start: Dim
) -> Iterator[tuple[Dim, list[Expr]]]:
    """Each of the `columns` that lies in a panel, with its sums from one row of a tile."""
    part, lanes = tile.width // products, tile.arithmetic.lanes
    kept = part if same(columns % part, 0) else define("kept", least(part, columns - panel * part))
    for j in elements(kept, lanes, same(columns % lanes, 0)):
        yield panel * part + j, [sums[start + n * part + j] for n in range(products)]


def _most_abreast(tile: Tile) -> int:
    return max(_COLUMNS_ABREAST // tile.width, 1)


def _panels_abreast(tile: Tile, depth: Depth, panels: Dim) -> Dim:
    """Panels that share a tile's rows while those are in L1, and the work of finding them."""
    fitting = define(
        "fitting", least(most(block_words(tile) // most(depth.total, 1), 1), _most_abreast(tile))
    )
    return most(ceil_div(panels, define("stripes", most(ceil_div(panels, fitting), 1))), 1)


def _tiles_per_task(tile: Tile, depth: Depth, abreast: Dim) -> Dim:
    return least(most(_WORDS_PER_TASK // most(depth.total * tile.width * abreast, 1), 1), 8)


def _fits_cache(tile: Tile, weight_words: Dim) -> Any:
    return weight_words * 4 <= tile.arithmetic.machine.cache_bytes // 4


def _band_rows(tile: Tile, weight_words: Dim) -> Dim:
    """Rows that pass under every panel before the next rows start."""
    # Weights that all fit in L2 are reread for free, and the output is then written row after row.
    return choose(_fits_cache(tile, weight_words), 8 * tile.rows, 64 * tile.rows)
