"""Relax to Relax passes, each usable alone, and the parts for writing your own."""

from relaxkit.tvm_import import import_tvm

import_tvm()

from relaxkit.passes.canonical import Canonicalize
from relaxkit.passes.channels_last import UseChannelsLast
from relaxkit.passes.fuse_attention import FuseAttention
from relaxkit.passes.fuse_conv import FuseConv
from relaxkit.passes.fuse_fma import FuseFMA
from relaxkit.passes.fuse_gated_mlp import FuseGatedMLP
from relaxkit.passes.fuse_linear import FuseLinear
from relaxkit.passes.fuse_norm import FuseNorm
from relaxkit.passes.fuse_qkv import FuseQKV
from relaxkit.passes.fuse_quantized import FuseLinear4Bit, FuseQuantized
from relaxkit.passes.fuse_rope import FuseRoPE
from relaxkit.passes.graph import Graph, Node, Refusal
from relaxkit.passes.hoist_slices import HoistSlices
from relaxkit.passes.lower import LowerToKernels
from relaxkit.passes.lower.registry import register_kernel
from relaxkit.passes.lower.site import Site
from relaxkit.passes.rule import Match, fusion

__all__ = [
    "Canonicalize",
    "FuseAttention",
    "FuseConv",
    "FuseFMA",
    "FuseGatedMLP",
    "FuseLinear",
    "FuseLinear4Bit",
    "FuseNorm",
    "FuseQKV",
    "FuseQuantized",
    "FuseRoPE",
    "Graph",
    "HoistSlices",
    "LowerToKernels",
    "Match",
    "Node",
    "Refusal",
    "Site",
    "UseChannelsLast",
    "fusion",
    "register_kernel",
]
