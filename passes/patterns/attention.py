"""Reads softmax(mask(scale(q @ kᵀ))) @ v, with the transposes on both sides of it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from relaxkit.passes.core import views
from relaxkit.passes.core.epilogue import FormulaReader, grow, is_elementwise, keeps_axes
from relaxkit.passes.core.graph import Node, Refusal, require
from relaxkit.tir_kernels.dims import broadcasts_to, product, same
from relaxkit.tir_kernels.formula import Step
from relaxkit.tir_kernels.specs import Attention
from relaxkit.tir_kernels.view import View

_DEEPEST_SEARCH = 10
_LONGEST_MASK = 32
# Scales up to this cannot lift a masked score back into view.
_MODEST = 1e4


@dataclass(frozen=True)
class AttentionMatch:
    spec: Attention
    args: list[Node]
    nodes: list[Node]
    shared: list[Node]


def read_attention(softmax: Node) -> AttentionMatch | None:
    scores = _find_product(softmax)
    weighing, guard = after_softmax(softmax)
    weights = weighing[-1]
    mix = next((user for user in weights.users if user.op == "matmul" and user.args[0] is weights), None)
    if scores is None or mix is None:
        return None
    rank = len(softmax.shape)
    require(
        rank >= 2 and softmax.axis(softmax.attrs.axis) == rank - 1, "the softmax does not run along the keys"
    )
    tensors = (*scores.args, mix.args[1])
    require(
        all(len(t.shape) >= 2 and t.dtype == mix.dtype for t in tensors),
        "q, k and v are not matrices of one type",
    )
    require(
        same(product(mix.shape[:-2]), product(scores.shape[:-2])),
        "the values have more heads than the scores",
    )
    chain = _score_chain(scores, softmax)

    q = views.trace(scores.args[0], lambda view: _is_even(view) and view.is_dense_along(-1), scaled=True)
    k = views.trace(scores.args[1], _is_even, scaled=True)
    v = views.trace(mix.args[1], _is_even)
    reader = _ScoreReader(scores)
    if q.scale * k.scale != 1:
        reader.scale(scores, q.scale * k.scale)
    reader.read(chain)
    merging, out = _merged_heads(mix)
    spec = Attention(
        _for_each_head(q.view, scores),
        _for_each_head(k.view, scores).swap_last_axes(),
        _for_each_head(v.view, mix),
        out,
        reader.epilogue,
        _is_maskable(scores, chain),
        zero_nan_rows=guard == "isnan",
        zero_hidden_rows=guard == "equal",
    )
    nodes = [scores, *chain, *weighing, mix, *merging]
    shared = [*q.nodes, *k.nodes, *v.nodes, *reader.inlined]
    return AttentionMatch(spec, [q.base, k.base, v.base, *reader.operands], nodes, shared)


def _is_even(view: View) -> bool:
    return view.stride(-1) is not None and view.stride(-2) is not None


def _for_each_head(view: View, result: Node) -> View:
    return view.broadcast_to((*result.shape[:-2], *view.shape[-2:]))


def _find_product(softmax: Node) -> Node | None:
    """The nearest matmul upstream, through elementwise operators."""
    level = [softmax.args[0]]
    for _ in range(_DEEPEST_SEARCH):
        for node in level:
            if node.op == "matmul":
                return node
        passing = [node for node in level if is_elementwise(node) or node.op in views.RESHAPES]
        level = list(dict.fromkeys(arg for node in passing for arg in node.args))
    return None


def _score_chain(scores: Node, softmax: Node) -> list[Node]:
    tail, end = grow(scores, kept_axes=2), softmax.args[0]
    reshapes: list[Node] = []
    while keeps_axes(end, 2):
        reshapes.insert(0, end)
        end = end.args[0]
    if end is not [scores, *tail.nodes][-1]:
        raise Refusal(
            tail.refusal or "more than elementwise operators lie between the scores and the softmax"
        )
    return [*tail.nodes, *reshapes]


def after_softmax(softmax: Node) -> tuple[list[Node], str | None]:
    """The bindings from the softmax to the second product, and the test of a where(test, 0, p) among them."""
    nodes, guard = [softmax], None
    for where in softmax.users:
        if where.op == "where" and where.args[1].scalar == 0 and where.args[2] is softmax:
            if len(where.shape) == len(softmax.shape) and (test := _test_of_rows(where.args[0], softmax)):
                nodes, guard = [softmax, *test, where], test[-1].op
    while (user := nodes[-1].only_user) and keeps_axes(user, 2):
        nodes.append(user)
    return nodes, guard


def _test_of_rows(test: Node, softmax: Node) -> list[Node]:
    """The bindings of isnan(p), or of max(scores) == -inf along each row."""
    if test.op == "isnan" and test.args[0] is softmax:
        return [test]
    if test.op != "equal" or test.args[1].scalar != -math.inf or (top := test.args[0]).op != "max":
        return []
    axes = [softmax.axis(axis) for axis in top.attrs.axis or ()]
    along_rows = top.args[0] is softmax.args[0] and top.attrs.keepdims and axes == [len(softmax.shape) - 1]
    return [top, test] if along_rows else []


def _merged_heads(mix: Node) -> tuple[list[Node], View]:
    """The transposes and reshapes after the result, and where in their output each of its elements lies."""
    chain = [mix]
    while (user := chain[-1].only_user) and user.op in (*views.RESHAPES, "permute_dims") and user.known_shape:
        chain.append(user)
    while True:
        view: View | None = views.whole(chain[-1])
        for node in reversed(chain[1:]):
            if view and node.op == "permute_dims":
                order = views.permutation(node)
                view = view.permute([order.index(axis) for axis in range(len(order))])
            elif view:
                view = view.reshape(node.args[0].shape)
        if view and _is_even(view) and view.is_dense_along(-1):
            return chain[1:], view
        chain.pop()


def _is_maskable(scores: Node, chain: Sequence[Node]) -> bool:
    """Whether the product is only scaled or capped at first, and then only shifted or replaced."""
    masked, path = False, {scores, *chain}
    for node in chain:
        others = [arg for arg in node.args if arg not in path]
        if node.op in ("add", "subtract", "where", "maximum") and len(others) == len(node.args) - 1:
            if node.op == "where" and node.args[0] in path:
                return False
            masked = True
        elif factor := views.scaling(node):
            if abs(factor[1]) > _MODEST:
                return False
        elif node.op not in (*views.RESHAPES, "tanh"):
            return False
    return masked


class _ScoreReader(FormulaReader):
    """Also reads how a mask is made, back to vectors, so that no queries × keys tensor need exist."""

    def __init__(self, scores: Node) -> None:
        super().__init__(scores)
        self.inlined: list[Node] = []

    def scale(self, scores: Node, factor: float) -> None:
        number = self.add(Step("constant", value=factor))
        self.values[scores] = self.add(Step("multiply", (self.values[scores], number)))

    def outside(self, arg: Node, user: Node) -> int:
        return self._through(arg, lambda view: view.broadcast_to(user.shape))

    def _through(self, node: Node, outer: Callable[[View], View | None]) -> int:
        """The step for `node`; `outer` takes a view of its shape to the shape of the scores."""
        view = outer(views.whole(node))
        assert view is not None
        if node.op == "constant" and node.array.size and (node.array == node.array.flat[0]).all():
            return self.add(Step("constant", value=node.array.flat[0].item(), dtype=node.dtype))

        def inner(source: View) -> View | None:
            if node.op in views.VIEWS:
                moved = views.apply(node, source)
            else:
                moved = source.broadcast_to(node.shape) if broadcasts_to(source.shape, node.shape) else None
            return moved and outer(moved)

        is_view = node.op in views.VIEWS and len(node.args) == 1
        is_formula = (
            (is_elementwise(node) or node.op == "astype") and view.varies_along(-1) and view.varies_along(-2)
        )
        # TVM misreads bfloat16 through a kernel's flat alias of a tensor.
        known = all(arg.known_shape is not None and arg.dtype not in ("", "bfloat16") for arg in node.args)
        if not ((is_view or is_formula) and known and len(self.steps) < _LONGEST_MASK):
            return self.operand(node, view)
        if not all((seen := inner(views.whole(arg))) and _is_even(seen) for arg in node.args):
            return self.operand(node, view)
        self.inlined.append(node)
        args = [self._through(arg, inner) for arg in node.args]
        return args[0] if is_view else self.operation(node, args)
