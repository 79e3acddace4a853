"""Weights that are passed at run time get packed by TVM's `main_transform_params`, and so only once."""

import tvm
from tvm import relax

from relaxkit.passes.core.modules import module_pass, relax_functions
from relaxkit.passes.core.rule import LIFTED

_TRANSFORM = "transform_params"


def is_transform(name: str) -> bool:
    return name.endswith(_TRANSFORM)


def _with_weights(mod: tvm.IRModule) -> dict[str, relax.Function]:
    functions = {var.name_hint: f for var, f in relax_functions(mod).items()}
    return {name: f for name, f in functions.items() if "num_input" in f.attrs and not is_transform(name)}


@module_pass
def MarkWeights(mod: tvm.IRModule, will_lift: bool = False) -> tvm.IRModule:
    """Let the fusions treat the parameters after `num_input` as fixed, if `LiftTransformParams` is in use.

    Without it, whatever is done to them is done on every call, and is best left inside one kernel.
    """
    mod = mod.clone()
    for name, func in _with_weights(mod).items():
        if will_lift or _TRANSFORM in mod or f"{name}_{_TRANSFORM}" in mod:
            mod[name] = func.with_attr(LIFTED, True)
    return mod


@module_pass
def LiftPacking(mod: tvm.IRModule) -> tvm.IRModule:
    """Move what the lowerings do to the weights into the module's transform functions, if it has any."""
    marked = [name for name, func in _with_weights(mod).items() if LIFTED in func.attrs]
    if marked and _TRANSFORM in mod:
        return relax.transform.LiftTransformParams(marked)(mod)
    if marked and all(f"{name}_{_TRANSFORM}" in mod for name in _with_weights(mod)):
        return relax.transform.LiftTransformParams()(mod)
    return mod
