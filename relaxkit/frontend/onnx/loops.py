"""Loops, which Relax spells as functions that call themselves last.

The pipeline bounds the stack that such functions use, so the number of iterations has no limit.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from relaxkit._tvm.op_patterns import OPAQUE
from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.errors import Unsupported, expect
from relaxkit.frontend.onnx.symbols import Dim
from relaxkit.frontend.onnx.values import Value, constant, shape_expr
from relaxkit.passes.control_flow.closures import Captures


@dataclasses.dataclass
class Iteration:
    """What one iteration gives: the next state, a row for each stacked output, and whether to go on."""

    carried: list[Value]
    rows: list[Value]
    proceed: Value | None = None


def only_tensors(values: Sequence[Any]) -> list[Value]:
    if not all(isinstance(value, Value) for value in values):
        raise Unsupported("only tensors can be scanned or stacked")
    return list(values)


def restored(expr: relax.Expr, shape: Sequence[Dim | None], like: Value, sources: frozenset[str]) -> Value:
    """A tensor that left a branch or a function, with new variables for the dimensions given as None."""
    builder = current()
    dims = [
        dim if dim is not None and builder.sees(dim) else builder.new_dims(1, sources)[0] for dim in shape
    ]
    tensor = builder.bind(expr)
    if not (
        isinstance(tensor.ty.shape, relax.ShapeExpr)
        and ops.same_shape(list(map(sym.plain, tensor.ty.shape.values)), dims)
    ):
        tensor = builder.match(tensor, relax.TensorType(shape_expr(dims), like.dtype))
    return dataclasses.replace(builder.wrap(tensor, sources), declared=like.declared)


def loop(
    body: Callable[[Dim, list[Value]], Iteration],
    initial: Sequence[Value],
    trips: Dim | None,
    proceed: Value | None = None,
) -> tuple[list[Value], list[Value]]:
    """Run `body(index, carried)` up to `trips` times, and return the last state and the stacked rows."""
    # Dimensions are taken to stay as they start, until the body shows otherwise; those become None.
    shapes: list[list[Dim | None]] = [list(value.shape) for value in initial]
    builder, done = current(), False
    outside = builder.visible()
    while not done:
        (index,) = builder.new_dims(1, frozenset())
        counter = relax.Var("iteration", relax.ShapeType([index]))
        params = [_parameter(shape, value.dtype) for shape, value in zip(shapes, initial, strict=True)]
        with builder.scope([counter, *params]) as scope:
            carried = [
                dataclasses.replace(builder.wrap(p, v.sources), declared=v.declared)
                for p, v in zip(params, initial, strict=True)
            ]
            with builder.counting(index):
                step, done = body(index, carried), True
            for shape, old, new in zip(shapes, carried, step.carried, strict=True):
                expect(old.dtype == new.dtype, "the body changes the type of a carried value")
                if old.rank != new.rank:
                    raise Unsupported("the body changes the rank of a carried value")
                for axis, dim in enumerate(shape):
                    if dim is not None and not sym.same(dim, new.shape[axis]):
                        shape[axis], done = None, False
            if not done:
                continue
            row_shapes = [
                [d if outside.issuperset(sym.variables(d)) else None for d in row.shape] for row in step.rows
            ]
            stacks = [
                _parameter([None, *shape], row.dtype)
                for shape, row in zip(row_shapes, step.rows, strict=True)
            ]
            conditional = not all(c is None or (c.is_constant and c.array) for c in (proceed, step.proceed))
            capacity = 2 * index + 16 if conditional or trips is None else trips
            following = [value.expr for value in step.carried]
            following += [
                _with_row(stack, row, index, capacity) for stack, row in zip(stacks, step.rows, strict=True)
            ]
            following += [(step.proceed or constant(True)).expr] * conditional

    expect(conditional or trips is not None, "the loop never ends")
    starts = [value.expr for value in initial]
    for shape, row in zip(row_shapes, step.rows, strict=True):
        starts.append(ops.full([0, *(0 if dim is None else dim for dim in shape)], 0, row.dtype).expr)
    starts += [(proceed or constant(True)).expr] * conditional
    state = [*params, *stacks, *[_parameter([], "bool")] * conditional]
    result = _recursion(counter, state, starts, (scope.bindings, following), trips, conditional)

    values = [*initial, *step.carried, *step.rows, *filter(None, (proceed, step.proceed))]
    sources = builder.symbols.sources_of([0 if trips is None else trips]).union(
        *(value.sources for value in values)
    )
    count = trips
    if conditional:
        (count,) = builder.new_dims(1, sources)
        builder.match(relax.TupleGetItem(result, 0), relax.ShapeType([count]))
    shapes += [[None, *shape] for shape in row_shapes]
    outputs = [
        restored(relax.TupleGetItem(result, 1 + i), shape, like, sources)
        for i, (shape, like) in enumerate(zip(shapes, [*initial, *step.rows], strict=True))
    ]
    return outputs[: len(initial)], [ops.window(stack, 0, 0, count) for stack in outputs[len(initial) :]]


def _parameter(shape: Sequence[Dim | None], dtype: str) -> relax.Var:
    builder = current()
    dims = [builder.new_dims(1, frozenset())[0] if dim is None else dim for dim in shape]
    return relax.Var("carried", relax.TensorType(shape_expr(dims), dtype))


def _recursion(
    counter: relax.Var,
    state: list[relax.Var],
    starts: list[relax.Expr],
    iteration: tuple[list[relax.Binding], list[relax.Expr]],
    trips: Dim | None,
    conditional: bool,
) -> relax.Var:
    """Define and call the loop's function. `iteration` is the body's bindings and the next state."""
    builder, (index,) = current(), counter.ty.values
    bindings, following = iteration
    tests = ([] if trips is None else [index < trips]) + (state[-1:] if conditional else [])
    pieces = [
        relax.Tuple([*tests, *state]),
        relax.SeqExpr([relax.BindingBlock(bindings)], relax.Tuple(following)),
    ]
    captures = Captures(pieces, [counter, *state], builder.visible())
    params = [counter, *state, *captures.params]
    result_type = relax.TupleType(
        [relax.ShapeType(ndim=1), *(relax.TensorType(ndim=p.ty.ndim, dtype=p.ty.dtype) for p in state)]
    )
    finish = relax.Tuple([counter, *state])
    name = builder.blocks.add_func(
        relax.Function.create_empty(params, result_type, is_pure=False),
        f"loop_{sym.identifier(builder.node_name)}",
    )

    with builder.scope(params) as scope:
        again = builder.bind(name(shape_expr([index + 1]), *following, *captures.args))
    body = relax.SeqExpr([relax.BindingBlock(bindings + scope.bindings)], again)
    for test in reversed(tests):
        body = relax.If(test, body, finish)
    function = builder.blocks.normalize(relax.Function(params, body, result_type, is_pure=False))
    builder.blocks.update_func(name, relax.utils.copy_with_new_vars(function))
    return builder.bind(name(shape_expr([0]), *starts, *captures.args))


def _with_row(stack: relax.Var, row: Value, index: Dim, capacity: Dim) -> relax.Expr:
    """The stack starts empty and is allocated in the loop, so no other call can share it."""
    for earlier, dim in zip(stack.ty.shape.values[1:], row.shape, strict=True):
        current().require(sym.any_of(index < 1, sym.equals(earlier, dim)), "stacked outputs of one shape")
    if ops.is_empty(row.shape):
        return ops.full([index + 1, *row.shape], 0, row.dtype).expr
    return written(current().wrap(stack), index, ops.view(row, [1, *row.shape]), capacity).expr


def written(stack: Value, start: Dim, rows: Value, capacity: Dim | None = None) -> Value:
    """`stack` with `rows` from `start` on: in place if there is room. It grows to `capacity`, or doubles."""
    builder, end = current(), sym.simplify(start + rows.shape[0])
    if ops.is_empty(rows.shape) or (capacity is None and ops.is_empty(stack.shape)):
        return stack if ops.is_empty(rows.shape) else rows

    def copied(at: list[Any], old: te.Tensor) -> Any:
        return tirx.if_then_else(at[0] < old.shape[0], old(*at), tirx.const(0, rows.dtype))

    fits, sources = sym.simplify(end <= stack.shape[0]), stack.sources | rows.sources
    shape = [2 * end if capacity is None else capacity, *rows.shape[1:]]
    if sym.is_symbolic(fits):
        stored = stack.expr
        with builder.scope() as scope:
            larger = ops.compute("grow", shape, copied, stack).expr
        stack = restored(relax.If(fits, stored, scope.returning(larger)), [None, *shape[1:]], rows, sources)
    elif not fits:
        stack = ops.compute("grow", shape, copied, stack)
    kernel = builder.blocks.add_func(_write_rows(rows.rank, rows.dtype), "write_rows")
    write = relax.op.call_tir_inplace(kernel, [stack.expr, rows.expr, sym.prim(start)], 0, stack.expr.ty)
    return ops.declare(builder.wrap(write, sources), rows.onnx_dtype)


def _write_rows(rank: int, dtype: str) -> tirx.PrimFunc:
    room, *dims = (tirx.Var(f"n{axis}", "int64") for axis in range(rank + 1))
    with IRBuilder() as builder, T.prim_func(is_private=True, s_tir=True):
        stack, rows = T.arg("stack", T.buffer([room, *dims[1:]], dtype)), T.arg("rows", T.buffer(dims, dtype))
        start = T.arg("start", T.int64())
        T.func_attr({"op_pattern": OPAQUE})  # TVM must not fuse a kernel that works in place.
        with T.grid(sym.prim(1), *dims) as loops, T.sblock("write_rows"):
            _, *at = T.axis.remap("S" * (rank + 1), loops)
            T.buffer_store(stack, rows[tuple(at)], [start + at[0], *at[1:]])
    return builder.get()
