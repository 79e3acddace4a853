"""A DataflowBlock as a graph that rules can read and edit."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from relaxkit.storage import weights
from relaxkit.tir_kernels.dims import Shape, as_dim, is_static

Expr = Any

CONVOLUTIONS = ("conv1d", "conv2d")
POOLS = tuple(f"{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2, 3))
NORMS = ("layer_norm", "rms_norm")
IN_PLACE = ("call_tir_inplace", "call_inplace_packed")


class Node:
    """A binding of the block, or a constant or variable from outside it.

    `op` is the Relax operator without its "relax." and "nn." prefixes, or one of "constant", "input",
    "tuple", "getitem", "alias", "function", "match_cast" and "other". `args` are the tensors, tuples and
    shape variables that it reads, in order; other arguments are in `value.args`.
    """

    def __init__(self, expr: Expr, position: tuple[int, ...] = ()) -> None:
        self.expr, self.position = expr, position
        self.value: Expr = None
        self.op = "constant" if isinstance(expr, tvm.ir.GenericConst) else "input"
        self.args: list[Node] = []
        self.users: list[Node] = []
        # A constant, or a weight that is passed at run time: work on it is not repeated on every call.
        self.is_fixed = self.op == "constant"

    def __repr__(self) -> str:
        return f"{self.op} {self.name!r}"

    @property
    def name(self) -> str:
        return "constant" if self.op == "constant" else str(self.expr.name)

    @property
    def attrs(self) -> Any:
        return self.value.attrs

    @property
    def known_shape(self) -> Shape | None:
        return shape_of(self.expr)

    @property
    def shape(self) -> Shape:
        if self.known_shape is None:
            raise Refusal(f"the shape of {self.name!r} is unknown")
        return self.known_shape

    @functools.cached_property
    def dtype(self) -> str:
        dtype = self.expr.ty.dtype if isinstance(self.expr.ty, relax.TensorType) else None
        return str(getattr(dtype, "dtype", dtype) or "")

    @property
    def array(self) -> np.ndarray:
        """The values of a constant."""
        return weights.view(self.expr.value)

    @functools.cached_property
    def scalar(self) -> Any:
        """The value of a constant with one element, else None."""
        single = self.op == "constant" and self.known_shape is not None and set(self.shape) <= {1}
        return self.array.item() if single else None

    @property
    def is_output(self) -> bool:
        """Whether code after the block can see it."""
        return self.value is not None and not isinstance(self.expr, relax.DataflowVar)

    @property
    def only_user(self) -> "Node | None":
        return self.users[0] if len(set(self.users)) == 1 and not self.is_output else None

    def axis(self, axis: Any) -> int:
        """An axis of this tensor, counted from the front."""
        return int(axis) % max(len(self.shape), 1)


class Refusal(Exception):
    """Raised by a rule that nearly applies. The message says why not, in a user's terms."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


class Graph:
    """New bindings go just before `cursor`. A binding goes away when an edit takes its last user."""

    def __init__(
        self, bindings: Sequence[relax.Binding], builder: relax.BlockBuilder, weights: Sequence[Expr] = ()
    ) -> None:
        self.builder, self._has_weights = builder, bool(weights)
        self.changed = self.writes_in_place = False
        self._nodes: dict[Expr, Node] = {}
        self._casts: dict[Node, relax.MatchCast] = {}
        self._serial = itertools.count()
        for weight in weights:
            self.node(weight).is_fixed = True
        for index, binding in enumerate(bindings[:]):
            node = self._nodes[binding.var] = Node(binding.var, (index, _LAST))
            self._bind(node, binding.value)
            if isinstance(binding, relax.MatchCast):
                node.op, self._casts[node] = "match_cast", binding
        self.cursor = Node(None, (len(bindings), _LAST))

    def __iter__(self) -> Iterator[Node]:
        """The bindings in order, skipping any that are removed meanwhile."""
        nodes = sorted((n for n in self._nodes.values() if n.value is not None), key=lambda n: n.position)
        return (node for node in nodes if node.value is not None)

    def node(self, expr: Expr) -> Node:
        if expr not in self._nodes:
            self._nodes[expr] = Node(expr)
        return self._nodes[expr]

    def emit(self, expr: Expr, name: str | None = None, ty: Any = None) -> Node:
        """Bind an expression, which may be nested."""
        if isinstance(expr, tvm.ir.Var | tvm.ir.GenericConst):
            return self.node(expr)
        value = self._normalize(expr)
        var = relax.DataflowVar(name or self.cursor.name, value.ty if ty is None else ty)
        node = self._nodes[var] = Node(var, self._next_position())
        self._bind(node, value)
        self.changed = True
        return node

    def replace(self, node: Node, expr: Expr) -> None:
        """Compute `node` as `expr`. It keeps its name and its type."""
        self.changed, old = True, node.args
        for arg in old:
            arg.users.remove(node)
        self._bind(node, self._normalize(expr))
        for arg in old:
            self.remove_if_unused(arg)
        if node.op == "alias" and node.args:
            for user in dict.fromkeys(node.users):
                if user.op not in ("other", "match_cast"):
                    self.replace(user, substitute(user.value, {node.expr: expr}))

    def move_before_cursor(self, node: Node) -> None:
        if node is not self.cursor:
            node.position = self._next_position()

    def remove_if_unused(self, node: Node) -> None:
        pending = [node]
        while pending:
            node = pending.pop()
            if (
                node.users
                or node.value is None
                or node.is_output
                or node.op in _KEPT
                or not _holds_tensors(node)
            ):
                continue
            for arg in node.args:
                arg.users.remove(node)
            pending += node.args
            node.value, node.args = None, []

    def bindings(self) -> list[relax.Binding]:
        return [self._casts.get(node) or relax.VarBinding(node.expr, node.value) for node in self]

    def _next_position(self) -> tuple[int, ...]:
        return (*self.cursor.position[:-1], next(self._serial), _LAST)

    def _bind(self, node: Node, value: Expr) -> None:
        node.value, node.op = value, _kind(value)
        self.writes_in_place |= node.op in IN_PLACE
        reads = relax.analysis.free_vars(value) if node.op == "other" else _leaves(value)
        node.args = [self.node(expr) for expr in reads]
        for arg in node.args:
            arg.users.append(node)
        if self._has_weights and node.op in _LIFTABLE:
            node.is_fixed = all(arg.is_fixed for arg in node.args) and is_static(*node.known_shape or ())

    def _normalize(self, expr: Expr) -> Expr:
        def leaf(arg: Expr) -> Expr:
            if isinstance(arg, relax.Tuple):
                return relax.Tuple([leaf(field) for field in arg.fields])
            nested = isinstance(arg, relax.Call | relax.TupleGetItem) and not tvm.ir.is_prim_expr(arg)
            return self.emit(arg).expr if nested else arg

        return self.builder.normalize(_with_arguments(expr, leaf))


