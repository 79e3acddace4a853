"""Decide where each intermediate tensor lives."""

import tvm
from tvm import relax


def PlanMemory() -> tvm.transform.Pass:
    """Allocate each tensor just before it is written, and free it just after its last use.

    The allocator then hands the next tensor the memory that is still in the cache, whatever the
    symbolic sizes turn out to be. TVM's StaticPlanBlockMemory shares storage only between sizes that it
    can prove equal and holds all of it to the end, and it lends one branch's storage to the other.
    """
    steps = [relax.transform.LowerAllocTensor(), relax.transform.KillAfterLastUse()]
    return tvm.transform.Sequential(steps, name="PlanMemory")
