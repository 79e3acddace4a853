"""Cache blocking and threading around the micro-kernel.

Weights are packed into panels one tile wide. Consecutive tasks go down the rows under one panel, which
stays in L2 while they prefetch the next; so each thread reads its own share of the weights, once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from relaxkit.tir_kernels.cpu.blockwise import Blockwise
from relaxkit.tir_kernels.cpu.loops import elements, tasks
from relaxkit.tir_kernels.cpu.micro import RowSplit, Tile
from relaxkit.tir_kernels.dims import Dim, as_expr, ceil_div, choose, is_static, least, most, same, unravel
from relaxkit.tir_kernels.formula import Epilogue
from relaxkit.tir_kernels.script import Buffer, Expr, address, define, scratch, serial, store, when
from relaxkit.tir_kernels.vector_math import without_library_calls

# Where a panel is too deep for L2, this many tiles share each block of it.
_TILES_PER_BLOCK = 6
# A product takes as long as streaming one element does for every this many multiplications.
_PRODUCTS_PER_ELEMENT = 16

# finish(batch, row, panel, sums): store one row of a tile; sums(j) reads its column j.
Finish = Callable[[Dim, Dim, Dim, Callable[[Dim], Expr]], None]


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
        run = ceil_div(total, blocks) if is_static(total) else deepest
        return Depth(total, run, blocks=blocks, block_stride=run)


def block_words(tile: Tile) -> int:
    """The depth at which a block fills a quarter of L2: it shares that with the next block and the rows."""
    return tile.arithmetic.machine.cache_bytes // 4 // (4 * tile.width)


def multiply(
    tile: Tile,
    *,
    batches: Dim,
    rows: Dim,
    panels: Dim,
    depth: Depth,
    left: Buffer,
    row_offset: Callable[[Dim, Dim], Dim],
    right: Buffer,
    batch_offset: Callable[[Dim], Dim],
    finish: Finish,
) -> None:
    """Emit `batches` products. Row r of batch b starts at word `row_offset(b, r)` of `left`,
    and its panels at word `batch_offset(b)` of `right`."""
    width, one_block = tile.width, same(depth.blocks, 1)
    panel_words, block_steps = depth.total * width, (depth.header + depth.run) * depth.segments
    split = RowSplit(rows, tile.rows)
    per_task = 1 if one_block else _TILES_PER_BLOCK
    bands = define("bands", most(ceil_div(rows, _band_rows(tile, panels * panel_words)), 1))
    groups = define("groups", ceil_div(split.count, bands * per_task))

    # Fewer than four rows take as long as four: the weights must still be read.
    work = batches * panels * width * choose(rows > 0, most(rows, 4), 0) * most(depth.total, 16)
    for task in tasks(batches * bands * panels * groups, work // _PRODUCTS_PER_ELEMENT):
        batch, band, panel, group = (define("at", i) for i in unravel(task, [batches, bands, panels, groups]))
        share = band * groups + group
        first = define("first", share if one_block else share * split.count // (bands * groups))
        last = least(share + 1, split.count) if one_block else (share + 1) * split.count // (bands * groups)
        count = define("count", last - first)
        weights = define("weights", batch_offset(batch) + panel * panel_words)
        sharers = groups if one_block else most(count, 1)
        ahead_step = define("ahead_step", least(ceil_div(4 * width, sharers), 64 * tile.prefetches))
        sums = scratch("sums", per_task * tile.rows * width, tile.arithmetic.result)
        offsets = scratch("offsets", tile.rows, "int64")

        with serial(depth.blocks) as block, serial(count) as t:
            start, height = define("start", split.start(first + t)), split.height(first + t)
            with serial(height) as i:
                store(offsets, i, row_offset(batch, start + i))
            here = weights + block * block_steps * width
            run = depth.run if depth.segments > 1 else least(depth.run, depth.total - block * depth.run)
            upcoming = here + (depth.header + run) * depth.segments * width
            if not one_block:  # The next task starts this panel again, unless it is the band's last.
                upcoming = choose(tirx.all(block == depth.blocks - 1, group < groups - 1), weights, upcoming)
            ahead = least((group if one_block else t) * ahead_step // 4, width) * block_steps
            tile.multiply(
                height,
                address(left, block * depth.block_stride * tile.arithmetic.elements_per_word),
                offsets,
                address(right, here),
                address(sums, t * tile.rows * width),
                run,
                segments=depth.segments,
                a_segment=depth.segment_stride,
                accumulate=block,
                ahead=address(right, upcoming + ahead),
                ahead_step=ahead_step,
            )
            with when(block == as_expr(depth.blocks - 1)), serial(height) as i:
                finish(batch, start + i, panel, lambda j: sums[(t * tile.rows + i) * width + j])  # noqa: B023


def _band_rows(tile: Tile, weight_words: Dim) -> Dim:
    """Rows that pass under every panel before the next rows start."""
    # Weights that all fit in L2 are reread for free, and the output is then written row after row.
    return choose(weight_words * 4 <= tile.arithmetic.machine.cache_bytes // 4, 8 * tile.rows, 64 * tile.rows)


class Writer:
    """Applies an epilogue to finished sums, and stores them into a row-major output."""

    def __init__(
        self, epilogue: Epilogue, operands: Sequence[Buffer], out: Buffer, columns: Dim, lanes: int
    ) -> None:
        self.epilogue, self.operands, self.out = epilogue, operands, out
        self.columns, self.lanes = columns, lanes

    def row(
        self, row: Dim, first: Dim, count: Dim, results: Callable[[Dim], Sequence[Expr]], whole: bool
    ) -> None:
        """Store `count` columns from `first` on; `results(j)` gives the sums for column `first + j`.

        `whole` promises that the count is a multiple of the vector width.
        """
        for j in elements(count, self.lanes, whole):
            operands = list(self.epilogue.load(self.operands, row, first + j))
            value = without_library_calls(self.epilogue(results(j), operands))
            store(self.out, row * self.columns + first + j, value)

    def panel(self, row: Dim, panel: Dim, width: int, results: Callable[[Dim], Sequence[Expr]]) -> None:
        """Store one row of a panel `width` columns wide, which the output's edge may cut short."""
        static = is_static(self.columns)
        count = width if static and self.columns % width == 0 else least(width, self.columns - panel * width)
        self.row(
            row, panel * width, define("columns", count), results, static and self.columns % self.lanes == 0
        )
