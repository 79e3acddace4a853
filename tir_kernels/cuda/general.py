"""A GPU schedule for any PrimFunc: dlight's, with a way out where none of its rules applies."""

import contextlib
from typing import Any

from tvm import s_tir, tirx
from tvm.target import Target

from relaxkit.tir_kernels.dims import as_dim, as_expr, find_all, is_static, least, product
from relaxkit.tir_kernels.exact import with_exact_values

# dlight gives each result of a reduction a whole block. For windows this small, a thread is enough.
_SHORT_REDUCTION = 128


def schedule(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    """The function, with every statement inside some launch."""
    if not find_all(func.body, tirx.BufferStore):  # It only calls other functions.
        return func
    return _on_gpu(with_exact_values(_by_dlight(func, target))).with_attr("tirx.is_scheduled", True)


def skipping_empty(func: tirx.PrimFunc, outputs: int) -> tirx.PrimFunc:
    """Do nothing if the last `outputs` tensors are empty. TVM would launch a block, or divide by zero."""
    tensors = [param for param in func.params if tirx.is_buffer_var(param)]
    size = sum(product(map(as_dim, tensor.shape)) for tensor in tensors[len(tensors) - outputs :])
    if is_static(size) and size:
        return func
    # A loop of one turn or none: inside an `if`, even on the host, TVM refuses to place barriers.
    turns = as_expr(least(size, 1))
    turn, first = tirx.Var("unless_empty", turns.ty), tirx.const(0, str(turns.ty.dtype))
    return _inside_root(func, lambda body: tirx.For(turn, first, turns, tirx.ForKind.SERIAL, body))


def _by_dlight(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    from tvm.s_tir.dlight import gpu  # Slow to import, and of no use on a CPU.

    rules = [gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback()]
    for rule in rules if _has_long_reduction(func) else rules[-1:]:
        # A rule that meets a form it did not expect raises, rather than declines.
        with contextlib.suppress(Exception):
            if (scheduled := rule.apply(func, target, False)) is not None:
                return scheduled.mod["main"]
    return func


def _has_long_reduction(func: tirx.PrimFunc) -> bool:
    for block in find_all(func.body, s_tir.SBlock):
        axes = [axis for axis in block.iter_vars if axis.iter_type == tirx.IterVar.CommReduce]
        length = product(as_dim(axis.dom.extent) for axis in axes)
        if not is_static(length) or length > _SHORT_REDUCTION:
            return True
    return False


def _launches(stmt: tirx.Stmt) -> bool:
    bound = any(loop.kind == tirx.ForKind.THREAD_BINDING for loop in find_all(stmt, tirx.For))
    return bound or any(attr.attr_key == "thread_extent" for attr in find_all(stmt, tirx.AttrStmt))


def _on_gpu(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Give one thread to what dlight left serial, which would read the GPU's memory from the host."""

    def launched(stmt: tirx.Stmt) -> tirx.Stmt:
        if _launches(stmt) or not find_all(stmt, tirx.BufferStore):
            return stmt
        thread = tirx.IterVar((0, 1), "thread", tirx.IterVar.ThreadIndex, "threadIdx.x")
        return tirx.AttrStmt(thread, "thread_extent", 1, stmt)

    def each(body: tirx.Stmt) -> tirx.Stmt:
        parts = body.seq if isinstance(body, tirx.SeqStmt) and _launches(body) else [body]
        return tirx.stmt_seq(*map(launched, parts))

    return _inside_root(func, each)


def _inside_root(func: tirx.PrimFunc, change: Any) -> tirx.PrimFunc:
    if not isinstance(func.body, s_tir.SBlockRealize) or func.body.block.name_hint != "root":
        return func.with_body(change(func.body))
    root = func.body.block
    parts = root.iter_vars, root.reads, root.writes, "root", change(root.body), None
    block = s_tir.SBlock(*parts, root.alloc_buffers, root.match_buffers, root.annotations)
    return func.with_body(s_tir.SBlockRealize([], True, block))
