"""Linear layers and matrix products: what they compute as blocks, and which schedule each size gets."""

import tvm
from tvm import s_tir, tirx
from tvm.script import tirx as T

from relaxkit.tir_kernels.cpu.gemm.product import Depth, Gemm, block_words
from relaxkit.tir_kernels.cpu.gemm.schedules import LONGEST_RUN, gemv, suits_gemv, tiled, unpacking
from relaxkit.tir_kernels.cpu.loops import in_vectors, span, tasks
from relaxkit.tir_kernels.cpu.lowering import rebuilt
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.memory import announce_weights, scratch
from relaxkit.tir_kernels.cpu.rows.transpose import copy_transposed
from relaxkit.tir_kernels.cpu.tail import Tail
from relaxkit.tir_kernels.dims import Dim, Shape, ceil_div, is_static, least, product, same
from relaxkit.tir_kernels.formats.float32 import Float32
from relaxkit.tir_kernels.formats.format import Format, Tile
from relaxkit.tir_kernels.formula import NO_EPILOGUE, Epilogue
from relaxkit.tir_kernels.script import (
    ANY,
    Buffer,
    Computed,
    Expr,
    as_module,
    i64,
    matrix_of,
    once,
    reshaped,
    tensor,
    viewed,
    with_shape,
)
from relaxkit.tir_kernels.view import View, batched


