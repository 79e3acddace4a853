"""A few words over TVMScript's builder, for kernels whose arguments vary with what was fused.

A kernel is an IRModule: `main`, and the private functions that it calls.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any, Self

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from relaxkit.tir_kernels.dims import Dim, as_dim, as_expr, product
from relaxkit.tir_kernels.view import View

Buffer = Any
Expr = Any

SUBROUTINE = "relaxkit.subroutine"
# op_pattern 8 is "opaque": TVM's own fusion leaves the kernel alone.
KERNEL_ATTRS = {"tirx.noalias": True, "tirx.is_scheduled": True, "op_pattern": 8}

_FENCE = """
define void @relaxkit_fence(ptr %buffer) {
  call void asm sideeffect "", "r,~{memory}"(ptr %buffer)
  ret void
}"""

_current: contextvars.ContextVar["_Function"] = contextvars.ContextVar("function")


class _Function(contextlib.ExitStack):
    """Inside the `with`, statements go into this function; afterwards it is `func`."""

    func: tirx.PrimFunc

    def __enter__(self) -> Self:
        self._builder = self.enter_context(IRBuilder())
        self.enter_context(T.prim_func(s_tir=True))
        self.callback(_current.reset, _current.set(self))
        self.callees: dict[tvm.ir.GlobalVar, tirx.PrimFunc] = {}
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if error[0] is None:
            self.func = self._builder.get().without_attr("global_symbol").with_attr(KERNEL_ATTRS)


_global_vars: dict[str, tvm.ir.GlobalVar] = {}


class Subroutine(_Function):
    """A function that kernels share and call with pointers. Equal names must mean equal code."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = _global_vars.setdefault(name, tvm.ir.GlobalVar(name))

    def __enter__(self) -> Self:
        super().__enter__()
        T.func_ret(tvm.ir.PrimType("int32"))  # TVM's status code, which `out_of_line` needs.
        return self

    def out_of_line(self) -> Any:
        """A scope that LLVM will not inline: a hot loop then has all the registers to itself."""
        return T.attr(0, "compute_scope", f"{self.name.name_hint}_body")

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if error[0] is None:  # TVM's own pipeline exports it; this keeps its arguments plain even then.
            self.func = self.func.with_attr(
                {SUBROUTINE: True, "calling_conv": tvm.ir.CallingConv.C_PACKED_FUNC}
            )


class Kernel(_Function):
    """`with Kernel() as kernel:` builds `kernel.module`. Declare the inputs before the outputs."""

    _input_count = 0

    def input(self, name: str, shape: Sequence[Dim], dtype: str = "float32") -> Buffer:
        """Declare the next input, and return it as a flat buffer."""
        self._input_count += 1
        return self.output(name, shape, dtype)

    def operands(self, views: Sequence[View]) -> list[Buffer]:
        return [self.input(f"operand{i}", view.base, view.dtype) for i, view in enumerate(views)]

    def output(self, name: str, shape: Sequence[Dim], dtype: str = "float32") -> Buffer:
        tensor = T.arg(name, T.buffer([as_expr(dim) for dim in shape], dtype))
        return alias(name, tensor.data, product(shape), dtype)

    @property
    def module(self) -> tvm.IRModule:
        return tvm.IRModule(
            {tvm.ir.GlobalVar("main"): with_variables(self.func, self._input_count), **self.callees}
        )


def with_variables(func: tirx.PrimFunc, inputs: int) -> tirx.PrimFunc:
    """`func` as a kernel's `main`: after its inputs come the variables that are no tensor's dimension."""
    params = list(func.params)
    dims = [dim for tensor in params for dim in tensor.ty.shape]
    known = params + [dim for dim in dims if isinstance(dim, tirx.Var)]
    # TVM's analysis takes the axes and buffers of blocks for undefined.
    tvm_ffi.structural_walk(func.body, (tirx.IterVar, lambda axis: known.append(axis.var)))
    free = tirx.analysis.undefined_vars(tirx.stmt_seq(*map(tirx.Evaluate, dims), func.body), known)
    params[inputs:inputs] = filter(tvm.ir.is_prim_expr, free)
    body = func.body
    if not isinstance(body, s_tir.SBlockRealize):  # TVM's Relax passes expect a root block.
        body = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
    return tirx.PrimFunc(params, body, func.ret_type, func.attrs).with_attr("global_symbol", "main")


def alias(name: str, pointer: Expr, size: Dim, dtype: str) -> Buffer:
    """A flat buffer over existing memory."""
    buffer = named(name, T.buffer([as_expr(size)], dtype, align=tvm.DataType(dtype).itemsize))
    T.add_to_parent(tirx.DeclBuffer(buffer, data=pointer))  # T.decl_buffer would bar further arguments.
    return buffer


