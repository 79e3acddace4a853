"""A schedule for any PrimFunc that has none.

Cheap producers are inlined. In each block that remains, the outer loops go to the threads and the
axis that is contiguous in memory goes to the vector lanes, also when it is the one being reduced.
"""

import contextlib
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.s_tir.schedule import ScheduleError

from relaxkit.tir_kernels.cpu.loop_rewrites import finish_loops, with_wrapping_kept
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.dims import as_dim, find_all, is_static, product, same
from relaxkit.tir_kernels.exact import with_exact_values
from relaxkit.tir_kernels.vector_math import without_library_calls

Block = Any
Loop = Any

# With fewer outer iterations than this, the innermost axis is shared among the threads too.
_ENOUGH_TASKS = 64
_VECTORS_PER_TASK = 16
_FEWEST_LANES = 4
# A longer chain of functions gains nothing from being one expression, and nests too deeply to compile.
_MOST_CALLS = 12


def schedule(func: tirx.PrimFunc, machine: Machine) -> tirx.PrimFunc:
    """The function, scheduled. What TVM cannot reorder keeps its serial loops."""
    if not isinstance(func.body, s_tir.SBlockRealize):
        return with_exact_values(func)
    try:
        scheduled = finish_loops(_scheduled(func, machine))
    except tvm.error.InternalError:  # Its analyses fail on extents such as 0, or 3 - max(a - b, 0).
        scheduled = func
    body = without_library_calls(with_exact_values(scheduled).body, machine.has("ldexp"))
    noalias = bool(func.attrs.get("tirx.noalias", False))
    return with_wrapping_kept(scheduled.with_body(body)).with_attr("tirx.noalias", noalias)


def _scheduled(func: tirx.PrimFunc, machine: Machine) -> tirx.PrimFunc:
    sch = s_tir.Schedule(func, error_render_level="none")
    blocks = []
    with contextlib.suppress(ScheduleError):  # No root block: the function is one opaque piece.
        blocks = [block for block in sch.get_child_blocks(sch.get_sblock("root")) if _is_plain(sch, block)]
    for block in [block for block in reversed(blocks) if not _inline(sch, block)]:
        with contextlib.suppress(ScheduleError):
            _schedule_block(sch, block, machine)
    # A reduction starts in the first turn of its loops, and over an empty tensor they have none.
    for block in sch.get_child_blocks(sch.get_sblock("root")) if blocks else []:
        if sch.get(block).init is not None and not is_static(_size(sch.get(block))):
            with contextlib.suppress(ScheduleError):
                loops = sch.get_loops(block)
                sch.decompose_reduction(block, next(x for x in loops if not _is_spatial(sch, block, x)))
    return sch.mod["main"]


def _is_plain(sch: s_tir.Schedule, block: Block) -> bool:
    """One store in a loop nest of its own, which nobody has scheduled yet."""
    loops = [sch.get(loop) for loop in sch.get_loops(block)]
    nested = all(isinstance(loop.body, tirx.For | s_tir.SBlockRealize) for loop in loops)
    serial = all(loop.kind == tirx.ForKind.SERIAL for loop in loops)
    return nested and serial and isinstance(sch.get(block).body, tirx.BufferStore)


def _uses(expr: Any, var: tirx.Var) -> bool:
    return any(var.same_as(other) for other in tirx.analysis.undefined_vars(expr))


def _size(block: s_tir.SBlock) -> Any:
    return product(as_dim(axis.dom.extent.astype("int64")) for axis in block.iter_vars)


def _inline(sch: s_tir.Schedule, block: Block) -> bool:
    """Inline a producer, unless its arithmetic would then be repeated."""
    consumers, producer = [sch.get(consumer) for consumer in sch.get_consumers(block)], sch.get(block)
    if not consumers or producer.init is not None:
        return False
    value = producer.body.value
    if not isinstance(value, tvm.ir.TensorLoad | tirx.FloatImm | tirx.IntImm):
        loads = [load for consumer in consumers for load in find_all(consumer.body, tvm.ir.TensorLoad)]
        loads = [load for load in loads if load.source.same_as(producer.body.buffer)]
        if len(loads) > 1:
            return False
        costly = find_all(value, tirx.Div) or any(
            "if_then_else" not in c.op.name for c in find_all(value, tvm.ir.Call)
        )
        if costly and not same(_size(producer), _size(consumers[0])):
            return False
        if costly and loads and _transposes(consumers[0], loads[0]):  # It would run one element at a time.
            return False
        if costly and len(find_all(consumers[0].body, tvm.ir.Call)) >= _MOST_CALLS:
            return False
    try:
        sch.compute_inline(block)
    except ScheduleError:
        return False
    return True


def _transposes(block: s_tir.SBlock, load: tvm.ir.TensorLoad) -> bool:
    last = [axis.var for axis in block.iter_vars if not _is_unit(axis)][-1:]
    return block.init is None and any(_uses(index, var) for var in last for index in list(load.indices)[:-1])