def linear(
    fmt: Format,
    x: View,
    columns: int,
    out_shape: Shape,
    epilogue: Epilogue = NO_EPILOGUE,
    products: int = 1,
    balanced: bool = False,
    scheduled: bool = True,
) -> tvm.IRModule:
    """main(x, packed weights, *operands, out), for x of shape (..., K), dense along K.

    `balanced` weights are followed by K centres and K factors, and take (x - centres) × factors.
    With two products, each panel holds the same columns of two matrices, and the epilogue gets both sums.
    """
    tile, tail = fmt.tile(columns, products), Tail(epilogue)
    rows, depth, width = product(x.shape[:-1]), x.shape[-1], tile.width
    panels, share = ceil_div(columns * products, width), width // products

    def evened(value: Expr, balance: Buffer, k: Dim) -> Expr:
        return (value - balance[0, k]) * balance[1, k] if balanced else value

    def packed_column(j: Dim, part: int) -> Dim:
        return j if products == 1 else j // share * width + part * share + j % share

    @T.prim_func(s_tir=True, check_well_formed=False)
    def main(
        source: tensor(x.base, x.dtype),
        packed: tensor((panels, fmt.right_words(depth), width), fmt.word),
        balance: tensor((2, depth)),
        out: tensor(out_shape, epilogue.dtype(fmt.result)),
    ) -> None:
        X, Out = viewed(source, x), with_shape(out, (rows, columns))
        W = T.sblock_alloc_buffer(i64((depth, panels * width)), fmt.result)
        Sums = T.sblock_alloc_buffer(i64((rows, panels * width)), fmt.result)
        for k, j in T.grid(*W.shape):
            with T.sblock("unpack"):
                vk, vj = T.axis.remap("SS", [k, j])
                W[vk, vj] = fmt.widened(packed, vj // width, vk, vj % width)
        for i, j, k in T.grid(*Sums.shape, i64(depth)):
            with T.sblock("product"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    Sums[vi, vj] = tirx.const(0, fmt.result)
                Sums[vi, vj] += fmt.activation(evened(X[vi, vk], balance, vk)) * W[vk, vj]
        for i, j in T.grid(*Out.shape):
            with T.sblock("epilogue"):
                vi, vj = T.axis.remap("SS", [i, j])
                Out[vi, vj] = tail([Sums[vi, packed_column(vj, part)] for part in range(products)], vi, vj)

    blocks = as_module(main, tail, without=["balance"] * (not balanced), scheduled=False)
    # Weights are decoded in registers, unless many rows share them.
    (plain := s_tir.Schedule(blocks)).compute_inline("unpack")
    if not scheduled:
        return plain.mod
    source, packed, balance, _ = main.params
    starts = (View.of((rows, fmt.left_words(depth))) if fmt.stages else x).row_starts()
    p = Gemm(tile, starts, columns, Depth.contiguous(depth, tile), products)
    wide = Tile(Float32(fmt.machine), tile.vectors)
    in_float32 = Gemm(wide, x.row_starts(), columns, Depth.contiguous(depth, wide, LONGEST_RUN), products)

    def widen(_: Dim, panel: Dim) -> Buffer:
        steps, parts = i64([ceil_div(depth, fmt.parts), fmt.parts])
        own = scratch((ceil_div(depth, fmt.parts) * fmt.parts, width))
        with T.serial(steps) as step, T.unroll(parts) as part, T.unroll(tile.vectors) as j:
            k, lanes = step * parts + part, span(j * fmt.lanes, fmt.lanes)
            T.buffer_store(own, fmt.widened(packed, panel, k, lanes), [k, lanes])
        return own

    def ahead(panel: Dim) -> tuple[Expr, Dim]:
        return packed[panel + 1, 0, 0], fmt.right_words(depth) * width * tile.word_bytes // depth

    @T.prim_func(s_tir=True, check_well_formed=False)
    def variants() -> None:
        if fmt.widens(rows):
            unpacking(blocks, in_float32, source, widen, ahead)
        else:
            left = T.meta_var(fmt.staging_buffer([rows], depth) if fmt.stages else source)
            if fmt.stages:
                with tasks(rows, work=rows * depth) as row:
                    values = reshaped(source, (depth,), x.offset(row, 0))
                    scaled = T.meta_var(Computed(lambda k: evened(values[k], balance, k)))
                    fmt.stage(scaled, reshaped(left, left.shape[1:], row * left.shape[1]), depth)
            if suits_gemv(p) and rows == 1:
                gemv(plain.mod, p, left, packed)
            else:
                announce_weights(packed, product(packed.shape) * tile.word_bytes)
                tiled(plain.mod, p, left, packed)

    return rebuilt(blocks, variants)


def matmul(
    machine: Machine,
    a: View,
    b: View,
    out_shape: Shape,
    epilogue: Epilogue = NO_EPILOGUE,
    scheduled: bool = True,
) -> tvm.IRModule:
    """main(a, b, *operands, out), for a (..., M, K), dense along K, and b (..., K, N) known only at run time.

    The leading axes broadcast. b is dense along one of its last two.
    """
    (*own_batch, depth, columns), tail = b.shape, Tail(epilogue)
    batch, each_a, each_b = batched(a, b)
    starts, tile = each_a.row_starts(len(batch)), Float32(machine).tile(columns)
    (count, rows), width, panels = starts.shape, tile.width, ceil_div(columns, tile.width)

    @T.prim_func(s_tir=True, check_well_formed=False)
    def main(left: tensor(a.base), right: tensor(b.base), out: tensor(out_shape)) -> None:
        A, B, Out = viewed(left, each_a), viewed(right, each_b), with_shape(out, (count * rows, columns))
        W = T.sblock_alloc_buffer(i64((count, depth, columns)))
        Sums = T.sblock_alloc_buffer(i64((count, rows, columns)))
        for n, k, j in T.grid(*W.shape):
            with T.sblock("unpack"):
                vn, vk, vj = T.axis.remap("SSS", [n, k, j])
                W[vn, vk, vj] = B[vn, vk, vj]
        for n, i, j, k in T.grid(*Sums.shape, i64(depth)):
            with T.sblock("product"):
                vn, vi, vj, vk = T.axis.remap("SSSR", [n, i, j, k])
                with T.init():
                    Sums[vn, vi, vj] = 0.0
                Sums[vn, vi, vj] += (A[vn, vi, vk] if len(batch) > 0 else A[vi, vk]) * W[vn, vk, vj]
        for n, i, j in T.grid(*Sums.shape):
            with T.sblock("epilogue"):
                vn, vi, vj = T.axis.remap("SSS", [n, i, j])
                Out[vn * rows + vi, vj] = tail([Sums[vn, vi, vj]], vn * rows + vi, vj)

    blocks, (left, right, _) = as_module(main, tail, scheduled=False), main.params
    (plain := s_tir.Schedule(blocks)).compute_inline("unpack")
    if not scheduled:
        return plain.mod
    matrices = View.of(own_batch if batch else ()).broadcast_to(batch)
    p = Gemm(tile, starts, columns, Depth.contiguous(depth, tile), matrices=matrices)

    @T.inline
    def pack(own: Buffer, matrix: Dim, panel: Dim) -> None:
        source, filled = matrix_of(right, b, matrix), once(least(width, columns - panel * width))
        if filled < width:  # Stale values there could be subnormal, which is slow.
            for k in T.serial(i64(depth)):
                for j in in_vectors(width, machine.lanes):
                    own[k, j] = 0.0
        if b.is_dense_along(-1):
            for k in T.serial(i64(depth)):
                for j in in_vectors(filled, machine.lanes):
                    own[k, j] = source[k, panel * width + j]
        else:
            copy_transposed(machine, source[0, panel * width], b.stride(-1), own[0, 0], width, filled, depth)

    def pack_own(matrix: Dim, panel: Dim) -> Buffer:
        pack(own := scratch((depth, width)), matrix, panel)
        return own

    # Many shallow matrices are each used briefly: packing them all first would push them out of the cache.
    is_shallow = is_static(depth) and depth <= block_words(tile) and not same(depth * rows * columns, 0)
    is_brief = is_shallow and len(batch) > 0 and same(product(own_batch), count)

    @T.prim_func(s_tir=True, check_well_formed=False)
    def variants() -> None:
        if is_brief:
            unpacking(blocks, p, left, pack_own)
        else:
            packed = scratch((product(own_batch) * panels, depth, width))
            with tasks(product(own_batch), panels, work=product(b.shape)) as (matrix, panel):
                pack(reshaped(packed, (ANY, width), (matrix * panels + panel) * depth * width), matrix, panel)
            tiled(plain.mod, p, left, packed)

    return rebuilt(blocks, variants)
