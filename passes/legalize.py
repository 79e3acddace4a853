"""TVM's legalization, with the operators that it lacks or gets wrong."""

import math
from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, te, tirx, topi

from relaxkit.passes.views import RESHAPES
from relaxkit.tir_kernels.formula import OPERATORS

Legalizer = Callable[[relax.BlockBuilder, relax.Call], Any]


def Legalize() -> tvm.transform.Pass:
    """Turn the remaining Relax operators into PrimFuncs."""
    # TVM's max and min drop a NaN, so its ReLU answers 0 for one.
    keep_nan = {f"relax.{name}": _formula(name) for name in ("nn.relu", "clip", "maximum", "minimum")}
    others = {"relax.nn.layer_norm": _layer_norm, "relax.take": _take, "relax.power": _power}
    reshapes = {f"relax.{name}": _reshape for name in RESHAPES}
    return relax.transform.LegalizeOps({**keep_nan, **others, **reshapes})


def _reshape(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    """The VM reshapes in place. TVM would make a copying kernel, and keep it for symbolic shapes."""
    return call if call.op.name == "relax.reshape" else relax.op.reshape(call.args[0], call.ty.shape)


def _by_tvm(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    return call.op.get_attr("FLegalize")(builder, call)


def _take(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    """TVM warns of every unchecked `take`; the checks before the fusions have made them safe."""
    x, indices = call.args
    if call.attrs.mode != "fast" or call.attrs.axis is None or not isinstance(indices.ty, relax.TensorType):
        return _by_tvm(builder, call)
    axis = int(call.attrs.axis) % x.ty.ndim

    def take(table: te.Tensor, rows: te.Tensor) -> te.Tensor:
        shape, end = [*table.shape[:axis], *rows.shape, *table.shape[axis + 1 :]], axis + rows.ndim
        return te.compute(shape, lambda *i: table(*i[:axis], rows(*i[axis:end]), *i[end:]), name="take")

    return builder.call_te(take, x, indices)


def _power(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    """TVM logs a warning for each `pow` with an exponent over two."""
    x, exponent = call.args
    if (
        isinstance(exponent, tvm.ir.GenericConst)
        and exponent.ty.ndim == 0
        and exponent.value.numpy() in (2, 3, 4)
    ):
        count = int(exponent.value.numpy())
        return builder.call_te(_raised, x, count, primfunc_name_hint="power")
    return _by_tvm(builder, call)


def _raised(x: te.Tensor, count: int) -> te.Tensor:
    return te.compute(x.shape, lambda *i: math.prod([x(*i)] * (count - 1), start=x(*i)), name="power")


def _formula(name: str) -> Legalizer:
    def legalize(builder: relax.BlockBuilder, call: relax.Call) -> Any:
        shape, dtype = list(call.ty.shape), call.ty.dtype
        if name != "ewise_fma" and "float" not in str(dtype):
            return _by_tvm(builder, call)

        def compute(shape: list[Any], *args: Any) -> te.Tensor:
            def element(*index: Any) -> Any:
                values = (_broadcast(a, index) if isinstance(a, te.Tensor) else a.astype(dtype) for a in args)
                return OPERATORS[short](*values)

            return te.compute(shape, element, name=short, tag=topi.tag.BROADCAST)

        return builder.call_te(compute, shape, *call.args, primfunc_name_hint=short)

    short = name.removeprefix("nn.")
    return legalize


def _broadcast(tensor: te.Tensor, index: tuple[Any, ...]) -> Any:
    own = zip(tensor.shape, index[len(index) - tensor.ndim :], strict=True)
    return tensor(*(0 if isinstance(extent, tirx.IntImm) and extent.value == 1 else i for extent, i in own))


def _layer_norm(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    """TVM's takes the variance as E[x²] - E[x]², which is noise when the mean is large."""
    x, gamma, beta = call.args
    attrs, op, dtype = call.attrs, relax.op, str(x.ty.dtype)
    wide = "float64" if dtype == "float64" else "float32"
    axes = sorted(int(axis) % x.ty.ndim for axis in attrs.axes)
    others = [axis for axis in range(x.ty.ndim) if axis not in axes]
    x = builder.emit(op.astype(x, wide)) if dtype != wide else x
    centred = builder.emit(x - op.mean(x, axes, keepdims=True))
    variance = op.mean(op.square(centred), axes, keepdims=True)
    y = op.astype(centred / op.sqrt(variance + relax.const(attrs.epsilon, wide)), dtype)
    y = y * op.expand_dims(gamma, others) if attrs.scale else y
    return y + op.expand_dims(beta, others) if attrs.center else y


# TVM has no legalization for this. Registered for good, it lets FuseFMA's result build in any pipeline.
if tvm.ir.Op.get("relax.ewise_fma").get_attr("FLegalize") is None:
    tvm.ir.register_op_attr("relax.ewise_fma", "FLegalize", _formula("ewise_fma"))
