"""Which functions call which."""

import tvm
from tvm import relax

from relaxkit.passes.core.modules import relax_functions
from relaxkit.tir_kernels.dims import find_all

# Marks a function whose calls to itself nest only a few dozen deep.
SHALLOW = "relaxkit.shallow"


def _callees(name: tvm.ir.GlobalVar, function: relax.Function) -> set[tvm.ir.GlobalVar]:
    callees = set(relax.analysis.all_global_vars(function))
    return callees - {name} if function.attrs.get(SHALLOW) else callees


def recursive_functions(mod: tvm.IRModule) -> list[tvm.ir.GlobalVar]:
    """The functions that can reach themselves, to any depth."""
    functions = relax_functions(mod)
    calls = {name: _callees(name, function) & functions.keys() for name, function in functions.items()}

    def reaches_itself(start: tvm.ir.GlobalVar) -> bool:
        seen, pending = set(), list(calls[start])
        while pending and start not in seen:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                pending += calls[name]
        return start in seen

    return list(filter(reaches_itself, functions))


def is_straight(mod: tvm.IRModule) -> bool:
    """Whether nothing in it branches, and so nothing loops."""
    return not find_all(list(relax_functions(mod).values()), relax.If)
