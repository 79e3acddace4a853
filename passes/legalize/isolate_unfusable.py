"""Keep from TVM's fusion the kernels that it cannot fuse."""

import tvm
import tvm_ffi
from tvm import relax, tirx

from relaxkit._tvm.op_patterns import OPAQUE
from relaxkit.passes.core.modules import module_pass, relax_functions
from relaxkit.passes.legalize.share_leftovers import is_plain_call
from relaxkit.tir_kernels.dims import find_all

_MOST_FUSED = 48


@module_pass
def IsolateUnfusable(mod: tvm.IRModule) -> tvm.IRModule:
    """Mark three kinds of kernel as opaque. Run this between legalization and FuseOps.

    FuseTIR fails on a scalar parameter that no buffer's shape mentions, as in a slice that starts at a
    symbolic offset, and on the buffers of `te.extern`, whose offsets are such scalars.
    It fails where two kernels spell a shape differently: `n` against `2 * m`, or int32 against int64.
    And it keeps a bfloat16 intermediate in float32, which drops the model's rounding.
    """
    mod = tirx.transform.prim_func_pass(_isolate, opt_level=0, name="IsolateByParameters")(mod).clone()
    callers = list(relax_functions(mod).values())
    for call in filter(is_plain_call, find_all(callers, relax.Call)):
        kernel = mod[call.args[0]]
        if kernel.attrs.get("op_pattern") != OPAQUE and not _spells_shapes_as(call, kernel):
            mod[call.args[0]] = kernel.with_attr("op_pattern", OPAQUE)
    return mod


def _spells_shapes_as(call: relax.Call, kernel: tirx.PrimFunc) -> bool:
    (result,) = call.ty_args
    types = [arg.ty for arg in call.args[1].fields] + list(getattr(result, "fields", [result]))
    given = [getattr(ty.shape, "values", None) for ty in types if isinstance(ty, relax.TensorType)]
    own = [param.shape for param in kernel.params if tirx.is_buffer_var(param)]
    return tvm_ffi.structural_equal(given, own, map_free_vars=True)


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
