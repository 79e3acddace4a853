"""Layers that are alike go through the passes as one, which is copied once it is lowered.

    x → layer(w1) → layer(w2) → layer(w3) → y        x → start → layer({w1, w2, w3}) → end → y

The markers are opaque, so nothing fuses across them. What all layers read, such as a mask, stays in sight.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from relaxkit.passes.core.graph import Expr, Graph, Node, Refusal, require, substitute
from relaxkit.passes.core.modules import with_body
from relaxkit.storage.ledger import FEWEST_UNREAD, Ledger
from relaxkit.tir_kernels.dims import Dim, as_dim, find_all, is_static, remembered, same, same_shape

_START, _END = "relaxkit.layer_start", "relaxkit.layer_end"
# The part of a KV cache that a layer owns is a view, whose last argument is its offset.
_VIEW = "memory.view"
_FEWEST_REPEATS = 2
# Where layers take turns with several masks, so many of them repeat together.
_MOST_KINDS, _GAPS_TRIED = 8, 3


@dataclass(frozen=True)
class _Run:
    """`count` repeats of `period` bindings from `start` on. Each takes one value from the one before."""

    start: int
    period: int
    count: int
    carried: int


class Repeats:
    """Folds the longest run of equal layers in `main`, and unfolds it."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self.count = ledger, 0
        self._offsets: dict[Any, list[Expr]] = {}

    def fold(self, mod: tvm.IRModule) -> tvm.IRModule:
        """Raises `Refusal` if no layers are alike."""
        block = max(mod["main"].body.blocks, key=lambda block: len(block.bindings))
        require(isinstance(block, relax.DataflowBlock), "the layers are not in one dataflow block")
        bindings = _without_respellings(Graph(block.bindings, builder := relax.BlockBuilder(mod)))
        nodes = list(Graph(bindings, builder))
        run = _longest_run(nodes)
        self.count, end = run.count, run.start + run.count * run.period

        source, result = nodes[run.carried].expr, nodes[run.carried + run.period].expr
        start = _marked(builder, _START, source, relax.DataflowVar(source.name, source.ty))
        layer = [start]
        for index in range(run.start, run.start + run.period):
            value = self._for_all(nodes[index : end : run.period], {source: start.var})
            layer.append(relax.VarBinding(nodes[index].expr, builder.normalize(value)))
        layer.append(_marked(builder, _END, result, nodes[run.carried + run.count * run.period].expr))
        return _with_block(mod, block, [*bindings[: run.start], *layer, *bindings[end:]])

    def _for_all(self, copies: Sequence[Node], mapping: dict[Expr, Expr]) -> Expr:
        first = copies[0]
        for args in zip(*(copy.args for copy in copies), strict=True):
            if _is_weight(args[0]):
                mapping[args[0].expr] = self._ledger.group([arg.expr for arg in args])
        if first.op == _VIEW:
            offsets = [copy.value.args[-1] for copy in copies]
            known = self._offsets.setdefault(tvm_ffi.StructuralKey(offsets[0]), offsets)
            require(tvm_ffi.structural_equal(known, offsets), "two views start alike in only one layer")
        return substitute(first.value, mapping)

    def unfold(self, mod: tvm.IRModule, on_weights: Callable[[Sequence[Expr]], None]) -> tvm.IRModule:
        """`on_weights` is shown the constants of each call."""
        block = max(mod["main"].body.blocks, key=lambda block: sum(map(_is_marker, block.bindings)))
        bindings, builder = list(block.bindings), relax.BlockBuilder(mod)
        places = [index for index, binding in enumerate(bindings) if _is_marker(binding)]
        require(len(places) == 2, "a check has come between the layer's bindings")
        (start, end), unfolded = (bindings[place] for place in places), bindings[: places[0]]
        layer, carried = list(Graph(bindings[places[0] + 1 : places[1]], builder)), start.value.args[1]
        for index in range(self.count):
            mapping = {start.var: carried}
            for node in layer:
                constants = {
                    arg.expr: self._ledger.member(arg.expr, index) for arg in node.args if _is_weight(arg)
                }
                on_weights(list(constants.values()))
                value = substitute(node.value, mapping | constants)
                if node.op == _VIEW:
                    offset = self._offsets[tvm_ffi.StructuralKey(node.value.args[-1])][index]
                    value = relax.Call(value.op, [*value.args[:-1], offset], value.attrs, value.ty_args)
                # Later bindings may use what the passes found to be the same for every layer.
                mapping[node.expr] = relax.DataflowVar(node.name, node.expr.ty) if index else node.expr
                unfolded.append(relax.VarBinding(mapping[node.expr], builder.normalize(value)))
            carried = mapping[end.value.args[1]]
        rest = [relax.VarBinding(end.var, carried), *bindings[places[1] + 1 :]]
        mod = _with_block(mod, block, unfolded + rest)
        left = find_all(mod["main"], tvm.ir.GenericConst)
        require(not any(map(self._ledger.is_group, left)), "a pass has moved a weight out of its layer")
        return relax.transform.CanonicalizeBindings()(mod)


def _marked(builder: relax.BlockBuilder, name: str, value: Expr, var: relax.Var) -> relax.VarBinding:
    return relax.VarBinding(var, builder.normalize(relax.call_pure_packed(name, value, ty_args=value.ty)))


def _is_marker(binding: relax.Binding) -> bool:
    args: Any = binding.value.args if isinstance(binding.value, relax.Call) else ()
    return bool(args) and getattr(args[0], "global_symbol", "") in (_START, _END)


