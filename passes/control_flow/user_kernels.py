"""Keep TVM's fusion away from the kernels of a hand-written module that it would harm."""

from tvm import tirx

from relaxkit._tvm.op_patterns import OPAQUE
from relaxkit.passes.core.modules import kernel_pass


@kernel_pass
def IsolateUserKernels(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """Mark as opaque each kernel that is already scheduled: fusing would undo the schedule."""
    return kernel.with_attr("op_pattern", OPAQUE) if kernel.attrs.get("tirx.is_scheduled") else kernel
