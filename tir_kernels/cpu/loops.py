"""The loops that every CPU kernel is made of. Each yields once for each copy of the body it needs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.tirx.script import builder as T

from relaxkit.tir_kernels.dims import Dim, as_expr, find_all, is_static, same, simplify
from relaxkit.tir_kernels.script import Buffer, Expr, Variable, define, either, serial, span, vectorized, when

CACHE_LINE = 64
# Starting the worker threads costs about as much as streaming this many elements through one core.
PARALLEL_ELEMENTS = 16384
POOL_NOTICE = "relaxkit.pool_notice"
# Marks the serial twin of a parallel loop, which a pool that starts no threads for small work can do without.
SMALL_WORK = "relaxkit.small_work"


def reaches(size: Dim, bound: Dim) -> Any:
    """Whether `size` >= `bound`, to choose a form: a bool where any run-time shape gives that answer."""
    if is_static(size) or not is_static(bound):
        return size >= bound
    smallest = simplify(tvm_ffi.structural_map(size, (tirx.Var, lambda var: tirx.const(1, var.ty.dtype))))
    return True if is_static(smallest) and smallest >= bound else size >= bound


def is_large(work: Dim) -> Any:
    """Whether `work` elements are worth threads."""
    return reaches(work, PARALLEL_ELEMENTS)


def unseen(condition: Any) -> Any:
    """TVM reasons about a branch's condition at every access inside it, and divisions make that slow."""
    divides = not isinstance(condition, bool) and find_all(condition, tirx.FloorDiv)
    return define("holds", condition.astype("int32")) != 0 if divides else condition


def tasks(count: Dim, work: Dim) -> Iterator[Expr]:
    """Independent tasks: on the worker threads if the run-time `work` is large, else in this thread."""
    with when(unseen(work > 0)):  # Empty tensors would divide by zero when a task is located.
        for large in either(False if same(count, 1) else unseen(is_large(work))):
            extent = as_expr(count)
            with T.parallel(extent) if large else T.serial(extent, annotations={SMALL_WORK: 1}) as task:
                yield task


def coordinates(task: Expr, extents: Sequence[Dim]) -> list[Dim]:
    """Where a task lies in a row-major grid. Nothing is negative, which TVM's floor division cannot know."""
    found: list[Dim] = []
    for extent in reversed(extents[1:]):
        if same(extent, 1):
            found.append(0)
        else:
            rest = define("rest", tirx.truncdiv(task, as_expr(extent)))
            found.append(define("at", task - rest * extent))
            task = rest
    return [0 if same(extents[0], 1) else task, *reversed(found)]


def announce_weights(start: Expr, words: Dim, streams: int = 1) -> None:
    """Say that the next tasks go in order through each of `streams` equal parts of these constant weights.

    relaxkit's pool learns which weights come next, and has idle workers fetch them. Elsewhere it is no code.
    """
    notice = tirx.call_pure_extern("int32", "relaxkit_reads", start, as_expr(4 * words), as_expr(streams))
    with T.attr(0, POOL_NOTICE, notice):
        T.evaluate(0)


def elements(count: Dim, lanes: int, whole: bool = False) -> Iterator[Expr]:
    """Indices below `count`: whole vectors, then the rest one by one, unless there is known to be none."""
    if not (is_static(count) and count < lanes):
        with serial(count // lanes) as vector, vectorized(lanes) as lane:
            yield vector * lanes + lane
    if not (whole or same(count % lanes, 0)):
        with serial(count % lanes) as rest:
            yield count // lanes * lanes + rest


def load(buffer: Buffer, start: Dim, lanes: int) -> Expr:
    """`lanes` neighbouring elements as one vector."""
    return buffer[span(start, lanes)]


def prefetch(pointer: Expr, for_writing: bool = False) -> None:
    """Ask for a cache line in L2. The address need not be valid."""
    T.evaluate(T.call_llvm_intrin("void", "llvm.prefetch", pointer, int(for_writing), 2, 1))


def splat(value: Expr, lanes: int) -> Expr:
    return value if lanes == 1 else tirx.Broadcast(value, lanes)


def fold_lanes(vector: Expr, lanes: int, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """Combine a vector's lanes into a scalar, halving it each time."""
    while lanes > 1:
        whole, lanes = Variable("lanes", vector).get(), lanes // 2
        vector = combine(*(tirx.Shuffle([whole], list(range(at, at + lanes))) for at in (0, lanes)))
    return vector
