"""Give each branch that computes something a function of its own."""

import tvm
from tvm import relax

from relaxkit.passes.control_flow.call_graph import recursive_functions
from relaxkit.passes.control_flow.closures import Captures, symbolic_variables
from relaxkit.passes.core.modules import module_pass, relax_functions


def _should_move(branch: relax.SeqExpr, recursive: set[tvm.ir.GlobalVar]) -> bool:
    bindings = [binding for block in branch.blocks for binding in block.bindings]
    if any(isinstance(binding, relax.MatchCast) for binding in bindings):
        return True
    # A second call for each level would halve how deep a recursion can go.
    if recursive.intersection(relax.analysis.all_global_vars(branch)):
        return False
    calls = [binding.value for binding in bindings if isinstance(binding.value, relax.Call)]
    return any(isinstance(call.op, tvm.ir.Op) for call in calls)


@relax.expr_functor.mutator
class _Outliner(relax.PyExprMutator):
    recursive: set[tvm.ir.GlobalVar]

    def outline(self, name: str, function: relax.Function) -> relax.Function:
        self.name = name
        scalars = {param for param in function.params if tvm.ir.is_prim_var(param)}
        self.dimensions = set(symbolic_variables([param.ty for param in function.params])) - scalars
        return self.visit_expr(function)

    def visit_match_cast_(self, binding: relax.MatchCast) -> None:
        super().visit_match_cast_(binding)
        self.dimensions |= set(symbolic_variables(binding.ty))

    def visit_if_(self, choice: relax.If) -> relax.Expr:
        outer, branches = self.dimensions, []
        for side, branch in (("then", choice.true_branch), ("else", choice.false_branch)):
            self.dimensions = set(outer)
            branch = self.visit_with_new_scope(branch)
            branches.append(
                self._called(branch, f"{self.name}_{side}", outer)
                if _should_move(branch, self.recursive)
                else branch
            )
        self.dimensions = outer
        return relax.If(self.visit_expr(choice.cond), *branches)

    def _called(self, branch: relax.SeqExpr, name: str, dimensions: set[relax.Var]) -> relax.Expr:
        captures = Captures([branch], [], dimensions)
        pure = not relax.analysis.contains_impure_call(branch)
        function = relax.utils.copy_with_new_vars(relax.Function(captures.params, branch, branch.ty, pure))
        callee = self.builder_.add_func(function, name)
        # FuseTIR would drop `dimensions` from a private function, and with it what match_cast checks.
        self.builder_.update_func(callee, function.with_attr("global_symbol", callee.name_hint))
        return callee(*captures.args)


@module_pass
def OutlineBranches(mod: tvm.IRModule) -> tvm.IRModule:
    """Move the branches of each `If` into functions.

    TVM fuses nothing inside a branch, and its VM confuses symbolic variables that both branches define.
    """
    outliner = _Outliner(mod)
    outliner.recursive = set(recursive_functions(mod))
    for name, function in relax_functions(mod).items():
        if has_branch(function):
            outliner.builder_.update_func(name, outliner.outline(name.name_hint, function))
    return outliner.builder_.get()


def has_branch(function: relax.Function) -> bool:
    blocks = (block for block in function.body.blocks if not isinstance(block, relax.DataflowBlock))
    return any(isinstance(binding.value, relax.If) for block in blocks for binding in block.bindings)
