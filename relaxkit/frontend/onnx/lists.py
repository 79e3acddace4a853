"""Sequences. One whose length is known at import is a tuple of values; any other is `Ragged`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.errors import NotConstant, Unsupported, expect
from relaxkit.frontend.onnx.loops import written
from relaxkit.frontend.onnx.symbols import Dim
from relaxkit.frontend.onnx.values import Value, constant, known

Sizes = list[Dim | None]


@dataclass(frozen=True, eq=False)
class Ragged:
    """`count` tensors of one rank, whose `used` values lie end to end in the vector `data`.

    The vector `table` has for each where it starts, then its sizes. `sizes` are those that all are known to
    have. Both vectors may have room to spare, which one sequence can claim, to append in place.
    """

    data: Value
    table: Value
    count: Dim
    used: Dim
    sizes: Sizes
    # Holds the number of loops around the place that made it, until the room is claimed.
    room: list[int] = field(default_factory=list)

    @property
    def width(self) -> int:
        return 1 + len(self.sizes)

    def rows(self) -> Value:
        return ops.view(ops.window(self.table, 0, 0, self.count * self.width), [self.count, self.width])

    def values(self) -> Value:
        return ops.window(self.data, 0, 0, self.used)

    def claimed(self) -> tuple[Value, Value]:
        """`data` and `table`, with room only if nothing else can write there. An inner loop would, twice."""
        if self.room and self.room.pop() == len(current().counters):
            return self.data, self.table
        return self.values(), ops.window(self.table, 0, 0, self.count * self.width)

    def at(self, index: Dim) -> Value:
        """An element that is known to exist."""
        start, *found = current().read_dims(ops.window(self.table, 0, index * self.width, self.width))
        shape = [own if size is None else size for own, size in zip(found, self.sizes, strict=True)]
        return ops.view(ops.window(self.data, 0, start, sym.product(shape)), shape)

    def appended(self, tensor: Value) -> "Ragged":
        if (tensor.rank, tensor.dtype) != (len(self.sizes), self.data.dtype):
            raise Unsupported("a sequence whose length varies must hold tensors of one rank and type")
        (data, table) = self.claimed()
        size = sym.product(tensor.shape)
        return Ragged(
            written(data, self.used, ops.view(tensor, [size])),
            written(table, self.count * self.width, known([self.used, *tensor.shape], "int64")),
            sym.simplify(self.count + 1),
            sym.simplify(self.used + size),
            _common(self.sizes, tensor.shape),
            [len(current().counters)],
        )

    def spliced(self, first: Dim, end: Dim, tensors: Sequence[Value]) -> "Ragged":
        """With `tensors` in place of the elements from `first` to before `end`."""
        starts = ops.concat([ops.item(self.rows(), 0, 1), known([self.used], "int64")], 0)
        cut, resumed = (current().read_dims(ops.window(starts, 0, index, 1))[0] for index in (first, end))
        head = Ragged(self.data, self.table, first, cut, self.sizes)
        for tensor in tensors:
            head = head.appended(tensor)
        shift = known([head.used - resumed, *[0] * len(self.sizes)], "int64")
        rows = ops.concat([head.rows(), ops.window(self.rows(), 0, end, self.count - end) + shift], 0)
        data = ops.concat([head.values(), ops.window(self.data, 0, resumed, self.used - resumed)], 0)
        return Ragged(data, ops.flat(rows), rows.shape[0], data.shape[0], head.sizes)


def _common(first: Sequence[Dim | None], second: Sequence[Dim | None]) -> Sizes:
    pairs = zip(first, second, strict=True)
    return [a if a is not None and b is not None and sym.identical(a, b) else None for a, b in pairs]


def _likeness(sequences: Sequence[Any], sources: frozenset[str]) -> tuple[Value, Sizes] | None:
    """A value of the type that these sequences hold, and the sizes that all their elements have."""
    found = [(s.data, s.sizes) for s in sequences if isinstance(s, Ragged)]
    found += [(x, list(x.shape)) for s in sequences if isinstance(s, tuple) for x in s]
    if len({(like.dtype, len(sizes)) for like, sizes in found}) > 1:
        raise NotConstant("the use of a sequence whose tensors differ in rank", sources)
    if not found:
        return None
    sizes = [size if size is not None and current().sees(size) else None for size in found[0][1]]
    for _, other in found:
        sizes = _common(sizes, other)
    return found[0][0], sizes


def as_ragged(sequence: Any, like: tuple[Value, Sizes] | None = None) -> Ragged:
    """`like` says what an empty sequence would hold."""
    if isinstance(sequence, Ragged):
        return sequence
    like = _likeness([sequence], frozenset().union(*(x.sources for x in sequence))) or like
    expect(like, "the sequence is empty")
    assert like
    ends = list(itertools.accumulate((sym.product(x.shape) for x in sequence), initial=0))
    table = known([n for start, x in zip(ends, sequence, strict=False) for n in (start, *x.shape)], "int64")
    data = ops.concat([*map(ops.flat, sequence)] or [ops.full([0], 0, like[0].dtype)], 0)
    return Ragged(ops.declare(data, like[0].onnx_dtype), table, len(sequence), data.shape[0], like[1])


def from_rows(x: Value) -> Ragged:
    """The tensors along the first axis."""
    (count, *sizes) = x.shape
    steps = known([sym.product(sizes), *[0] * len(sizes)], "int64")
    rows = ops.unsqueeze(ops.arange(0, count), 1) * steps + known([0, *sizes], "int64")
    return Ragged(ops.flat(x), ops.flat(rows), count, sym.product(x.shape), sizes)


def flattened(sequence: Any, dtype: str) -> list[Value]:
    """The values of all the elements, and a row of sizes for each, filled up with -1."""
    if isinstance(sequence, Ragged):
        return [sequence.values(), ops.window(sequence.rows(), 1, 1, len(sequence.sizes))]
    rank = max((x.rank for x in sequence), default=0)
    sizes = known([size for x in sequence for size in (*x.shape, *[-1] * (rank - x.rank))], "int64")
    values = ops.concat([*map(ops.flat, sequence)] or [constant(np.zeros(0, dtype))], 0)
    return [values, ops.view(sizes, [len(sequence), rank])]


class SizesVary(Exception):
    """A `Passage` took a size to be that of every element, and now knows better."""


class Passage:
    """Takes values out of a branch, or around a loop, where only tensors can go. A sequence is three."""

    def __init__(self, samples: Sequence[Sequence[Any]], sources: frozenset[str] = frozenset()) -> None:
        """`samples` are some of what each place will hold."""
        self._sources = sources
        self._are_tensors = [isinstance(place[0], Value) for place in samples]
        self._likes = [_likeness(place, sources) for place in samples]

    def pack(self, items: Sequence[Any]) -> list[Value]:
        expect([isinstance(x, Value) for x in items] == self._are_tensors, "a tensor turns into a sequence")
        tensors: list[Value] = []
        for place, (item, like) in enumerate(zip(items, self._likes, strict=True)):
            if isinstance(item, Value):
                tensors.append(item)
                continue
            found = _likeness([item, *[_nothing(like)] * bool(like)], self._sources)
            if found and (not like or found[1].count(None) > like[1].count(None)):
                self._likes[place] = found
                raise SizesVary
            if like:
                ragged = as_ragged(item, like)
                tensors += [*ragged.claimed(), known([ragged.count, ragged.used], "int64")]
        return tensors

    def unpack(self, tensors: Sequence[Value]) -> list[Any]:
        items: list[Any] = []
        rest = iter(tensors)
        for is_tensor, like in zip(self._are_tensors, self._likes, strict=True):
            if is_tensor or not like:
                items.append(next(rest) if is_tensor else ())
            else:
                data, table, (count, used) = next(rest), next(rest), current().read_dims(next(rest))
                items.append(Ragged(data, table, count, used, like[1], [len(current().counters)]))
        return items


def _nothing(like: Any) -> Ragged | None:
    return like and Ragged(like[0], like[0], 0, 0, like[1])
