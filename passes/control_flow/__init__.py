"""Bring branches and loops into the form that later passes need."""

import tvm
from tvm import relax


def NormalizeControlFlow() -> tvm.transform.Pass:
    """Put pure code into DataflowBlocks, where it can be fused."""
    return tvm.transform.Sequential([relax.transform.ConvertToDataflow(1)], name="NormalizeControlFlow")
