"""Keep TVM's fusion away from the kernels of a hand-written module that it would harm."""

import tvm
from tvm import tirx

from relaxkit.base.op_patterns import OPAQUE


def IsolateUserKernels() -> tvm.transform.Pass:
    """Mark as opaque each kernel that is already scheduled, or has int32 dimensions.

    Fusing would undo a schedule. And FuseTIR fails where `T.Buffer((512, 512))`, whose dimensions are int32,
    meets the same tensor in a kernel that TVM generated.
    """
    return tirx.transform.prim_func_pass(_isolate, opt_level=0, name="IsolateUserKernels")


def _isolate(kernel: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
    dims = [dim for param in kernel.params if tirx.is_buffer_var(param) for dim in param.shape]
    if kernel.attrs.get("tirx.is_scheduled") or any(str(dim.ty) != "int64" for dim in dims):
        return kernel.with_attr("op_pattern", OPAQUE)
    return kernel
