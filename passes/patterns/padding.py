"""Proves that the padded rows of a batch reach no output, or says where they do."""

from dataclasses import replace
from typing import Any

from tvm import relax, tirx

from relaxkit.passes.core import views
from relaxkit.passes.core.graph import NORMS, Expr, Graph, Node, Refusal, reached, require
from relaxkit.passes.core.rule import ACTING, escape
from relaxkit.passes.patterns.attention import AttentionMatch, read_attention
from relaxkit.passes.patterns.tokens import Tokens, sizes_in
from relaxkit.tir_kernels.dims import Dim, as_dim, exact_quotient, is_static, product, same
from relaxkit.tir_kernels.view import View

_SAME_VALUES = (*views.RESHAPES, "astype", "alias", "permute_dims")
_IS_AN_OUTPUT = "padded positions are outputs; skip_padding=True makes them zero"


class Padding:
    """The part of a function that can run without padding.

    `region` is in order. It has only the last node of each of the `attentions`, whose views are here
    (batch, heads, length, width), and it reads the rows of its `inputs`. The rest of the function reads its
    `exits`, but only their first `fewest` positions, and those at which a tensor of the `gates` has the truth
    value that stands beside it; unless they are `outputs`.
    """

    def __init__(
        self, graph: Graph, tokens: Tokens, matches: list[AttentionMatch], results: list[Node]
    ) -> None:
        self.graph, self.tokens, self.fewest = graph, tokens, 1
        self.attentions = {match.nodes[-1]: self._by_sequence(match) for match in matches}
        self.gates: list[tuple[Node, bool]] = []
        self.exits: dict[Node, list[Node]] = {}
        self.after_attention, self._members = set[Node](), set[Node]()
        self._follow({node for match in matches for node in match.nodes})
        self._find_exits(results)
        self.outputs = set(results) & set(self.exits)
        self.inputs = self._go_back()
        self.region = sorted(self._members, key=lambda node: (node in self.after_attention, node.position))

    @staticmethod
    def read(graph: Graph, result: Expr, zero_outputs: bool) -> "Padding | None":
        """None without a mask that a caller can set. Raises `Refusal` for a model that has one."""
        matches = filter(None, (_masked_attention(node) for node in graph if node.op == "softmax"))
        if (first := next(matches, None)) is None:
            return None
        *leading, length, _ = first.spec.q.shape
        batch = sizes_in(*leading)
        require(isinstance(length, tirx.Var), "the length of the sequences is not a symbolic dimension")
        require(len(batch) < 2 and length not in batch, "the batch is not a dimension of its own")
        tokens, results = Tokens(batch.pop() if batch else 1, length), _fields(graph, result)
        ends = (_before_views(node) for node in results if tokens.has_rows(node))  # Seen early, to save time.
        require(
            zero_outputs or not any(node.op in (*NORMS, "add") and _follows(node, first) for node in ends),
            _IS_AN_OUTPUT,
        )
        padding = Padding(graph, tokens, [first, *matches], results)
        require(zero_outputs or not padding.outputs, _IS_AN_OUTPUT)
        return padding

    def _by_sequence(self, match: AttentionMatch) -> AttentionMatch:
        spec, name, tokens = match.spec, match.nodes[0].name, self.tokens
        heads: Any = exact_quotient(product(spec.q.shape[:-2]), tokens.batch)
        is_plain = is_static(heads, spec.q.shape[-1], spec.v.shape[-1]) and match.nodes[-1].dtype == "float32"
        require(
            is_plain and heads * spec.q.shape[-1] * spec.v.shape[-1],
            f"{name!r} has no fixed heads in float32",
        )
        if reason := escape(match.nodes, match.nodes[-1:]):
            raise Refusal(reason)

        def split(view: View) -> Any:
            own = view.reshape((tokens.batch, heads, *view.shape[-2:]))
            steps = [own.stride(axis) for axis in (0, 2)[-len(tokens.variables) :]] if own else [None]
            pairs = zip(steps, tokens.strides(view.base), strict=False)
            fits = all(a is not None and b is not None and same(a, b) for a, b in pairs)
            require(
                fits and same(view.shape[-2], tokens.length), f"{name!r} does not stay within each sequence"
            )
            return own

        q, k, v, out = map(split, (spec.q, spec.k, spec.v, spec.out))
        return replace(match, spec=replace(spec, q=q, k=k, v=v, out=out))

    def _sources(self, node: Node) -> list[Node]:
        """The arguments that are packed if it is."""
        args = self.attentions[node].args[:3] if node in self.attentions else node.args
        return [arg for arg in args if self.tokens.used_by(arg) or arg in self.after_attention]

    def _can_gather(self, node: Node) -> bool:
        """Whether it has a row for each token, in order, or one for each position."""
        *batch, position = self.tokens.strides(node.known_shape or ())
        if position is None or self.tokens.used_by(node) == {self.tokens.length}:
            return position is not None
        return batch[0] is not None and same(batch[0], position * self.tokens.length)

    def _works_by_rows(self, node: Node) -> bool:
        return self.tokens.has_rows(node) and self.tokens.keeps_apart(self.graph, node)

    def _follow(self, starts: set[Node]) -> None:
        """Forwards from the attentions, as long as rows stay apart."""
        late, sizes = self.after_attention, set[Expr]()
        for node in self.graph:
            if (
                node in starts
                or late.intersection(node.args)
                or (sizes and sizes & sizes_in(node.value, node.expr.ty))
            ):
                late.add(node)
                if node.op == "match_cast":
                    sizes |= sizes_in(node.expr.ty) - set(self.tokens.variables)
                mixed = [arg for arg in self._sources(node) if arg in late and arg not in self._members]
                if node in self.attentions:
                    if mixed:
                        raise Refusal(
                            f"{self._first_mixing(mixed).name!r} mixes the rows of different tokens"
                        )
                    require(
                        not late.intersection(self.attentions[node].args[3:]),
                        f"a layer makes the mask of {node.name!r}",
                    )
                    self._members.add(node)
                elif not mixed and node not in starts and self._works_by_rows(node):
                    self._members.add(node)

    def _first_mixing(self, nodes: list[Node]) -> Node:
        while earlier := [a for a in nodes[0].args if a in self.after_attention and a not in self._members]:
            nodes = earlier
        return nodes[0]

    def _find_exits(self, results: list[Node]) -> None:
        """What is still needed once the attentions read their arguments in place, and who reads members."""
        needed = dict.fromkeys(
            [*results, *(node for node in self.graph if node.op in (*ACTING, "assert_op"))]
        )
        for node in reversed(list(self.graph)):
            if node in needed:
                needed |= dict.fromkeys(self.attentions[node].args if node in self.attentions else node.args)
        self._members &= set(needed)

        def readers(node: Node) -> list[Node]:
            return [
                user for user in dict.fromkeys(node.users) if user in needed and user not in self._members
            ]

        # A gate works by rows, but it must see the skipped ones to give them their value.
        for node in [node for node in self._members if readers(node) or node in results]:
            gate = _before_views(node)
            if gate in self._members and any(
                self._gate(gate, arg) for arg in gate.args if arg in self._members
            ):
                later = _descendants(gate)
                self._members -= set() if later.intersection(self.attentions) else later
        for node in (node for node in self.graph if node in self._members):
            if readers(node) or node in results:
                require(self._can_gather(node), f"the tokens of {node.name!r} are not in order")
                self.exits[node] = readers(node)
                for reader in readers(node):
                    self._note_reading(reader, node)

    def _gate(self, reader: Node, rows: Node) -> tuple[Node, bool] | None:
        """A tensor, and the truth value that it has wherever `reader` lets the rows through."""
        if reader.op == "where" and reader.args[0] is not rows and reader.args[1] is not reader.args[2]:
            gate, value = reader.args[0], reader.args[1] is rows
        elif reader.op == "multiply" or (reader.op == "matmul" and reader.args[1] is rows):
            gate, value = reader.args[reader.args[0] is rows], True
        else:
            return None
        while gate.op == "broadcast_to" or (gate.op == "astype" and value):
            gate = gate.args[0]
        return (gate, value) if gate not in self.after_attention and self._can_gather(gate) else None

    def _note_reading(self, reader: Node, rows: Node) -> None:
        axis, end = self.tokens.axis_of(rows.shape, self.tokens.length), None
        if gate := self._gate(reader, rows):
            self.gates.append(gate)
            return
        if reader.op == "take" and reader.args[-1].op == "constant" and reader.attrs.axis is not None:
            places = reader.args[-1].array
            fits = rows.axis(reader.attrs.axis) == axis and places.min(initial=0) >= 0
            end = int(places.max(initial=0)) + 1 if fits else None
        elif reader.op == "strided_slice" and views.slices(reader):
            axes, _, ends = ([*map(as_dim, part.fields)] for part in reader.value.args[1:4])
            cuts = zip(map(rows.axis, axes), ends, strict=True)
            end = next((_upper_bound(end) for own, end in cuts if own == axis), None)
        fits = end is not None and end > 0 and same(rows.shape[axis or 0], self.tokens.length)
        require(fits, f"{reader.name!r} may read the padded rows")
        self.fewest = max(self.fewest, end or 0)

    def _go_back(self) -> list[Node]:
        """Take in what comes before the attentions too, as far as rows stay apart."""
        inputs, waiting = [], sorted(self._members, key=lambda node: node.position)
        for node in waiting:
            for arg in self._sources(node):
                if arg in self._members or arg in inputs:
                    continue
                if self._can_pack(arg):
                    self._members.add(arg)
                    waiting.append(arg)
                else:
                    require(self._can_gather(arg), f"{arg.name!r} does not have one row for each token")
                    inputs.append(arg)
        return inputs

    def _can_pack(self, node: Node) -> bool:
        if node.value is None or not self._works_by_rows(node):
            return False
        return all(self._can_gather(arg) or self._can_pack(arg) for arg in self._sources(node))


