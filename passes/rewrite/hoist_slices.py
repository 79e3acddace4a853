"""Rows that a slice throws away are not computed: a classifier reads one token, a decoder the last."""

import tvm
from tvm import relax

from relaxkit.passes.core.epilogue import is_elementwise
from relaxkit.passes.core.graph import NORMS, Expr, Graph, Node, substitute
from relaxkit.passes.core.record import Decision, record
from relaxkit.passes.core.rule import rule_pass
from relaxkit.tir_kernels.dims import as_expr, same


def HoistSlices() -> tvm.transform.Pass:
    """Move a slice of rows up through the linear layers, norms and elementwise operators before it."""
    return rule_pass("HoistSlices", ["strided_slice", "take"], _hoist)


def _hoist(graph: Graph, cut: Node) -> Expr:
    source = cut.args[0]
    if source.known_shape is None or cut.known_shape is None or (axis := _axis(cut)) is None or axis == -1:
        return None
    region = _region(cut, axis)
    if not any(node.op == "matmul" for node in region):
        return None
    narrowed: dict[Expr, Expr] = {}
    for node in region:
        mapping = {}
        for arg in node.args[: 1 if node.op in ("matmul", *NORMS) else None]:
            if arg.expr not in narrowed and len(arg.shape) >= -axis and not same(arg.shape[axis], 1):
                narrowed[arg.expr] = graph.emit(_cut(cut, arg, axis), arg.name).expr
            mapping[arg.expr] = narrowed.get(arg.expr, arg.expr)
        narrowed[node.expr] = graph.emit(substitute(node.value, mapping), node.name).expr
    record(Decision("fused", "HoistSlices", tuple(node.name for node in region), cut.name))
    return relax.op.reshape(narrowed[source.expr], [*map(as_expr, cut.shape)])


def _axis(cut: Node) -> int | None:
    """The one axis that is cut, counted from the end."""
    source = cut.args[0]
    if cut.op == "take":
        single = len(cut.args) == 2 and cut.args[1].scalar is not None and cut.attrs.axis is not None
        axes = [cut.attrs.axis] if single else []
    else:
        axes = [axis.value for axis in cut.value.args[1].fields] if len(cut.args) == 1 else []
    if len(axes) != 1 or same(source.shape[int(axes[0])], 1):
        return None
    return source.axis(axes[0]) - len(source.shape)


def _cut(cut: Node, tensor: Node, axis: int) -> Expr:
    axis = tensor.axis(axis)
    if cut.op == "take":
        return relax.op.take(tensor.expr, relax.const([cut.args[1].scalar], "int64"), axis, cut.attrs.mode)
    return relax.Call(
        cut.value.op, [tensor.expr, relax.Tuple([as_expr(axis)]), *cut.value.args[2:]], cut.attrs
    )


def _region(cut: Node, axis: int) -> list[Node]:
    """The bindings, in order, that work row by row and that nothing but the cut depends on."""
    extent, region, pending = cut.args[0].shape[axis], {cut}, {cut.args[0]}
    while pending:
        node = max(pending, key=lambda candidate: candidate.position)
        pending.remove(node)
        if node.is_output or not region.issuperset(node.users) or not _works_by_rows(node, axis):
            continue
        if len(node.shape) >= -axis and same(node.shape[axis], extent):
            region.add(node)
            rows = node.args[: 1 if node.op in ("matmul", *NORMS) else None]
            pending.update(
                arg
                for arg in rows
                if not any(u.op in ("matmul", *NORMS) and arg in u.args[1:] for u in arg.users)
            )
    return sorted(region - {cut}, key=lambda node: node.position)


def _works_by_rows(node: Node, axis: int) -> bool:
    if node.value is None or any(tensor.known_shape is None for tensor in (node, *node.args)):
        return False
    if node.op == "matmul":
        return len(node.args[1].shape) == 2 and node.args[0] is not node.args[1]
    if node.op in NORMS:
        return all(node.axis(own) - len(node.shape) > axis for own in node.attrs.axes)
    return is_elementwise(node) or node.op == "astype"
