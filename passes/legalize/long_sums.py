"""Keeps long sums accurate. A running sum's error grows with its length, and fastest on like values.

This is done before scheduling, so it holds on every target, along any axis and under any tuner.
"""

import contextlib
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.s_tir.schedule import ScheduleError

from relaxkit.passes.core.modules import kernel_pass
from relaxkit.tir_kernels.dims import as_dim, find_all, is_static, product

# A running sum of this many like values in float32 is off by 4e-6 at most.
_LONGEST_RUN = 256
# A product's terms differ in sign, so their errors cancel; and arithmetic, not memory, bounds its speed.
_LONGEST_RUN_OF_PRODUCTS = 1 << 14
_BLOCK = 2048


@kernel_pass
def StabilizeLongSums(func: tirx.PrimFunc, has_float64: bool = True) -> tirx.PrimFunc:
    """In unscheduled kernels, accumulate long sums in float64. Without that, or of that, sum in blocks."""
    if func.attrs.get("tirx.is_scheduled") or not any(map(_is_long_sum, find_all(func.body, s_tir.SBlock))):
        return func
    sch = s_tir.Schedule(func, error_render_level="none")
    # What TVM's analyses cannot follow, such as a user's own loop nest, keeps its order of summation.
    with contextlib.suppress(ScheduleError, tvm.error.InternalError):
        for block in sch.get_child_blocks(sch.get_sblock("root")):
            if not _is_long_sum(sch.get(block)):
                continue
            if sch.get(block).body.value.ty.dtype == "float64" or not has_float64:
                _sum_in_blocks(sch, block)
            else:
                sch.cache_write(block, 0, "global")
                sch.unsafe_set_dtype(block, 0, "float64")
    func = sch.mod["main"]
    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.BufferStore, _without_rounding)))


def _is_long_sum(block: s_tir.SBlock) -> bool:
    store = block.body
    if block.init is None or not isinstance(store, tirx.BufferStore) or not _accumulates(store.value, store):
        return False
    extents = (axis.dom.extent for axis in block.iter_vars if axis.iter_type == tirx.IterVar.CommReduce)
    length = product(as_dim(extent.astype("int64")) for extent in extents)
    longest = _LONGEST_RUN_OF_PRODUCTS if isinstance(store.value.b, tirx.Mul) else _LONGEST_RUN
    return "float" in str(store.value.ty.dtype) and (not is_static(length) or length > longest)


def _accumulates(value: Any, store: tirx.BufferStore) -> bool:
    """Whether `value` is the stored element plus a term."""
    if not isinstance(value, tirx.Add):
        return False
    total = value.a.value if isinstance(value.a, tirx.Cast) else value.a
    return isinstance(total, tvm.ir.TensorLoad) and total.source.same_as(store.buffer)


def _without_rounding(store: tirx.BufferStore) -> tirx.BufferStore:
    """`unsafe_set_dtype` leaves each addition in the old type, and casts the zero that `rfactor` needs."""
    value = store.value
    if (
        isinstance(value, tirx.Cast)
        and value.ty.dtype == "float64"
        and isinstance(value.value, tirx.FloatImm)
    ):
        return tirx.BufferStore(store.buffer, tirx.const(value.value.value, "float64"), store.indices)
    if not (
        isinstance(value, tirx.Cast) and value.ty.dtype == "float64" and _accumulates(value.value, store)
    ):
        return store
    total = store.buffer[tuple(store.indices)] + value.value.b.astype("float64")
    return tirx.BufferStore(store.buffer, total, store.indices)


def _sum_in_blocks(sch: s_tir.Schedule, block: Any) -> None:
    kinds = [axis.iter_type == tirx.IterVar.CommReduce for axis in sch.get(block).iter_vars]
    reduced = [loop for loop, is_reduced in zip(sch.get_loops(block), kinds, strict=False) if is_reduced]
    if all(kinds):  # rfactor fails beside other blocks with no loop around it.
        sch.add_unit_loop(reduced[0])
    blocks, _ = sch.split(sch.fuse(*reduced), [None, _BLOCK])
    sch.rfactor(blocks, 0)
