"""Linear layers and matrix products on a CPU."""

from relaxkit.base import weight_transforms
from relaxkit.base.weights import derive
from relaxkit.passes.core.graph import Expr, require
from relaxkit.passes.core.views import Traced
from relaxkit.passes.lower.common.matches import Linear
from relaxkit.passes.lower.cpu.precision import arithmetic_for, integer_format
from relaxkit.passes.lower.cpu.sharing import with_numbers_passed
from relaxkit.passes.lower.site import Site
from relaxkit.passes.patterns.product import is_constant_matrix
from relaxkit.passes.patterns.quantized import Scaled
from relaxkit.tir_kernels.cpu.linear import linear, matmul
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.dims import is_static
from relaxkit.tir_kernels.formats.format import Format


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
        math = arithmetic_for(site, x.view.shape[-1], *(each.base.array for each in match.weights))
        return _call_linear(site, math, list(map(constant_matrix, match.weights)))
    require(not others, "the weights are not constants")
    machine = Machine.of(site.target)
    narrow = is_static(columns) and columns < machine.lanes // 4
    require(not narrow, f"packing {columns} run-time columns would cost more than the product")
    spec = machine, x.view, weights.view, site.result.shape, tail.epilogue
    return site.call(matmul, *spec, args=[x.base, weights.base, *tail.operands])


def lower_linear_4bit(site: Site) -> Expr:
    site.require_dtype("float32")
    scaled = Scaled.read(site.graph, site.find("matmul").args[1])
    assert scaled
    math, parts = integer_format(Machine.of(site.target), scaled)
    return _call_linear(site, math, [parts])


def _call_linear(site: Site, math: Format, matrices: list[Expr]) -> Expr:
    x, columns, (epilogue, operands) = site.match.x, site.match.columns, with_numbers_passed(site.match.tail)
    spec = math, x.view, columns, site.result.shape, epilogue, len(matrices)
    return site.call(linear, *spec, args=[x.base, math.pack(*matrices), *operands])
