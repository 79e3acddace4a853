"""Build each run-time shape once. In decoding, a quarter of the VM's instructions would build them again."""

from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from relaxkit.passes.core.modules import kernel_pass, with_body

_MAKERS = ("vm.builtin.make_shape", "vm.builtin.make_prim_value")


def ShareShapes() -> tvm.transform.Pass:
    """Run this after VMShapeLower, which gives each symbolic value a slot of its own for the whole call."""

    def transform(func: relax.Function, *_: object) -> relax.Function:
        # Only the outermost bindings: each of them has run before all that follow.
        made: dict[Any, relax.Var] = {}
        repeats: dict[relax.Var, relax.Var] = {}

        def is_needed(binding: relax.Binding) -> bool:
            value = binding.value
            if isinstance(value, relax.Call) and getattr(value.op, "global_symbol", "") in _MAKERS:
                first = made.setdefault(tvm_ffi.StructuralKey(value), binding.var)
                if not first.same_as(binding.var):
                    repeats[binding.var] = first
            return binding.var not in repeats

        blocks = [relax.BindingBlock(list(filter(is_needed, block.bindings))) for block in func.body.blocks]
        if not repeats:
            return func
        body = relax.SeqExpr(blocks, func.body.body)
        body = tvm_ffi.structural_map(body, (relax.Var, lambda var: repeats.get(var, var)))
        return with_body(func, body)

    return relax.transform.function_pass(transform, opt_level=0, name="ShareShapes")


@kernel_pass
def SortShapeArithmetic(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """VMShapeLower writes its statements in the order of their addresses, which no cache could find again."""
    if not (
        str(func.attrs.get("global_symbol")).startswith("shape_func") and "tirx.is_host_func" in func.attrs
    ):
        return func
    stores = getattr(func.body, "seq", [func.body])
    return func.with_body(tirx.stmt_seq(*sorted(stores, key=lambda store: store.indices[0].value)))
