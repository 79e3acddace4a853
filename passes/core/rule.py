"""The mechanism under every fusion: walk the DataflowBlocks, check that a match is safe, lift it out."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm import relax

from relaxkit.base.errors import RelaxkitError
from relaxkit.passes.core.graph import IN_PLACE, Expr, Graph, Node, Refusal, operator_name, substitute
from relaxkit.passes.core.modules import relax_functions
from relaxkit.passes.core.record import Decision, record

# The attribute that marks a sub-function, and says which kind of kernel fits it.
FUSION = "relaxkit.fusion"
# The attribute of a function whose parameters after `num_input` are transformed once, and not on every call.
LIFTED = "relaxkit.lifted"
ACTING = (*IN_PLACE, "call_pure_packed", "call_dps_packed", "match_cast", "other")


@dataclass
class Match:
    """Bindings that become the sub-function `fused_<name>`.

    `nodes` move into it; only `outputs` (by default the last) may be used elsewhere. `shared` are cheap
    bindings, such as transposes, that it repeats if others still need them. `refusal` says why the
    match is not longer.
    """

    name: str
    nodes: Sequence[Node]
    shared: Sequence[Node] = ()
    outputs: Sequence[Node] = ()
    refusal: str | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    # Names of further bindings that the match stands for, for reports.
    replaces: Sequence[str] = ()


@relax.expr_functor.mutator
class _BlockMutator(relax.PyExprMutator):
    def __init__(self, mod: tvm.IRModule, edit: Callable[[Graph], None]) -> None:
        super().__init__(mod)
        self.edit = edit
        self.weights: Sequence[Expr] = ()

    def visit_dataflow_block_(self, block: relax.DataflowBlock) -> relax.DataflowBlock:
        graph = Graph(block.bindings, self.builder_, self.weights)
        self.edit(graph)
        return relax.DataflowBlock(graph.bindings()) if graph.changed else block


def graph_pass(name: str, edit: Callable[[Graph], None]) -> tvm.transform.Pass:
    """A pass that lets `edit` change each DataflowBlock outside the functions that are already fused."""

    def transform(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        mutator = _BlockMutator(mod, edit)
        for global_var, func in relax_functions(mod).items():
            if not any(k in func.attrs for k in (FUSION, "Primitive", "Codegen")):
                mutator.weights = func.params[int(func.attrs["num_input"]) :] if LIFTED in func.attrs else ()
                mutator.builder_.update_func(global_var, mutator.visit_expr(func))
        return mutator.builder_.get()

    return tvm.transform.module_pass(transform, opt_level=0, name=name)


def apply_rule(
    graph: Graph, name: str, anchors: Collection[str], rule: Callable[[Graph, Node], Expr]
) -> bool:
    """Offer each anchor to `rule`, which may edit the graph, return the node's new value, or refuse."""
    fired = False
    for node in graph:
        if node.op in anchors:
            graph.cursor = node
            try:
                if (value := rule(graph, node)) is not None:
                    graph.replace(node, value)
                    fired = True
            except Refusal as refusal:
                record(Decision("refused", name, (node.name,), str(refusal)))
    return fired


def rule_pass(name: str, anchors: Collection[str], rule: Callable[[Graph, Node], Expr]) -> tvm.transform.Pass:
    def edit(graph: Graph) -> None:
        apply_rule(graph, name, anchors, rule)

    return graph_pass(name, edit)


def fusion(
    kind: str, anchors: Collection[str]
) -> Callable[[Callable[[Graph, Node], Match | None]], Callable[[], tvm.transform.Pass]]:
    """Turn `find(graph, node) -> Match | None` into a pass factory of the same name.

    `find` sees each binding whose operator is in `anchors`, and raises `Refusal` for a near miss.
    Kernels for the sub-functions are registered under `kind`.
    """
    anchors = [operator_name(name) for name in ([anchors] if isinstance(anchors, str) else anchors)]
    known = {*map(operator_name, tvm.ir.Op.list_op_names()), "function", "getitem", "tuple"}
    if unknown := [name for name in anchors if name not in known]:
        raise RelaxkitError(f"the anchor {unknown[0]!r} is not a Relax operator")

    def decorate(find: Callable[[Graph, Node], Match | None]) -> Callable[[], tvm.transform.Pass]:
        name = find.__name__

        def rule(graph: Graph, node: Node) -> None:
            if (match := find(graph, node)) is not None:
                lift(graph, name, kind, match)

        def make() -> tvm.transform.Pass:
            return rule_pass(name, anchors, rule)

        make.__name__, make.__qualname__, make.__doc__ = name, name, find.__doc__
        return make

    return decorate


def escape(nodes: Collection[Node], outputs: Collection[Node]) -> str | None:
    """Why the values inside `nodes` cannot vanish, if anything but `outputs` is needed elsewhere."""
    for node in nodes:
        if node not in outputs:
            if node.is_output or any(user.is_output and user.op in ("alias", "tuple") for user in node.users):
                return f"{node.name!r} is an output"
            for user in node.users:
                if user not in nodes:
                    return f"{node.name!r} is also used by {user.name!r}"
    return None


