"""TVM compiles with `--use_fast_math`, under which `tanhf` has three digits and `sinf` of 1e5 has two."""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from relaxkit.passes.core.modules import kernel_pass
from relaxkit.tir_kernels.cuda.ptx import device_function
from relaxkit.tir_kernels.script import Expr

# That option replaces these names of C's, but not the functions of libdevice that they stand for.
_REPLACED = ("sin", "cos", "tan", "tanh", "exp", "exp10", "log", "log2", "log10", "pow")


@kernel_pass
def KeepMathAccurate(func: tirx.PrimFunc) -> tirx.PrimFunc:
    if func.attrs.get("tirx.is_host_func"):
        return func
    return func.with_body(tvm_ffi.structural_map(func.body, (tvm.ir.Call, _accurate)))


def _accurate(call: Any) -> Expr:
    name = getattr(call.op, "name", "").rpartition(".")[2]
    if name not in (*_REPLACED, "sigmoid") or str(call.ty.dtype) != "float32":
        return call
    return (
        1.0 / (1.0 + _from_libdevice("exp", -call.args[0]))
        if name == "sigmoid"
        else _from_libdevice(name, *call.args)
    )


def _from_libdevice(name: str, *arguments: Expr) -> Expr:
    names = ", ".join("xy"[: len(arguments)])
    parameters = names.replace("x", "float x").replace("y", "float y")
    declaration = f'extern "C" __device__ float __nv_{name}f({parameters});\n'
    return device_function(
        name, parameters, f"return __nv_{name}f({names});", *arguments, result="float", needs=declaration
    )
