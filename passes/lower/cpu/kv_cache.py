"""The write into a KV cache on a CPU."""

from tvm import relax

from relaxkit.passes.core import views
from relaxkit.passes.core.graph import Expr
from relaxkit.passes.lower.site import Site
from relaxkit.tir_kernels.cpu.kv_cache import append


def lower_append(site: Site) -> Expr:
    cache, new = site.call_node.args
    # Traced only now, when the merged projection's slices exist.
    source = views.trace(new, lambda view: view.stride(-1) is not None)
    past = site.call_node.value.args[2].values[0]
    call = site.call(
        append, source.view, cache.shape, int(site.attrs["axis"]), past, args=[cache, source.base]
    )
    return relax.call_tir_inplace(call.args[0], call.args[1], 0, cache.expr.ty)
