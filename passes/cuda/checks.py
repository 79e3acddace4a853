"""In a program that relaxkit runs, the GPU checks its integers itself. The error comes as the call ends."""

import hashlib
from typing import Any

import tvm
from tvm import relax, tirx

from relaxkit.passes.checks.insert import Inserter
from relaxkit.passes.control_flow.call_graph import is_straight
from relaxkit.passes.core.graph import Expr, shape_of
from relaxkit.runtime.cuda import FAULT
from relaxkit.runtime.device import HAS_RUNTIME
from relaxkit.tir_kernels.cuda.guard import guard
from relaxkit.tir_kernels.dims import as_expr, product


class GuardingOnGpu(Inserter):
    def __init__(self, mod: tvm.IRModule) -> None:
        super().__init__(mod)
        # A loop that went on with a replaced value might never end.
        self._defers = HAS_RUNTIME in mod.attrs and is_straight(mod)

    def check_elements(self, tensor: Expr, bounds: list[Any], need: str, message: str) -> Expr:
        if not self._defers or (shape := shape_of(tensor)) is None:
            return super().check_elements(tensor, bounds, need, message)
        # Where a range is empty, no index is harmless.
        has_room = [tirx.any(high > 0, as_expr(product(shape)) == 0) for high in bounds[1::2]]
        tensor = self._after_conditions(tensor, self._place([(holds, need) for holds in has_room]))
        code = as_expr(1 + int.from_bytes(hashlib.sha256(message.encode()).digest()[:7], "big"))
        texts = map(tvm.ir.StringImm, ("IndexError" if bounds else "ValueError", message.replace("\0", "")))
        fault = self.emit(relax.call_pure_packed(FAULT, code, *texts, ty_args=relax.TensorType([1], "int64")))
        # One kernel serves every check of this rank and type.
        given = {tirx.Var("given", "int64"): value for value in (code, *bounds)}
        own_code, *own_bounds = given
        shape = tuple(tirx.Var("size", "int64") for _ in range(tensor.ty.ndim))
        ranges = list(zip(own_bounds[::2], own_bounds[1::2], strict=True))
        kernel = guard(shape, str(tensor.ty.dtype.dtype), ranges, own_code)["main"].without_attr(
            "global_symbol"
        )
        arguments = [tensor, fault, *(given[parameter] for parameter in kernel.params[2:-1])]
        return self.emit(relax.call_tir(self.builder_.add_func(kernel, "check"), arguments, tensor.ty))
