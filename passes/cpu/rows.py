"""Norms, softmax, transposes and lone elementwise operators on a CPU."""

from relaxkit.passes.core import views
from relaxkit.passes.core.graph import Expr, require
from relaxkit.passes.cpu.sharing import open_shape, with_open_shape
from relaxkit.passes.lower.common import along_last_axis, lone_elementwise
from relaxkit.passes.lower.site import Site
from relaxkit.passes.patterns.quantized import Scaled
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.rows.elementwise import add, fma
from relaxkit.tir_kernels.cpu.rows.norms import log_softmax, norm, softmax
from relaxkit.tir_kernels.cpu.rows.transpose import transpose
from relaxkit.tir_kernels.dims import is_static, product


def lower_norm(site: Site) -> Expr:
    site.require_dtype("float32")
    return site.call(norm, Machine.of(site.target), with_open_shape(site.match.spec), args=site.match.args)


def lower_softmax(site: Site) -> Expr:
    return site.call(softmax, Machine.of(site.target), along_last_axis(site), args=site.result.args)


def lower_log_softmax(site: Site) -> Expr:
    site.require_dtype("float32")
    return site.call(log_softmax, Machine.of(site.target), site.result.shape, args=site.call_node.args)


def lower_elementwise(site: Site) -> Expr:
    node = lone_elementwise(site)
    return site.call(add if node.op == "add" else fma, Machine.of(site.target), node.shape, args=node.args)


def lower_transpose(site: Site) -> Expr:
    """For orders that swap two runs of trailing axes, such as NCHW to NHWC."""
    site.require_dtype("float32", "uint8", "int8")
    node, machine = site.result, Machine.of(site.target)
    is_table = Scaled.read(site.graph, site.call_node, transposed=True)
    require(not is_table, "a lookup reads these weights packed")
    order, shape = views.permutation(node), node.args[0].shape
    kept = next((i for i, axis in enumerate(order) if axis != i), len(order))
    middle = order[kept] if kept < len(order) else kept
    swaps = kept < middle and order[kept:] == [*range(middle, len(order)), *range(kept, middle)]
    require(swaps, "the permutation is not a batched 2-D transpose: using the default schedule")
    sides = product(shape[kept:middle]), product(shape[middle:])
    require(
        not any(is_static(side) and side < machine.lanes for side in sides),
        "one side is shorter than a vector",
    )
    return site.call(transpose, machine, open_shape(len(shape)), kept, middle, node.dtype, args=node.args)
