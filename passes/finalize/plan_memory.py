"""Decide where each intermediate tensor lives."""

import tvm
import tvm_ffi
from tvm import relax, tirx

_PAGE = 4096


def PlanMemory(in_classes: bool = False) -> tvm.transform.Pass:
    """Allocate each tensor just before it is written, and free it just after its last use.

    The allocator then hands the next tensor the memory that is still in the cache, whatever the
    symbolic sizes turn out to be. TVM's StaticPlanBlockMemory shares storage only between sizes that it
    can prove equal and holds all of it to the end, and it lends one branch's storage to the other.

    TVM's pool reuses a block only for the same size. `in_classes` makes each a power of two, so that it
    stays small under changing shapes.
    """
    rounding = [relax.transform.function_pass(_round_sizes, opt_level=0, name="RoundSizes")] * in_classes
    steps = [relax.transform.LowerAllocTensor(), *rounding, relax.transform.KillAfterLastUse()]
    return tvm.transform.Sequential(steps, name="PlanMemory")


def _round_sizes(func: relax.Function, *_: object) -> relax.Function:
    def rounded(call: relax.Call) -> relax.Call:
        if getattr(getattr(call, "op", None), "name", None) != "relax.memory.alloc_storage":
            return call
        (size,) = call.args[0].values
        if isinstance(size, tirx.IntImm):
            return call
        bits = 64 - tirx.clz(tirx.max(size, _PAGE) - 1).astype("int64")
        sizes = relax.ShapeExpr([tirx.const(1, "int64") << bits])
        return tvm.ir.Call(call.op, [sizes, *call.args[1:]], call.attrs, call.ty_args, ret_ty=call.ty)

    return tvm_ffi.structural_map(func, (relax.Call, rounded))
