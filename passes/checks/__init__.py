"""Run-time checks of what a model's inputs can get wrong."""

import tvm
from tvm import relax
from tvm.target import Target

from relaxkit.passes.checks.insert import Inserter
from relaxkit.passes.control_flow.call_graph import is_straight
from relaxkit.runtime.devices import device_of
from relaxkit.runtime.gpu import HAS_RUNTIME


def InsertChecks(target: Target | None = None) -> tvm.transform.Pass:
    """Make a bad index, an integer division by zero and sizes that do not fit raise an error.

    TVM's kernels would read outside their tensors or stop the process. Nothing is added where a
    condition can be proved. Under a GPU target, integer tensors are copied to the host to be checked,
    except in a program without branches that `relaxkit.compile` will run.
    """

    def transform(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        chosen = target or Target.current()
        on_gpu = chosen is not None and not device_of(chosen).is_host
        # A loop that went on with a replaced value might never end.
        inserter = Inserter(mod, on_gpu, defers=HAS_RUNTIME in mod.attrs and is_straight(mod))
        for var, function in mod.functions_items():
            if isinstance(function, relax.Function) and "Primitive" not in function.attrs:
                inserter.builder_.update_func(var, inserter.safe(inserter.visit_expr(function)))
        checked = inserter.builder_.get()
        for name, function in inserter.host_functions.items():
            checked[name] = function
        return checked

    return tvm.transform.module_pass(transform, opt_level=0, name="InsertChecks")
