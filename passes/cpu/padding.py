"""The rows of a padded batch that nothing can see are not computed.

At run time the masks say how much of each sequence matters: all up to its last key that some query can see,
or that the model reads afterwards. Those rows are gathered end to end, as one sequence of a batch of one.
Every operator that keeps rows apart then runs on them as it is, and attention is told where each sequence
starts. Masks still apply in the padded coordinates, so holes and padding on the left stay right.
"""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.relax import op
from tvm.target import Target

from relaxkit.passes.core.graph import Expr, Graph, Node, Refusal, substitute
from relaxkit.passes.core.modules import module_pass, relax_functions, with_body
from relaxkit.passes.core.record import Decision, record
from relaxkit.passes.lower.site import Built, Site, frozen, tensor_type
from relaxkit.passes.patterns.attention import AttentionMatch
from relaxkit.passes.patterns.padding import Padding
from relaxkit.tir_kernels.cpu.attention import ragged
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.dims import Dim, as_expr, product, simplify
from relaxkit.tir_kernels.specs import HIDDEN
from relaxkit.tir_kernels.view import View

# Older exports add -10,000, which only hides a key as long as the scores are far smaller.
_HIDDEN_IN_PRACTICE = -5e3


@module_pass
def SkipPadding(mod: tvm.IRModule, target: Target, zero_outputs: bool = False) -> tvm.IRModule:
    """For a CPU, before `FuseAttention`. With `zero_outputs`, padded outputs are allowed, and zero."""
    reason = "it has no attention with a mask for each sequence"
    for name, func in relax_functions(mod).items():
        if "global_symbol" in func.attrs:
            builder = relax.BlockBuilder(mod)
            graph = Graph([binding for block in func.body.blocks for binding in block.bindings], builder)
            try:
                if padding := Padding.read(graph, func.body.body, zero_outputs):
                    mod, reason = _Packing(graph, padding, target, zero_outputs).module(name, func), ""
            except Refusal as refusal:
                first = next(node for node in graph if node.op == "softmax")
                record(Decision("refused", "SkipPadding", (first.name,), reason := str(refusal)))
    if zero_outputs and reason:
        warnings.warn(f"skip_padding has no effect on this model: {reason}", stacklevel=1)
    return mod


