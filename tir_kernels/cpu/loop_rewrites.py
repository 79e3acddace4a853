"""Two things that a schedule cannot say, done to the loops after it."""

from typing import Any

import tvm_ffi
from tvm import s_tir, tirx

from relaxkit.tir_kernels.cpu.loops import is_large
from relaxkit.tir_kernels.dims import Dim, as_dim, product
from relaxkit.tir_kernels.script import KERNEL_ATTRS


def finish_loops(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Give a cut-short vector loop a scalar twin, and a threaded loop a serial twin for small shapes."""
    func = func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, _finish_loop)))
    return func.with_attr(KERNEL_ATTRS)


def _finish_loop(loop: tirx.For) -> tirx.Stmt:
    if loop.kind == tirx.ForKind.VECTORIZED and hasattr(loop.body, "predicate"):
        return _peel_tail(loop)
    if loop.kind == tirx.ForKind.PARALLEL:
        large = is_large(_iterations(loop))
        if isinstance(large, bool):
            return loop if large else _serial(loop)
        return tirx.IfThenElse(large, loop, _renewed(_serial(loop)))
    return loop


def _peel_tail(loop: tirx.For) -> tirx.Stmt:
    """TVM runs a vector loop lane by lane if it has a predicate, even where the predicate holds."""
    block = loop.body
    if isinstance(block.predicate, tirx.IntImm):
        return loop
    last_lane = (tirx.Var, lambda var: loop.extent - 1 if var.same_as(loop.loop_var) else var)
    unguarded = s_tir.SBlockRealize(block.iter_values, True, block.block)
    whole = tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, unguarded)
    return tirx.IfThenElse(tvm_ffi.structural_map(block.predicate, last_lane), whole, _renewed(_serial(loop)))


def _serial(loop: tirx.For) -> tirx.For:
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)


def _renewed(loop: tirx.For) -> tirx.Stmt:
    """A copy with its own loop and block variables: TVM wants each defined once."""
    defined: list[Any] = []
    tvm_ffi.structural_walk(
        loop,
        [
            (tirx.For, lambda inner: defined.append(inner.loop_var)),
            (tirx.Let, lambda inner: defined.append(inner.var)),
            (s_tir.SBlock, lambda block: defined.extend(axis.var for axis in block.iter_vars)),
        ],
    )
    fresh = {var: tirx.Var(var.name, var.ty) for var in defined}
    return tvm_ffi.structural_map(loop, (tirx.Var, lambda var: fresh.get(var, var)))


def _iterations(stmt: tirx.Stmt) -> Dim:
    if isinstance(stmt, tirx.For):
        return product([as_dim(stmt.extent.astype("int64")), _iterations(stmt.body)])
    if isinstance(stmt, tirx.IfThenElse):
        return _iterations(stmt.then_case)
    if isinstance(stmt, tirx.SeqStmt):
        return _iterations(stmt.seq[-1])
    return 1
