"""Decide where each intermediate tensor lives."""

import tvm
from tvm import relax


def PlanMemory() -> tvm.transform.Pass:
    """Share storage between tensors whose lives do not overlap."""
    steps = [
        relax.transform.StaticPlanBlockMemory(),
        relax.transform.LowerAllocTensor(),
        relax.transform.KillAfterLastUse(),
    ]
    return tvm.transform.Sequential(steps, name="PlanMemory")
