"""Which operators keep the sequences of a batch apart.

A tensor has them along one axis, one after another, each with the same number of places.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from relaxkit.passes.core import views
from relaxkit.passes.core.epilogue import is_elementwise
from relaxkit.passes.core.graph import NORMS, Expr, Graph, Node, substitute
from relaxkit.passes.core.rule import instantiate
from relaxkit.passes.patterns.tokens import sizes_in
from relaxkit.tir_kernels.dims import as_dim, as_expr, find_all, product, same

# Each place of the result comes from one place of each argument, as with the operators of a formula.
_BY_ELEMENT = (
    *("astype", "alias", "broadcast_to", "permute_dims", "ones", "zeros", "full", "full_like", "zeros_like"),
    *("sin", "cos", "atan", "log", "rsqrt", "softplus", "round", "floor", "ceil", "sign", "isnan", "isinf"),
    *("divide", "floor_divide", "mod", "floor_mod", "clip", "logical_and", "logical_or", "logical_xor"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"),
)
_ALONG_AXES = (
    *("sum", "mean", "max", "min", "prod", "variance", "std", "argmax", "argmin", "cumsum", "topk", "sort"),
    *("softmax", "log_softmax", "concat", "split", "repeat", "flip", "take", "gather_elements"),
    *("scatter_elements", *NORMS),
)


def sequence_axis(node: Node, batch: Expr) -> int | None:
    axes = [axis for axis, size in enumerate(node.known_shape or ()) if batch in sizes_in(size)]
    if len(axes) != 1:
        return None
    size = as_expr(node.shape[axes[0]])
    return axes[0] if same(size, batch * as_dim(substitute(size, {batch: as_expr(1)}))) else None


def keeps_sequences_apart(graph: Graph, node: Node, batch: Expr) -> bool:
    """Whether each sequence's result follows from that sequence's part of the arguments alone."""
    batched = [each for each in (node, *node.args) if batch in sizes_in(each.expr.ty)]
    if node not in batched:
        return node.op == "getitem" or (not batched and batch not in sizes_in(node.value))
    if node.op in ("tuple", "getitem"):
        return True
    if node.op == "function":
        body = instantiate(graph.builder, graph.builder.get()[node.value.op], node.value.args)[0]
        return all(keeps_sequences_apart(graph, inner, batch) for inner in Graph(body, graph.builder))
    axes = {each: sequence_axis(each, batch) for each in batched if each.dtype}
    if None in axes.values():
        return False
    if node.op in _BY_ELEMENT or is_elementwise(node):
        return True
    if node.op == "call_tir":
        return _kernel_keeps_apart(graph.builder.get()[node.value.args[0]], node, axes)
    first = node.args[0] if node.args else node
    if node.op in views.RESHAPES:
        return first in axes and same(*(product(each.shape[: axes[each]]) for each in (node, first)))
    along = _axes_worked_along(node, first, batch)
    return along is not None and not any(batch in sizes_in(first.shape[int(axis)]) for axis in along)


def _axes_worked_along(node: Node, first: Node, batch: Expr) -> Any:
    """Of the first argument. None if that is not known."""
    if node.op == "matmul":
        return [-1]
    if node.op in ("quantize", "dequantize"):
        return []
    if node.op == "pad":
        return [i // 2 for i, width in enumerate(node.attrs.pad_width) if width]
    if node.op == "strided_slice":
        cuts = views.slices(node)
        if cuts is None or batch in sizes_in(*(as_expr(begin) for _, begin, _ in cuts)):
            return None
        return [axis for axis, *_ in cuts]
    if node.op not in _ALONG_AXES:
        return None
    axes = node.attrs.axes if node.op in NORMS else node.attrs.axis
    return [axes] if isinstance(axes, int) else axes or None


def _kernel_keeps_apart(kernel: tirx.PrimFunc, call: Node, axes: dict[Node, Any]) -> bool:
    """Whether each store reads only the sequence that it writes, and uses its number for nothing else."""
    tensors = [*(arg for arg in call.args if arg.dtype), call]
    buffers = [param for param in kernel.params if not tvm.ir.is_prim_expr(param)]
    if len(buffers) != len(tensors) or not call.dtype:
        return False
    places = {buffer: axes[tensor] for buffer, tensor in zip(buffers, tensors, strict=True) if tensor in axes}

    def hidden(load: Expr) -> Expr:
        return tirx.const(0, load.ty.dtype) if load.source in places else load

    for store in find_all(kernel.body, tirx.BufferStore):
        loads = [load for load in find_all(store.value, tvm.ir.TensorLoad) if load.source in places]
        rows = [load.indices[places[load.source]] for load in loads]
        rows += [store.indices[places[store.buffer]]] if store.buffer in places else []
        if not rows:
            continue
        own = [axis for axis, index in enumerate(store.indices) if all(map(index.same_as, rows))]
        if len(own) != 1 or not isinstance(rows[0], tirx.Var):
            return False
        places[store.buffer] = own[0]
        if rows[0] in sizes_in(tvm_ffi.structural_map(store.value, (tvm.ir.TensorLoad, hidden))):
            return False
    return True
