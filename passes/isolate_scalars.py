"""Keep from TVM's fusion the kernels that it cannot fuse."""

import tvm
from tvm import tirx

_OPAQUE = 8


def IsolateScalarKernels() -> tvm.transform.Pass:
    """Mark as opaque each kernel with a scalar parameter that no buffer's shape mentions.

    FuseTIR declares such a parameter twice, and then fails in RenewDefs. Slices that start at a symbolic
    offset and `shape_to_tensor` make these kernels. Run this between legalization and FuseOps.
    """
    return tirx.transform.prim_func_pass(_isolate, opt_level=0, name="IsolateScalarKernels")


def _isolate(kernel: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
    buffers = [param for param in kernel.params if tirx.is_buffer_var(param)]
    dims = [dim for buffer in buffers for dim in buffer.shape]
    in_shapes = {var for dim in dims for var in tirx.analysis.undefined_vars(dim)}
    loose = any(not tirx.is_buffer_var(param) and param not in in_shapes for param in kernel.params)
    return kernel.with_attr("op_pattern", _OPAQUE) if loose else kernel
