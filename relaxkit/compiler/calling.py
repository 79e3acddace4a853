"""The last changes to a lowered module, which fit it to `Program`."""

import functools
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from relaxkit.base import tensors
from relaxkit.base.errors import RelaxkitError
from relaxkit.base.signature import Dimension, TensorSpec
from relaxkit.passes.core.modules import relax_functions
from relaxkit.runtime.program import FORGET
from relaxkit.storage.ledger import Ledger
from relaxkit.storage.recipes import WEIGHT_BYTES
from relaxkit.storage.weights import Named


def is_weight(constant: tvm.ir.GenericConst) -> bool:
    value = constant.value
    is_large = isinstance(value, tvm_ffi.Tensor) and len(tensors.as_bytes(value)) >= WEIGHT_BYTES
    return is_large or Named.held_by(value) is not None


def _calls(call: Any, builtin: str) -> bool:
    return isinstance(call, relax.Call) and getattr(call.op, "global_symbol", None) == builtin


def lift_weights(module: tvm.IRModule, ledger: Ledger) -> tuple[tvm.IRModule, list[dict[str, Any]]]:
    """Pass the large constants to every function in a last parameter, a tuple.

    Left inside, they would be copied twice on loading, into memory that TVM chooses.
    Only the VM's code generator reads the result, so the types are not brought up to date.
    """
    functions = relax_functions(module)
    weights: list[dict[str, Any]] = []
    positions: dict[str, int] = {}
    parameter = relax.Var("weights", relax.AnyType())

    def fetch(constant: tvm.ir.GenericConst) -> Any:
        if not is_weight(constant):
            return constant
        weight = ledger.describe(constant.value)
        position = positions.setdefault(repr(weight), len(weights))
        if position == len(weights):
            weights.append(weight)
        return relax.TupleGetItem(parameter, position)

    def hand_on(call: relax.Call) -> relax.Call:
        callee = call.args[0] if _calls(call, "vm.builtin.make_closure") else call.op
        if isinstance(callee, tvm.ir.GlobalVar) and callee in functions:
            return relax.Call(call.op, [*call.args, parameter], call.attrs, call.ty_args)
        return call

    lifted = module.clone()
    for var, function in functions.items():
        body = tvm_ffi.structural_map(function.body, [(tvm.ir.GenericConst, fetch), (relax.Call, hand_on)])
        lifted[var] = relax.Function(
            [*function.params, parameter], body, relax.AnyType(), False, function.attrs
        )
    nothing = relax.Function([], relax.SeqExpr([], relax.Tuple([])), relax.AnyType())
    lifted[FORGET] = nothing.with_attr("global_symbol", FORGET)
    return lifted, weights


def fresh_outputs(module: tvm.IRModule, result_type: Any) -> list[bool]:
    """For each output: does it surely lie in storage that this call allocated and no other output uses?"""
    values: dict[relax.Var, Any] = {}

    @functools.cache
    def storages(expr: Any, path: tuple[int, ...], callers: frozenset[Any]) -> set[Any]:
        """Those that may hold the field at `path` in nested tuples. None stands for an unknown one."""
        while True:
            if isinstance(expr, relax.SeqExpr):
                values.update((b.var, b.value) for block in expr.blocks for b in block.bindings)
                expr = expr.body
            elif isinstance(expr, relax.Var) and expr in values:
                expr = values[expr]
            elif _calls(expr, "vm.builtin.reshape"):
                expr = expr.args[0]
            elif isinstance(expr, relax.TupleGetItem):
                expr, path = expr.tuple_value, (expr.index, *path)
            elif isinstance(expr, relax.Tuple) and path:
                expr, path = expr.fields[path[0]], path[1:]
            elif isinstance(expr, relax.If):
                return storages(expr.true_branch, path, callers) | storages(expr.false_branch, path, callers)
            elif not isinstance(expr, relax.Call):
                return {None}
            elif isinstance(expr.op, tvm.ir.GlobalVar) and expr.op not in callers:
                expr, callers = module[expr.op].body, callers | {expr.op}
            else:
                return {expr.args[0] if getattr(expr.op, "name", None) == "relax.vm.alloc_tensor" else None}

    found = [storages(module["main"].body, path, frozenset()) for path in _leaves(result_type)]
    fresh, taken = [], {None}
    for own in found:
        fresh.append(taken.isdisjoint(own))
        taken |= own
    return fresh


def _leaves(ty: Any, *path: int) -> dict[tuple[int, ...], Any]:
    """The types in nested tuples, by their paths."""
    if not isinstance(ty, relax.TupleType):
        return {path: ty}
    return {at: leaf for i, field in enumerate(ty.fields) for at, leaf in _leaves(field, *path, i).items()}


def _dimension(size: Any, formulas: bool) -> Dimension:
    if isinstance(size, tirx.IntImm):
        return size.value
    if isinstance(size, tvm.ir.Var):
        return size.name
    return str(size).replace("T.int64", "").replace("T.", "") if formulas else None


def _spec(name: str, ty: Any, role: str) -> TensorSpec:
    if isinstance(ty, tvm.ir.PrimType):
        return TensorSpec(name, str(ty.dtype), (), "scalar")
    if isinstance(ty, relax.ShapeType):
        return TensorSpec(name, "int64", (ty.ndim if ty.ndim >= 0 else None,), "shape")
    if not isinstance(ty, relax.TensorType):
        raise RelaxkitError(f"{role} {name!r} of main must be a tensor, a shape or a number, not {ty}")
    dtype = None if ty.dtype is None else str(ty.dtype.dtype)
    if isinstance(ty.shape, relax.ShapeExpr):
        return TensorSpec(name, dtype, tuple(_dimension(size, role == "output") for size in ty.shape.values))
    return TensorSpec(name, dtype, (None,) * ty.ndim if ty.ndim >= 0 else None)


def signature_of(module: tvm.IRModule) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """The inputs and outputs of a module's `main`; nested tuples of outputs are flattened."""
    if "main" not in module or not isinstance(module["main"], relax.Function):
        raise RelaxkitError("the module has no Relax function named main")
    main = module["main"]
    inputs = [_spec(parameter.name, parameter.ty, "input") for parameter in main.params]
    return inputs, [_spec(f"output_{n}", ty, "output") for n, ty in enumerate(_leaves(main.ret_ty).values())]