def pointer_argument(name: str, dtype: str = "float32") -> Buffer:
    """Declare a subroutine's next argument, a pointer, and return a flat buffer of unknown size over it."""
    pointer = T.arg(name, T.handle(dtype))
    return alias(name, pointer, 1 << 40, dtype)


def call(callee: Subroutine, *args: Any) -> None:
    _current.get().callees.update({**callee.callees, callee.name: callee.func})
    args = tuple(map(as_expr, args))
    # TVM tells LLVM that buffers of different names never overlap. That is false for a caller's buffer
    # and its callee's, and miscompiles once the callee is inlined: no access may cross the call.
    pointers = [arg for arg in args if isinstance(arg.ty, tvm.ir.PointerType)]
    with T.attr(0, "pragma_import_llvm", _FENCE):
        for pointer in pointers:
            T.evaluate(T.call_extern("void", "relaxkit_fence", pointer))
        T.evaluate(tvm.ir.Call(callee.name, args, ret_ty="int32"))
        T.evaluate(T.call_extern("void", "relaxkit_fence", pointers[0]))


def named(name: str, value: Any) -> Any:
    return IRBuilder.name(name, value)


def serial(extent: Dim) -> Any:
    """A loop. Like the others it counts in int64: a cast inside an index would stop vectorization."""
    return T.serial(as_expr(extent))


def unrolled(extent: int) -> Any:
    return T.unroll(as_expr(extent))


def vectorized(extent: int) -> Any:
    return T.vectorized(as_expr(extent))


@contextlib.contextmanager
def when(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


def either(condition: Expr) -> Iterator[bool]:
    """`for holds in either(condition):` writes both branches, or only one if the condition is known."""
    condition = as_dim(condition)
    if isinstance(condition, int):
        yield bool(condition)
        return
    with T.If(condition):
        with T.Then():
            yield True
        with T.Else():
            yield False


def span(start: Dim, lanes: int) -> Expr:
    return as_expr(start) if lanes == 1 else tirx.Ramp(as_expr(start), as_expr(1), lanes)


def store(buffer: Buffer, index: Dim, value: Expr) -> None:
    T.buffer_store(buffer, as_expr(value), [as_expr(index)])


def scratch(name: str, size: Dim, dtype: str = "float32") -> Buffer:
    """Temporary memory: on the stack under 1 KiB, else from TVM's pool for this thread."""
    memory = T.alloc_buffer([as_expr(size)], dtype)
    # Behind an alias, TVM cannot shrink it to the accesses that it sees; subroutines make others.
    buffer = alias(name, memory.data, size, dtype)
    # TVM overlays a buffer that is first used in a loop on one that is last used there, if it sees no
    # access that forbids it; and it sees none through an alias. So the first use is here.
    store(buffer, 0, tirx.const(0, dtype))
    return buffer


class Variable:
    """A scalar or vector that can be assigned; LLVM keeps it in a register."""

    def __init__(self, name: str, value: Expr) -> None:
        value = as_expr(value)
        dtype = tvm_ffi.dtype(str(value.ty.dtype))
        # Not a buffer of vectors: TVM would share its storage with a buffer of scalars, and then reject it.
        self._cell = named(name, T.alloc_buffer([dtype.lanes], str(dtype.with_lanes(1))))
        self._index = span(0, dtype.lanes)
        self.set(value)

    def set(self, value: Expr) -> None:
        store(self._cell, self._index, value)

    def get(self) -> Expr:
        return self._cell[self._index]

    def lane(self, index: Expr) -> Expr:
        return self._cell[index]

    def set_lane(self, index: Expr, value: Expr) -> None:
        store(self._cell, index, value)


def define(name: str, value: Dim) -> Dim:
    """Compute a value once. TVM would inline a plain binding, and simplify each copy at length."""
    value = as_dim(value)
    return value if isinstance(value, int | tirx.Var) else Variable(name, value).get()


def address(buffer: Buffer, index: Dim = 0) -> Expr:
    return tirx.handle_add_byte_offset(
        buffer.data, as_expr(index * tvm.DataType(buffer.ty.dtype.dtype).itemsize)
    )


def without_scope_pragmas(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM's scatters carry a pragma of no effect, about which its own code generator then warns."""

    def drop(attr: tirx.AttrStmt) -> tirx.Stmt:
        return attr.body if attr.attr_key == "pragma_scope" else attr

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.AttrStmt, drop)))
