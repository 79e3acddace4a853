"""A decoder's graph cut in two: what reads the tokens, and what follows from the length alone."""

from collections.abc import Iterable, Iterator, Sequence

import tvm
from tvm import relax

from relaxkit.passes.core.graph import Expr, Graph, Node
from relaxkit.passes.patterns.tokens import sizes_in
from relaxkit.passes.rewrite.kv_cache import made_inputs, with_main
from relaxkit.tir_kernels.dims import Dim, as_expr


class Cut:
    """Positions, rotary angles and masks are `by_length`. Those that meet the tokens are `crossing`."""

    def __init__(
        self,
        mod: tvm.IRModule,
        main: relax.Function,
        inputs: Sequence[tuple[str, Node]],
        past: Dim,
        length: Expr,
    ) -> None:
        """`inputs` are roles and parameters, for tokens after `past` others. `length` is a variable."""
        self.builder, self._main = relax.BlockBuilder(mod), main
        own = (each for block in main.body.blocks for each in block.bindings)
        self.graph = Graph([*made_inputs(self.builder, inputs, as_expr(past)), *own], self.builder)
        self.reads_tokens = {self.graph.node(x.expr) for role, x in inputs if role in ("tokens", "past")}
        self.by_length = set[Node]()
        given = sizes_in(*(node.expr.ty for node in self.reads_tokens))
        # With the sizes that are read from tensors of either kind.
        token_sizes, self.length_sizes = set[Expr](), {length}
        for node in self.graph:
            sizes = sizes_in(node.value, node.expr.ty)
            if self.reads_tokens.intersection(node.args) or sizes & token_sizes:
                nodes, known = self.reads_tokens, token_sizes
            elif self.by_length.intersection(node.args) or sizes & self.length_sizes:
                nodes, known = self.by_length, self.length_sizes
            else:
                continue
            nodes.add(node)
            if node.op == "match_cast":
                known |= sizes - given - self.length_sizes
        self.crossing = [
            n for n in self.graph if n in self.by_length and self.reads_tokens.intersection(n.users)
        ]

    def bindings_without(self, nodes: set[Node]) -> Iterator[relax.Binding]:
        return (b for b, node in zip(self.graph.bindings(), self.graph, strict=True) if node not in nodes)

    def side(self, sizes: list[Expr], values: Iterable[Node]) -> tvm.IRModule:
        """A module that computes values from the sizes alone."""
        result = relax.Tuple([node.expr for node in values])
        param = relax.Var("sizes", relax.ShapeType(sizes))
        return self.module([param], self.bindings_without(self.reads_tokens), result)

    def module(self, params: list[Expr], bindings: Iterable[relax.Binding], result: Expr) -> tvm.IRModule:
        """The bindings came from several blocks, so TVM finds the blocks anew."""
        body, old = relax.SeqExpr([relax.BindingBlock(list(bindings))], result), self._main
        main = relax.Function(params, body, self.builder.normalize(result).ty, old.is_pure, old.attrs)
        mod = self.builder.get().clone()
        mod.update_func(mod.get_global_var("main"), main)
        mod = relax.transform.ConvertToDataflow(1)(relax.transform.ToNonDataflow()(mod))
        return with_main(relax.BlockBuilder(mod), mod["main"])
