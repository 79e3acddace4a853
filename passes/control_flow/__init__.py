"""Bring branches and loops into the form that later passes need."""

import tvm
from tvm import relax

from relaxkit.passes.control_flow.assertions import LowerAssertions
from relaxkit.passes.control_flow.branches import OutlineBranches
from relaxkit.passes.control_flow.depth import LimitCallDepth
from relaxkit.passes.control_flow.recursion import FlattenTailCalls
from relaxkit.passes.control_flow.user_kernels import IsolateUserKernels


def NormalizeControlFlow() -> tvm.transform.Pass:
    """Make branches and recursion safe, and put pure code into DataflowBlocks, where it can be fused."""
    steps = [
        relax.transform.LambdaLift(),
        FlattenTailCalls(),
        OutlineBranches(),
        LimitCallDepth(),
        relax.transform.ConvertToDataflow(1),
        # FuseOps fails on an unused binding inside a branch.
        relax.transform.DeadCodeElimination(),
        LowerAssertions(),
        IsolateUserKernels(),
    ]
    return tvm.transform.Sequential(steps, name="NormalizeControlFlow")
