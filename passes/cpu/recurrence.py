"""On a CPU, a recurrent layer is one kernel instead of a loop of several.

The importer puts the layer's loop in a function of (projected, recurrent weights, recurrent bias, lengths,
initial states), whose attribute names the cell and the direction.
"""

from typing import Any

import tvm
from tvm import relax, s_tir
from tvm.target import Target

from relaxkit.passes.core.graph import Expr
from relaxkit.passes.core.modules import module_pass, relax_functions
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.recurrent import recurrent
from relaxkit.tir_kernels.dims import as_dim, ceil_div
from relaxkit.tir_kernels.formats.float32 import Float32

RECURRENCE = "relaxkit.recurrence"


@module_pass
def UseRecurrentKernels(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    functions = relax_functions(mod)
    if not (layers := {name: func for name, func in functions.items() if RECURRENCE in func.attrs}):
        return mod
    calls = _Calls(mod, layers, Machine.of(target))
    for name, func in functions.items():
        if any(callee in layers for callee in relax.analysis.all_global_vars(func)):
            calls.builder_.update_func(name, calls.visit_expr(func))
    return relax.transform.DeadCodeElimination()(calls.builder_.get())


@relax.expr_functor.mutator
class _Calls(relax.PyExprMutator):
    def __init__(self, mod: tvm.IRModule, layers: dict[Any, relax.Function], machine: Machine) -> None:
        super().__init__(mod)
        self.layers, self.machine = layers, machine

    def visit_call_(self, call: relax.Call) -> Expr:
        call = self.visit_expr_post_order(call)
        if (layer := self.layers.get(call.op)) is None:
            return call
        projected, weights, *rest = call.args
        # In the function's own variables, so that layers of one size share a kernel.
        steps, batch, ways, gates, hidden = map(as_dim, layer.params[0].ty.shape.values)
        tile = Float32(self.machine).tile(hidden)
        cell, direction = map(str, layer.attrs[RECURRENCE])
        kernel = recurrent(tile, cell, direction, steps, batch, hidden)
        for name, func in kernel.functions_items():
            if name.name_hint != "main":
                self.builder_.update_func(name, func)
        main = self.builder_.add_func(
            s_tir.renew_defs(kernel["main"].without_attr("global_symbol")), "recurrent"
        )
        # Plain operators, which fold if the weights are constants.
        panels = ceil_div(hidden, tile.width)
        weights = relax.op.reshape(weights, [ways * gates, hidden, hidden])
        if rest_of_panel := -hidden % tile.width:
            weights = relax.op.nn.pad(weights, [0, 0, 0, rest_of_panel, 0, 0])
        weights = relax.op.reshape(weights, [ways, gates, panels, tile.width, hidden])
        packed = self.builder_.emit(relax.op.permute_dims(weights, [0, 1, 2, 4, 3]))
        return relax.call_tir(main, [projected, packed, *rest], list(call.ty.fields))
