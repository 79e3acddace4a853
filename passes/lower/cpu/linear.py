"""Linear layers and matrix products on a CPU."""

from relaxkit import weight_transforms
from relaxkit.passes.fuse_linear import Product
from relaxkit.passes.graph import Expr, require
from relaxkit.passes.lower.registry import register_kernel
from relaxkit.passes.lower.site import Site
from relaxkit.passes.views import Traced
from relaxkit.tir_kernels.cpu.linear import linear, matmul, tile_for
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.dims import is_static
from relaxkit.weights import derive


def is_constant_matrix(weights: Traced) -> bool:
    view = weights.view
    return weights.base.op == "constant" and len(view.axes) == 2 and is_static(*view.shape, view.start)


def constant_matrix(weights: Traced) -> Expr:
    """The constant that a view of a constant stands for."""
    if not weights.nodes:
        return weights.base.expr
    view = weights.view
    strides = [view.stride(axis) for axis in (0, 1)]
    return derive(
        weight_transforms.strided, weights.base.expr, shape=view.shape, strides=strides, start=view.start
    )


@register_kernel("linear", "matmul")
def lower_linear(site: Site) -> Expr:
    site.require_dtype("float32")
    node, machine = site.find("matmul"), Machine.of(site.target)
    product, tail = Product.read(node), site.epilogue_after(node)
    x, weights, columns = product.left, product.right, node.shape[-1]
    if is_constant_matrix(weights):
        width = tile_for(machine, columns).width
        packed = derive(weight_transforms.pack_panels, constant_matrix(weights), width=width)
        spec = machine, x.view, columns, site.result.shape, tail.epilogue
        return site.call(linear, *spec, args=[x.base, packed, *tail.operands])
    narrow = is_static(columns) and columns < machine.lanes // 4
    require(not narrow, f"packing {columns} run-time columns would cost more than the product")
    spec = machine, x.view, weights.view, site.result.shape, tail.epilogue
    return site.call(matmul, *spec, args=[x.base, weights.base, *tail.operands])


@register_kernel("gated")
def lower_gated(site: Site) -> Expr:
    site.require_dtype("float32")
    nodes, machine = [node for node in site.nodes if node.op == "matmul"], Machine.of(site.target)
    x, tail, columns = Product.read(nodes[0]).left, site.epilogue_after(*nodes), nodes[0].shape[-1]
    width = tile_for(machine, columns, products=2).width
    packed = derive(weight_transforms.interleave_panels, *(node.args[1].expr for node in nodes), width=width)
    spec = machine, x.view, columns, site.result.shape, tail.epilogue, 2
    return site.call(linear, *spec, args=[x.base, packed, *tail.operands])
