"""A finite value that the precision "float16" would make infinite raises an error, as the call ends."""

from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.script import tirx as T

from relaxkit.passes.checks.kernels import elements_hold
from relaxkit.passes.core.modules import module_pass, prim_funcs, relax_functions, with_body
from relaxkit.runtime.cuda import FAULT
from relaxkit.runtime.device import HAS_RUNTIME
from relaxkit.tir_kernels.cuda import ptx
from relaxkit.tir_kernels.cuda.threads import launch
from relaxkit.tir_kernels.dims import as_expr, find_all
from relaxkit.tir_kernels.script import Buffer, Expr, as_module, tensor

_MESSAGE = "an activation is beyond ±65,504, the range of float16: use precision='tf32' or 'float32'"
_CODE, _WORD = 1, relax.TensorType([1], "int64")
# From here on a value rounds to infinity.
_LIMIT = "65520.f"


@module_pass
def CheckFloat16(mod: tvm.IRModule) -> tvm.IRModule:
    """Kernels that round get a word to set. relaxkit's runtime reads it; without that, each function does."""
    kernels = {var.name_hint: f for var, f in prim_funcs(mod).items()}
    rounding = {name: f for name, f in kernels.items() if any(map(_rounds, find_all(f.body, tvm.ir.Call)))}
    if not rounding:
        return mod
    mod = mod.clone()
    for name, kernel in rounding.items():
        del mod[name]  # Its variable has the old signature as its type.
        checked = _checked(kernel)
        mod[relax.BlockBuilder().add_func(checked, name)] = checked
    passing = _Passing(mod, set(rounding))
    for var, func in relax_functions(mod).items():
        passing.builder_.update_func(var, passing.rewritten(func))
    return passing.builder_.get()


def _rounds(call: Any) -> bool:
    return any(
        str(getattr(name, "value", "")).startswith(f"relaxkit_{ptx.ROUNDED}") for name in call.args[:1]
    )


def _checked(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    word: Buffer = tensor((1,), "int64", "overflow")

    def check(call: Any) -> Expr:
        if not _rounds(call):
            return call
        count = str(call.ty.dtype).partition("x")[2]
        sizes = [f"fabsf(x.{lane})" for lane in "xyzw"[: int(count)]] if count else ["fabsf(x)"]
        overflows = " || ".join(f"({size} >= {_LIMIT} && !isinf({size}))" for size in sizes)
        body, parameters = f"if ({overflows}) *word = {_CODE};\n  return x;", f"float{count} x, int64_t* word"
        arguments = call.args[1], T.address_of(word[0])
        return ptx.device_function(f"checked{count}", parameters, body, *arguments, result=f"float{count}")

    body = tvm_ffi.structural_map(kernel.body, (tvm.ir.Call, check))
    return tirx.PrimFunc([*kernel.params, word], body, kernel.ret_type, kernel.attrs)


def _clearing() -> tirx.PrimFunc:
    @T.prim_func(s_tir=True, check_well_formed=False)
    def main(word: tensor((1,), "int64")) -> None:
        with launch(1, 1):
            word[0] = 0

    return as_module(main)["main"].without_attr("global_symbol")


@relax.expr_functor.mutator
class _Passing(relax.PyExprMutator):
    def __init__(self, mod: tvm.IRModule, kernels: set[str]) -> None:
        super().__init__(mod)
        self._mod, self._kernels = mod, kernels

    def visit_call_(self, call: relax.Call) -> relax.Call:
        if not (isinstance(call.op, tvm.ir.GlobalVar) and call.op.name_hint in self._kernels):
            return super().visit_call_(call)
        self._is_used = True
        return relax.Call(self._mod.get_global_var(call.op.name_hint), [*call.args, self._word])

    def rewritten(self, func: relax.Function) -> relax.Function:
        self._word, self._is_used = relax.Var("overflow", _WORD), False
        func, add = self.visit_expr(func), self.builder_.add_func
        if not self._is_used:
            return func

        def bound(callee: Any, *arguments: Any, to: relax.Var | None = None) -> relax.VarBinding:
            is_extern, ty = isinstance(callee, str), to.ty if to is not None else relax.AnyType()
            call = (
                relax.Call(relax.ExternFunc(callee), arguments, ty_args=[ty])
                if is_extern
                else callee(*arguments)
            )
            return relax.VarBinding(relax.Var("checked", ty) if to is None else to, call)

        if HAS_RUNTIME in self._mod.attrs:
            texts = map(tvm.ir.StringImm, ("OverflowError", _MESSAGE))
            first, last = [bound(FAULT, as_expr(_CODE), *texts, to=self._word)], []
        else:
            allocation = relax.op.builtin.alloc_tensor(_WORD.shape, "int64", 0)
            first = [relax.VarBinding(self._word, allocation), bound(add(_clearing(), "clear"), self._word)]
            cpu = as_expr(int(tvm.cpu().dlpack_device_type())), as_expr(0)
            copy = bound("vm.builtin.to_device", self._word, *cpu, to=relax.Var("on_host", _WORD))
            check = add(elements_hold(_WORD, 1, _MESSAGE, copy=False, threads=False), "check")
            last = [copy, bound(check, copy.var, as_expr(0), as_expr(_CODE))]
        blocks = [relax.BindingBlock(first), *func.body.blocks, relax.BindingBlock(last)]
        body = relax.SeqExpr(blocks, func.body.body)
        return self.builder_.normalize(with_body(func, body))
