"""Linear layers, matrix products and convolutions on a GPU. Weights are stored with the depth innermost."""

import numpy as np

from relaxkit.base import weight_transforms, weights
from relaxkit.base.weights import derive
from relaxkit.passes.core.graph import Expr, require
from relaxkit.passes.core.views import Traced
from relaxkit.passes.lower.common.matches import Convolution, Linear
from relaxkit.passes.lower.site import Site
from relaxkit.passes.patterns.product import is_constant_matrix
from relaxkit.tir_kernels.cuda.linear import conv, linear, matmul
from relaxkit.tir_kernels.dims import same_shape

# With fewer outputs in a group, as in a depthwise convolution, most of a tile would be empty.
_NARROWEST_GROUP = 8
_LARGEST_HALF = float(np.finfo(np.float16).max)


def lower_linear(site: Site) -> Expr:
    site.require_dtype("float32")
    match: Linear = site.match
    x, rights, tail = match.x, match.weights, match.tail
    if not all(map(is_constant_matrix, rights)):
        require(len(rights) == 1, "the weights are not constants")
        spec = x.view, rights[0].view, site.result.shape, tail.epilogue
        return site.call(matmul, *spec, args=[x.base, rights[0].base, *tail.operands])
    depth, columns = rights[0].view.shape
    lines, *others = map(_transposed, rights)
    if others:
        joined = derive(weight_transforms.concat, lines, *others, axis=1)
        lines = derive(weight_transforms.reshape, joined, shape=[columns * len(rights), depth])
    lines, dtype = _in_precision(site, lines)
    options = columns, site.result.shape, tail.epilogue, len(rights), dtype
    return site.call(linear, x.view, *options, args=[x.base, lines, *tail.operands])


def lower_conv(site: Site) -> Expr:
    site.require_dtype("float32")
    match: Convolution = site.match
    x, taps, window, tail = match.x, match.weights, match.window, match.tail
    require(
        taps.op == "constant" and {x.dtype, taps.dtype} == {"float32"},
        "the weights are not float32 constants",
    )
    outputs = window.out_channels // window.groups
    require(
        window.groups == 1 or outputs >= _NARROWEST_GROUP, "one thread for each output serves such groups"
    )
    ordered = derive(weight_transforms.transpose, taps.expr, axes=[0, *range(2, len(taps.shape)), 1])
    lines, dtype = _in_precision(
        site, derive(weight_transforms.reshape, ordered, shape=[window.groups, outputs, -1])
    )
    return site.call(conv, window, tail.epilogue, dtype, args=[x, lines, *tail.operands])


def _transposed(matrix: Traced) -> Expr:
    view = matrix.view.swap_last_axes()
    if view.is_reshape() and same_shape(view.shape, view.base):  # Such as a tied embedding table.
        return matrix.base.expr
    layout = {"shape": view.shape, "strides": [view.stride(0), view.stride(1)], "start": view.start}
    return derive(weight_transforms.strided, matrix.base.expr, **layout)


def _in_precision(site: Site, constant: Expr) -> tuple[Expr, str]:
    """Weights that float16 cannot hold stay float32."""
    if site.precision == "float16" and np.abs(weights.view(constant.value)).max() <= _LARGEST_HALF:
        return derive(weight_transforms.astype, constant, dtype="float16"), "float16"
    return constant, "float32"
