"""The target-free fusions, and dlight's schedules for all that they leave."""

import string

import tvm
from tvm.ir.transform import Pass

from relaxkit._tvm.op_patterns import INJECTIVE
from relaxkit.passes.backend import Backend, inserted
from relaxkit.passes.core.modules import module_pass
from relaxkit.passes.finalize.plan_memory import PlanMemory
from relaxkit.passes.gpu.schedule import ScheduleForGPU
from relaxkit.passes.schedule.store_lets import StoreLets


class GpuBackend(Backend):
    has_float64 = False

    def legalize(self) -> list[Pass]:
        return inserted(FuseGathers(), "IsolateUnfusable", super().legalize())

    def schedule(self) -> list[Pass]:
        return [ScheduleForGPU(self.target), StoreLets("local")]

    def plan_memory(self) -> list[Pass]:
        return [PlanMemory(in_classes=True)]


@module_pass
def FuseGathers(mod: tvm.IRModule) -> tvm.IRModule:
    """Let FuseOps join a `take` to the arithmetic around it: on a GPU a launch costs more than an index."""
    mod = mod.clone()
    for name, kernel in mod.functions_items():
        if name.name_hint.rstrip(string.digits) == "take" and not kernel.attrs.get("tirx.is_scheduled"):
            mod[name] = kernel.with_attr("op_pattern", INJECTIVE)
    return mod


BACKEND = GpuBackend
