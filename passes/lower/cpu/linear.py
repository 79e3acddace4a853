"""Linear layers and matrix products on a CPU."""

from relaxkit.base import weight_transforms
from relaxkit.base.weights import derive
from relaxkit.passes.core.graph import Expr, require
from relaxkit.passes.core.views import Traced
from relaxkit.passes.lower.common.matches import Linear
from relaxkit.passes.lower.cpu.precision import arithmetic_for, as_words
from relaxkit.passes.lower.cpu.sharing import with_numbers_passed
from relaxkit.passes.lower.site import Site
from relaxkit.passes.patterns.product import is_constant_matrix
from relaxkit.tir_kernels.cpu.arithmetic import Arithmetic
from relaxkit.tir_kernels.cpu.blockwise import Nibbles
from relaxkit.tir_kernels.cpu.linear import linear, matmul
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.micro import Tile
from relaxkit.tir_kernels.dims import is_static


def constant_matrix(weights: Traced) -> Expr:
    """The constant that a view of a constant stands for."""
    if not weights.nodes:
        return weights.base.expr
    view = weights.view
    strides = [view.stride(axis) for axis in (0, 1)]
    return derive(
        weight_transforms.strided, weights.base.expr, shape=view.shape, strides=strides, start=view.start
    )


def lower_linear(site: Site) -> Expr:
    site.require_dtype("float32")
    match: Linear = site.match
    x, (weights, *others), columns, tail = match.x, match.weights, match.columns, match.tail
    if all(map(is_constant_matrix, match.weights)):
        math = arithmetic_for(site, x.view.shape[-1])
        return _call_linear(site, math, [as_words(math, constant_matrix(each)) for each in match.weights])
    require(not others, "the weights are not constants")
    machine = Machine.of(site.target)
    narrow = is_static(columns) and columns < machine.lanes // 4
    require(not narrow, f"packing {columns} run-time columns would cost more than the product")
    spec = machine, x.view, weights.view, site.result.shape, tail.epilogue
    return site.call(matmul, *spec, args=[x.base, weights.base, *tail.operands])


def lower_linear_4bit(site: Site) -> Expr:
    site.require_dtype("float32")
    unpack, machine = site.find("function"), Machine.of(site.target)
    block = 2 * unpack.args[0].shape[-1]
    require(block % max(machine.lanes, Nibbles.per_step) == 0, f"blocks of {block} are not whole vectors")
    words = derive(weight_transforms.nibble_blocks, *(arg.expr for arg in unpack.args))
    return _call_linear(site, Nibbles(machine, block), [words])


def _call_linear(site: Site, math: Arithmetic, matrices: list[Expr]) -> Expr:
    x, columns, (epilogue, operands) = site.match.x, site.match.columns, with_numbers_passed(site.match.tail)
    width = Tile.fitting(math, columns, len(matrices)).width
    packed = derive(weight_transforms.interleave_panels, *matrices, width=width)
    spec = math, x.view, columns, site.result.shape, epilogue, len(matrices)
    return site.call(linear, *spec, args=[x.base, packed, *operands])
