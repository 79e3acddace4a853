"""GPU schedules for the PrimFuncs that have none."""

import re
from typing import Any

import tvm
from tvm import relax, s_tir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.target import Target

from relaxkit.passes.core.modules import module_pass, prim_funcs
from relaxkit.tir_kernels.dims import find_all
from relaxkit.tir_kernels.gpu import general
from relaxkit.tir_kernels.script import without_scope_pragmas


@module_pass
def ScheduleForGPU(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """Schedule with dlight whatever is neither scheduled already nor meant for the host."""
    mod, outputs = mod.clone(), _output_counts(mod)
    for name, func in prim_funcs(mod).items():
        if not func.attrs.get("tirx.is_host_func"):
            with target:
                func = func if func.attrs.get("tirx.is_scheduled") else general.schedule(func, target)
            func = _with_safe_names(without_scope_pragmas(func))
            mod[name] = general.skipping_empty(func, outputs[name]) if name in outputs else func
    return mod


def _with_safe_names(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM writes the model's names into the source as they are, and a dimension may be called `new`."""
    kernel = s_tir.renew_defs(kernel)
    sizes = [size for param in kernel.params if tirx.is_buffer_var(param) for size in param.ty.shape]
    with IRBuilder():
        for var in dict.fromkeys(find_all([*kernel.params, *sizes], tvm.ir.Var)):
            IRBuilder.name("arg_" + re.sub(r"[^0-9A-Za-z]", "_", var.name), var)
    return kernel


def _output_counts(mod: tvm.IRModule) -> dict[tvm.ir.GlobalVar, int]:
    counts = {}

    def note(expr: Any) -> None:
        if isinstance(expr, relax.Call) and getattr(expr.op, "name", None) == "relax.call_tir":
            counts[expr.args[0]] = len(getattr(expr.ty, "fields", [expr.ty]))

    for func in mod.functions.values():
        if isinstance(func, relax.Function):
            relax.analysis.post_order_visit(func, note)
    return counts
