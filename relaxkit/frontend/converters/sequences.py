"""Sequences whose length is known at import, as exporters make for split, unbind and stack."""

from relaxkit.frontend import ops
from relaxkit.frontend.builder import Value, current, scalar
from relaxkit.frontend.converters.registry import converter
from relaxkit.frontend.errors import Unsupported, expect
from relaxkit.frontend.integers import integer, integers, sizes

Tensors = tuple[Value, ...]
_LONGEST = 10_000


def _place(position: Value | None, length: int, default: int) -> int:
    index = default if position is None else int(position.constant("the position").item())
    expect(-length <= index <= default, f"position {index} is outside a sequence of {length}")
    return index + length if index < 0 else index


@converter("SequenceEmpty")
def empty(*, dtype: int = 1) -> Tensors:
    return ()


@converter("SequenceConstruct")
def construct(*tensors: Value) -> Tensors:
    return tensors


@converter("SequenceLength")
def length(sequence: Tensors) -> Value:
    return scalar(len(sequence))


@converter("SequenceAt")
def at(sequence: Tensors, position: Value) -> Value:
    return sequence[_place(position, len(sequence), len(sequence) - 1)]


@converter("SequenceInsert")
def insert(sequence: Tensors, tensor: Value, position: Value | None = None) -> Tensors:
    index = _place(position, len(sequence), len(sequence))
    return (*sequence[:index], tensor, *sequence[index:])


@converter("SequenceErase")
def erase(sequence: Tensors, position: Value | None = None) -> Tensors:
    return tuple(ops.replaced(sequence, _place(position, len(sequence), len(sequence) - 1)))


@converter("ConcatFromSequence")
def concat(sequence: Tensors, *, axis: int, new_axis: int = 0) -> Value:
    expect(sequence, "the sequence is empty")
    return ops.concat([ops.unsqueeze(x, axis) if new_axis else x for x in sequence], axis)


@converter("SplitToSequence")
def split(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Tensors:
    axis = x.axis(axis)
    if split is not None and split.rank:
        return tuple(ops.split(x, axis, sizes(integers(split, "split"), "the size of a part")))
    step = 1 if split is None else integer(split, "split")
    size, step = (current().static(dim, "the length of the sequence") for dim in (x.shape[axis], step))
    expect(step > 0, "split must be positive")
    if size > step * _LONGEST:
        raise Unsupported(f"a sequence cannot have more than {_LONGEST:,} tensors")
    parts = [ops.window(x, axis, start, min(step, size - start)) for start in range(0, size, step)]
    return tuple(parts if keepdims or split is not None else (ops.squeeze(part, axis) for part in parts))