# Sorts a binding after all that are emitted before it.
_LAST = 1 << 62
# These check something or may act, even when their result is unused.
_KEPT = (
    "match_cast",
    "call_pure_packed",
    "call_dps_packed",
    "call_tir_inplace",
    "call_inplace_packed",
    "other",
)
_LIFTABLE = ("alias", "getitem", "astype", "concat", "permute_dims", "reshape", "strided_slice")
_KINDS = {relax.Tuple: "tuple", relax.TupleGetItem: "getitem", tvm.ir.GenericConst: "alias"}


def _holds_tensors(node: Node) -> bool:
    return isinstance(node.expr.ty, relax.TensorType | tvm.ir.TupleType | relax.TupleType)


def operator_name(name: str) -> str:
    """The `op` of a node that calls this Relax operator."""
    return name.removeprefix("relax.").removeprefix("nn.")


def _kind(value: Expr) -> str:
    if isinstance(value, relax.Call):
        if isinstance(value.op, tvm.ir.Op):
            return operator_name(value.op.name)
        return "function" if isinstance(value.op, tvm.ir.GlobalVar) else "other"
    return "alias" if isinstance(value, tvm.ir.Var) else _KINDS.get(type(value), "other")


def _leaves(expr: Expr) -> Iterator[Expr]:
    # Every pass reads every binding, and on TVM's classes `isinstance` and iteration are slow.
    kind = type(expr)
    if kind is tvm.ir.GenericConst or (
        kind in (relax.DataflowVar, tvm.ir.Var) and not tvm.ir.is_prim_expr(expr)
    ):
        yield expr
    elif kind is relax.TupleGetItem:
        yield from _leaves(expr.tuple_value)
    elif kind in (relax.Call, relax.Tuple):
        for arg in (expr.args if kind is relax.Call else expr.fields)[:]:
            yield from _leaves(arg)


def _with_arguments(expr: Expr, change: Any) -> Expr:
    if isinstance(expr, relax.Call) and not tvm.ir.is_prim_expr(expr):
        return relax.Call(expr.op, [change(arg) for arg in expr.args], expr.attrs, expr.ty_args, expr.span)
    if isinstance(expr, relax.Tuple):
        return relax.Tuple([change(field) for field in expr.fields])
    if isinstance(expr, relax.TupleGetItem):
        return relax.TupleGetItem(change(expr.tuple_value), expr.index)
    return expr


def substitute(expr: Expr, mapping: dict[Expr, Expr]) -> Expr:
    """A bound value with some variables, symbolic dimensions or constants replaced."""
    if tvm.ir.is_prim_expr(expr) or isinstance(expr, relax.ShapeExpr | tvm.ir.Type):
        return tvm_ffi.structural_map(expr, (tvm.ir.Var, lambda var: mapping.get(var, var)))
    if isinstance(expr, tvm.ir.Var | tvm.ir.GenericConst):
        return mapping.get(expr, expr)
    if isinstance(expr, relax.Call) and expr.ty_args:
        types = [substitute(ty, mapping) for ty in expr.ty_args]
        expr = relax.Call(expr.op, expr.args, expr.attrs, types, expr.span)
    return _with_arguments(expr, lambda arg: substitute(arg, mapping))


def reached(starts: list[Node], neighbours: Callable[[Node], list[Node]]) -> set[Node]:
    waiting, seen = list(starts), set(starts)
    for node in waiting:
        waiting += (new := set(neighbours(node)) - seen)
        seen |= new
    return seen


def shape_of(value: Any) -> Shape | None:
    """None for anything but a tensor whose every size is a number or a symbolic expression."""
    if isinstance(value.ty, relax.TensorType) and isinstance(value.ty.shape, relax.ShapeExpr):
        return tuple(map(as_dim, value.ty.shape.values))
    return None
