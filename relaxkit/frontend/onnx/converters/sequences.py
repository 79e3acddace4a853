"""Sequences, as exporters make for split, unbind, stack, and the lists that a loop fills."""

from typing import Any

from tvm import tirx

from relaxkit.frontend.onnx import lists, ops
from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.converters.indexing import positions, scatter_elements
from relaxkit.frontend.onnx.converters.reductions import running
from relaxkit.frontend.onnx.converters.registry import converter
from relaxkit.frontend.onnx.errors import Unsupported, expect
from relaxkit.frontend.onnx.integers import integer, integers, sizes
from relaxkit.frontend.onnx.lists import Ragged
from relaxkit.frontend.onnx.symbols import Dim
from relaxkit.frontend.onnx.values import Value, known, scalar

Tensors = tuple[Value, ...]
_LONGEST = 10_000


def _count(sequence: Tensors | Ragged) -> Dim:
    return sequence.count if isinstance(sequence, Ragged) else len(sequence)


def _place(position: Value | None, sequence: Tensors | Ragged, spare: int = 0) -> Dim:
    """A position from the front; by default the last, which lies `spare` after the last element."""
    builder, length = current(), _count(sequence)
    index = length - 1 + spare if position is None else integer(position, "the position")
    need = f"position {sym.show(index)} to be within a sequence of {sym.show(length)}"
    builder.require(tirx.all(sym.prim(index) >= -length, sym.prim(index) < length + spare), need)
    return sizes([sym.select(index < 0, index + length, index)], "the position")[0]


def _is_known(sequence: Tensors | Ragged, index: Dim) -> bool:
    return isinstance(sequence, tuple) and not sym.is_symbolic(index)


@converter("SequenceEmpty")
def empty(*, dtype: int = 1) -> Tensors:
    return ()


@converter("SequenceConstruct")
def construct(*tensors: Value) -> Tensors:
    return tensors


@converter("SequenceLength")
def length(sequence: Tensors | Ragged) -> Value:
    return scalar(_count(sequence))


@converter("SequenceAt")
def at(sequence: Any, position: Value) -> Value:
    index = _place(position, sequence)
    return sequence[index] if _is_known(sequence, index) else lists.as_ragged(sequence).at(index)


@converter("SequenceInsert")
def insert(sequence: Any, tensor: Value, position: Value | None = None) -> Tensors | Ragged:
    index = _place(position, sequence, spare=1)
    if _is_known(sequence, index):
        return (*sequence[:index], tensor, *sequence[index:])
    ragged = lists.as_ragged(sequence, (tensor, list(tensor.shape)))
    is_last = sym.same(index, ragged.count)
    return ragged.appended(tensor) if is_last else ragged.spliced(index, index, [tensor])


@converter("SequenceErase")
def erase(sequence: Any, position: Value | None = None) -> Tensors | Ragged:
    if _is_known(sequence, index := _place(position, sequence)):
        return tuple(ops.replaced(sequence, index))
    return lists.as_ragged(sequence).spliced(index, index + 1, [])


@converter("ConcatFromSequence")
def concat(sequence: Tensors | Ragged, *, axis: int, new_axis: int = 0) -> Value:
    if isinstance(sequence, tuple):
        expect(sequence, "the sequence is empty")
        return (ops.stack if new_axis else ops.concat)(sequence, axis)
    builder, count, rows = current(), sequence.count, sequence.rows()
    builder.require(count > 0, "a sequence that is not empty")
    first = sequence.at(0)
    axis = first.axis(axis, new_axis)
    varies = not new_axis and sequence.sizes[axis] is None
    for other, size in enumerate(sequence.sizes):
        if size is None and not (varies and other == axis):
            builder.require_all_equal(ops.window(rows, 1, 1 + other, 1), first.shape[other], "one shape")
    if varies:
        return _joined(sequence, list(first.shape), axis)
    stack = ops.move_axis(ops.reshape(sequence.values(), [count, *first.shape]), 0, axis)
    return stack if new_axis else ops.view(stack, ops.replaced(first.shape, axis, count * first.shape[axis]))


def _joined(sequence: Ragged, shape: list[Dim], axis: int) -> Value:
    """Elements of different lengths along `axis`: each place there looks up which one it is in."""
    builder, count = current(), sequence.count

    starts, lengths = (ops.item(sequence.rows(), i, 1) for i in (0, 1 + axis))
    ends = running("cumsum", lengths, 0)
    (total,) = builder.read_dims(ops.window(ends, 0, count - 1, 1))
    if axis == 0:
        return ops.reshape(sequence.values(), [total, *shape[1:]])
    seams = scatter_elements(
        ops.full([total + 1], 0, "int64"), ends, ops.full([count], 1, "int64"), reduction="add"
    )
    owners = ops.window(running("cumsum", seams, 0), 0, 0, total)
    start, size, end = (ops.view(ops.take(part, owners, 0), [total, 1]) for part in (starts, lengths, ends))
    grid = [sym.product(shape[:axis]), total, sym.product(shape[axis + 1 :])]
    line = (positions(grid, 0) + 1) * size + (positions(grid, 1) - end)
    places = line * known(grid[2:], "int64") + start + positions(grid, 2)
    return ops.view(ops.take(sequence.data, places, 0), ops.replaced(shape, axis, total))


@converter("SplitToSequence")
def split(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Tensors | Ragged:
    axis = x.axis(axis)
    if split is not None and split.rank:
        return tuple(ops.split(x, axis, sizes(integers(split, "split"), "the size of a part")))
    step = current().static(1 if split is None else integer(split, "split"), "the length of the sequence")
    expect(step > 0, "split must be positive")
    keeps = keepdims or split is not None
    if step == 1 and (sym.is_symbolic(x.shape[axis]) or x.shape[axis] > _LONGEST):
        rows = ops.move_axis(x, axis, 0)
        return lists.from_rows(ops.unsqueeze(rows, 1 + axis) if keeps else rows)
    if (size := current().static(x.shape[axis], "the length of the sequence")) > step * _LONGEST:
        raise Unsupported(f"a sequence cannot have more than {_LONGEST:,} tensors")
    parts = [ops.window(x, axis, start, min(step, size - start)) for start in range(0, size, step)]
    return tuple(parts if keeps else (ops.squeeze(part, axis) for part in parts))
