"""Reads a rotary position embedding. Exporters write it in two ways:

    x * cos + join(-x₂, x₁) * sin        join(x₁ * cos - x₂ * sin, x₂ * cos + x₁ * sin)

where x₁ and x₂ are the halves of the last axis, or its even and odd elements.
"""

from dataclasses import dataclass

from relaxkit.passes.core import views
from relaxkit.passes.core.epilogue import FormulaReader
from relaxkit.passes.core.graph import Node, require
from relaxkit.tir_kernels.dims import broadcasts_to, same, same_shape
from relaxkit.tir_kernels.formula import Step
from relaxkit.tir_kernels.specs import Rotation


@dataclass(frozen=True)
class RotationMatch:
    spec: Rotation
    args: list[Node]
    nodes: list[Node]
    shared: list[Node]


@dataclass(frozen=True)
class _Join:
    parts: list[Node]
    interleaved: bool
    nodes: list[Node]


def read_rotation(node: Node) -> RotationMatch | None:
    if not node.known_shape or not node.dtype.startswith("float"):
        return None
    if (join := _join(node)) is not None:
        if sorted(part.op for part in join.parts) != ["add", "subtract"] or not all(
            map(_sums_products, join.parts)
        ):
            return None
        nodes = [*join.nodes, *(n for part in join.parts for n in (part, *part.args))]
    elif node.op == "add" and _sums_products(node):
        joins = (_join(factor) for term in node.args for factor in term.args)
        join = next((j for j in joins if j and [part.op for part in j.parts].count("negative") == 1), None)
        if join is None:
            return None
        require(same_shape(join.nodes[0].shape, node.shape), "the tables broadcast the rotated tensor")
        nodes = [node, *node.args, *join.nodes, *(part for part in join.parts if part.op == "negative")]
    else:
        return None
    halves = [_Half(node, join, nodes, side) for side in (0, 1)]
    spec = Rotation(node.shape, (halves[0].epilogue, halves[1].epilogue), join.interleaved)
    return RotationMatch(
        spec, [a for h in halves for a in h.operands], nodes, [n for h in halves for n in h.shared]
    )


def _sums_products(node: Node) -> bool:
    return all(term.op == "multiply" and term.known_shape is not None for term in node.args)


def _join(node: Node) -> _Join | None:
    """Two equal halves, side by side or alternating along the last axis."""
    concat = node.args[0] if node.op == "reshape" else node
    if (
        concat.op != "concat"
        or len(concat.args) != 2
        or not all(n.known_shape for n in (node, concat, *concat.args))
    ):
        return None
    first, second = concat.args
    if concat.axis(concat.attrs.axis or 0) != len(concat.shape) - 1 or not same_shape(
        first.shape, second.shape
    ):
        return None
    if concat is node:
        return _Join([first, second], False, [node])
    parts = [part.args[0] for part in concat.args if part.op in views.RESHAPES and part.args[0].known_shape]
    if len(parts) != 2 or not all(same_shape((*part.shape, 1), first.shape) for part in parts):
        return None
    merges_pairs = same_shape(node.shape[:-1], parts[0].shape[:-1]) and same(
        node.shape[-1], 2 * parts[0].shape[-1]
    )
    return _Join(parts, True, [node, concat, first, second]) if merges_pairs else None


class _Half(FormulaReader):
    """The formula for one half of the result."""

    def __init__(self, result: Node, join: _Join, nodes: list[Node], side: int) -> None:
        super().__init__()
        self.join, self.nodes, self.side, self.shape = join, nodes, side, result.shape
        self.shared: list[Node] = []
        self._read(result, whole_width=True)

    def _read(self, node: Node, whole_width: bool) -> int:
        if node is self.join.nodes[0]:
            return self._read(self.join.parts[self.side], whole_width=False)
        if node in self.nodes:
            return self.add(Step(node.op, tuple(self._read(arg, whole_width) for arg in node.args)))
        half_shape = self.join.parts[0].shape
        shape = self.shape if whole_width else half_shape
        require(broadcasts_to(node.shape, shape), f"{node.name!r} does not broadcast to {shape}")
        traced = views.trace(node, lambda view: not view.axes or view.stride(-1) is not None)
        self.shared += traced.nodes
        view = traced.view.broadcast_to(shape)
        if whole_width:
            begin, step = (self.side, 2) if self.join.interleaved else (self.side * half_shape[-1], 1)
            view = view.slice(-1, begin, half_shape[-1], step) or view
        return self.operand(traced.base, view)
