"""Keep recursion from overflowing the stack.

The VM runs each call on the native stack, and a few thousand nested calls end in a segmentation fault.
"""

from collections.abc import Callable

import tvm
from tvm import relax, tirx

from relaxkit.passes.control_flow.branches import has_branch
from relaxkit.passes.control_flow.call_graph import SHALLOW
from relaxkit.passes.core.modules import module_pass, relax_functions, with_body

_ANY = relax.AnyType()


def _with_tails(body: relax.SeqExpr, change: Callable[[relax.Expr], relax.Expr]) -> relax.SeqExpr:
    """`body` with `change` applied to each expression that it can end in."""
    blocks, tail = [(type(block), list(block.bindings)) for block in body.blocks], body.body
    while (blocks := [block for block in blocks if block[1]]) and blocks[-1][1][-1].var.same_as(tail):
        last = blocks[-1][1][-1]
        is_function_call = isinstance(last.value, relax.Call) and isinstance(last.value.op, tvm.ir.GlobalVar)
        passes_on = isinstance(last.value, relax.If) or (
            isinstance(last.value, relax.Var) and not isinstance(last.value, relax.DataflowVar)
        )
        if (
            not isinstance(last, relax.VarBinding)
            or blocks[-1][0] is relax.DataflowBlock
            or not (is_function_call or passes_on)
        ):
            break
        tail = blocks[-1][1].pop().value
    if isinstance(tail, relax.If):
        tail = relax.If(
            tail.cond, _with_tails(tail.true_branch, change), _with_tails(tail.false_branch, change)
        )
    else:
        tail = change(tail)
    return relax.SeqExpr([kind(bindings) for kind, bindings in blocks], tail)


def _as_step(
    builder: relax.BlockBuilder, name: tvm.ir.GlobalVar, function: relax.Function
) -> relax.Function | None:
    """One round of the function, giving (whether to go on, the result or the next arguments)."""
    loops = False

    def change(tail: relax.Expr) -> relax.Expr:
        nonlocal loops
        again = isinstance(tail, relax.Call) and tail.op.same_as(name)
        loops |= again
        return _round_maker(builder, again)(relax.Tuple(tail.args) if again else tail)

    body = _with_tails(function.body, change)
    return _like(function, function.params, body, _round_type()) if loops else None


def _round_maker(builder: relax.BlockBuilder, again: bool) -> tvm.ir.GlobalVar:
    """A function gives every branch one type. TVM would cast the tuples, and then fail on shapes in them."""
    payload = relax.Var("payload", _ANY)
    function = relax.Function([payload], relax.Tuple([relax.prim_value(again), payload]), _round_type())
    return builder.add_func(builder.normalize(function), "go_on" if again else "finish")


def _round_type() -> relax.Type:
    return relax.TupleType([tvm.ir.PrimType("bool"), _ANY])


def _like(
    model: relax.Function, params: list[relax.Var], body: relax.Expr, result: relax.Type
) -> relax.Function:
    function = relax.Function(params, body, result, model.is_pure)
    forced = model.attrs.get("relax.force_pure")
    return function.with_attr("relax.force_pure", True) if forced else function


def _let(value: relax.Expr, body: Callable[[relax.Var], relax.Expr], ty: relax.Type) -> relax.SeqExpr:
    var = relax.Var("round", ty)
    return relax.SeqExpr([relax.BindingBlock([relax.MatchCast(var, value, ty)])], body(var))


def _flatten(
    builder: relax.BlockBuilder, name: tvm.ir.GlobalVar, function: relax.Function, step: relax.Function
) -> None:
    def define(suffix: str, body: Callable[..., relax.Expr]) -> tvm.ir.GlobalVar:
        """A function of (arguments, level) that can call itself."""
        level = tirx.Var("level", "int64")
        params = [relax.Var("arguments", _ANY), relax.Var("level_shape", relax.ShapeType([level]))]
        declared = relax.Function.create_empty(params, _round_type(), function.is_pure)
        own = builder.add_func(declared, f"{name.name_hint}_{suffix}")
        function_of_level = _like(function, params, body(own, params[0], level), _round_type())
        builder.update_func(own, builder.normalize(function_of_level.with_attr(SHALLOW, True)))
        return own

    def then(first: relax.Expr, callee: tvm.ir.GlobalVar, level: tirx.Expr) -> relax.Expr:
        """If `first` has not finished, go on with `callee`."""
        return _let(first, lambda r: relax.If(r[0], callee(r[1], relax.ShapeExpr([level])), r), _round_type())

    one = builder.add_func(relax.utils.copy_with_new_vars(builder.normalize(step)), f"{name.name_hint}_step")
    types = [param.ty for param in relax.utils.copy_with_new_vars(function).params]

    def rounds(own: tvm.ir.GlobalVar, arguments: relax.Var, level: tirx.Var) -> relax.Expr:
        # Up to 2 ** level rounds, as two halves.
        single = _let(arguments, lambda a: one(*(a[i] for i in range(len(types)))), relax.TupleType(types))
        return relax.If(level < 1, single, then(own(arguments, relax.ShapeExpr([level - 1])), own, level - 1))

    batch = define("rounds", rounds)
    driver = define(
        "until_done",
        lambda own, arguments, level: then(batch(arguments, relax.ShapeExpr([level])), own, level + 1),
    )
    finished = driver(relax.Tuple(function.params), relax.ShapeExpr([0]))
    body = _let(relax.TupleGetItem(finished, 1), lambda result: result, function.ret_ty)
    entry = with_body(function, body)
    builder.update_func(name, builder.normalize(entry))


@module_pass
def FlattenTailCalls(mod: tvm.IRModule) -> tvm.IRModule:
    """Let a function that ends by calling itself run n rounds on a stack only log n calls deep.

    Relax has no loop, so the rounds become the leaves of ever larger binary trees of calls.
    """
    builder = relax.BlockBuilder(mod)
    for name, function in relax_functions(mod).items():
        if has_branch(function) and (step := _as_step(builder, name, function)) is not None:
            _flatten(builder, name, function, step)
    return builder.get()
