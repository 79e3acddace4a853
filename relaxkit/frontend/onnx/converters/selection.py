"""Sorting, and operators whose result has a size that depends on the data."""

from typing import Any

import numpy as np
from tvm import relax, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.converters.reductions import reduce, running
from relaxkit.frontend.onnx.converters.registry import choice, converter
from relaxkit.frontend.onnx.errors import Unsupported, expect
from relaxkit.frontend.onnx.integers import integer, sizes
from relaxkit.frontend.onnx.values import Value, constant
from relaxkit.tir_kernels import ordering
from relaxkit.tir_kernels.script import when
from relaxkit.tir_kernels.specs import SUPPRESSION


def _sort_keys(x: Value) -> Value:
    """Numbers in the same order, of a type that TVM sorts. A NaN counts as largest."""
    if x.is_float:
        return ops.apply(current().blocks.call_te, ordering.keys, x)
    keys = ops.cast(x, "int64")
    return ops.elementwise("bitwise_xor", keys, np.iinfo("int64").min) if x.dtype == "uint64" else keys


def _order(x: Value, axis: int = 0, descending: bool = False) -> Value:
    """The indices that sort, equal elements keeping their order."""
    return ops.apply(relax.op.argsort, _sort_keys(x), axis, descending, "int64")


def _scattered(length: Any, places: Value, items: Value) -> Value:
    return ops.apply(relax.op.scatter_elements, ops.full([length], 0, items.dtype), places, items, 0)


def true_positions(mask: Value) -> Value:
    """Where a boolean vector is true."""
    if mask.is_constant and mask.small is not None:
        return constant(np.flatnonzero(mask.small), "int64")
    (count,) = current().read_dims(reduce("sum", ops.cast(mask, "int64"), [0]))
    # The false elements all go to a spare first place.
    places = running("cumsum", ops.cast(mask, "int64"), 0) * ops.cast(mask, "int64")
    return ops.window(_scattered(count + 1, places, ops.arange(0, mask.shape[0])), 0, 1, count)


def _coordinates(flat: Value, shape: tuple[Any, ...]) -> list[Value]:
    result = []
    for dim in (sym.at_least(dim, 1) for dim in reversed(shape[1:])):
        result.append(ops.elementwise("mod", flat, dim))
        flat = flat / dim
    return [flat, *reversed(result)]


@converter("NonZero")
def nonzero(x: Value) -> Value:
    flat = true_positions(~ops.equal(ops.flat(x), 0))
    return ops.stack(_coordinates(flat, x.shape))


