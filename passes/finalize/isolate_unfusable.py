"""Keep from TVM's fusion the kernels that it cannot fuse."""

import string

import tvm
from tvm import relax, tirx

from relaxkit.base.op_patterns import INJECTIVE, OPAQUE

_MOST_FUSED = 48


def IsolateUnfusable() -> tvm.transform.Pass:
    """Mark two kinds of kernel as opaque. Run this between legalization and FuseOps.

    FuseTIR fails on a scalar parameter that no buffer's shape mentions, as in a slice that starts at a
    symbolic offset, and on the buffers of `te.extern`, whose offsets are such scalars.
    And it keeps a bfloat16 intermediate in float32, which drops the model's rounding.
    """
    return tirx.transform.prim_func_pass(_isolate, opt_level=0, name="IsolateUnfusable")


def FuseGathers() -> tvm.transform.Pass:
    """Let FuseOps join a `take` to the arithmetic around it: on a GPU a launch costs more than an index."""

    def transform(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        mod = mod.clone()
        for name, kernel in mod.functions_items():
            if name.name_hint.rstrip(string.digits) == "take" and not kernel.attrs.get("tirx.is_scheduled"):
                mod[name] = kernel.with_attr("op_pattern", INJECTIVE)
        return mod

    return tvm.transform.module_pass(transform, opt_level=0, name="FuseGathers")


def _isolate(kernel: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
    buffers = [param for param in kernel.params if tirx.is_buffer_var(param)]
    dims = [dim for buffer in buffers for dim in buffer.shape]
    in_shapes = {var for dim in dims for var in tirx.analysis.undefined_vars(dim)}
    loose = any(not tirx.is_buffer_var(param) and param not in in_shapes for param in kernel.params)
    loose |= any(isinstance(buffer.ty.elem_offset, tirx.Var) for buffer in buffers)
    rounds = bool(buffers) and buffers[-1].ty.dtype == "bfloat16"
    return kernel.with_attr("op_pattern", OPAQUE) if loose or rounds else kernel


def FuseOps() -> tvm.transform.Pass:
    """TVM's, with smaller groups: a kernel's compile time grows faster than its number of operators."""

    def transform(mod: tvm.IRModule, context: tvm.transform.PassContext) -> tvm.IRModule:
        config = {"relax.FuseOps.max_depth": _MOST_FUSED, **context.config}
        with tvm.transform.PassContext(context.opt_level, config=config):
            return relax.transform.FuseOps()(mod)

    return tvm.transform.module_pass(transform, opt_level=0, name="FuseOps")
