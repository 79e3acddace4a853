"""Three schedules for a block "product" and the block "epilogue" that reads it.

Weights are packed into panels one tile wide. Each schedule emits its loops where it is called.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.script import tirx as T

from relaxkit.tir_kernels.cpu.gemm.bands import Bands, Groups
from relaxkit.tir_kernels.cpu.gemm.micro import multiply_tile, prefetch_step
from relaxkit.tir_kernels.cpu.gemm.product import Depth, Gemm
from relaxkit.tir_kernels.cpu.loops import rolled
from relaxkit.tir_kernels.cpu.lowering import Intrinsic, Lowering
from relaxkit.tir_kernels.cpu.memory import CACHE_LINE, announce_weights, prefetch, scratch
from relaxkit.tir_kernels.dims import (
    Dim,
    as_dim,
    ceil_div,
    choose,
    find_all,
    is_static,
    least,
    most,
    same,
)
from relaxkit.tir_kernels.formats.blockwise import Blockwise
from relaxkit.tir_kernels.script import ANY, Buffer, Expr, define, i64, reshaped, substituted, when

# A product takes as long as streaming one element does for every this many multiplications.
_PRODUCTS_PER_ELEMENT = 16
# The schedules that sum all of K in one run stop here, before its error shows.
LONGEST_RUN = 1 << 15
# Where a panel is too deep for L2, this many tiles share each block of it.
_TILES_PER_BLOCK = 6
# Fewer weights stay in the cache, and are not worth a GEMV's code.
_FEWEST_GEMV_WORDS = 1 << 16
_ROWS_PER_UNPACKING = 384


def tiled(blocks: tvm.IRModule, p: Gemm, left: Buffer, weights: Buffer) -> None:
    """Consecutive tasks go down the rows under one panel, which stays in L2 while they prefetch the next."""
    if any(same(size, 0) for size in (*p.starts.shape, p.columns)):
        return
    sch = s_tir.Schedule(blocks)
    *batch, i, j = sch.get_loops("epilogue")
    group, tile, row = _split(sch, i, _TILES_PER_BLOCK if p.is_deep else 1, p.tile.rows)
    panel, lane = _split(sch, j, p.panel_columns)
    sch.reorder(panel, group, tile, row, lane)
    # A tile's sums go through the epilogue while they are in L1. Deep weights pass block by block.
    sch.compute_at("product", group, preserve_unit_loops=True)
    for loop in (*batch, panel, group):
        sch.parallel(loop)
    sch.vectorize(lane)

    p = dataclasses.replace(p, depth=Depth(*(define(*field) for field in vars(p.depth).items())))
    groups = Groups(p, _extent(sch, tile), _extent(sch, row))
    bands = Bands(p, groups)
    step = define("ahead_step", prefetch_step(p.tile, groups.size if p.is_deep else bands.groups))

    def right(batch: Dim, panel: Dim, block: Dim, tile: Dim) -> tuple[Expr, Expr, Dim]:
        """A block of weights, and this tile's share of those that come next."""
        depth, panel = p.depth, (p.matrices.offset(batch) if p.matrices else batch) * p.panels + panel
        after = (
            block * depth.block_rows + (depth.header + depth.steps_in(block)) * depth.segments * bands.across
        )
        if p.is_deep:  # The next task starts this panel again, unless it is the band's last.
            after = choose(tirx.all(block == depth.blocks - 1, bands.group < bands.groups - 1), 0, after)
        turn = tile if p.is_deep else bands.group
        share = least(turn * step // p.tile.word_bytes, p.tile.width) * depth.block_rows
        return weights[panel, block * depth.block_rows, 0], weights[panel, after, share], step

    intrinsics = {"product": _register_tiles(sch, p, groups, left, right)}
    with rolled():
        Lowering(sch, p.tile.format.lanes, _work(p), intrinsics, {row: groups.at}, bands.tasks).emit()


def suits_gemv(p: Gemm) -> bool:
    return p.columns * p.depth.total >= _FEWEST_GEMV_WORDS and p.depth.total <= LONGEST_RUN


def gemv(blocks: tvm.IRModule, p: Gemm, left: Buffer, weights: Buffer) -> None:
    """One row waits for memory, and a CPU fetches several long streams faster than one.

    So a task takes panels that lie far apart, and the next task goes on where each of them ends.
    """
    sch, tile, depth = s_tir.Schedule(blocks), p.tile, p.depth
    # Wide panels keep enough lines on their way with two, and then divide better among the threads.
    streams = 4 if 4 * tile.width <= CACHE_LINE else 2
    each, outer = ceil_div(p.panels, streams), []
    for block, width in (("product", tile.width), ("epilogue", p.panel_columns)):
        i, j, *_ = sch.get_loops(block)
        stream, task, lane = _split(sch, j, each, width)
        sch.reorder(task, i, stream, lane)
        outer.append(task)
    sch.vectorize(lane)
    sch.parallel(sch.merge(*outer))

    def multiply(_: Dim, column: Dim) -> Callable[..., Expr]:
        sums, first = scratch((streams, tile.width), tile.format.result), column // tile.width
        multiply_tile(
            dataclasses.replace(tile, panels=streams),
            1,
            _words(p, left)[p.starts.start, 0],
            weights[first, 0, 0],
            sums[0, 0],
            depth.run if isinstance(tile.format, Blockwise) else depth.total,
            segments=depth.segments,
            a_segment=depth.segment_stride,
            panel_step=each * depth.total,
            last_panel=(p.panels - 1 - first) * depth.total,
        )
        return lambda _, j: sums[j // (each * tile.width), j % tile.width]

    announce_weights(weights, each * streams * depth.total * tile.width * tile.word_bytes, streams)
    Lowering(sch, tile.format.lanes, p.columns * depth.total, {"product": multiply}).emit()


def unpacking(
    blocks: tvm.IRModule,
    p: Gemm,
    left: Buffer,
    unpack: Callable[[Dim, Dim], Buffer],
    ahead: Callable[[Dim], tuple[Expr, Dim]] | None = None,
) -> None:
    """A task runs the block "unpack" on its own panel, and then takes a band of rows through it.

    `unpack` makes a float32 panel, given its batch and number. `ahead` gives what to prefetch meanwhile.
    """
    sch = s_tir.Schedule(blocks)
    *batch, i, j = sch.get_loops("epilogue")
    band, tile, row = _split(sch, i, _ROWS_PER_UNPACKING // p.tile.rows, p.tile.rows)
    panel, lane = _split(sch, j, p.panel_columns)
    sch.reorder(band, panel, tile, row, lane)
    sch.compute_at("product", tile, preserve_unit_loops=True)
    sch.compute_at("unpack", panel, preserve_unit_loops=True)
    for loop in (*batch, band, panel):
        sch.parallel(loop)
    sch.vectorize(lane)
    groups, own = Groups(p, 1, _extent(sch, row)), []

    def fill(*origin: Dim) -> Callable[..., Expr]:
        own.append(unpack((0, *origin)[-3], origin[-1] // p.tile.width))
        return lambda *at: own[0][at[-2:]]

    def right(_: Dim, panel: Dim, block: Dim, tile: Dim) -> tuple[Expr, Expr, Dim]:
        return own[0][block * p.depth.run, 0], *(ahead(panel) if ahead else (own[0][0, 0], 0))

    intrinsics = {"unpack": fill, "product": _register_tiles(sch, p, groups, left, right)}
    Lowering(sch, p.tile.format.lanes, _work(p), intrinsics, {row: groups.at}).emit()


def _split(sch: s_tir.Schedule, loop: Any, *factors: int) -> list[Any]:
    """`sch.split(loop, [None, *factors])`, with no factor larger than is of use."""
    left, fitted = _extent(sch, loop), list[Dim]()
    for factor in reversed(factors):
        fitted.insert(0, min(factor, left) if is_static(left) else factor)
        left = ceil_div(left, fitted[0])
    return sch.split(loop, [None, *fitted])


def _extent(sch: s_tir.Schedule, loop: Any) -> Dim:
    return as_dim(sch.get(loop).extent)


def _words(p: Gemm, left: Buffer) -> Buffer:
    return reshaped(left, (ANY, p.tile.format.elements_per_word))


def _work(p: Gemm) -> Dim:
    """Fewer than four rows take as long as four: the weights must still be read."""
    (batches, rows), words = p.starts.shape, p.panels * p.tile.width * most(p.depth.total, 16)
    return batches * choose(rows > 0, most(rows, 4), 0) * words // _PRODUCTS_PER_ELEMENT


def _register_tiles(
    sch: s_tir.Schedule,
    p: Gemm,
    groups: Groups,
    left: Buffer,
    right: Callable[..., tuple[Expr, Expr, Dim]],
) -> Intrinsic:
    """The intrinsic for a group of tiles: it calls the micro-kernel for each."""
    tiles, height, width, depth, words = groups.places, groups.height, p.tile.width, p.depth, _words(p, left)

    def multiply(*origin: Dim) -> Callable[..., Expr]:
        batch, row, column = (0, *origin)[-3:]
        own, panel = define("group", row // (tiles * height)), define("panel", column // width)
        sums, starts = scratch((tiles * height, width), p.tile.format.result), scratch([height], "int64")
        group = panel // p.regroups[0] * p.regroups[1] if p.regroups else 0
        with T.grid(i64(depth.blocks), i64(groups.tiles_in(own))) as (block, t):
            first, count = groups.tile(own, t)
            with T.serial(i64(count)) as i:
                T.buffer_store(starts, i64(p.starts.offset(batch, first + i)), [i])
                with when(block == depth.blocks - 1):
                    _prefetch_epilogue(sch, p, batch, first + i, panel * p.panel_columns)
            b, ahead, ahead_step = right(batch, panel, block, t)
            multiply_tile(
                p.tile,
                count,
                words[block * depth.block_stride + group, 0],
                b,
                sums[t * height, 0],
                depth.steps_in(block),
                starts=starts,
                segments=depth.segments,
                a_segment=depth.segment_stride,
                accumulate=block,
                ahead=ahead,
                ahead_step=ahead_step,
            )
        return lambda *at: sums[at[-2:]]

    return multiply


def _prefetch_epilogue(sch: s_tir.Schedule, p: Gemm, batch: Dim, row: Dim, first: Dim) -> None:
    """What it reads and writes of one row under one panel: too little for the CPU to foresee."""
    block, line = sch.get(sch.get_sblock("epilogue")), CACHE_LINE // 4
    axes, out = [axis.var for axis in block.iter_vars], block.body.buffer[tuple(block.body.indices)]
    sums = sch.get(sch.get_sblock("product")).body.buffer
    loads = [load for load in find_all(block.body.value, tvm.ir.TensorLoad) if not load.source.same_as(sums)]
    streamed = [load for load in loads if set(axes[-2:]) <= set(find_all(load.indices, tirx.Var))]
    straddles = not same(as_dim(out.source.ty.shape[-1]) % line, 0)
    for column in [*range(0, p.panel_columns, line), *[p.panel_columns - 1] * straddles]:
        at = dict(zip(axes, i64([batch, row, first + column])[-len(axes) :], strict=True))
        for access in (out, *streamed):
            T.evaluate(prefetch(substituted(access, at), for_writing=access is out))