def _masked_attention(softmax: Node) -> AttentionMatch | None:
    """Among equally many queries and keys, some of which an input may hide."""
    try:
        match = read_attention(softmax)
    except Refusal:
        return None
    if not (match and match.spec.maskable and same(match.spec.q.shape[-2], match.spec.k.shape[-2])):
        return None
    operands = zip(match.args[3:], match.spec.score.operands, strict=True)
    origins = _ancestors([node for node, view in operands if view.varies_along(-1)])
    return match if any(node.op == "input" and not node.is_fixed for node in origins) else None


def _ancestors(nodes: list[Node]) -> set[Node]:
    return reached(nodes, lambda node: node.args)


def _descendants(node: Node) -> set[Node]:
    return reached([node], lambda node: node.users)


def _follows(node: Node, match: AttentionMatch) -> bool:
    return node in _descendants(match.nodes[-1])


def _before_views(node: Node) -> Node:
    while node.op in _SAME_VALUES and len(node.args) == 1:
        node = node.args[0]
    return node


def _fields(graph: Graph, result: Expr) -> list[Node]:
    """The tensors that a function returns."""
    if isinstance(result, relax.Tuple):
        return [node for field in result.fields for node in _fields(graph, field)]
    node = graph.node(result)
    return (
        _fields(graph, node.value) if node.op in ("tuple", "alias") and node.known_shape is None else [node]
    )


def _upper_bound(size: Dim) -> int | None:
    """Of the end of a slice; a negative one would count from the other end."""
    if isinstance(size, tirx.Min):
        numbers = [as_dim(side) for side in (size.a, size.b) if not isinstance(side, tirx.Var)]
        size = numbers[0] if len(numbers) == 1 else size
    return size if is_static(size) else None
