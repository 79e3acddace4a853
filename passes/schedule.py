"""Give every PrimFunc that has no schedule a general one."""

import tvm
from tvm import tirx
from tvm.target import Target

from relaxkit.tir_kernels.cpu import general
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.script import SUBROUTINE


def ScheduleForCPU(target: Target) -> tvm.transform.Pass:
    """Vectorize and thread each PrimFunc that is not marked "tirx.is_scheduled"."""
    machine = Machine.of(target)

    def transform(func: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
        return func if func.attrs.get("tirx.is_scheduled") else general.schedule(func, machine)

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="ScheduleForCPU")


def KeepSubroutinesPrivate() -> tvm.transform.Pass:
    """TVM exports every PrimFunc, which would make each call of the micro-kernel a packed call."""

    def transform(func: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
        return func.without_attr("global_symbol") if SUBROUTINE in func.attrs else func

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="KeepSubroutinesPrivate")
