"""Clock readings taken by the compiled program itself, around each kernel call.

A reading is one native call. The VM's own instrument hook would go through Python for every instruction,
and it hands dtypes to the VM's builtins as strings.
"""

import dataclasses
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx
from tvm.script import tirx as T

from relaxkit.base.errors import RelaxkitError
from relaxkit.debug.reading import costs, ir
from relaxkit.debug.reading.stages import Stages
from relaxkit.passes.core.modules import with_body
from relaxkit.passes.schedule.leftovers import LEFTOVER
from relaxkit.runtime.devices import device_of
from relaxkit.tir_kernels.dims import Dim

_MARK, _WAIT = "relaxkit_mark", "relaxkit.debug.wait_for_gpu"
_CAPACITY = 1 << 22
# A row of the log is (tag, value, seconds, nanoseconds). Row 0 begins with the number of rows written.
_DIMENSION, _START, _STOP = range(3)

tvm.register_global_func(_WAIT, lambda: tvm.cuda().sync(), override=True)


@dataclasses.dataclass(frozen=True, eq=False)
class CallSite:
    """`inputs` and `output` are types, and `variables` the symbolic dimensions that anything here uses."""

    kernel: str
    fusion: str
    node: str
    inputs: list[Any]
    output: Any
    operations: Dim
    bytes_moved: Dim
    variables: list[tvm.ir.Var]
    is_tuned: bool


@dataclasses.dataclass(frozen=True)
class Event:
    """One call. `sizes` are the values of the site's variables; times are in nanoseconds."""

    site: CallSite
    sizes: tuple[int, ...]
    start: int
    duration: int


def _mark_kernel(address: int) -> tirx.PrimFunc:
    clock = time.CLOCK_MONOTONIC

    @T.prim_func(s_tir=True)
    def mark(tag: T.int64, value: T.int64):  # type: ignore[no-untyped-def]
        T.func_attr({"tirx.is_host_func": True, "tirx.is_scheduled": True})
        log = T.decl_buffer((_CAPACITY, 4), "int64", data=T.reinterpret("handle", T.uint64(address)), align=8)
        log[0, 0] = log[0, 0] + T.int64(1)
        if log[0, 0] < T.int64(_CAPACITY):
            log[log[0, 0], 0] = tag
            log[log[0, 0], 1] = value
            T.evaluate(T.call_extern("int32", "clock_gettime", clock, T.address_of(log[log[0, 0], 2])))

    return mark.with_attr("global_symbol", _MARK)


def _packed(name: str, *numbers: Any) -> relax.VarBinding:
    nothing = relax.TupleType([])
    call = relax.Call(relax.ExternFunc(name), list(map(relax.prim_value, numbers)), ty_args=[nothing])
    return relax.VarBinding(relax.Var("_", nothing), relax.BlockBuilder().normalize(call))


class Timeline:
    """Programs that are compiled inside `context()` write to this log, so it must outlive them."""

    def __init__(self) -> None:
        self._log = np.zeros((_CAPACITY, 4), np.int64)
        self._sites: list[CallSite] = []
        self._stages = Stages()

    def context(self) -> tvm.transform.PassContext:
        return self._stages.context(self._add_marks)

    @property
    def position(self) -> int:
        return int(self._log[0, 0])

    def clear(self) -> None:
        self._log[0, 0] = 0

    def events(self, start: int, end: int) -> Iterator[Event]:
        """The calls between two positions."""
        if end >= _CAPACITY:
            raise RelaxkitError("one run makes too many kernel calls to profile: give it a smaller input")
        sizes: list[int] = []
        began = 0
        for tag, value, seconds, nanoseconds in self._log[start + 1 : end + 1].tolist():
            now = seconds * 10**9 + nanoseconds
            if tag == _DIMENSION:
                sizes.append(value)
            elif tag == _START:
                began = now
            else:
                yield Event(self._sites[value], tuple(sizes), began, now - began)
                sizes = []

    def _add_marks(self, mod: tvm.IRModule, next_pass: str) -> None:
        """By now every kernel is final, and impure calls may stand anywhere. `mod` is the pipeline's own."""
        if next_pass == "CallTIRRewrite":
            for name, func in ir.functions(mod).items():
                mod[name] = self._marked(func)
            mod[_MARK] = _mark_kernel(self._log.ctypes.data)

    def _marked(self, expr: Any) -> Any:
        if isinstance(expr, relax.Function):
            return with_body(expr, self._marked(expr.body))
        if isinstance(expr, relax.If):
            return relax.If(expr.cond, self._marked(expr.true_branch), self._marked(expr.false_branch))
        if not isinstance(expr, relax.SeqExpr):
            return expr
        marked = [new for block in expr.blocks for binding in block.bindings for new in self._timed(binding)]
        return relax.SeqExpr([relax.BindingBlock(marked)], expr.body)

    def _timed(self, binding: relax.Binding) -> list[relax.Binding]:
        value = binding.value
        if isinstance(value, relax.If | relax.Function) and isinstance(binding, relax.VarBinding):
            return [relax.VarBinding(binding.var, self._marked(value))]
        if not (ir.callee_name(value) and ir.tensors(value.ty)):
            return [binding]
        self._sites.append(site := self._describe(binding))
        number = len(self._sites) - 1
        wait = [_packed(_WAIT)] * device_of(tvm.target.Target.current()).is_asynchronous
        sizes = [_packed(_MARK, _DIMENSION, var) for var in site.variables]
        return [*sizes, _packed(_MARK, _START, number), binding, *wait, _packed(_MARK, _STOP, number)]

    def _describe(self, binding: relax.Binding) -> CallSite:
        value, stages = binding.value, self._stages
        origin = stages.origin(value)
        inputs = [arg.ty for arg in ir.reads(value if origin is None else origin) if ir.tensors(arg.ty)]
        counts = stages.operations(value), costs.bytes_moved(value, stages.final)
        shapes = [ir.shape_of(tensor) or () for ty in (*inputs, value.ty) for tensor in ir.tensors(ty)]
        sizes = [n for n in (*counts, *(n for shape in shapes for n in shape)) if not isinstance(n, int)]
        variables = list(dict.fromkeys(var for n in sizes for var in tirx.analysis.undefined_vars(n)))
        fusion = ir.operator(origin) or ("" if origin is None else origin.op.name_hint)
        kernel = ir.kernel_of(value)
        is_tuned = kernel is not None and LEFTOVER not in stages.final[kernel].attrs
        names = ir.callee_name(value), fusion, binding.var.name
        return CallSite(*names, inputs, value.ty, *counts, variables, is_tuned)
