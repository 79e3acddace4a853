"""Any kernel can hold a float32 tensor of its own as float16: it converts as it loads and stores."""

from collections.abc import Collection
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from relaxkit.tir_kernels.dims import find_all
from relaxkit.tir_kernels.script import Buffer, Expr


def with_float16(kernel: tirx.PrimFunc, places: Collection[int]) -> tirx.PrimFunc | None:
    """The kernel with these parameters in float16; None if it takes the address of one."""
    halves = {kernel.params[place]: _in_float16(kernel.params[place]) for place in places}

    def declare(alias: tirx.DeclBuffer, mutator: Any) -> tirx.Stmt:
        owner = alias.data.args[0] if isinstance(alias.data, tvm.ir.Call) else None
        if owner is None or owner not in halves or alias.buffer.ty.dtype != owner.ty.dtype:
            return alias
        halves[alias.buffer] = _in_float16(alias.buffer)
        return tirx.DeclBuffer(halves[alias.buffer], data=halves[owner].data)

    def load(read: tvm.ir.TensorLoad, mutator: Any) -> Expr:
        if read.source not in halves:
            return mutator.default_mutate(read)
        return tirx.BufferLoad(halves[read.source], mutator.mutate(read.indices)).astype(str(read.ty.dtype))

    def store(write: tirx.BufferStore, mutator: Any) -> tirx.Stmt:
        if write.buffer not in halves:
            return mutator.default_mutate(write)
        value = mutator.mutate(write.value).astype(str(write.value.ty.dtype).replace("float32", "float16"))
        return tirx.BufferStore(halves[write.buffer], value, mutator.mutate(write.indices))

    visitors = [(tirx.DeclBuffer, declare), (tvm.ir.TensorLoad, load), (tirx.BufferStore, store)]
    body = tvm_ffi.structural_mutate(kernel.body, visitors)
    addresses = [
        c for c in find_all(kernel.body, tvm.ir.Call) if getattr(c.op, "name", "") == "tirx.address_of"
    ]
    if not halves.keys().isdisjoint(find_all([body, *addresses], tvm.ir.Var)):
        return None
    return tirx.PrimFunc([halves.get(p, p) for p in kernel.params], body, kernel.ret_type, kernel.attrs)


def _in_float16(buffer: Buffer) -> Buffer:
    ty = buffer.ty
    return tirx.decl_buffer(
        ty.shape,
        "float16",
        buffer.name,
        strides=ty.strides,
        data_alignment=ty.data_alignment,
        layout=ty.layout,
    )