def check(graph: Graph, nodes: Sequence[Node], outputs: Sequence[Node], shared: Sequence[Node] = ()) -> None:
    """Refuse unless `nodes`, in order, can all be computed where the last of them stands."""
    if reason := escape(nodes, outputs):
        raise Refusal(reason)
    inside, last = {*nodes, *shared}, nodes[-1]
    for node in inside:
        if node.op in ACTING:
            raise Refusal(f"{node.name!r} may have side effects")
        for arg in node.args:
            for user in arg.users if graph.writes_in_place else ():
                if user.op in IN_PLACE and node.position < user.position < last.position:
                    raise Refusal(f"{arg.name!r} is overwritten in place by {user.name!r}")
    for output in outputs:
        for user in output.users:
            if user not in inside and user.position < last.position:
                raise Refusal(f"{user.name!r} needs {output.name!r} before the rest can be computed")


def lift(graph: Graph, rule: str, kind: str, match: Match) -> Node:
    """Replace a match by a call of a private function, and return the binding of that call."""
    nodes = sorted(set(match.nodes), key=lambda node: node.position)
    outputs = list(match.outputs or nodes[-1:])
    check(graph, nodes, outputs, match.shared)
    body = sorted({*nodes, *match.shared}, key=lambda node: node.position)
    # Numbers stay in the body. Weights are arguments, so that equal layers share one function.
    inputs = list(dict.fromkeys(a for node in body for a in node.args if a not in body and a.scalar is None))
    func, extra_args = _as_function(graph.builder, body, inputs, outputs, {FUSION: kind, **match.attrs})
    callee = graph.builder.add_func(func, f"fused_{match.name}")
    record(
        Decision(
            "fused", rule, tuple(dict.fromkeys([*(n.name for n in nodes), *match.replaces])), callee.name_hint
        )
    )
    if match.refusal:
        record(Decision("refused", rule, (nodes[-1].name,), match.refusal))

    call = relax.Call(callee, [*(node.expr for node in inputs), *extra_args])
    graph.cursor = last = nodes[-1]
    if len(outputs) == 1:
        graph.replace(last, call)
        return last
    results = graph.emit(call, ty=relax.TupleType([output.expr.ty for output in outputs]))
    for index, output in reversed(list(enumerate(outputs))):
        if output.value is not None:
            graph.replace(output, relax.TupleGetItem(results.expr, index))
            graph.move_before_cursor(output)
    return results


def _as_function(
    builder: relax.BlockBuilder,
    body: list[Node],
    inputs: list[Node],
    outputs: list[Node],
    attrs: dict[str, Any],
) -> tuple[relax.Function, list[Expr]]:
    params = [relax.Var(f"input{i}", node.expr.ty) for i, node in enumerate(inputs)]
    renamed = {node.expr: param for node, param in zip(inputs, params, strict=True)}
    bindings = []
    for node in body:
        renamed[node.expr] = (relax.Var if node in outputs else relax.DataflowVar)(node.name, node.expr.ty)
        bindings.append(
            relax.VarBinding(renamed[node.expr], builder.normalize(substitute(node.value, renamed)))
        )
    results = [renamed[output.expr] for output in outputs]
    result = results[0] if len(results) == 1 else relax.Tuple(results)

    def function() -> relax.Function:
        sequence = relax.SeqExpr([relax.DataflowBlock(bindings)], result)
        return relax.Function(params, sequence, result.ty, attrs=tvm.ir.DictAttrs(attrs))

    # A variable that occurs only inside dimensions such as `past + new` cannot be read off a tensor.
    hidden = sorted(relax.analysis.free_symbolic_vars(function()), key=lambda var: var.name)
    if hidden:
        params.append(relax.Var("dims", relax.ShapeType(hidden)))
    return builder.normalize(relax.utils.copy_with_new_vars(function())), [
        relax.ShapeExpr(hidden)
    ] if hidden else []


def fusion_of(graph: Graph, node: Node) -> str | None:
    """The kind of sub-function that a binding calls, if it calls one."""
    kind = graph.builder.get()[node.value.op].attrs.get(FUSION) if node.op == "function" else None
    return kind and str(kind)


def instantiate(builder: relax.BlockBuilder, func: relax.Function, args: Any) -> tuple[list[Any], Expr]:
    """A function's bindings and result, with the caller's arguments and dimensions filled in."""
    mapping: dict[Expr, Expr] = {}
    for param, arg in zip(func.params, args, strict=True):
        mapping[param] = arg
        for own, given in zip(_dims(param.ty), _dims(arg.ty), strict=False):
            if isinstance(own, tvm.ir.Var):
                mapping.setdefault(own, given)
    bindings = []
    for block in func.body.blocks:
        for binding in block.bindings:
            var = mapping[binding.var] = relax.DataflowVar(
                binding.var.name, substitute(binding.var.ty, mapping)
            )
            bindings.append(relax.VarBinding(var, builder.normalize(substitute(binding.value, mapping))))
    return bindings, substitute(func.body.body, mapping)


def _dims(ty: Any) -> list[Expr]:
    holder = ty.shape if isinstance(ty, relax.TensorType) else ty
    return list(getattr(holder, "values", None) or [])
