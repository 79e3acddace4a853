"""TVM's legalization, with the operators that it lacks or gets wrong."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, te, tirx, topi

from relaxkit.tir_kernels.formula import OPERATORS

Legalizer = Callable[[relax.BlockBuilder, relax.Call], Any]


def Legalize() -> tvm.transform.Pass:
    """Turn the remaining Relax operators into PrimFuncs."""
    # TVM's max and min drop a NaN, so its ReLU answers 0 for one.
    keep_nan = {f"relax.{name}": _formula(name) for name in ("nn.relu", "clip", "maximum", "minimum")}
    return relax.transform.LegalizeOps({**keep_nan, "relax.nn.layer_norm": _layer_norm})


def _formula(name: str) -> Legalizer:
    def legalize(builder: relax.BlockBuilder, call: relax.Call) -> Any:
        shape, dtype = list(call.ty.shape), call.ty.dtype
        if name != "ewise_fma" and "float" not in str(dtype):
            return call.op.get_attr("FLegalize")(builder, call)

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


# TVM has no legalization for this. It is registered for good, so that FuseFMA's result builds in any pipeline.
if tvm.ir.Op.get("relax.ewise_fma").get_attr("FLegalize") is None:
    tvm.ir.register_op_attr("relax.ewise_fma", "FLegalize", _formula("ewise_fma"))
