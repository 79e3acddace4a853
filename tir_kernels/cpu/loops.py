"""Two annotations for loops, which `kernel` carries out, and words for vectors and caches.

for task in T.parallel(count, annotations=threaded(work)):   # on threads only if the work is large
for j in T.serial(count, annotations=in_vectors(lanes)):     # whole vectors, then the rest one by one
"""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from relaxkit.tir_kernels.dims import Dim, as_dim, as_expr, find_all, is_static, same, simplify
from relaxkit.tir_kernels.parser import T
from relaxkit.tir_kernels.script import Buffer, Expr, Operands, as_module, define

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


def threaded(work: Dim) -> dict[str, Any]:
    """For a parallel loop over `work` elements in all."""
    conditions = {"has_work": unseen(work > 0), "is_large": unseen(is_large(work))}
    return {name: tirx.convert(condition) for name, condition in conditions.items()}


def in_vectors(lanes: int, whole: bool = False) -> dict[str, Any]:
    """For a loop of any length. `whole` promises that it is a multiple of `lanes`."""
    return {"lanes": lanes, "whole": whole}


def kernel(main: tirx.PrimFunc, *operands: Operands, **signature: Any) -> tvm.IRModule:
    """`script.as_module`, with the loops' annotations carried out."""

    def expand(loop: tirx.For) -> tirx.Stmt:
        hints = loop.annotations
        return _in_vectors(loop) if "lanes" in hints else _with_twin(loop) if "is_large" in hints else loop

    main = main.with_body(tvm_ffi.structural_map(main.body, (tirx.For, expand)))
    # A body that stands twice needs variables of its own.
    main = tirx.transform.ConvertSSA()(tvm.IRModule({"main": main}))["main"]
    return as_module(main, *operands, **signature)


def _in_vectors(loop: tirx.For) -> tirx.Stmt:
    count, lanes = as_dim(loop.extent), int(loop.annotations["lanes"])
    vector, lane, rest = (tirx.Var(name, "int64") for name in ("vector", "lane", "rest"))

    def at(index: Dim) -> tirx.Stmt:
        return tvm_ffi.structural_map(
            loop.body, (tirx.Var, lambda v: index if v.same_as(loop.loop_var) else v)
        )

    def over(counter: tirx.Var, extent: Dim, body: tirx.Stmt, kind: int = tirx.ForKind.SERIAL) -> tirx.For:
        return tirx.For(counter, as_expr(0), as_expr(simplify(extent)), kind, body)

    parts = []
    if not (is_static(count) and count < lanes):
        parts.append(
            over(
                vector, count // lanes, over(lane, lanes, at(vector * lanes + lane), tirx.ForKind.VECTORIZED)
            )
        )
    if not (loop.annotations["whole"] or same(count % lanes, 0)):
        parts.append(over(rest, count % lanes, at(count // lanes * lanes + rest)))
    return tirx.stmt_seq(*parts) if parts else tirx.Evaluate(0)


def _with_twin(loop: tirx.For) -> tirx.Stmt:
    def choose(condition: Any, then: tirx.Stmt, otherwise: tirx.Stmt | None) -> tirx.Stmt:
        if is_static(condition := as_dim(condition)):
            return then if condition else otherwise or tirx.Evaluate(0)
        return tirx.IfThenElse(condition, then, otherwise)

    parallel = tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, loop.body)
    is_large = False if same(as_dim(loop.extent), 1) else loop.annotations["is_large"]
    either = choose(is_large, parallel, serial_twin(loop, {SMALL_WORK: 1}))
    # Empty tensors would divide by zero when a task is located.
    return choose(loop.annotations["has_work"], either, None)


def serial_twin(loop: tirx.For, annotations: dict[str, Any] | None = None) -> tirx.For:
    bounds = loop.loop_var, loop.min, loop.extent
    return tirx.For(*bounds, tirx.ForKind.SERIAL, loop.body, annotations=annotations, step=loop.step)


def coordinates(task: Expr, extents: Sequence[Dim]) -> list[Dim]:
    """Where a task lies in a row-major grid. Nothing is negative, which TVM's floor division cannot know."""
    found: list[Dim] = []
    for extent in reversed(extents[1:]):
        if same(extent, 1) or same(extent, 0):
            found.append(0)
        else:
            rest = define("rest", tirx.truncdiv(task, as_expr(extent)))
            found.append(define("at", task - rest * extent))
            task = rest
    return [0 if same(extents[0], 1) else task, *reversed(found)]


@T.inline
def announce_weights(weights: Buffer, size: Dim, streams: int = 1) -> None:
    """Say that the next tasks go in order through `streams` equal parts of these bytes of constant weights.

    relaxkit's pool learns which weights come next, and has idle workers fetch them. Elsewhere it is no code.
    """
    with T.attr(
        0,
        POOL_NOTICE,
        T.call_pure_extern("int32", "relaxkit_reads", weights.data, as_expr(size), as_expr(streams)),
    ):
        T.evaluate(0)


def prefetch(element: Expr, for_writing: bool = False) -> Expr:
    """Ask for an element's cache line in L2. It may lie outside its buffer."""
    return T.call_llvm_intrin("void", "llvm.prefetch", T.address_of(element), int(for_writing), 2, 1)


def splat(value: Expr, lanes: int) -> Expr:
    return value if lanes == 1 else tirx.Broadcast(value, lanes)


def fold_lanes(vector: Expr, lanes: int, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """Combine a vector's lanes into a scalar, halving it each time."""
    while lanes > 1:
        whole, lanes = define("lanes", vector), lanes // 2
        vector = combine(*(tirx.Shuffle([whole], list(range(at, at + lanes))) for at in (0, lanes)))
    return vector