class _Packing:
    """Emits the lengths, then the packed form of each node beside the node itself."""

    def __init__(self, graph: Graph, padding: Padding, target: Target, zero_outputs: bool) -> None:
        self.graph, self.padding, self.target, self.zero_outputs = graph, padding, target, zero_outputs
        self.tokens, self.machine = padding.tokens, Machine.of(target)
        self.batch, self.length, self.count = (
            self.tokens.batch,
            self.tokens.length,
            tirx.Var("tokens", "int64"),
        )
        self.sizes = {
            size: self.count if size is self.length else as_expr(1) for size in self.tokens.variables
        }
        self.built: Built = {}
        self.packed: dict[Node, Expr] = {}
        # Everything that does not wait for attention comes first, so the masks are there in time.
        for node in graph:
            node.position = (int(node in padding.after_attention) * 2, *node.position)
        graph.cursor = Node(relax.Var("padding"), (1, 0, 0))
        self.marks = self._marks()
        ty = tensor_type([self.batch + 1], "int64")
        self.offsets = self._call(
            ragged.lay_out, self.batch, self.length, padding.fewest, args=[self.marks], out=ty
        )
        total = self._emit(
            op.strided_slice(
                self.offsets, [0], [as_expr(self.batch)], [as_expr(self.batch + 1)], assume_inbound=True
            )
        )
        self.reading = graph.emit(
            relax.call_pure_packed("vm.builtin.tensor_to_shape", total, ty_args=relax.ShapeType(ndim=1))
        )
        ty = tensor_type([self.count], "int64")
        self.rows = self._call(
            ragged.list_rows, self.batch, self.length, self.count, args=[self.offsets], out=ty
        )
        self.positions = self._emit(op.floor_mod(self.rows, self._number(self.length)))
        for node in padding.inputs:
            self.packed[node] = self._gathered(node)
        for node in padding.region:
            if node in padding.after_attention:
                graph.cursor = node
            match = padding.attentions.get(node)
            self.packed[node] = (
                self._attention(match) if match else self._emit(self._on_packed(node), node.name)
            )
        for node, readers in padding.exits.items():
            graph.cursor = node
            rows = self._scattered(node)
            if readers:
                padded = self._emit(op.reshape(rows, _exprs(node.shape)), node.name)
                for reader in readers:
                    graph.replace(reader, substitute(reader.value, {node.expr: padded}))
            if node in padding.outputs:
                is_real = op.astype(op.bitwise_and(self.marks, relax.const(ragged.VISIBLE, "int32")), "bool")
                zeroed = op.where(op.expand_dims(is_real, 2), rows, relax.const(0, node.dtype))
                graph.replace(node, op.reshape(zeroed, _exprs(node.shape)))

    def _emit(self, expr: Expr, name: str = "padding") -> Expr:
        return self.graph.emit(expr, name).expr

    def _number(self, size: Dim) -> Expr:
        return op.arange(as_expr(size), as_expr(size + 1), dtype="int64")

    def _call(
        self, factory: Any, *spec: Any, args: Sequence[Node | Expr], out: Any, name: str = "padding"
    ) -> Expr:
        site = Site([], self.graph.cursor, name, {}, self.target, "float32", self.graph, self.built)
        return self._emit(site.call(factory, *spec, args=args, out=out), name)

    def _marks(self) -> Expr:
        hidden, found = _HIDDEN_IN_PRACTICE if self.zero_outputs else HIDDEN, {}
        ty = tensor_type([self.batch, self.length], "int32")
        for match in self.padding.attentions.values():
            spec, operands = match.spec, match.args[3:]
            if (key := (frozen(spec.score), spec.q.shape[1], *operands)) not in found:
                sizes = self.batch, spec.q.shape[1], self.length
                found[key] = self._call(
                    ragged.mark_positions, self.machine, spec.score, *sizes, hidden, args=operands, out=ty
                )
        marks, *others = *found.values(), *map(self._read_marks, dict.fromkeys(self.padding.gates))
        for other in others:
            marks = self._emit(op.bitwise_or(marks, other))
        return marks

    def _read_marks(self, gate: tuple[Node, bool]) -> Expr:
        """The positions at which a tensor is anywhere true, or anywhere false."""
        node, wanted = gate
        is_set = op.not_equal(node.expr, relax.const(0, node.dtype)) if node.dtype != "bool" else node.expr
        marks = op.where(
            is_set, *(relax.const(ragged.READ * (side == wanted), "int32") for side in (True, False))
        )
        rest = product(node.shape[self.tokens.axis_of(node.shape, self.length) + 1 :])  # type: ignore[operator]
        batch = self.batch if len(self.tokens.used_by(node)) == len(self.tokens.variables) else 1
        return self._emit(op.max(op.reshape(marks, _exprs([batch, self.length, rest])), [2]))

    def _shrunk(self, shape: Sequence[Dim]) -> list[Dim]:
        return [simplify(substitute(as_expr(dim), self.sizes)) for dim in shape]

    def _gathered(self, node: Node) -> Expr:
        axis = self.tokens.axis_of(node.shape, self.length)
        assert axis is not None
        places = self.rows if self.tokens.has_rows(node) else self.positions
        count = self.batch * self.length if places is self.rows else self.length
        others = self._shrunk(node.shape)
        rows = op.reshape(node.expr, _exprs([product(others[:axis]), count, product(others[axis + 1 :])]))
        return self._emit(op.reshape(op.take(rows, places, 1, "fast"), _exprs(others)), node.name)

    def _on_packed(self, node: Node) -> Expr:
        return substitute(
            node.value, {arg.expr: self.packed[arg] for arg in node.args if arg in self.packed} | self.sizes
        )

    def _attention(self, match: AttentionMatch) -> Expr:
        def packed(view: View) -> View:
            axes = [[tuple(self._shrunk(run)) for run in axis] for axis in view.axes[1:]]
            return replace(
                View.strided(*axes, start=self._shrunk([view.start])[0]), base=tuple(self._shrunk(view.base))
            )

        spec, result = match.spec, match.nodes[-1]
        spec = replace(spec, q=packed(spec.q), k=packed(spec.k), v=packed(spec.v), out=packed(spec.out))
        args = [*(self.packed[node] for node in match.args[:3]), self.offsets, *match.args[3:]]
        record(Decision("fused", "SkipPadding", tuple(node.name for node in match.nodes), "ragged_attention"))
        out = tensor_type(spec.out.base)
        return self._call(
            ragged.ragged_attention,
            self.machine,
            spec,
            self.batch,
            self.length,
            args=args,
            out=out,
            name=result.name,
        )

    def _scattered(self, node: Node) -> Expr:
        """As (·, batch, length, ·). A row that was skipped repeats its sequence's last."""
        axis, batch, shape = (
            self.tokens.axis_of(node.shape, self.length),
            as_expr(self.batch),
            self._shrunk(node.shape),
        )
        assert axis is not None
        start, end = (
            op.expand_dims(
                op.strided_slice(self.offsets, [0], [as_expr(i)], [batch + i], assume_inbound=True), 1
            )
            for i in (0, 1)
        )
        every = op.add(start, op.arange(as_expr(0), self.length, dtype="int64"))
        places = op.minimum(every, op.subtract(end, relax.const(1, "int64")))
        rows = op.reshape(
            self.packed[node], _exprs([product(shape[:axis]), self.count, product(shape[axis + 1 :])])
        )
        return self._emit(op.take(rows, places, 1, "fast"))

    def module(self, name: tvm.ir.GlobalVar, func: relax.Function) -> tvm.IRModule:
        """`tokens` is defined between two DataflowBlocks: inside one, TVM could move a use above it."""
        plain = {
            b.var
            for block in func.body.blocks
            if not isinstance(block, relax.DataflowBlock)
            for b in block.bindings
        }
        bindings = self.graph.bindings()
        at = next(i for i, binding in enumerate(bindings) if binding.var.same_as(self.reading.expr))
        ty = relax.ShapeType([self.count])
        bindings.insert(at + 1, relax.MatchCast(relax.Var("tokens", ty), self.reading.expr, ty))
        in_dataflow = [
            binding.var not in plain and i not in (at, at + 1) for i, binding in enumerate(bindings)
        ]

        def with_blocks(mod: tvm.IRModule, old: relax.Function, blocks: list[Any]) -> tvm.IRModule:
            mod, body = mod.clone(), relax.SeqExpr(blocks, old.body.body)
            mod.update_func(name, with_body(old, body))
            return mod

        mod = with_blocks(self.graph.builder.get(), func, [relax.BindingBlock(bindings)])
        flat = relax.transform.ToNonDataflow()(tvm.IRModule({name: mod[name]}))[name]
        (block,) = flat.body.blocks
        groups = itertools.groupby(zip(in_dataflow, block.bindings, strict=True), key=lambda pair: pair[0])
        blocks = [
            (relax.DataflowBlock if pure else relax.BindingBlock)([b for _, b in group])
            for pure, group in groups
        ]
        mod = relax.transform.Normalize()(with_blocks(mod, flat, blocks))
        mod.update_func(name, relax.analysis.remove_all_unused(mod[name]))
        return relax.transform.CanonicalizeBindings()(mod)


def _exprs(shape: Sequence[Dim]) -> list[Expr]:
    return list(map(as_expr, shape))
