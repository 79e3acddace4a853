"""When a decoder's cache differs from what reading the whole sequence at once would put there.

LongRoPE and dynamic NTK scaling rotate every position by other angles once the sequence is long. Such values
follow from the length alone, and become a function whose results the caller compares between two lengths:

    tables(R.Shape([length])) -> values
"""

from collections.abc import Mapping, Sequence

import tvm
from tvm import relax, tirx

from relaxkit.passes.core import views
from relaxkit.passes.core.epilogue import is_elementwise
from relaxkit.passes.core.graph import Expr, Node, reached
from relaxkit.passes.patterns.tokens import Tokens, sizes_in
from relaxkit.passes.rewrite.lengths import Cut
from relaxkit.tir_kernels.dims import as_dim, as_expr, is_static, simplify

_KEEP_PLACES = (
    *("ones", "zeros", "full", "broadcast_to", "expand_dims", "squeeze", "permute_dims"),
    *("astype", "alias", "tuple", "tril", "triu", "cumsum", "sin", "cos", "bitwise_and", "bitwise_or"),
)


class Rereading(Cut):
    """The graph for one sequence without a past. `shapes` has those of the empty pasts, by parameter."""

    def __init__(
        self,
        mod: tvm.IRModule,
        roles: Sequence[str],
        presents: Sequence[int],
        shapes: Mapping[int, Sequence[int]],
    ) -> None:
        main = mod["main"]
        length = main.params[list(roles).index("tokens")].ty.shape[1]
        sizes: dict[Expr, Expr] = {}
        for i, param in enumerate(main.params[: len(roles)]):
            wanted = shapes.get(i, [*[1] * (param.ty.ndim - 1), length])
            pairs = zip(Node(param).shape, wanted, strict=True)
            sizes |= {a: as_expr(b) for a, b in pairs if isinstance(a, tirx.Var) and not a.same_as(length)}
        main = main.bind_symbolic_vars(sizes)
        # Any further parameter is the state of random operators.
        named = [*roles, *["past"] * (len(main.params) - len(roles))]
        inputs = [(role, Node(param)) for role, param in zip(named, main.params, strict=True)]
        self._length = inputs[named.index("tokens")][1].shape[1]
        super().__init__(mod, main, inputs, 0, self._length)

        result = self.graph.emit(main.body.body, "outputs")
        self._needed = reached([result], lambda node: node.args)
        outputs = [result.args[i] for i in presents] if result.op == "tuple" else [result]
        self._cached = reached(outputs, lambda node: node.args) & self.reads_tokens

    def mixes_tokens(self) -> bool:
        """Whether a statistic of all the tokens that are read together, such as a scale, returns to each."""
        rows = {node for node in self._needed & self.reads_tokens if sizes_in(node.expr.ty)}
        above = reached(list(rows), lambda node: node.args)
        return any("float" in node.dtype and rows.intersection(node.args) for node in above - rows)

    def changing(self) -> list[Node]:
        """The values that reach the cache, and may differ at the same position of a longer sequence."""
        unsteady = set[Node]()
        for node in self.graph:
            if node in self.by_length and (unsteady.intersection(node.args) or not self._is_steady(node)):
                unsteady.add(node)
        found = [
            node
            for node in self.crossing
            if node in unsteady
            and any(_is_table(node, user) for user in self._cached.intersection(node.users))
        ]
        for node in self.graph:  # The tables may be applied inside the branches.
            if node in self._cached and isinstance(node.value, relax.If):
                if tvm.ir.is_prim_expr(test := node.value.cond) and sizes_in(test) <= self.length_sizes:
                    taken = relax.ShapeExpr([tirx.Select(test, as_expr(1), as_expr(0))])
                    found.append(self.graph.emit(relax.op.shape_to_tensor(taken), "taken"))
        return found

    def tables(self) -> tvm.IRModule:
        """A program needs a result, so the positions stand in if nothing changes."""
        positions = relax.op.arange(0, self._length, dtype="int64")
        return self.side([self._length], self.changing() or [self.graph.emit(positions, "positions")])

    def _is_steady(self, node: Node) -> bool:
        """Whether a longer sequence only adds places to the result, if that is true of the arguments."""
        if node.op == "arange":
            start, _, step = (simplify(as_dim(bound)) for bound in node.value.args)
            return is_static(start, step)
        if node.op == "strided_slice" and node.args[0].known_shape is not None:
            cuts = views.slices(node)
            return cuts is not None and is_static(*(simplify(begin) for _, begin, _ in cuts))
        if node.op == "concat" and node.known_shape is not None:
            return is_static(node.shape[int(node.attrs.axis or 0)])
        rows = Tokens(1, self._length)
        return node.op in _KEEP_PLACES or is_elementwise(node) or rows.keeps_apart(self.graph, node)


def _is_table(value: Node, user: Node) -> bool:
    """Not a mask or a bias of the scores, such as ALiBi, nor the places at which a cache is written."""
    if "int" in value.dtype:
        return user.op in ("take", "other") and set(value.known_shape or ()) <= {1}
    is_scores = sum(not is_static(size) for size in user.known_shape or ()) > 1
    return not (is_scores and user.op in ("add", "subtract", "where"))
