"""Linear layers and matrix products on a CPU."""

from relaxkit import weight_transforms
from relaxkit.passes.fuse_linear import Product
from relaxkit.passes.graph import Expr, Node, require
from relaxkit.passes.lower.cpu.precision import arithmetic_for, as_words
from relaxkit.passes.lower.registry import register_kernel
from relaxkit.passes.lower.site import Site
from relaxkit.passes.views import Traced
from relaxkit.tir_kernels.cpu.arithmetic import Arithmetic
from relaxkit.tir_kernels.cpu.blockwise import Nibbles
from relaxkit.tir_kernels.cpu.linear import linear, matmul
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.micro import Tile
from relaxkit.tir_kernels.dims import is_static, product
from relaxkit.weights import derive


def is_constant_matrix(weights: Traced) -> bool:
    view = weights.view
    if weights.base.op != "constant" or len(view.axes) != 2:
        return False
    return is_static(*view.shape, view.start) and product(view.shape) > 0


def constant_matrix(weights: Traced) -> Expr:
    """The constant that a view of a constant stands for."""
    if not weights.nodes:
        return weights.base.expr
    view = weights.view
    strides = [view.stride(axis) for axis in (0, 1)]
    return derive(
        weight_transforms.strided, weights.base.expr, shape=view.shape, strides=strides, start=view.start
    )


@register_kernel("linear", "gated", "matmul")
def lower_linear(site: Site) -> Expr:
    site.require_dtype("float32")
    nodes = [node for node in site.nodes if node.op == "matmul"]
    products = [Product.read(node) for node in nodes]
    x, columns = products[0].left, nodes[0].shape[-1]
    if all(is_constant_matrix(each.right) for each in products):
        math = arithmetic_for(site, x.view.shape[-1])
        return _call_linear(
            site, math, nodes, [as_words(math, constant_matrix(each.right)) for each in products]
        )
    machine, weights, tail = Machine.of(site.target), products[0].right, site.epilogue_after(nodes[0])
    require(len(nodes) == 1, "the weights are not constants")
    narrow = is_static(columns) and columns < machine.lanes // 4
    require(not narrow, f"packing {columns} run-time columns would cost more than the product")
    spec = machine, x.view, weights.view, site.result.shape, tail.epilogue
    return site.call(matmul, *spec, args=[x.base, weights.base, *tail.operands])


@register_kernel("linear_4bit")
def lower_linear_4bit(site: Site) -> Expr:
    site.require_dtype("float32")
    unpack, machine = site.find("function"), Machine.of(site.target)
    block = 2 * unpack.args[0].shape[-1]
    require(block % max(machine.lanes, Nibbles.per_step) == 0, f"blocks of {block} are not whole vectors")
    words = derive(weight_transforms.nibble_blocks, *(arg.expr for arg in unpack.args))
    return _call_linear(site, Nibbles(machine, block), [site.find("matmul")], [words])


def _call_linear(site: Site, math: Arithmetic, nodes: list[Node], matrices: list[Expr]) -> Expr:
    x, columns, tail = Product.read(nodes[0]).left, nodes[0].shape[-1], site.epilogue_after(*nodes)
    width = Tile.fitting(math, columns, len(nodes)).width
    packed = derive(weight_transforms.interleave_panels, *matrices, width=width)
    spec = math, x.view, columns, site.result.shape, tail.epilogue, len(nodes)
    return site.call(linear, *spec, args=[x.base, packed, *tail.operands])
