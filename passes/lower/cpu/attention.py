"""Attention and RoPE on a CPU."""

from relaxkit.passes.core.graph import Expr, require
from relaxkit.passes.lower.site import Site
from relaxkit.passes.patterns.attention import AttentionMatch
from relaxkit.tir_kernels.cpu.attention import attention
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.rope import rope
from relaxkit.tir_kernels.dims import is_static


def lower_attention(site: Site) -> Expr:
    site.require_dtype("float32")
    found: AttentionMatch = site.match
    widths = found.spec.q.shape[-1], found.spec.v.shape[-1]
    require(is_static(*widths) and all(widths), "the kernel needs heads of a fixed width")
    bfloat16 = site.precision == "bfloat16"
    return site.call(attention, Machine.of(site.target), found.spec, bfloat16, args=found.args)


def lower_rope(site: Site) -> Expr:
    site.require_dtype("float32")
    return site.call(rope, Machine.of(site.target), site.match.spec, args=site.match.args)
