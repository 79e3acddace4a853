"""Reading and writing tensors in the widest accesses that their strides allow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from relaxkit.tir_kernels.cuda.builder import store, when
from relaxkit.tir_kernels.cuda.threads import is_multiple, lanes, registers, unroll
from relaxkit.tir_kernels.dims import Dim
from relaxkit.tir_kernels.formula import Epilogue
from relaxkit.tir_kernels.script import Buffer, Expr
from relaxkit.tir_kernels.view import View

# Gives one of a few neighbouring elements, by its position among them.
Group = Callable[[Expr], Expr]


def is_aligned(view: View, count: int) -> bool:
    """Whether each `count` neighbours along the last axis can move in one access."""
    steps = [view.start, view.shape[-1], *(stride for axis in view.axes[:-1] for _, stride in axis)]
    return view.dtype != "bool" and view.is_dense_along(-1) and all(is_multiple(n, count) for n in steps)


def read(buffer: Buffer, view: View, indices: Sequence[Dim], count: int) -> Group:
    """The `count` elements from `indices` on, which are as for `View.offset`."""
    *outer, first = indices
    if count == 1 or not is_aligned(view, count):
        return lambda lane: buffer[view.offset(*outer, first + lane)]
    values = registers("values", count, view.dtype)
    store(values, lanes(0, count), buffer[lanes(view.offset(*indices), count)])
    return lambda lane: values[lane]


def write(buffer: Buffer, start: Dim, count: int, group: Group) -> None:
    """Store `count` elements in one access."""
    values = registers("values", count)
    with unroll(count) as lane:
        store(values, lane, group(lane))
    store(buffer, lanes(start, count), values[lanes(0, count)])


@dataclass(frozen=True, eq=False)
class Writer:
    """Applies an epilogue to finished values, and stores them into a row-major output."""

    epilogue: Epilogue
    operands: Sequence[Buffer]
    out: Buffer
    columns: Dim

    def __call__(self, row: Dim, first: Dim, count: int, results: Sequence[Group], end: Dim = None) -> None:
        """Store `count` columns from `first` on, as far as they lie before column `end`."""
        end = self.columns if end is None else end
        if all(is_multiple(n, count) for n in (first, end, self.columns)):
            with when(first < end):
                pairs = zip(self.operands, self.epilogue.operands, strict=True)
                groups = [read(buffer, view, (row, first), count) for buffer, view in pairs]
                write(
                    self.out,
                    row * self.columns + first,
                    count,
                    lambda lane: self.epilogue([r(lane) for r in results], [g(lane) for g in groups]),
                )
            return
        with unroll(count) as lane, when(first + lane < end):
            operands = list(self.epilogue.load(self.operands, row, first + lane))
            value = self.epilogue([result(lane) for result in results], operands)
            store(self.out, row * self.columns + first + lane, value)


def gather(into: Buffer, at: Dim, count: int, whole: bool, source: Buffer, place: Callable) -> None:
    """Load `count` elements into registers; `place(i)` gives the i-th's (offset, whether it exists).

    One that does not exist is zero. If `whole`, the first speaks for all, and they move in one access.
    """
    zero = tirx.const(0, str(source.ty.dtype.dtype))
    if whole:
        offset, exists = place(0)
        if exists is not True:
            store(into, lanes(at, count), tirx.Broadcast(zero, count))
        with when(exists):
            store(into, lanes(at, count), source[lanes(offset, count)])
        return
    with unroll(count) as i:
        offset, exists = place(i)
        store(
            into,
            at + i,
            source[offset] if exists is True else tirx.if_then_else(exists, source[offset], zero),
        )