@converter("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x, axis = (ops.flat(x), 0) if axis is None else (x, x.axis(axis))
    expect(condition.rank == 1, "the condition must be a vector")
    length = sym.at_most(condition.shape[0], x.shape[axis])
    return ops.take(x, true_positions(ops.window(condition, 0, 0, length)), axis)


# Unsorted results may come in any order, so sorted ones will do.
@converter("TopK")
def top_k(x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    axis = x.axis(axis)
    (count,) = sizes([integer(k, "k")], "k")
    current().require(count <= x.shape[axis], f"k to be at most {sym.show(x.shape[axis])}")
    if ops.is_empty([*x.shape, count]):
        return [ops.full(ops.replaced(x.shape, axis, count), 0, dtype) for dtype in (x.dtype, "int64")]
    if sym.is_symbolic(count):
        indices = ops.window(_order(x, axis, bool(largest)), axis, 0, count)
    else:
        indices = ops.apply(relax.op.topk, _sort_keys(x), count, axis, "indices", bool(largest), "int64")
    return [ops.apply(relax.op.gather_elements, x, indices, axis), indices]


@converter("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    if axis is not None and x.rank != 1:
        raise Unsupported("unique slices along an axis are not supported")
    x = ops.flat(x)
    length = x.shape[0]
    order, place = _order(x), ops.arange(0, length)
    ranked = ops.take(x, order)
    repeats = (place > 0) & ops.equal(ranked, ops.take(ranked, ops.maximum(place - 1, 0)))
    is_first = ~repeats
    starts = true_positions(is_first)
    count = starts.shape[0]
    ends = ops.window(
        ops.concat([starts, ops.full([1], constant(0, "int64") + length, "int64")], 0), 0, 1, count
    )
    first, counts = ops.take(order, starts), ends - starts
    inverse = _scattered(length, order, running("cumsum", ops.cast(is_first, "int64"), 0) - 1)
    if not sorted:
        by_place = _order(first)
        first, counts = ops.take(first, by_place), ops.take(counts, by_place)
        inverse = ops.take(_scattered(count, by_place, ops.arange(0, count)), inverse)
    return [ops.take(x, first), first, inverse, counts]


@converter("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    choice("center_point_box", center_point_box, [0, 1])
    boxes = ops.conform(boxes, [None, None, 4], "the boxes")
    scores = ops.conform(scores, [boxes.shape[0], None, boxes.shape[1]], "the scores")
    most, overlap = (
        ops.reshape(v or constant(0, t), [1]) for v, t in ((most, "int64"), (overlap, "float32"))
    )
    if ops.is_empty(scores.shape):
        return ops.full([0, 3], 0, "int64")

    # The candidates, by image and class, and within those the best first.
    flat, per_class = ops.flat(scores), sym.at_least(scores.shape[2], 1)
    chosen = (
        ops.arange(0, flat.shape[0])
        if threshold is None
        else true_positions(ops.reshape(threshold, ()) < flat)
    )
    chosen = ops.take(chosen, _order(ops.take(flat, chosen), descending=True))
    chosen = ops.take(chosen, _order(chosen / per_class))
    image, _, box = coordinates = _coordinates(chosen, scores.shape)
    rows = ops.take(
        ops.reshape(boxes, [sym.product(boxes.shape[:2]), 4]),
        image * per_class + box,
    )
    first, second = ops.split(rows, 1, [2, 2])
    if center_point_box:
        half = second / 2
        low, high = first - half, first + half
    else:
        low, high = ops.minimum(first, second), ops.maximum(first, second)

    found = ops.apply(current().blocks.call_te, _suppress, low, high, chosen / per_class, most, overlap)
    (count,) = current().read_dims(ops.window(found, 0, chosen.shape[0], 1))
    return ops.take(ops.stack(coordinates, 1), ops.window(found, 0, 0, count))


def _suppress(*tensors: te.Tensor) -> te.Tensor:
    """The positions of the boxes that survive, and in the last place how many there are."""
    total = tensors[0].shape[0]

    def body(inputs: list[Any], outputs: list[Any]) -> Any:
        (low, high, groups, most, overlap), (found, kept) = inputs, outputs

        def area(sides: list[Any]) -> Any:
            return tirx.max(sides[0], 0.0) * tirx.max(sides[1], 0.0)

        def store(buffer: Any, value: Any, *index: Any) -> None:
            T.buffer_store(buffer, value, list(index))

        with IRBuilder() as builder, T.seq_scope():
            store(found, sym.prim(0), total)
            # How many of the group have survived, and how many of those overlap the box in hand.
            state = T.decl_buffer([2], "int64", scope="local", layout=None)
            with T.serial(0, total) as i:
                with when(tirx.any(i == 0, groups[i] != groups[tirx.max(i - 1, 0)])):
                    store(state, sym.prim(0), 0)
                with when(state[0] < most[0]):
                    sides = [high[i, a] - low[i, a] for a in (0, 1)]
                    box = [
                        T.Bind(value) for value in (low[i, 0], low[i, 1], high[i, 0], high[i, 1], area(sides))
                    ]
                    store(state, sym.prim(0), 1)
                    with T.serial(0, state[0]) as k:
                        shared = area(
                            [
                                tirx.min(box[2 + a], kept[2 + a, k]) - tirx.max(box[a], kept[a, k])
                                for a in (0, 1)
                            ]
                        )
                        overlaps = tirx.all(shared > 0, shared / (box[4] + kept[4, k] - shared) > overlap[0])
                        store(state, state[1] + overlaps.astype("int64"), 1)
                    with when(state[1] < 1):
                        for row, value in enumerate(box):
                            store(kept, value, row, state[0])
                        store(state, state[0] + 1, 0)
                        store(found, i, found[total])
                        store(found, found[total] + 1, total)
        return builder.get()

    # The survivors' corners and areas lie in rows, so that a box is compared with a vector of them at once.
    shapes, dtypes = [[total + 1], [5, total]], ["int64", str(tensors[0].dtype)]
    return te.extern(shapes, list(tensors), body, dtype=dtypes, name=SUPPRESSION)[0]
