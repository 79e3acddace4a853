"""One step of several sequences, each with its own length, from the graph of a decoder.

What follows from a sequence's length alone, such as positions, rotary angles and masks, becomes a function
of its own, which is run for each sequence just as if it were the only one:

    side(R.Shape([past])) -> values
    main(tokens, lengths, R.Shape([past]), cache, *values stacked) -> logits

In `main`, `past` is the greatest length. Keys beyond a sequence's own are hidden, and attention skips them.
"""

import functools
import math

import tvm
from tvm import relax, tirx

from relaxkit.passes.core import views
from relaxkit.passes.core.epilogue import is_elementwise
from relaxkit.passes.core.graph import Expr, Graph, Node, require, substitute
from relaxkit.passes.patterns.attention import after_softmax
from relaxkit.passes.patterns.tokens import sizes_in
from relaxkit.passes.rewrite.kv_cache import Step, appended, with_main
from relaxkit.tir_kernels.dims import as_expr, product, same


class Batching:
    """Of a `batched` step. Raises `Refusal` if a length matters in any other way."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.batch, self.total = step.tokens.shape[0], step.past + 1
        self.builder = relax.BlockBuilder(step.mod)
        blocks = step.main.body.blocks
        bindings = [*step.made_inputs(self.builder), *(each for block in blocks for each in block.bindings)]
        self.graph = Graph(bindings, self.builder)
        self.reads_tokens = {self.graph.node(node.expr) for node in (step.tokens, *step.pasts)}
        self.by_length, self._checked = set[Node](), set[Node]()
        # With the sizes that are read from tensors of either kind.
        self._token_sizes, self._length_sizes = set[Expr](), {step.past}
        for node in self.graph:
            sizes = sizes_in(node.value, node.expr.ty)
            if self.reads_tokens.intersection(node.args) or sizes & self._token_sizes:
                nodes, known = self.reads_tokens, self._token_sizes
            elif self.by_length.intersection(node.args) or sizes & self._length_sizes:
                nodes, known = self.by_length, self._length_sizes
            else:
                continue
            nodes.add(node)
            if node.op == "match_cast":
                known |= sizes - {self.batch} - self._length_sizes
        self.crossing = [
            n for n in self.graph if n in self.by_length and self.reads_tokens.intersection(n.users)
        ]
        needed = [self.graph.node(step.logits.expr)]
        for node in needed:
            if node in self.reads_tokens and node.expr not in step.parts:
                self._check(node)
            args = node.args[1:] if node.expr in step.parts else node.args
            needed += [arg for arg in dict.fromkeys(args) if arg not in self._checked]
            self._checked.update(args)

    def _key_axis(self, node: Node) -> int | None:
        """The axis with one place for each key, if there is one."""
        axes = [i for i, dim in enumerate(node.known_shape or ()) if sizes_in(dim) & self._length_sizes]
        is_plain = not axes or (len(axes) == 1 and same(node.shape[axes[0]], self.total))
        require(
            is_plain, f"the shape of {node.name!r} depends on the length, and not by one place for each key"
        )
        return axes[0] if axes else None

    def _check(self, node: Node) -> None:
        """Refuse an operator that would let the keys beyond a sequence's length reach its result."""
        if not sizes_in(node.value, node.expr.ty, *(arg.expr.ty for arg in node.args)) & self._length_sizes:
            return
        own, first = self._key_axis(node), self._key_axis(node.args[0]) if node.args else None
        if node.op in views.RESHAPES and own is not None and first is not None:
            fits = same(product(node.shape[own:]), product(node.args[0].shape[first:]))
        elif node.op in views.VIEWS or node.op in ("astype", "alias", "isnan") or is_elementwise(node):
            fits = own is not None and not (node.op == "strided_slice" and views.slices(node) is None)
        elif node.op == "matmul":
            fits = first != len(node.args[0].shape) - 1 or node.args[0] in self._weights
        elif node.op == "softmax":
            fits = own == node.axis(node.attrs.axis) == len(node.shape) - 1 and same(
                node.shape[0], self.batch
            )
        else:
            fits = node.op == "max" and any(user.op == "softmax" for user in node.args[0].users)
        require(fits, f"{node.name!r} depends on the length, and is no part of a plain attention")

    @functools.cached_property
    def _weights(self) -> set[Node]:
        """The results of softmaxes, which are zero for hidden keys."""
        found = {each for node in self.graph if node.op == "softmax" for each in after_softmax(node)[0]}
        return found | {user for node in found for user in node.users if user.op == "astype"}

    def side(self) -> tvm.IRModule:
        bindings = [
            b
            for b, node in zip(self.graph.bindings(), self.graph, strict=True)
            if node not in self.reads_tokens
        ]
        result = relax.Tuple([node.expr for node in self.crossing])
        sizes = relax.Var("sizes", relax.ShapeType([self.step.past, self.batch]))
        return self._module([sizes], bindings, result)

    def main(self) -> tvm.IRModule:
        graph, step = self.graph, self.step
        lengths = relax.Var("lengths", relax.TensorType([self.batch], "int64"))
        slots, capacity = tirx.Var("slots", "int64"), tirx.Var("capacity", "int64")
        cache = relax.Var(
            "kv_cache", relax.TensorType([slots, capacity, as_expr(step.bytes_per_token)], "uint8")
        )
        stacked = [self._stacked(node) for node in self.crossing]
        for node in list(graph):
            graph.cursor = node
            if part := step.parts.get(node.expr):
                graph.replace(node, appended(graph, node.args[1], cache, part, step.past, lengths))
            elif node.op == "softmax" and self._key_axis(node) is not None:
                self._hide_the_rest(node.args[0], lengths)
        bindings = [b for b, node in zip(graph.bindings(), graph, strict=True) if node not in self.by_length]
        return self._module(
            [step.tokens.expr, lengths, step.length, cache, *stacked], bindings, step.logits.expr
        )

    def _stacked(self, value: Node) -> relax.Var:
        """The parameter that takes its place: every sequence's value, joined along the first axis."""
        self._key_axis(value)
        has_batch = bool(value.shape) and same(value.shape[0], self.batch)
        elsewhere = self.batch in sizes_in(*value.shape[has_batch:])
        require(not elsewhere, f"the sequences are not the first axis of {value.name!r}")
        shape = list(value.shape[1:] if has_batch or value.shape[:1] == (1,) else value.shape)
        param = relax.Var(
            f"side_{self.crossing.index(value)}",
            relax.TensorType([self.batch, *map(as_expr, shape)], value.dtype),
        )
        for user in dict.fromkeys(user for user in value.users if user in self.reads_tokens):
            self.graph.cursor, given = user, param
            if not has_batch:
                is_spread = (
                    is_elementwise(user) and len(user.shape) > len(shape) and same(user.shape[0], self.batch)
                )
                require(is_spread, f"{user.name!r} cannot take another {value.name!r} for each sequence")
                ones = [1] * (len(user.shape) - len(shape) - 1)
                given = self.graph.emit(
                    relax.op.reshape(param, [self.batch, *ones, *map(as_expr, shape)])
                ).expr
            self.graph.replace(user, substitute(user.value, {value.expr: given}))
        return param

    def _hide_the_rest(self, scores: Node, lengths: relax.Var) -> None:
        graph, users = self.graph, sorted(set(scores.users), key=lambda user: user.position)
        graph.cursor = users[0]
        last = relax.op.reshape(lengths, [self.batch, *[1] * (len(scores.shape) - 1)])
        own = relax.op.less_equal(relax.op.arange(as_expr(0), self.total, dtype="int64"), last)
        hidden = graph.emit(relax.op.where(own, scores.expr, relax.const(-math.inf, scores.dtype)))
        for user in users:
            graph.replace(user, substitute(user.value, {scores.expr: hidden.expr}))

    def _module(self, params: list[Expr], bindings: list[relax.Binding], result: Expr) -> tvm.IRModule:
        """The bindings came from several blocks, so TVM finds the blocks anew."""
        body, old = relax.SeqExpr([relax.BindingBlock(bindings)], result), self.step.main
        main = relax.Function(params, body, self.builder.normalize(result).ty, old.is_pure, old.attrs)
        mod = self.builder.get().clone()
        mod.update_func(mod.get_global_var("main"), main)
        mod = relax.transform.ConvertToDataflow(1)(relax.transform.ToNonDataflow()(mod))
        return with_main(relax.BlockBuilder(mod), mod["main"])
