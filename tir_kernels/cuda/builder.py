"""A few words over TVMScript's builder, in which the CUDA kernels are written."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from relaxkit.tir_kernels.dims import Dim, as_dim, as_expr, product
from relaxkit.tir_kernels.script import KERNEL_ATTRS, Buffer, Expr, with_variables
from relaxkit.tir_kernels.view import View


class Kernel(contextlib.ExitStack):
    """`with Kernel() as kernel:` builds `kernel.module`. Declare the inputs before the outputs."""

    _input_count = 0

    def __enter__(self) -> Self:
        self._builder = self.enter_context(IRBuilder())
        self.enter_context(T.prim_func(s_tir=True))
        return self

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
        main = self._builder.get().with_attr(KERNEL_ATTRS)
        return tvm.IRModule({"main": with_variables(main, self._input_count)})


def alias(name: str, pointer: Expr, size: Dim, dtype: str) -> Buffer:
    """A flat buffer over existing memory."""
    buffer = named(name, T.buffer([as_expr(size)], dtype, align=tvm.DataType(dtype).itemsize))
    T.add_to_parent(tirx.DeclBuffer(buffer, data=pointer))  # T.decl_buffer would bar further arguments.
    return buffer


def named(name: str, value: Any) -> Any:
    return IRBuilder.name(name, value)


def serial(extent: Dim) -> Any:
    """A loop. Like the others it counts in int64: a cast inside an index would stop vectorization."""
    return T.serial(as_expr(extent))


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


def store(buffer: Buffer, index: Dim, value: Expr) -> None:
    T.buffer_store(buffer, as_expr(value), [as_expr(index)])
