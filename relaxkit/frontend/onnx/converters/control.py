"""If, Loop and Scan."""

from collections.abc import Sequence
from typing import Any

from tvm import relax

from relaxkit.frontend.onnx import lists, ops
from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.converters.registry import Subgraph, converter
from relaxkit.frontend.onnx.errors import Invalid, NotConstant, Unsupported, expect
from relaxkit.frontend.onnx.integers import integer, sizes
from relaxkit.frontend.onnx.loops import Iteration, loop, only_tensors, restored
from relaxkit.frontend.onnx.symbols import Dim
from relaxkit.frontend.onnx.values import Value, constant, scalar

Ints = list[int] | None


@converter("If")
def branch(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Any]:
    condition = ops.reshape(condition, ())
    if condition.is_constant:
        return (then_branch if condition.array else else_branch).run([])
    test = condition.expr if condition.array is None else condition.array.item()
    passage = None
    while True:
        try:
            return _either(condition, test, then_branch, else_branch, passage)
        except _GivesSequences as found:
            passage = found.args[0]
        except lists.SizesVary:
            pass


class _GivesSequences(Exception):
    """The branches must be converted again, now that it is known how their sequences can leave them."""


def _either(
    condition: Value, test: Any, then: Subgraph, otherwise: Subgraph, passage: lists.Passage | None
) -> list[Any]:
    builder, bodies, results = current(), [], []
    for taken, graph, other in ((True, then, otherwise), (False, otherwise, then)):
        try:
            with builder.scope() as scope:
                outputs = passage.pack(graph.run([])) if passage else graph.run([])
                tensors = [value.expr for value in outputs if isinstance(value, Value)]
                result = builder.bind(relax.Tuple(tensors))
        except Invalid as error:
            # Exporters guard an operator with an If precisely because it does not fit every shape.
            avoided = sym.equals(integer(condition, "the condition"), int(not taken))
            builder.require(
                avoided, f"its {'else' if taken else 'then'} branch, as the other is invalid ({error})"
            )
            return other.run([])
        bodies.append(scope.returning(result))
        results.append(outputs)

    expect(len(results[0]) == len(results[1]), "the branches give different numbers of outputs")
    pairs = list(zip(*results, strict=True))
    if not all(isinstance(value, Value) for pair in pairs for value in pair):
        raise _GivesSequences(lists.Passage(pairs, condition.sources))
    expect(all(a.dtype == b.dtype for a, b in pairs), "the branches give different types")
    if any(a.rank != b.rank for a, b in pairs):
        if condition.sources & builder.symbols.data_inputs:
            return (then if builder.guess(integer(condition, "the condition") > 0) else otherwise).run([])
        raise NotConstant("the condition of branches that differ in rank", condition.sources)
    merged = builder.bind(relax.If(test, *bodies))
    sources = condition.sources.union(*(value.sources for pair in pairs for value in pair))
    shapes = [
        [x if sym.identical(x, y) else None for x, y in zip(a.shape, b.shape, strict=True)] for a, b in pairs
    ]
    outputs = [
        restored(relax.TupleGetItem(merged, i), shape, pairs[i][0], sources) for i, shape in enumerate(shapes)
    ]
    return passage.unpack(outputs) if passage else outputs


@converter("Loop")
def while_loop(
    trips: Value | None = None, condition: Value | None = None, *initial: Any, body: Subgraph
) -> list[Any]:
    limit = None
    if trips is not None:
        (limit,) = sizes([integer(ops.clamp(trips, 0, sym.MAX_SIZE), "the trip count")], "the trip count")

    def run(index: Dim, carried: Sequence[Any]) -> tuple[Value, list[Any], list[Value]]:
        # Some exporters declare the counter and the condition as vectors of one.
        ranks = (len(info.type.tensor_type.shape.dim) for info in body.proto.input)
        given = [
            ops.view(x, [1] * rank) for x, rank in zip((scalar(index), constant(True)), ranks, strict=False)
        ]
        proceed, *outputs = body.run([*given, *carried])
        expect(len(outputs) >= len(carried), "the body gives too few outputs")
        return ops.reshape(proceed, ()), outputs[: len(carried)], only_tensors(outputs[len(carried) :])

    samples = initial
    if not all(isinstance(item, Value) for item in initial):
        # Only the body can tell what an empty sequence is going to hold.
        with current().scope(), current().counting(index := current().new_dims(1, frozenset())[0]):
            samples = tuple(run(index, initial)[1])
    state = lists.Passage(list(zip(initial, samples, strict=True)))

    def step(index: Dim, tensors: list[Value]) -> Iteration:
        proceed, carried, rows = run(index, state.unpack(tensors))
        return Iteration(state.pack(carried), rows, proceed)

    while True:
        try:
            starts = state.pack(initial)
            finals, stacks = loop(step, starts, limit, condition and ops.reshape(condition, ()))
        except lists.SizesVary:
            continue
        return state.unpack(finals) + stacks


@converter("Scan")
def scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = None,
    scan_input_directions: Ints = None,
    scan_output_axes: Ints = None,
    scan_output_directions: Ints = None,
    opset: int,
) -> list[Value]:
    if opset < 9:
        raise Unsupported("the batched Scan of opset 8 is not supported")
    expect(0 < num_scan_inputs <= len(inputs), "num_scan_inputs is out of range")
    initial, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]

    def settings(axes: Ints, directions: Ints, tensors: Sequence[Value]) -> Any:
        return zip(tensors, axes or [0] * len(tensors), directions or [0] * len(tensors), strict=True)

    rows = [
        (ops.move_axis(x, axis, 0), back)
        for x, axis, back in settings(scan_input_axes, scan_input_directions, scanned)
    ]
    length = rows[0][0].shape[0]
    rows = [(ops.conform(x, [length, *x.shape[1:]], "each scanned input"), back) for x, back in rows]

    def step(index: Dim, carried: list[Value]) -> Iteration:
        slices = [ops.item(x, length - 1 - index if back else index) for x, back in rows]
        outputs = only_tensors(body.run([*carried, *slices]))
        expect(len(outputs) >= len(carried), "the body gives too few outputs")
        return Iteration(outputs[: len(carried)], outputs[len(carried) :])

    finals, stacks = loop(step, initial, length)
    arranged = settings(scan_output_axes, scan_output_directions, stacks)
    return finals + [ops.move_axis(ops.flip(x, 0) if back else x, 0, axis) for x, axis, back in arranged]
