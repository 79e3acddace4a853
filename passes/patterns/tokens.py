"""Which tensors have a row for each token of a batch, and which operators keep those rows apart."""

from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from relaxkit.passes.core import views
from relaxkit.passes.core.epilogue import is_elementwise
from relaxkit.passes.core.graph import NORMS, Expr, Graph, Node
from relaxkit.passes.core.rule import instantiate
from relaxkit.tir_kernels.dims import Dim, Shape, as_expr, find_all, is_static, product, same

_REDUCTIONS = ("sum", "mean", "max", "min", "prod", "variance", "std")
_ALONG_AN_AXIS = ("softmax", "log_softmax", "concat", "split", "repeat", "flip", "argmax", "argmin")
_BY_ELEMENT = ("astype", "alias", "ewise_fma", "isnan", "isinf", "broadcast_to", "permute_dims", "getitem")


def sizes_in(*things: Any) -> set[Expr]:
    """The symbolic variables in expressions and types."""
    return set(filter(tvm.ir.is_prim_expr, find_all(list(things), tirx.Var)))


@dataclass(frozen=True, eq=False)
class Tokens:
    """`length` is a variable, and `batch` is one too, or 1."""

    batch: Dim
    length: Dim

    @property
    def variables(self) -> list[Dim]:
        return [size for size in (self.batch, self.length) if not is_static(size)]

    def axis_of(self, shape: Shape, size: Dim) -> int | None:
        """The only axis with this variable, if that axis is the variable itself or all the tokens."""
        axes = [axis for axis, dim in enumerate(shape) if size in sizes_in(dim)]
        fits = len(axes) == 1 and any(same(shape[axes[0]], n) for n in (size, self.batch * self.length))
        return axes[0] if fits else None

    def strides(self, shape: Shape) -> list[Dim | None]:
        """For each variable, the distance between its neighbours in a tensor of this shape."""
        found: list[Dim | None] = []
        for size in self.variables:
            axis = self.axis_of(shape, size)
            merged = axis is not None and size is not self.length and not same(shape[axis], size)
            found.append(
                None if axis is None else product([self.length if merged else 1, *shape[axis + 1 :]])
            )
        return found

    def used_by(self, node: Node) -> set[Expr]:
        return sizes_in(node.expr.ty) & set(self.variables)

    def has_rows(self, node: Node) -> bool:
        """Whether it has one place for each token."""
        if node.op == "split":
            return all(map(self.has_rows, node.args))
        return node.known_shape is not None and all(s is not None for s in self.strides(node.shape))

    def keeps_apart(self, graph: Graph, node: Node) -> bool:
        """Whether each token's result follows from that token's part of the arguments alone."""
        if not self.used_by(node):
            return not any(map(self.used_by, node.args)) and not sizes_in(node.value) & set(self.variables)
        tensors = [n for n in (node, *node.args) if n.op != "split"]
        if node.op == "function":
            body = Graph(
                instantiate(graph.builder, graph.builder.get()[node.value.op], node.value.args)[0],
                graph.builder,
            )
            return all(self.keeps_apart(graph, inner) for inner in body)
        if not node.args or any(n.known_shape is None for n in tensors):
            return False
        if any(self.axis_of(n.shape, size) is None for n in tensors for size in self.used_by(n)):
            return False
        return self._by_operator(node, node.args[0])

    def _by_operator(self, node: Node, first: Node) -> bool:
        def spares(*axes: Any) -> bool:
            return not sizes_in(*(as_expr(first.shape[int(axis)]) for axis in axes)) & set(self.variables)

        if node.op in _BY_ELEMENT or is_elementwise(node):
            return True
        if node.op in views.RESHAPES:
            pairs = zip(self.strides(node.shape), self.strides(first.shape), strict=True)
            return all(a is b or (a is not None and b is not None and same(a, b)) for a, b in pairs)
        if node.op == "take":  # From a table, by an index for each token; or the same part of each row.
            return (
                len(node.args) == 2
                and not (self.used_by(first) and self.used_by(node.args[1]))
                and (node.attrs.axis is not None and spares(node.attrs.axis))
            )
        if node.op == "strided_slice":
            cuts = views.slices(node)
            return (
                cuts is not None and spares(*(cut[0] for cut in cuts)) and not sizes_in(*node.value.args[1:])
            )
        if node.op in _ALONG_AN_AXIS:
            return node.attrs.axis is not None and spares(node.attrs.axis)
        if any(map(self.used_by, node.args[1:])):
            return False
        if node.op == "matmul":
            return spares(-1)
        axes = node.attrs.axes if node.op in NORMS else node.attrs.axis if node.op in _REDUCTIONS else None
        return axes is not None and len(axes) > 0 and spares(*axes)
