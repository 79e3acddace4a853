"""The host functions that raise when a check fails."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import StringImm
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from relaxkit.tir_kernels.cpu.loops import expanded, tasks
from relaxkit.tir_kernels.cpu.memory import addressable
from relaxkit.tir_kernels.dims import ceil_div, least
from relaxkit.tir_kernels.script import KERNEL_ATTRS, flat, i64, variable, when

_ON_HOST = KERNEL_ATTRS | {"tirx.is_host_func": True}
_ROWS_PER_TASK = 8192


def assertion(condition: Any, kind: str, message: str) -> tirx.Stmt:
    return tirx.AssertStmt(condition, StringImm(kind), [StringImm(message.replace("\0", ""))])


def conditions_hold(needs: Sequence[tuple[Any, str]]) -> tuple[tirx.PrimFunc, list[Any]]:
    """A function that raises the message of the first false condition, and the variables to pass it."""
    variables = list(dict.fromkeys(var for holds, _ in needs for var in tirx.analysis.undefined_vars(holds)))
    own = {var: tirx.Var(var.name, var.ty) for var in variables}
    body = tirx.stmt_seq(*(assertion(holds, "ValueError", message) for holds, message in needs))
    body = tvm_ffi.structural_map(body, (tvm.ir.Var, lambda var: own.get(var, var)))
    return tirx.PrimFunc(list(own.values()), body).with_attrs(_ON_HOST), variables


def elements_hold(ty: Any, ranges: int, message: str, copy: bool, threads: bool = True) -> tirx.PrimFunc:
    """A function of (values, low, high, low, high, ...) that raises unless low <= value < high throughout.

    With several ranges, each serves one place on the last axis. With none, it refuses zeros instead.
    If `copy`, it also writes the values to an output. One that serves a GPU starts no `threads`.
    """
    with IRBuilder() as builder, T.prim_func(s_tir=True), contextlib.ExitStack() as frames:
        shape, dtype = [tirx.Var(f"size{axis}", "int64") for axis in range(ty.ndim)], str(ty.dtype.dtype)
        values = T.arg("values", T.buffer(shape, dtype))
        bounds = [T.arg(name, tirx.Var(name, "int64")) for _ in range(ranges) for name in ("low", "high")]
        output = T.arg("output", T.buffer(shape, dtype)) if copy else None
        frames.enter_context(T.sblock("root"))
        rows, places = math.prod(shape[:-1] if ranges > 1 else shape, start=i64(1)), max(ranges, 1)
        given, copied = flat(values), flat(output) if copy else None
        failed = addressable("int64")
        T.buffer_store(failed, i64(0), [0])
        with tasks(ceil_div(rows, _ROWS_PER_TASK), work=rows if threads else 1) as task:
            # Counted rather than asserted one by one, so that LLVM can vectorize the loop.
            failures = variable("failures", i64(0))
            with T.serial(least(_ROWS_PER_TASK, rows - task * _ROWS_PER_TASK)) as row:
                for place in range(places):
                    index = (task * _ROWS_PER_TASK + row) * places + place
                    wide = given[index].astype("int64")
                    fails = (
                        tirx.any(wide < bounds[2 * place], wide >= bounds[2 * place + 1])
                        if ranges
                        else wide == 0
                    )
                    T.buffer_store(failures.source, failures + tirx.Cast("int64", fails), [0])
                    if copied is not None:
                        T.buffer_store(copied, given[index], [index])
            with when(failures > 0):
                T.buffer_store(failed, i64(1), [0])
        T.add_to_parent(assertion(failed[0] == 0, "IndexError" if ranges else "ValueError", message))
    return expanded(builder.get()).without_attr("global_symbol").with_attrs(_ON_HOST)
