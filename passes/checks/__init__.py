"""Run-time checks of what a model's inputs can get wrong."""

import tvm
from tvm import relax

from relaxkit.passes.checks.insert import Inserter
from relaxkit.passes.core.graph import Graph
from relaxkit.passes.core.modules import module_pass, relax_functions
from relaxkit.passes.core.rule import graph_pass


@module_pass
def InsertChecks(mod: tvm.IRModule, kind: type[Inserter] = Inserter) -> tvm.IRModule:
    """Make a bad index, an integer division by zero and sizes that do not fit raise an error.

    TVM's kernels would read outside their tensors or stop the process. Nothing is added where a
    condition can be proved.
    """
    inserter = relax.expr_functor.mutator(kind)(mod)
    for var, function in relax_functions(mod).items():
        if "Primitive" not in function.attrs:
            inserter.builder_.update_func(var, inserter.safe(inserter.visit_expr(function)))
    checked = graph_pass("DropBypassed", _drop_bypassed)(inserter.builder_.get())
    for name, function in inserter.host_functions.items():
        checked[name] = function
    return checked


def _drop_bypassed(graph: Graph) -> None:
    """Indices are checked before they are wrapped or broadcast, which leaves those steps unused."""
    for node in graph:
        if node.op in ("where", "broadcast_to") and not (node.users or node.is_output):
            graph.remove_if_unused(node)
            graph.changed = True
