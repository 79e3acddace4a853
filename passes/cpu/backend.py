"""The back end for x86-64 and aarch64."""

import math
from typing import ClassVar

from tvm import relax, tirx
from tvm.ir.transform import Pass

from relaxkit.passes.backend import Backend, inserted
from relaxkit.passes.checks import kernels
from relaxkit.passes.checks.insert import Inserter
from relaxkit.passes.core.graph import CONVOLUTIONS, POOLS, Expr, shape_of
from relaxkit.passes.core.modules import kernel_pass
from relaxkit.passes.cpu import attention, conv, embedding, indexing, linear, quantized, rows
from relaxkit.passes.cpu.padding import SkipPadding
from relaxkit.passes.cpu.recurrence import UseRecurrentKernels
from relaxkit.passes.cpu.thread_pool import CarryThreadPool
from relaxkit.passes.fuse.scatter import FuseScatter
from relaxkit.passes.lower.common import lower_append, lower_scan
from relaxkit.passes.lower.lift import MarkWeights
from relaxkit.passes.schedule.leftovers import LEFTOVER
from relaxkit.passes.schedule.store_lets import StoreLets
from relaxkit.tir_kernels.cpu import general
from relaxkit.tir_kernels.cpu.attention.kv_cache import append
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.scan import scan
from relaxkit.tir_kernels.cpu.subroutines import SUBROUTINE
from relaxkit.tir_kernels.dims import is_static
from relaxkit.tir_kernels.exact import with_exact_values
from relaxkit.tir_kernels.script import without_scope_pragmas

# A tensor whose fixed sizes make more integers than this is checked in place, to save their copy.
_MOST_COPIED = 1 << 15


class CheckingCopies(Inserter):
    """A kernel checks integers as it copies them, which TVM's fusion can see through; many, in place."""

    def check_elements(self, tensor: Expr, bounds: list[Expr], need: str, message: str) -> Expr:
        if (shape := shape_of(tensor)) is None:
            return super().check_elements(tensor, bounds, need, message)
        copy = math.prod(filter(is_static, shape)) <= _MOST_COPIED
        check = kernels.elements_hold(tensor.ty, len(bounds) // 2, message, copy)
        if not copy:
            return self._after(tensor, check, tensor, *bounds)
        return self.emit(relax.call_tir(self.builder_.add_func(check, "check"), [tensor, *bounds], tensor.ty))


class CpuBackend(Backend):
    precisions = ("float32", "int16", "bfloat16", "int8", "int4")
    inserter, can_skip_padding, compiles_by_kernel = CheckingCopies, True, True
    lowerings: ClassVar = {
        **dict.fromkeys(["linear", "gated", "matmul"], linear.lower_linear),
        "linear_4bit": linear.lower_linear_4bit,
        "quantized": quantized.lower_quantized,
        "dynamic_quantize": quantized.lower_dynamic_quantize,
        **dict.fromkeys(["conv", *CONVOLUTIONS], conv.lower_conv),
        **dict.fromkeys(POOLS, conv.lower_pool),
        "attention": attention.lower_attention,
        "rope": attention.lower_rope,
        "append": lambda site: lower_append(site, append),
        "norm": rows.lower_norm,
        "softmax": rows.lower_softmax,
        "log_softmax_of_rows": rows.lower_log_softmax,
        "scatter_elements": indexing.lower_scatter_elements,
        **dict.fromkeys(["scatter", "scatter_nd"], indexing.lower_scatter_rows),
        **dict.fromkeys(["argsort", "topk"], indexing.lower_sort),
        **dict.fromkeys(["cumsum", "cumprod"], lambda site: lower_scan(site, scan)),
        "permute_dims": rows.lower_transpose,
        **dict.fromkeys(["add", "ewise_fma"], rows.lower_elementwise),
        "take": embedding.lower_tied_embedding,
    }

    def prepare(self) -> list[Pass]:
        return inserted(UseRecurrentKernels(self.target), "NormalizeControlFlow", super().prepare())

    def rewrite(self) -> list[Pass]:
        return [MarkWeights(self.will_lift), *super().rewrite()]

    def fuse(self) -> list[Pass]:
        fusions = inserted(FuseScatter(), "FuseFMA", super().fuse())
        return inserted(SkipPadding(self.target, self.skip_padding), "FuseAttention", fusions)

    def schedule(self) -> list[Pass]:
        def schedule(func: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
            with self.target:
                if not func.attrs.get("tirx.is_scheduled"):
                    return without_scope_pragmas(general.schedule(func, Machine.of(self.target)))
                return (
                    with_exact_values(func) if LEFTOVER in func.attrs else func
                )  # A tuner has scheduled it.

        return [
            tirx.transform.prim_func_pass(schedule, opt_level=0, name="ScheduleForCPU"),
            StoreLets("global"),
        ]

    def finalize(self) -> list[Pass]:
        return [*super().finalize(), KeepSubroutinesPrivate(), CarryThreadPool(self.target)]


@kernel_pass
def KeepSubroutinesPrivate(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM exports every PrimFunc, which would make each call of the micro-kernel a packed call."""
    return func.without_attr("global_symbol") if SUBROUTINE in func.attrs else func


BACKEND = CpuBackend
