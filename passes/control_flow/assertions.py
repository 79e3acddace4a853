"""Assertions about shapes, as native code."""

import itertools

import tvm
from tvm import relax, tirx
from tvm.ir import StringImm

from relaxkit.passes.checks.kernels import assertion
from relaxkit.passes.core.modules import module_pass, relax_functions


@relax.expr_functor.mutator
class _Lowerer(relax.PyExprMutator):
    def __init__(self, mod: tvm.IRModule, kernel: str) -> None:
        super().__init__(mod)
        self.kernel = kernel
        self.messages: dict[str, int] = {}

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        if not call.op.same_as(tvm.ir.Op.get("relax.assert_op")) or len(call.args) != 2:
            return self.visit_expr_post_order(call)
        condition, message = call.args
        if not tvm.ir.is_prim_expr(condition) or not isinstance(message, StringImm):
            return self.visit_expr_post_order(call)
        number = self.messages.setdefault(message.value or "Assertion Failed", len(self.messages))
        arguments = [self.visit_expr(condition), relax.prim_value(number)]
        # Called by name, because TVM takes a direct call to a kernel without outputs for dead code.
        return relax.Call(relax.ExternFunc(self.kernel), arguments, ty_args=[relax.TupleType([])])


@module_pass
def LowerAssertions(mod: tvm.IRModule) -> tvm.IRModule:
    """Compile `R.assert_op` on a symbolic condition, for which TVM would call back into Python."""
    taken = {name.name_hint for name in mod.get_global_vars()}
    lowerer = _Lowerer(
        mod, next(name for i in itertools.count() if (name := f"check_shapes{i}") not in taken)
    )
    builder = lowerer.builder_
    for name, function in relax_functions(mod).items():
        if not function.is_pure or "relax.force_pure" in function.attrs:
            builder.update_func(name, lowerer.visit_expr(function))
    if not lowerer.messages:
        return mod
    builder.add_func(
        _kernel(list(lowerer.messages)).with_attr("global_symbol", lowerer.kernel), lowerer.kernel
    )
    return builder.get()


def _kernel(messages: list[str]) -> tirx.PrimFunc:
    holds, number = tirx.Var("holds", "bool"), tirx.Var("number", "int64")
    checks = [
        assertion(tirx.any(holds, number != index), "ValueError", message)
        for index, message in enumerate(messages)
    ]
    return tirx.PrimFunc([holds, number], tirx.stmt_seq(*checks)).with_attrs(
        {"tirx.is_host_func": True, "tirx.is_scheduled": True}
    )
