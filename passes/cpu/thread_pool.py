"""Lets a module that a plain VM runs bring relaxkit's thread pool along.

TVM's own takes half the cores and pins its caller, and only global settings could change that.
"""

import sys

import numpy as np
import tvm
from tvm import relax, tirx
from tvm.script import tirx as T
from tvm.target import Target

from relaxkit.base.machine import cpu
from relaxkit.base.machine.target import target_architecture
from relaxkit.passes.core.modules import module_pass, prim_funcs, relax_functions, with_body
from relaxkit.runtime.cpu import libraries
from relaxkit.runtime.device import HAS_RUNTIME
from relaxkit.tir_kernels.dims import find_all

_ATTACH = "relaxkit_attach_pool"
# Once: find the pool in the process, or else load it from memory, and point this library's launches at it.
# If that fails they stay TVM's. The descriptor stays open, since TVM's backtraces read libraries by path.
_LOADER = r"""
@__TVMBackendParallelLaunch = external global ptr
@tried = internal global i1 false
@name = private constant [16 x i8] c"relaxkit_launch\00"
@format = private constant [17 x i8] c"/proc/self/fd/%d\00"
declare ptr @dlsym(ptr, ptr)
declare ptr @dlopen(ptr, i32)
declare i32 @memfd_create(ptr, i32)
declare i64 @write(i32, ptr, i64)
declare i32 @snprintf(ptr, i64, ptr, ...)
define void @relaxkit_load_pool(ptr %code, i64 %size) {
  %path = alloca [32 x i8]
  %again = load i1, ptr @tried
  br i1 %again, label %done, label %look
look:
  store i1 true, ptr @tried
  %loaded = call ptr @dlsym(ptr null, ptr @name)
  %missing = icmp eq ptr %loaded, null
  br i1 %missing, label %copy, label %attach
copy:
  %file = call i32 @memfd_create(ptr @name, i32 1)
  %written = call i64 @write(i32 %file, ptr %code, i64 %size)
  %whole = icmp eq i64 %written, %size
  br i1 %whole, label %open, label %done
open:
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %path, i64 32, ptr @format, i32 %file)
  %library = call ptr @dlopen(ptr %path, i32 258)
  %new = call ptr @dlsym(ptr %library, ptr @name)
  %failed = icmp eq ptr %new, null
  br i1 %failed, label %done, label %attach
attach:
  %launch = phi ptr [%loaded, %look], [%new, %open]
  store ptr %launch, ptr @__TVMBackendParallelLaunch
  br label %done
done:
  ret void
}"""


@module_pass
def CarryThreadPool(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """Needs Linux, and a target of this machine's architecture."""
    is_native = "linux" in target.attrs.get("mtriple", sys.platform) and sys.platform == "linux"
    if HAS_RUNTIME in mod.attrs or not is_native or target_architecture(target) != cpu.architecture():
        return mod
    kernels = [func.body for func in prim_funcs(mod).values()]
    if any(loop.kind == tirx.ForKind.PARALLEL for loop in find_all(kernels, tirx.For)):
        return _attaching(mod.clone(), np.fromfile(libraries.path_of("pool"), np.uint8))
    return mod


def _attaching(mod: tvm.IRModule, library: np.ndarray) -> tvm.IRModule:
    size, loader = library.size, " ".join(_LOADER.split())

    @T.prim_func(s_tir=True)
    def attach(code: T.Buffer((size,), "uint8")) -> None:
        T.func_attr({"global_symbol": _ATTACH, "tirx.is_scheduled": True})
        with T.attr(0, "pragma_import_llvm", loader):
            T.call_extern("void", "relaxkit_load_pool", code.data, T.int64(size))

    for name, func in relax_functions(mod).items():
        call = relax.Call(relax.ExternFunc(_ATTACH), [relax.const(library)], ty_args=[relax.TupleType([])])
        first = relax.VarBinding(
            relax.Var("attached", relax.TupleType([])), relax.BlockBuilder().normalize(call)
        )
        body = relax.SeqExpr([relax.BindingBlock([first]), *func.body.blocks], func.body.body)
        mod[name] = with_body(func, body)
    mod[_ATTACH] = attach
    return mod
