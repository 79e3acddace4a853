"""GPU schedules for the PrimFuncs that have none."""

from typing import Any

import tvm
from tvm import relax, tirx
from tvm.target import Target

from relaxkit.tir_kernels.cuda import general
from relaxkit.tir_kernels.script import without_scope_pragmas


def ScheduleForCUDA(target: Target) -> tvm.transform.Pass:
    """Schedule with dlight whatever is neither scheduled already nor meant for the host."""

    def transform(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        mod, outputs = mod.clone(), _output_counts(mod)
        for name, func in mod.functions_items():
            if isinstance(func, tirx.PrimFunc) and not func.attrs.get("tirx.is_host_func"):
                with target:
                    func = func if func.attrs.get("tirx.is_scheduled") else general.schedule(func, target)
                func = without_scope_pragmas(func)
                mod[name] = general.skipping_empty(func, outputs[name]) if name in outputs else func
        return mod

    return tvm.transform.module_pass(transform, opt_level=0, name="ScheduleForCUDA")


def _output_counts(mod: tvm.IRModule) -> dict[tvm.ir.GlobalVar, int]:
    counts = {}

    def note(expr: Any) -> None:
        if isinstance(expr, relax.Call) and getattr(expr.op, "name", None) == "relax.call_tir":
            counts[expr.args[0]] = len(getattr(expr.ty, "fields", [expr.ty]))

    for func in mod.functions.values():
        if isinstance(func, relax.Function):
            relax.analysis.post_order_visit(func, note)
    return counts
