"""Give every PrimFunc that has no schedule a general one."""

import importlib

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.target import Target

from relaxkit.tir_kernels.cpu import general
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.script import SUBROUTINE, without_scope_pragmas


def Schedule(target: Target) -> tvm.transform.Pass:
    """Schedule each PrimFunc that is not marked "tirx.is_scheduled"."""
    if target.kind.name == "cuda":
        return importlib.import_module("relaxkit.passes.lower.cuda").ScheduleForCUDA(target)
    machine = Machine.of(target)

    def transform(func: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
        if func.attrs.get("tirx.is_scheduled"):
            return func
        return without_scope_pragmas(general.schedule(func, machine))

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="ScheduleForCPU")


def KeepSubroutinesPrivate() -> tvm.transform.Pass:
    """TVM exports every PrimFunc, which would make each call of the micro-kernel a packed call."""

    def transform(func: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
        return func.without_attr("global_symbol") if SUBROUTINE in func.attrs else func

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="KeepSubroutinesPrivate")


def DropUnusedKernels() -> tvm.transform.Pass:
    """Remove private PrimFuncs that no Relax function calls, such as those of reshapes that became views.

    TVM's DeadCodeElimination would also remove calls whose result is unused.
    """

    def transform(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        used: set[tvm.ir.GlobalVar] = set()
        for func in mod.functions.values():
            if not isinstance(func, tirx.PrimFunc):
                used.update(relax.analysis.all_global_vars(func))
            elif "tirx.is_scheduled" not in func.attrs:
                tvm_ffi.structural_walk(func.body, (tvm.ir.GlobalVar, used.add))
        kept = ("global_symbol", "tirx.is_scheduled")
        functions = {
            name: func
            for name, func in mod.functions_items()
            if name in used or not isinstance(func, tirx.PrimFunc) or any(key in func.attrs for key in kept)
        }
        return tvm.IRModule(functions, mod.attrs, mod.global_infos)

    return tvm.transform.module_pass(transform, opt_level=0, name="DropUnusedKernels")
