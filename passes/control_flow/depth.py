"""Raise an error where recursion would overflow the stack."""

import tvm
from tvm import relax, tirx

from relaxkit.passes.control_flow.call_graph import recursive_functions
from relaxkit.passes.core.modules import module_pass, with_body

# The VM uses 4 kB of native stack for each call, and threads usually have 8 MB.
MAX_DEPTH = 1500


@relax.expr_functor.mutator
class _Deepener(relax.PyExprMutator):
    counted: dict[tvm.ir.GlobalVar, tvm.ir.GlobalVar]
    depth: tirx.Var

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        if isinstance(call.op, tvm.ir.GlobalVar) and call.op in self.counted:
            return self.counted[call.op](*call.args, relax.ShapeExpr([self.depth + 1]))
        return call


@module_pass
def LimitCallDepth(mod: tvm.IRModule) -> tvm.IRModule:
    """Give each function that can reach itself a twin that counts how deep the calls are nested."""
    deepener = _Deepener(mod)
    builder, deepener.counted, twins = deepener.builder_, {}, {}
    for name in recursive_functions(mod):
        function, depth = relax.utils.copy_with_new_vars(mod[name]), tirx.Var("depth", "int64")
        params = [*function.params, relax.Var("depth_shape", relax.ShapeType([depth]))]
        declared = relax.Function.create_empty(params, function.ret_ty, function.is_pure)
        # The attribute keeps the builder from merging declarations that look alike.
        declared = declared.with_attr("twin_of", name.name_hint)
        deepener.counted[name] = builder.add_func(declared, f"{name.name_hint}_counted")
        twins[name] = function, params, depth
    for name, (function, params, depth) in twins.items():
        deepener.depth = depth
        message = f"calls nest more than {MAX_DEPTH} deep in {name.name_hint}; only tail calls have no limit"
        check = builder.normalize(relax.op.assert_op(deepener.depth <= MAX_DEPTH, format=message))
        first = relax.BindingBlock([relax.VarBinding(relax.Var("check", check.ty), check)])
        body = relax.SeqExpr([first, *function.body.blocks], function.body.body)
        twin = relax.Function(params, body, function.ret_ty, function.is_pure)
        twin = twin.with_attr("relax.force_pure", True) if function.is_pure else twin
        builder.update_func(deepener.counted[name], deepener.visit_expr(twin))
        old = mod[name]
        start = deepener.counted[name](*old.params, relax.ShapeExpr([0]))
        builder.update_func(name, builder.normalize(with_body(old, start)))
    return builder.get()
