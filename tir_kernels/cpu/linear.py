"""Linear layers and matrix products, with an epilogue applied to each tile as it is finished."""

import tvm

from relaxkit.tir_kernels.cpu.arithmetic import Arithmetic
from relaxkit.tir_kernels.cpu.loops import announce_weights, elements, tasks
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.micro import Tile
from relaxkit.tir_kernels.cpu.product import Depth, multiply
from relaxkit.tir_kernels.cpu.single_row import multiply_single_row, suits_single_row
from relaxkit.tir_kernels.cpu.transpose import copy_transposed
from relaxkit.tir_kernels.cpu.writer import Writer
from relaxkit.tir_kernels.dims import Shape, ceil_div, least, product, same, unravel
from relaxkit.tir_kernels.formula import NO_EPILOGUE, Epilogue
from relaxkit.tir_kernels.script import Buffer, Kernel, address, define, either, scratch, serial, store
from relaxkit.tir_kernels.view import View


def linear(
    math: Arithmetic,
    x: View,
    columns: int,
    out_shape: Shape,
    epilogue: Epilogue = NO_EPILOGUE,
    products: int = 1,
) -> tvm.IRModule:
    """main(x, packed weights, *operands, out), for x of shape (..., K), dense along K.

    With two products, each panel holds the same columns of two matrices, and the epilogue gets both sums.
    """
    tile = Tile.fitting(math, columns, products)
    rows, depth, part = product(x.shape[:-1]), x.shape[-1], tile.width // products
    panels = ceil_div(columns, part)
    with Kernel() as kernel:
        left = kernel.input("x", x.base, x.dtype)
        right = kernel.input("weights", (panels, math.right_words(depth), tile.width), math.word)
        operands = kernel.operands(epilogue.operands)
        out = kernel.output("out", out_shape, epilogue.dtype(math.result))
        writer = Writer(epilogue, operands, out, columns, math.lanes)
        if math.word != "float32":
            source, words = left, math.left_words(depth)
            left = math.staging_buffer(rows * words)
            for row in tasks(rows, rows * depth):
                math.stage(source, define("start", x.offset(row, 0)), depth, left, row * words)
            x = View.of((rows, words))
        steps = Depth.contiguous(depth, tile)
        for single in either(suits_single_row(columns, steps) and rows == 1):
            if single:
                multiply_single_row(tile, columns, steps, left, x.offset(0, 0), right, writer, products)
                continue
            announce_weights(address(right), panels * steps.total * tile.width)
            multiply(
                tile,
                batches=1,
                rows=rows,
                columns=columns,
                depth=steps,
                left=left,
                row_offset=lambda _, row: x.offset(row, 0),
                right=right,
                batch_offset=lambda _: 0,
                writer=writer,
                products=products,
            )
    return kernel.module


def matmul(
    machine: Machine, a: View, b: View, out_shape: Shape, epilogue: Epilogue = NO_EPILOGUE
) -> tvm.IRModule:
    """main(a, b, *operands, out), for a (..., M, K), dense along K, and b (..., K, N) known only at run time.

    The leading axes broadcast. b is packed first, once for each of its own matrices.
    """
    *own_batch, depth, columns = b.shape
    tile = Tile.fitting(Arithmetic(machine), columns)
    panels = ceil_div(columns, tile.width)
    matrix_words = product([panels, depth, tile.width])
    if same(product(own_batch), 1):
        batch, rows = (), product(a.shape[:-1])
    else:
        batch, rows = _broadcast(a.shape[:-2], tuple(own_batch)), a.shape[-2]
        a = a.broadcast_to((*batch, rows, depth))
    matrices = View.of(own_batch if batch else ()).broadcast_to(batch)
    with Kernel() as kernel:
        left, right = kernel.input("a", a.base), kernel.input("b", b.base)
        operands = kernel.operands(epilogue.operands)
        writer = Writer(epilogue, operands, kernel.output("out", out_shape), columns, machine.lanes)
        packed = scratch("packed", product(own_batch) * matrix_words + 1)
        _pack(machine, b, right, packed, tile.width)
        multiply(
            tile,
            batches=product(batch),
            rows=rows,
            columns=columns,
            depth=Depth.contiguous(depth, tile),
            left=left,
            row_offset=lambda at, row: a.offset(at, row, 0) if batch else a.offset(row, 0),
            right=packed,
            batch_offset=lambda at: matrices.offset(at) * matrix_words,
            writer=writer,
            place=lambda at, row: (at * rows + row, 0),
        )
    return kernel.module


def _broadcast(a: Shape, b: Shape) -> Shape:
    a, b = ((1,) * (max(len(a), len(b)) - len(shape)) + shape for shape in (a, b))
    return tuple(y if same(x, 1) else x for x, y in zip(a, b, strict=True))


def _pack(machine: Machine, view: View, source: Buffer, packed: Buffer, width: int) -> None:
    """What `pack_panels` does for constants. The view is dense along one of its last two axes."""
    *batch, depth, columns = view.shape
    panels = ceil_div(columns, width)
    for task in tasks(product(batch) * panels, product(view.shape)):
        matrix, panel = unravel(task, [product(batch), panels])
        start = define("start", view.offset(matrix, 0, panel * width))
        count = define("count", least(width, columns - panel * width))
        for cut_short in either(count < width):
            if cut_short:  # Stale values there could be subnormal, which is slow.
                for i in elements(depth * width, machine.lanes, whole=True):
                    store(packed, task * depth * width + i, tvm.tirx.const(0, "float32"))
        if view.is_dense_along(-1):
            with serial(depth) as k:
                for j in elements(count, machine.lanes):
                    store(packed, (task * depth + k) * width + j, source[start + k * view.stride(-2) + j])
        else:
            copy_transposed(
                machine, source, start, view.stride(-1), packed, task * depth * width, width, count, depth
            )
