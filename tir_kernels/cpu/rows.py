"""Norms and softmax: one task takes a row, and passes over it while it is in the cache."""

from collections.abc import Callable

import tvm
from tvm import tirx

from relaxkit.tir_kernels.cpu.loops import elements, fold_lanes, load, splat, tasks
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.writer import Writer
from relaxkit.tir_kernels.dims import Dim, Shape, is_static, product
from relaxkit.tir_kernels.formula import Epilogue
from relaxkit.tir_kernels.script import Buffer, Expr, Kernel, Variable, serial, store
from relaxkit.tir_kernels.vector_math import exp_nonpositive, let

# Independent accumulators, to hide the latency of an addition.
_CHAINS = 4


def reduce_row(
    machine: Machine,
    row: Buffer,
    start: Dim,
    length: Dim,
    combine: Callable[[Expr, Expr], Expr] = tirx.Add,
    initial: float = 0.0,
    term: Callable[[Expr], Expr] = lambda x: x,
) -> Expr:
    """Combine term(x) over a row; `term` gets vectors as well as scalars."""
    total, done = tirx.const(initial, "float32"), 0
    for lanes in (_CHAINS * machine.lanes, machine.lanes, 1):
        count = (length - done) // lanes
        if is_static(count) and count == 0:
            continue
        partial = Variable("partial", splat(tirx.const(initial, "float32"), lanes))
        with serial(count) as i:
            partial.set(combine(partial.get(), term(load(row, start + done + i * lanes, lanes))))
        total, done = combine(total, fold_lanes(partial.get(), lanes, combine)), length // lanes * lanes
    return Variable("total", total).get()


def norm(
    machine: Machine,
    shape: Shape,
    axes: int,
    epsilon: float,
    centre: bool,
    addends: int,
    keep_sum: bool,
    out_shape: Shape,
    epilogue: Epilogue,
) -> tvm.IRModule:
    """main(*addends, *operands, [sum,] out): LayerNorm if `centre`, else RMSNorm, over the last `axes` axes.

    The variance is taken around the mean, in a second pass, so a large mean does not cancel it.
    """
    rows, length = product(shape[:-axes]), product(shape[-axes:])
    columns = shape[-1]
    with Kernel() as kernel:
        inputs = [kernel.input(f"x{i}", shape) for i in range(addends)]
        operands = kernel.operands(epilogue.operands)
        sums = kernel.output("sum", shape) if keep_sum else None
        out = kernel.output("out", out_shape)
        writer = Writer(epilogue, operands, out, columns, machine.lanes)
        x = inputs[0] if addends == 1 else out if sums is None else sums
        count = tirx.Cast("float32", tirx.const(length, "int64") if is_static(length) else length)
        for row in tasks(rows, 2 * rows * length):
            start = row * length
            for j in elements(length, machine.lanes) if addends > 1 else ():
                store(x, start + j, inputs[0][start + j] + inputs[1][start + j])
            mean = tirx.const(0, "float32")
            if centre:
                mean = Variable("mean", reduce_row(machine, x, start, length) / count).get()
            squares = reduce_row(machine, x, start, length, term=lambda v: let(v - mean, lambda d: d * d))  # noqa: B023
            scale = Variable("scale", 1.0 / tirx.sqrt(squares / count + epsilon)).get()
            lines = product(shape[-axes:-1])
            with serial(lines) as line:
                first = start + line * columns
                for j in elements(columns, machine.lanes):
                    writer.write(row * lines + line, j, [(x[first + j] - mean) * scale])
    return kernel.module


def softmax(machine: Machine, shape: Shape) -> tvm.IRModule:
    """main(x, out): softmax along the last axis."""
    rows, length = product(shape[:-1]), shape[-1]
    with Kernel() as kernel:
        x, out = kernel.input("x", shape), kernel.output("out", shape)
        for row in tasks(rows, 4 * rows * length):
            start = row * length
            largest = reduce_row(machine, x, start, length, tirx.Max, float("-inf"))
            for j in elements(length, machine.lanes):
                store(out, start + j, exp_nonpositive(x[start + j] - largest))
            scale = Variable("scale", 1.0 / reduce_row(machine, out, start, length)).get()
            for j in elements(length, machine.lanes):
                store(out, start + j, out[start + j] * scale)
    return kernel.module