def _schedule_block(sch: s_tir.Schedule, block: Block, machine: Machine) -> None:
    loops, axes = sch.get_loops(block), sch.get(block).iter_vars
    if not loops or len(loops) != len(axes):
        return
    bindings = sch.get(loops[-1]).body.iter_values
    if not all(sch.get(loop).loop_var.same_as(value) for loop, value in zip(loops, bindings, strict=True)):
        return
    spatial, reduced = (
        [
            (loop, axis)
            for loop, axis in zip(loops, axes, strict=True)
            if axis.iter_type == kind and not _is_unit(axis)
        ]
        for kind in (tirx.IterVar.DataPar, tirx.IterVar.CommReduce)
    )
    outer, inner = [loop for loop, _ in spatial], [loop for loop, _ in reduced]
    if len(outer + inner) > 1:
        sch.reorder(*outer, *inner)
    if (
        reduced
        and _is_contiguous(sch.get(block), reduced[-1][1].var)
        and _reduce_in_lanes(sch, block, inner, machine)
    ):
        return
    if not spatial:
        return
    width = as_dim(sch.get(outer[-1]).extent)
    if not inner and len(outer) > 2 and is_static(width) and width < _FEWEST_LANES:
        # LLVM vectorizes the loop around this one, and interleaves the results.
        sch.unroll(outer[-1])
        return sch.parallel(sch.fuse(*outer[:-2]))
    *outer, last = outer
    lanes = _lanes(sch.get(block), spatial[-1][1], machine)
    extent, tasks = as_dim(sch.get(last).extent), product(as_dim(sch.get(loop).extent) for loop in outer)
    chunk = machine.lanes * _VECTORS_PER_TASK
    if is_static(tasks) and tasks < _ENOUGH_TASKS and not (is_static(extent) and extent < 2 * chunk):
        task, last = sch.split(last, [None, chunk])
        outer.append(task)
    vector, lane = sch.split(last, [None, lanes]) if lanes > 1 else (last, None)
    if inner:
        sch.reorder(*inner, vector, *([lane] if lane else []))
    if outer:
        sch.parallel(sch.fuse(*outer))
    if lane:
        sch.vectorize(lane)
    if inner:
        sch.decompose_reduction(block, inner[0])


def _is_unit(axis: tirx.IterVar) -> bool:
    return same(as_dim(axis.dom.extent), 1)


def _is_contiguous(block: s_tir.SBlock, var: tirx.Var) -> bool:
    """Whether every load that moves with `var` moves along its last axis."""
    loads = [load for load in find_all(block.body.value, tvm.ir.TensorLoad) if _uses(load, var)]
    return all(not _uses(index, var) for load in loads for index in list(load.indices)[:-1])


def _lanes(block: s_tir.SBlock, axis: tirx.IterVar, machine: Machine) -> int:
    """Vector lanes for an axis; 1 leaves it to LLVM, which does better with branches and odd types."""
    value = block.body.value
    loads = find_all(value, tvm.ir.TensorLoad)
    guarded = any(
        _stays_scalar(call, axis.var) for call in find_all(without_library_calls(value), tvm.ir.Call)
    )
    computed = any(_uses(i, axis.var) and not i.same_as(axis.var) for load in loads for i in load.indices)
    # LLVM would turn a choice between two loads into a gather from chosen addresses.
    typed = [value] if find_all(value, tirx.Select) else [value, *loads]
    if (
        guarded
        or computed
        or any(str(e.ty.dtype) not in ("float32", "float64") for e in typed if _uses(e, axis.var))
    ):
        return 1
    extent = as_dim(axis.dom.extent)
    if find_all(value, tvm.ir.Call) and is_static(extent) and extent % (2 * machine.lanes) == 0:
        return 2 * machine.lanes  # Two chains of dependent steps, side by side.
    return min(machine.lanes, 1 << (max(extent, 1).bit_length() - 1)) if is_static(extent) else machine.lanes


def _stays_scalar(call: tvm.ir.Call, var: tirx.Var) -> bool:
    if "if_then_else" in call.op.name:
        return _uses(call.args[0], var)
    return "reinterpret" not in call.op.name and not call.op.get_attr("TVectorizable") and _uses(call, var)


def _reduce_in_lanes(sch: s_tir.Schedule, block: Block, reduced: list[Loop], machine: Machine) -> bool:
    """Keep one partial result in each lane, and combine them in a second block."""
    extent = as_dim(sch.get(reduced[-1]).extent)
    if (is_static(extent) and extent < 2 * machine.lanes) or sch.get(block).body.value.ty.dtype == "bool":
        return False
    if len(sch.get_loops(block)) == len(reduced):  # rfactor fails beside other blocks with no loop around it.
        sch.add_unit_loop(reduced[0])
    _, lane = sch.split(reduced[-1], [None, machine.lanes])
    partial = sch.rfactor(lane, -1)
    for stage in (block, partial):
        rank = len(sch.get(block).writes[0].region)
        spatial = [loop for loop in sch.get_loops(stage)[:-1] if _is_spatial(sch, stage, loop)]
        if spatial and rank:
            sch.reorder(
                *spatial, *(loop for loop in sch.get_loops(stage) if not _is_spatial(sch, stage, loop))
            )
            sch.parallel(sch.fuse(*spatial))
    loops = sch.get_loops(partial)
    sch.vectorize(loops[-1])
    sch.decompose_reduction(partial, next(loop for loop in loops if not _is_spatial(sch, partial, loop)))
    return True


def _is_spatial(sch: s_tir.Schedule, block: Block, loop: Loop) -> bool:
    realize, var = sch.get(sch.get_loops(block)[-1]).body, sch.get(loop).loop_var
    pairs = zip(realize.block.iter_vars, realize.iter_values, strict=True)
    return not any(axis.iter_type == tirx.IterVar.CommReduce and _uses(value, var) for axis, value in pairs)
