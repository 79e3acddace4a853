"""Reading a chain of reshapes, transposes, slices and broadcasts as one strided view."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tvm import tirx

from relaxkit.passes.core.graph import Node
from relaxkit.tir_kernels.dims import Dim, as_dim, broadcasts_to, is_static, most, same, simplify
from relaxkit.tir_kernels.view import View

RESHAPES = ("reshape", "expand_dims", "squeeze", "flatten")
VIEWS = (*RESHAPES, "permute_dims", "broadcast_to", "strided_slice", "repeat")
_LONGEST_CHAIN = 16


@dataclass(frozen=True)
class Traced:
    """A value is `scale` times `view` of `base`; `nodes` are the bindings between them."""

    base: Node
    view: View
    nodes: tuple[Node, ...] = ()
    scale: float = 1.0


def whole(node: Node) -> View:
    return View.of(node.shape, node.dtype)


def trace(node: Node, accept: Callable[[View], bool] = lambda _: True, scaled: bool = False) -> Traced:
    """The longest acceptable view that ends at `node`; with `scaled`, also through products with numbers."""
    chain = list(_chain(node, scaled))
    for length in range(len(chain), 0, -1):
        steps = chain[:length][::-1]
        base = _source(steps[0])
        view: View | None = whole(base)
        scale = 1.0
        for step in steps:
            factor = scaling(step)
            scale *= factor[1] if factor else 1.0
            view = view and (view.reshape(step.shape) if factor else apply(step, view))
        if view and accept(view):
            splits = [step.args[0] for step in steps if step.op == "getitem"]
            return Traced(base, view, (*steps, *splits), scale)
    return Traced(node, whole(node))


def scaling(node: Node) -> tuple[Node, float] | None:
    """(x, c) where the node is x * c for a number c."""
    if node.op in ("multiply", "divide") and "float" in node.dtype:
        a, b = node.args
        if b.scalar:
            return a, b.scalar if node.op == "multiply" else 1 / b.scalar
        if a.scalar and node.op == "multiply":
            return b, a.scalar
    return None


def permutation(node: Node) -> list[int]:
    axes = node.attrs.axes
    return list(reversed(range(len(node.shape)))) if axes is None else [node.axis(axis) for axis in axes]


def slices(node: Node) -> list[tuple[int, Dim, int]] | None:
    """(axis, first index, step) for each axis that a strided_slice cuts; None unless all are plain."""
    _, *lists = node.value.args
    if not all(hasattr(values, "fields") for values in lists):
        return None
    axes, begins, _, *steps = ([as_dim(value) for value in values.fields] for values in lists)
    found = []
    for axis, begin, step in zip(axes, begins, steps[0] if steps else [1] * len(axes), strict=True):
        if not is_static(step) or step <= 0:
            return None
        extent = node.args[0].shape[axis]
        if not is_static(begin):
            begin = tirx.Select(begin < 0, most(begin + extent, 0), begin)
        elif begin < 0:
            begin = simplify(most(begin + extent, 0))
        found.append((node.axis(axis), begin, step))
    return found


def apply(node: Node, view: View) -> View | None:
    """The view after one more operator."""
    if node.op in RESHAPES:
        return view.reshape(node.shape)
    if node.op == "permute_dims":
        return view.permute(permutation(node))
    if node.op == "broadcast_to":
        return view.broadcast_to(node.shape) if broadcasts_to(view.shape, node.shape) else None
    if node.op == "repeat":
        return (
            None if node.attrs.axis is None else _repeat(view, node.axis(node.attrs.axis), node.attrs.repeats)
        )
    if node.op == "getitem":
        split = node.args[0]
        axis = node.axis(split.attrs.axis)
        begin = sum(as_dim(part.shape[axis]) for part in list(split.expr.ty.fields)[: node.value.index])
        return view.slice(axis, begin, node.shape[axis])
    cuts, result = slices(node), view
    if cuts is None:
        return None
    for axis, begin, step in cuts:
        if not (step == 1 and same(begin, 0) and same(node.shape[axis], view.shape[axis])):
            if (narrower := result.slice(axis, begin, node.shape[axis], step)) is None:
                return None
            result = narrower
    return result


def _repeat(view: View, axis: int, times: int) -> View:
    axes = list(view.axes)
    axes[axis] += ((int(times), 0),) if times != 1 else ()
    return replace(view, axes=tuple(axes))


def _source(node: Node) -> Node:
    if factor := scaling(node):
        return factor[0]
    return node.args[0].args[0] if node.op == "getitem" else node.args[0]


def _chain(node: Node, scaled: bool) -> Iterator[Node]:
    for _ in range(_LONGEST_CHAIN):
        is_part = node.op == "getitem" and node.args[0].op == "split"
        is_view = (node.op in VIEWS and len(node.args) == 1) or is_part or (scaled and scaling(node))
        if not is_view or node.known_shape is None or _source(node).known_shape is None:
            return
        yield node
        node = _source(node)
