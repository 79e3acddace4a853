"""The leftovers: kernels that TVM has made, which have no schedule yet."""

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from relaxkit.passes.core.modules import module_pass
from relaxkit.tir_kernels.dims import find_all

# Marks the kernels that were unscheduled at the end of the stage "legalize".
LEFTOVER = "relaxkit.leftover"
_ASIDE = "relaxkit.scheduled."


def OnLeftovers(step: tvm.transform.Pass) -> tvm.transform.Pass:
    """While `step` runs, the scheduled kernels are external functions.

    MetaSchedule means to skip them, but looks for their mark on the module instead of the function.
    """

    def transform(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        functions = dict(mod.functions_items())
        scheduled = {var.name_hint: var for var, f in functions.items() if "tirx.is_scheduled" in f.attrs}

        def hide(call: relax.Call) -> relax.Call:
            if getattr(call.op, "name", "") != "relax.call_tir" or call.args[0].name_hint not in scheduled:
                return call
            return _calling("call_dps_packed", relax.ExternFunc(_ASIDE + call.args[0].name_hint), call)

        def restore(call: relax.Call) -> relax.Call:
            name = getattr(call.args[0], "global_symbol", "") if call.args else ""
            return (
                _calling("call_tir", scheduled[name[len(_ASIDE) :]], call)
                if name.startswith(_ASIDE)
                else call
            )

        rewritten = _with_calls(functions, hide)
        shown = [var for var in functions if var.name_hint not in scheduled]
        for var in shown:  # And those that are still called, as in place.
            shown += set(find_all(rewritten[var], tvm.ir.GlobalVar)).difference(shown)
        mod = step(_like(mod, {var: rewritten[var] for var in shown}))
        aside = {var: functions[var] for var in scheduled.values() if var not in shown}
        return _like(mod, aside | _with_calls(dict(mod.functions_items()), restore))

    return tvm.transform.module_pass(transform, opt_level=0, name=step.info.name)


def _calling(operator: str, callee: Any, call: relax.Call) -> relax.Call:
    return relax.Call(tvm.ir.Op.get(f"relax.{operator}"), [callee, *call.args[1:]], call.attrs, call.ty_args)


def _with_calls(functions: dict[Any, Any], change: Callable[[relax.Call], relax.Call]) -> dict[Any, Any]:
    return {
        var: tvm_ffi.structural_map(f, (relax.Call, change)) if isinstance(f, relax.Function) else f
        for var, f in functions.items()
    }


def _like(mod: tvm.IRModule, functions: dict[Any, Any]) -> tvm.IRModule:
    return relax.transform.Normalize()(tvm.IRModule(functions, mod.attrs, mod.global_infos))


def _is_unscheduled(func: object) -> bool:
    return isinstance(func, tirx.PrimFunc) and not func.attrs.get("tirx.is_scheduled")


@module_pass
def DropUnusedKernels(mod: tvm.IRModule) -> tvm.IRModule:
    """Remove private PrimFuncs that no Relax function calls, such as those of reshapes that became views.

    TVM's DeadCodeElimination would also remove calls whose result is unused.
    """
    used: set[tvm.ir.GlobalVar] = set()
    for func in mod.functions.values():
        if not isinstance(func, tirx.PrimFunc):
            used.update(relax.analysis.all_global_vars(func))
        elif "tirx.is_scheduled" not in func.attrs:
            tvm_ffi.structural_walk(func.body, (tvm.ir.GlobalVar, used.add))
    kept = ("global_symbol", "tirx.is_scheduled")
    functions = {
        name: func.with_attr(LEFTOVER, True) if _is_unscheduled(func) else func
        for name, func in mod.functions_items()
        if name in used or not isinstance(func, tirx.PrimFunc) or any(key in func.attrs for key in kept)
    }
    return tvm.IRModule(functions, mod.attrs, mod.global_infos)
