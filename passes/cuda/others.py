"""Attention, RoPE, norms, softmax, scatters and lone elementwise operators on a GPU."""

from tvm import s_tir, tirx

from relaxkit.passes.core.graph import Expr, require
from relaxkit.passes.core.modules import kernel_pass
from relaxkit.passes.core.views import whole
from relaxkit.passes.lower.common import along_last_axis, lone_elementwise
from relaxkit.passes.lower.site import Site
from relaxkit.passes.patterns.attention import AttentionMatch
from relaxkit.tir_kernels.cuda import elementwise, rows, scatter
from relaxkit.tir_kernels.cuda.attention import WIDEST_HEAD, attention
from relaxkit.tir_kernels.cuda.suppress import suppress
from relaxkit.tir_kernels.dims import find_all, is_static, same_shape
from relaxkit.tir_kernels.formula import COMBINING
from relaxkit.tir_kernels.gpu import Gpu
from relaxkit.tir_kernels.specs import SUPPRESSION


def lower_attention(site: Site) -> Expr:
    site.require_dtype("float32")
    match: AttentionMatch = site.match
    for width in (match.spec.q.shape[-1], match.spec.v.shape[-1]):
        fits = is_static(width) and 0 < width <= WIDEST_HEAD
        require(fits, f"the kernel needs heads of a fixed width up to {WIDEST_HEAD}")
    return site.call(attention, match.spec, site.precision == "float16", Gpu.of(site.target), args=match.args)


def lower_rope(site: Site) -> Expr:
    site.require_dtype("float32")
    return site.call(elementwise.rope, site.match.spec, args=site.match.args)


def lower_norm(site: Site) -> Expr:
    site.require_dtype("float32")
    return site.call(rows.norm, site.match.spec, Gpu.of(site.target), args=site.match.args)


def lower_softmax(site: Site) -> Expr:
    return site.call(rows.softmax, along_last_axis(site), False, Gpu.of(site.target), args=site.result.args)


def lower_log_softmax(site: Site) -> Expr:
    site.require_dtype("float32")
    return site.call(rows.softmax, site.result.shape, True, Gpu.of(site.target), args=site.call_node.args)


def lower_scatter(site: Site) -> Expr:
    node, reduction = site.result, str(site.result.attrs.reduction)
    x, indices = map(whole, node.args[:2])
    is_atomic = reduction in COMBINING and node.dtype in ("float32", "int32")
    require(reduction == "update" or is_atomic, f"a GPU cannot {reduction} {node.dtype} atomically")
    require(
        x.shape and indices.shape and node.dtype not in ("bool", "bfloat16"),
        "this form is left to TVM's kernel",
    )
    if node.op == "scatter_nd":
        return site.call(scatter.scatter_nd, x, indices, reduction, args=node.args)
    require(same_shape(indices.shape, node.args[2].shape), "there are more updates than indices")
    return site.call(
        scatter.scatter_elements, x, indices, node.axis(node.attrs.axis), reduction, args=node.args
    )


def lower_elementwise(site: Site) -> Expr:
    node = lone_elementwise(site)
    return site.call(elementwise.add if node.op == "add" else elementwise.fma, node.shape, args=node.args)


@kernel_pass
def SuppressInParallel(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Relax has no operator for non-maximum suppression, so the frontend brings a serial kernel."""
    names = [block.name_hint for block in find_all(func.body, s_tir.SBlock)]
    return suppress(func) if names == [SUPPRESSION, "root"] else func
