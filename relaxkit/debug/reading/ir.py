"""Small readers of Relax IR."""

from collections.abc import Iterator, Mapping
from typing import Any

import tvm
from tvm import relax

from relaxkit.debug.reading import formulas
from relaxkit.passes.core.modules import relax_functions
from relaxkit.passes.core.rule import FUSION
from relaxkit.tir_kernels.dims import Dim, Shape, as_dim, product

Expr = Any

_KERNEL_CALLS = ("call_tir", "call_tir_inplace", "call_tir_with_grad")
_EXTERNAL_CALLS = ("call_dps_packed", "call_pure_packed", "call_inplace_packed")


def functions(mod: tvm.IRModule) -> dict[str, relax.Function]:
    """The Relax functions by name, `main` first."""
    found = {var.name_hint: func for var, func in relax_functions(mod).items()}
    return dict(sorted(found.items(), key=lambda item: (item[0] != "main", item[0])))


def is_fusion(func: relax.Function) -> bool:
    return FUSION in func.attrs


def blocks(expr: Expr) -> Iterator[relax.BindingBlock]:
    """The blocks of a function, with those of its branches and inner functions."""
    if isinstance(expr, relax.Function):
        yield from blocks(expr.body)
    elif isinstance(expr, relax.If):
        yield from blocks(expr.true_branch)
        yield from blocks(expr.false_branch)
    elif isinstance(expr, relax.SeqExpr):
        for block in expr.blocks:
            yield block
            for binding in block.bindings:
                yield from blocks(binding.value)


def bindings(mod: tvm.IRModule) -> Iterator[relax.Binding]:
    for func in functions(mod).values():
        for block in blocks(func):
            yield from block.bindings


def operator(value: Expr) -> str:
    """The name of a call's operator, without "relax." and "nn."; empty for anything else."""
    if isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op) and not tvm.ir.is_prim_expr(value):
        return str(value.op.name).removeprefix("relax.").removeprefix("nn.")
    return ""


def kernel_of(value: Expr) -> tvm.ir.GlobalVar | None:
    """The PrimFunc that a `call_tir` calls."""
    return value.args[0] if operator(value) in _KERNEL_CALLS else None


def callee_name(value: Expr) -> str:
    """The name of the kernel or external function that a binding calls, if it calls one."""
    if kernel := kernel_of(value):
        return str(kernel.name_hint)
    callee = value.args[0] if operator(value) in _EXTERNAL_CALLS else getattr(value, "op", None)
    return str(callee.global_symbol) if isinstance(callee, relax.ExternFunc) else ""


def reads(value: Expr) -> list[Expr]:
    """The variables and constants that a bound value reads, in order; symbolic dimensions are left out."""
    if isinstance(value, tvm.ir.GenericConst):
        return [value]
    if tvm.ir.is_prim_expr(value):
        return []
    if isinstance(value, tvm.ir.Var):
        return [value]
    if isinstance(value, relax.TupleGetItem):
        return reads(value.tuple_value)
    if isinstance(value, relax.Call | relax.Tuple):
        parts = value.args if isinstance(value, relax.Call) else value.fields
        return [leaf for part in parts for leaf in reads(part)]
    if isinstance(value, relax.If | relax.Function):
        return [var for var in relax.analysis.free_vars(value) if not tvm.ir.is_prim_expr(var)]
    return []


def tensors(ty: Any) -> list[relax.TensorType]:
    """The tensors in a type, which may be a tuple."""
    if isinstance(ty, relax.TupleType):
        return [tensor for field in ty.fields for tensor in tensors(field)]
    return [ty] if isinstance(ty, relax.TensorType) else []


def shape_of(ty: Any) -> Shape | None:
    known = isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr)
    return tuple(map(as_dim, ty.shape.values)) if known else None


def dtype_of(ty: Any) -> str:
    return str(getattr(ty.dtype, "dtype", ty.dtype) or "")


def elements(ty: Any) -> Dim:
    """Zero where the shape is unknown."""
    return formulas.total(product(shape) for t in tensors(ty) if (shape := shape_of(t)) is not None)


def size_in_bytes(ty: Any) -> Dim:
    return formulas.total(elements(t) * tvm.DataType(dtype_of(t) or "float32").itemsize for t in tensors(ty))


def shape_text(ty: Any, dims: Mapping[str, int]) -> str:
    """As `batch×384`; a tuple's tensors are listed."""
    written = []
    for tensor in tensors(ty):
        if (shape := shape_of(tensor)) is None:
            written.append("×".join("?" * tensor.ndim) or "?")
        else:
            written.append("×".join(formulas.operand(formulas.bind(n, dims)) for n in shape) or "scalar")
    return ", ".join(written)
