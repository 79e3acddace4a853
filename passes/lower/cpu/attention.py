"""Attention and RoPE on a CPU."""

from relaxkit.passes.fuse_attention import read_attention
from relaxkit.passes.fuse_rope import read_rotation
from relaxkit.passes.graph import Expr, require
from relaxkit.passes.lower.registry import register_kernel
from relaxkit.passes.lower.site import Site
from relaxkit.tir_kernels.cpu.attention import attention
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.rope import rope
from relaxkit.tir_kernels.dims import is_static


@register_kernel("attention")
def lower_attention(site: Site) -> Expr:
    site.require_dtype("float32")
    found = read_attention(site.find("softmax"))
    assert found is not None
    widths = found.spec.q.shape[-1], found.spec.v.shape[-1]
    require(is_static(*widths) and all(widths), "the kernel needs heads of a fixed width")
    bfloat16 = site.precision == "bfloat16"
    return site.call(attention, Machine.of(site.target), found.spec, bfloat16, args=found.args)


@register_kernel("rope")
def lower_rope(site: Site) -> Expr:
    site.require_dtype("float32")
    found = read_rotation(site.result)
    assert found is not None
    return site.call(rope, Machine.of(site.target), found.spec, args=found.args)