def _with_block(mod: tvm.IRModule, old: Any, bindings: list[relax.Binding]) -> tvm.IRModule:
    main, mod = mod["main"], mod.clone()
    blocks = [relax.DataflowBlock(bindings) if block.same_as(old) else block for block in main.body.blocks]
    body = relax.SeqExpr(blocks, main.body.body)
    function = with_body(main, body)
    mod.update_func(mod.get_global_var("main"), relax.BlockBuilder(mod).normalize(function))
    return mod


def _without_respellings(graph: Graph) -> list[relax.Binding]:
    """TVM orders a sum's terms by address, so only some layers reshape from `a + b` to `b + a`."""
    for node in graph:
        if node.op == "reshape" and not node.is_output and _have_one_type(node, node.args[0]):
            graph.replace(node, node.args[0].expr)
    return graph.bindings()


def _have_one_type(a: Node, b: Node) -> bool:
    return None not in (a.known_shape, b.known_shape) and a.dtype == b.dtype and same_shape(a.shape, b.shape)


def _is_weight(node: Node) -> bool:
    shape = node.known_shape if node.op == "constant" else None
    return shape is not None and is_static(*shape) and math.prod(shape) >= FEWEST_UNREAD


def _forms(nodes: Sequence[Node]) -> list[int]:
    """Equal numbers for bindings that differ only in their operands, their weights' values and an offset."""
    slots: list[relax.Var] = []
    spellings: list[Dim] = []
    numbers: dict[Any, int] = {}

    def respelt(shape: relax.ShapeExpr) -> relax.ShapeExpr:
        return relax.ShapeExpr(list(map(first_spelling, shape.values)))

    @remembered
    def first_spelling(dim: Dim) -> Dim:
        spellings.append(dim)
        return next(each for each in spellings if same(as_dim(each), as_dim(dim)))

    def form(node: Node) -> Any:
        if node.op in ("other", "match_cast"):
            return node
        slots.extend(relax.Var("operand") for _ in node.args[len(slots) :])
        operands = (arg.expr if arg.op != "constant" or _is_weight(arg) else None for arg in node.args)
        value = substitute(node.value, dict(zip(operands, slots, strict=False)))
        value = [value.op, *value.args[:-1]] if node.op == _VIEW else value
        types = [arg.expr.ty for arg in node.args if arg.op == "constant"]
        return tvm_ffi.StructuralKey([tvm_ffi.structural_map(value, (relax.ShapeExpr, respelt)), *types])

    return [numbers.setdefault(form(node), len(numbers)) for node in nodes]


def _longest_run(nodes: Sequence[Node]) -> _Run:
    forms, last, gaps = _forms(nodes), dict[int, int](), Counter[int]()
    for index, form in enumerate(forms):
        gap = index - last.get(form, index)
        gaps[gap] += gap  # The forms that a layer has once outweigh those that it has often.
        last[form] = index
    periods = {gap * kinds for gap, _ in gaps.most_common(_GAPS_TRIED) for kinds in range(1, _MOST_KINDS + 1)}
    runs = [run for period in sorted(periods - {0}) for run in _runs(nodes, forms, period)]
    if not runs:
        raise Refusal("no layers are alike")
    return max(runs, key=lambda run: (run.count - 1) * run.period)


def _runs(nodes: Sequence[Node], forms: Sequence[int], period: int) -> Iterator[_Run]:
    def is_repeated(index: int) -> bool:
        return forms[index] == forms[index + period] and all(
            a is b or a.op == "constant" == b.op or (a.position and _place(b) == _place(a) + period)
            for a, b in zip(nodes[index].args, nodes[index + period].args, strict=True)
        )

    for repeats, group in itertools.groupby(range(len(nodes) - period), is_repeated):
        stretch = list(group)
        for start in stretch[:period] if repeats else ():
            # The last repeat stays apart, since a slice of the result may be moved up into it.
            if (count := (stretch[-1] + 1 - start) // period) < _FEWEST_REPEATS:
                break
            if (carried := _carried(nodes, start, period, count)) is not None:
                yield _Run(start, period, count, carried)
                break


def _place(node: Node) -> int:
    return node.position[0] if node.position else -1


def _carried(nodes: Sequence[Node], start: int, period: int, count: int) -> int | None:
    """The one value that passes from repeat to repeat. With several users, it ends any fusion anyway."""
    links = {
        (_place(a), a is b)
        for node, twin in zip(nodes[start : start + period], nodes[start + period :], strict=False)
        for a, b in zip(node.args, twin.args, strict=True)
        if a.op != "constant" and (a is b or _place(a) < start)
    }
    passed = [place for place, is_shared in links if not is_shared]
    if len(passed) != 1 or len(set(nodes[passed[0] + period].users)) < 2 or (passed[0], True) in links:
        return None
    (carried,), end = passed, start + count * period
    if carried < start - period or any(place >= start for place, _ in links):
        return None
    if not _have_one_type(nodes[carried], nodes[carried + period]):  # Then all the repeats' types are equal.
        return None
    for index in range(start, end):
        node, own_end = nodes[index], index + period - (index - start) % period
        is_carried = (index - carried) % period == 0
        reach = math.inf if is_carried and own_end == end else own_end + period * is_carried
        if node.is_output or any(_place(user) >= reach for user in node.users):
            return None
        if _sharing(nodes, index, period) != _sharing(nodes, start + (index - start) % period, period):
            return None
    return carried


def _sharing(nodes: Sequence[Node], index: int, period: int) -> list[bool]:
    """For each operand, whether the next repeat reads the very same."""
    pairs = zip(nodes[index].args, nodes[index + period].args, strict=True)
    return [a is b for a, b in pairs if a.op != "constant"]
