"""DynamicQuantizeLinear takes one range over its whole tensor. In a batch, each sequence gets its own."""

from tvm import relax

from relaxkit.passes.core import views
from relaxkit.passes.core.epilogue import is_elementwise
from relaxkit.passes.core.graph import Expr, Graph, Node, substitute
from relaxkit.passes.core.rule import FUSION
from relaxkit.passes.patterns.tokens import sizes_in
from relaxkit.tir_kernels.dims import as_expr, is_static, product, same


def quantize_each_sequence(graph: Graph, batch: Expr, among: set[Node]) -> None:
    """A use of a scale that cannot take one for each sequence keeps the original, which mixes them."""
    # Scales and zero points, with their values by sequence; and what is computed from them and constants.
    own: dict[Node, Expr] = {}
    derived = set[Node]()

    def spread(node: Node, rank: int) -> Expr:
        if node in own:
            return graph.emit(relax.op.reshape(own[node], [batch, *[1] * (rank - 1)])).expr
        if node.op in (*views.RESHAPES, "alias"):
            return spread(node.args[0], rank)
        return graph.emit(with_spread(node, rank)).expr

    def with_spread(node: Node, rank: int) -> Expr:
        return substitute(node.value, {arg.expr: spread(arg, rank) for arg in node.args if arg in derived})

    def is_batched(node: Node) -> bool:
        return bool(node.known_shape) and same(node.shape[0], batch)

    module = graph.builder.get()
    for node in graph:
        graph.cursor = node
        if node.op == "function" and (module[node.value.op].attrs or {}).get(FUSION) == "dynamic_quantize":
            x = node.args[0]
            if x in among and x.dtype == "float32" and is_batched(x) and is_static(*x.shape[1:]):
                results = _quantized(graph, x, batch)
                for user in [user for user in node.users if user.op == "getitem"]:
                    if user.value.index:
                        own[user] = results[user.value.index]
                        derived.add(user)
                    else:
                        graph.replace(user, results[0])
        elif derived.intersection(node.args) and node.known_shape is not None:
            is_plain = is_elementwise(node) or node.op == "astype"
            if is_plain and is_batched(node):
                if all(
                    len(arg.shape) < len(node.shape) or set(arg.shape) == {1}
                    for arg in derived & {*node.args}
                ):
                    graph.replace(node, with_spread(node, len(node.shape)))
            elif not sizes_in(node.expr.ty) and (
                is_plain or (node.op in (*views.RESHAPES, "alias") and set(node.shape) <= {1})
            ):
                derived.add(node)


def _quantized(graph: Graph, x: Node, batch: Expr) -> list[Expr]:
    op, nothing, steps = relax.op, relax.const(0, "float32"), relax.const(255, "float32")

    def bind(value: Expr) -> Expr:
        return graph.emit(value).expr

    rows = bind(op.reshape(x.expr, [batch, as_expr(product(x.shape[1:]))]))
    low = bind(op.minimum(op.min(rows, 1, keepdims=True), nothing))
    high = bind(op.maximum(op.max(rows, 1, keepdims=True), nothing))
    scale = bind(op.where(op.equal(high, low), relax.const(1, "float32"), (high - low) / steps))
    zero = bind(op.clip(op.round((nothing - low) / scale), 0.0, 255.0))
    values = op.astype(op.clip(op.round(rows / scale) + zero, 0.0, 255.0), "uint8")
    return [bind(op.reshape(values, [*map(as_expr, x.shape)])), scale, bind(op.astype(zero, "uint8"))]
