"""Tensors that hand-written GPU kernels read or write are held as float16 where they can be."""

import math
import string
from collections.abc import Iterator
from typing import Any

import tvm
from tvm import relax, s_tir, tirx

from relaxkit.passes.core.graph import IN_PLACE, Graph, Node, substitute
from relaxkit.passes.core.modules import module_pass
from relaxkit.passes.core.rule import graph_pass
from relaxkit.passes.core.views import RESHAPES
from relaxkit.passes.cuda.products import fits_float16
from relaxkit.passes.lower.site import tensor_type
from relaxkit.storage.packers import weight_transforms
from relaxkit.storage.weights import derive
from relaxkit.tir_kernels.cuda.attention import attention
from relaxkit.tir_kernels.cuda.elementwise import rope
from relaxkit.tir_kernels.cuda.float16 import rounded, with_float16
from relaxkit.tir_kernels.cuda.linear import conv, linear, matmul
from relaxkit.tir_kernels.cuda.packed import packed_linear
from relaxkit.tir_kernels.cuda.rows import norm
from relaxkit.tir_kernels.cuda.threads import HAND_THREADED
from relaxkit.tir_kernels.dims import find_all
from relaxkit.tir_kernels.formats import FEWEST_PACKED
from relaxkit.tir_kernels.formats.float16 import Float16

# Activations may be rounded between these. Scores, masks and angles may not: they need range or digits.
_LAYERS = {
    factory.__name__: factory for factory in (linear, packed_linear, matmul, conv, attention, rope, norm)
}
_QUERIES_KEYS_AND_VALUES = 3


@module_pass
def UseFloat16(mod: tvm.IRModule, precision: str) -> tvm.IRModule:
    """Kernels take over the casts from and to float16 around them, and read weights at their stored size.

    That changes no result. With the precision "float16", what passes from layer to layer is rounded too.
    """
    return graph_pass("UseFloat16", _Narrower(mod, precision == "float16").edit)(mod)


def _is_cast(node: Node, source: str, result: str) -> bool:
    return node.op == "astype" and (node.args[0].dtype, node.dtype) == (source, result)


def _narrows(node: Node) -> bool:
    return _is_cast(node, "float32", "float16") or _kernel_name(node) == rounded.__name__


def _is_reshape(node: Node) -> bool:
    return node.op in (*RESHAPES, "alias") and len(node.args) == 1


def _readers(node: Node) -> Iterator[tuple[Node | None, Node]]:
    """Through reshapes: each reader, and what it reads. None is whatever follows the block."""
    if node.is_output:
        yield None, node
    for user in node.users:
        yield from _readers(user) if _is_reshape(user) else [(user, node)]


def _kernel_name(node: Node) -> str:
    """`Site` names a kernel after its factory."""
    return node.value.args[0].name_hint.rstrip(string.digits) if node.op == "call_tir" else ""


def _factory(node: Node) -> Any:
    return _LAYERS.get(_kernel_name(node))


class _Narrower:
    def __init__(self, mod: tvm.IRModule, rounds: bool) -> None:
        self.mod, self.rounds = mod, rounds
        self.variants: dict[Any, tvm.ir.GlobalVar | None] = {}

    def edit(self, graph: Graph) -> None:
        for node in graph:
            graph.cursor = node
            if _narrows(node) and (source := self._source(graph, node.args[0])):
                graph.replace(node, source())
            elif node.op == "call_tir" and node.value.args[0] in self.mod:
                self._narrow_kernel(graph, node)
            elif node.op == "take" and (table := self._weights(node.args[0], self.rounds)):
                rows = substitute(node.value, {node.args[0].expr: table()})
                graph.replace(node, relax.op.astype(rows, "float32"))

    def _weights(self, node: Node, rounds: bool = False) -> Any:
        if node.op != "constant" or node.dtype != "float32" or math.prod(node.shape) < FEWEST_PACKED:
            return None
        if fits_float16(node.array) if rounds and len(node.shape) == 2 else Float16.holds(node.array):
            return lambda: derive(weight_transforms.astype, node.expr, dtype="float16")
        return None

    def _source(self, graph: Graph, node: Node) -> Any:
        """What makes the same values as float16, if that needs no kernel."""
        if _is_reshape(node) and (inner := self._source(graph, node.args[0])):
            return lambda: graph.emit(substitute(node.value, {node.args[0].expr: inner()})).expr
        if _is_cast(node, "float16", "float32") and not any(u.op in IN_PLACE for u in node.args[0].users):
            return lambda: node.args[0].expr
        return self._weights(node)

    def _may_round(self, writer: Node, result: Node) -> bool:
        def takes_it(reader: Node | None, read: Node) -> bool:
            if reader is None or _narrows(reader):
                return reader is not None
            is_mask = _factory(reader) is attention and read in reader.args[_QUERIES_KEYS_AND_VALUES:]
            return bool(self.rounds and _factory(writer) and _factory(reader) and not is_mask)

        return result.dtype == "float32" and all(takes_it(*pair) for pair in _readers(result))

    def _narrow_kernel(self, graph: Graph, node: Node) -> None:
        name, arguments = node.value.args[0], list(node.value.args[1].fields)
        tensors = {n: x for n, x in enumerate(arguments) if isinstance(x.ty, relax.TensorType)}
        sources = {n: make for n, x in tensors.items() if (make := self._source(graph, graph.node(x)))}
        # Of several results only the last is rounded: a norm's other one is the residual.
        types = list(getattr(node.expr.ty, "fields", [node.expr.ty]))
        picks = [user for user in node.users if user.op == "getitem"]
        is_apart = picks == node.users and not node.is_output
        results = (
            [node] if len(types) == 1 else [p for p in picks if is_apart and p.value.index == len(types) - 1]
        )
        rounds = bool(results) and all(self._may_round(node, result) for result in results)
        places = (*sources, *[len(arguments) + len(types) - 1] * rounds)
        readers = (reader for result in results if rounds for reader, _ in _readers(result))
        is_ours = any(reader and reader.op != "astype" for reader in readers)
        if not (places and (kernel := self._variant(graph, name, places, is_ours))):
            return
        arguments = [sources[n]() if n in sources else x for n, x in enumerate(arguments)]
        if not rounds:
            graph.replace(node, relax.call_tir(kernel, arguments, types))
            return
        types[-1] = tensor_type(results[0].shape, "float16")
        call = graph.emit(relax.call_tir(kernel, arguments, types)).expr
        for result in picks or [node]:
            graph.cursor = result
            value = relax.TupleGetItem(call, result.value.index) if picks else call
            graph.replace(result, relax.op.astype(value, "float32") if result in results else value)

    def _variant(self, graph: Graph, name: tvm.ir.GlobalVar, places: tuple[int, ...], rounds: bool) -> Any:
        if (name, places, rounds) not in self.variants:
            kernel = self.mod[name]
            is_ours = any(attr.attr_key == HAND_THREADED for attr in find_all(kernel.body, tirx.AttrStmt))
            kernel = with_float16(kernel, places, rounds) if is_ours else None
            added = kernel and graph.builder.add_func(s_tir.renew_defs(kernel), name.name_hint)
            self.variants[name, places, rounds] = added
        return self.variants[name, places, rounds]
