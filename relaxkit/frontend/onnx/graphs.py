"""The structure of ONNX graphs: what nests in what, and what order nodes run in."""

import graphlib
import heapq
from collections.abc import Container, Iterable, Iterator, Sequence

import onnx

from relaxkit.frontend.onnx.errors import Invalid, expect

# The domain of relaxkit's own operators.
PRIVATE = "relaxkit"


def domain_of(item: onnx.NodeProto | onnx.OperatorSetIdProto | onnx.FunctionProto) -> str:
    return "" if item.domain == "ai.onnx" else item.domain


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in imports}


def name_of(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output), "")


def label(node: onnx.NodeProto) -> str:
    """How messages refer to a node."""
    return f"{node.op_type} node {name_of(node)!r}"


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def initializers(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto | onnx.SparseTensorProto]:
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    return {**{tensor.name: tensor for tensor in graph.initializer}, **sparse}


def given_names(graph: onnx.GraphProto) -> set[str]:
    return {*initializers(graph), *(value.name for value in graph.input)}


def reads(node: onnx.NodeProto) -> set[str]:
    """The names that a node uses, directly or from inside its subgraphs."""
    names = set(node.input)
    for graph in subgraphs(node):
        used = {value.name for value in graph.output}.union(*map(reads, graph.node))
        names |= used - given_names(graph).union(*(inner.output for inner in graph.node))
    return names - {""}


def running_order(
    nodes: Sequence[onnx.NodeProto], given: Container[str], outputs: Iterable[str]
) -> list[onnx.NodeProto]:
    """The nodes that `outputs` depend on, each after those it reads, and otherwise in the file's order."""
    writer: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            expect(name not in writer, f"{name!r} is written twice, the second time by {label(node)}")
            writer[name] = index

    def writers(names: Iterable[str], reader: str) -> set[int]:
        for name in names:
            expect(name in writer or name in given, f"{reader} reads {name!r}, which nothing defines")
        return {writer[name] for name in names if name in writer}

    waits_for: dict[int, set[int]] = {}
    pending = list(writers(list(outputs), "the graph's output"))
    while pending:
        if (index := pending.pop()) not in waits_for:
            waits_for[index] = writers(reads(nodes[index]), label(nodes[index]))
            pending += waits_for[index]
    sorter, ready, order = graphlib.TopologicalSorter(waits_for), list[int](), []
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise Invalid(f"the graph has a cycle, which {label(nodes[min(error.args[1])])} waits for") from None
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        order.append(nodes[ready[0]])
        sorter.done(heapq.heappop(ready))
    return order
