"""Give each branch that computes something a function of its own."""

import tvm
from tvm import relax

from relaxkit.passes.control_flow.closures import Captures, symbolic_variables


def _computes(branch: relax.SeqExpr) -> bool:
    bindings = [binding for block in branch.blocks for binding in block.bindings]
    calls = [binding.value for binding in bindings if isinstance(binding.value, relax.Call)]
    is_operator = [isinstance(call.op, tvm.ir.Op) for call in calls]
    return any(is_operator) or any(isinstance(binding, relax.MatchCast) for binding in bindings)


@relax.expr_functor.mutator
class _Outliner(relax.PyExprMutator):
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
                self._called(branch, f"{self.name}_{side}", outer) if _computes(branch) else branch
            )
        self.dimensions = outer
        return relax.If(self.visit_expr(choice.cond), *branches)

    def _called(self, branch: relax.SeqExpr, name: str, dimensions: set[relax.Var]) -> relax.Expr:
        captures = Captures([branch], [], dimensions)
        pure = not relax.analysis.contains_impure_call(branch)
        function = relax.utils.copy_with_new_vars(relax.Function(captures.params, branch, branch.ty, pure))
        return self.builder_.add_func(function, name)(*captures.args)


@tvm.transform.module_pass(opt_level=0)
class OutlineBranches:
    """Move the branches of each `If` into private functions.

    TVM's memory planner lends storage that one branch allocated to the other branch and to the code after
    the `If`, where it may never have been allocated. The result is a segmentation fault.
    """

    def transform_module(self, mod: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        outliner = _Outliner(mod)
        for name, function in mod.functions_items():
            if isinstance(function, relax.Function) and has_branch(function):
                outliner.builder_.update_func(name, outliner.outline(name.name_hint, function))
        return outliner.builder_.get()


def has_branch(function: relax.Function) -> bool:
    blocks = (block for block in function.body.blocks if not isinstance(block, relax.DataflowBlock))
    return any(isinstance(binding.value, relax.If) for block in blocks for binding in block.bindings)
