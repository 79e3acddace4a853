"""TVM's legalization, with the operators that it lacks or gets wrong."""

import functools
import itertools
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx, topi

from relaxkit._tvm.op_patterns import OPAQUE
from relaxkit.base.errors import RelaxkitError
from relaxkit.passes.canonical.composites import standardized
from relaxkit.passes.core.modules import module_pass, prim_funcs
from relaxkit.passes.core.views import RESHAPES
from relaxkit.storage import weights
from relaxkit.tir_kernels import c_math, ordering
from relaxkit.tir_kernels.dims import as_dim, as_expr, is_static
from relaxkit.tir_kernels.formula import OPERATORS
from relaxkit.tir_kernels.vector_math import like

Legalizer = Callable[[relax.BlockBuilder, relax.Call], Any]

# What TVM names the kernels of the operators that fusions start from.
_LEGALIZED = re.compile(r"(fused_\w*)?(matmul|conv[12]d|softmax|layer_norm|rms_norm|attention)\d*(_\w+)?")
_MOST_PARTS = 32
_LONGEST_STORED, _LONGEST_RANGE = 1 << 16, 1 << 32
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_FOLDED = ("add", "subtract", "multiply", "divide", *_COMPARISONS)
_SUMS = ("sum", "mean", "variance", "std", "matmul", "nn.softmax", "nn.log_softmax")
_OF_FLOATS: dict[str, Callable[..., Any]] = {
    "mod": c_math.remainder,
    "floor_mod": c_math.floor_remainder,
    "floor_divide": c_math.floor_quotient,
    "sign": lambda x: tirx.Select(x > 0, like(x, 1), tirx.Select(x < 0, like(x, -1), x)),
    # TVM cannot generate code for its own in a vector loop.
    **{name: functools.partial(c_math.call, name) for name in ("sinh", "cosh")},
}


def Legalize() -> tvm.transform.Pass:
    """Turn the remaining Relax operators into PrimFuncs."""
    own: dict[str, Legalizer] = {
        # TVM's max and min drop a NaN, so its ReLU answers 0 for one.
        **{name: _formula(name) for name in ("nn.relu", "clip", "maximum", "minimum")},
        **{name: _formula(name) for name in _OF_FLOATS},
        **dict.fromkeys(_FOLDED, _without_folding),
        **dict.fromkeys(("max", "min", "nn.max_pool1d", "nn.max_pool2d", "nn.max_pool3d"), _extreme),
        **dict.fromkeys(("argmax", "argmin"), _place_of_extreme),
        **dict.fromkeys(_SUMS, _in_float32),
        **dict.fromkeys(RESHAPES, _reshape),
        **{"nn.layer_norm": _layer_norm, "take": _take, "power": _power, "concat": _concat, "arange": _range},
        "gather_elements": _gather_elements,
    }
    return relax.transform.LegalizeOps({f"relax.{name}": legalize for name, legalize in own.items()})


@module_pass
def WarnIfLegalized(mod: tvm.IRModule) -> tvm.IRModule:
    """Fusions look for Relax's operators, so they find nothing in what TVM has already legalized."""
    kernels = [
        var.name_hint
        for var, func in prim_funcs(mod).items()
        if _LEGALIZED.fullmatch(var.name_hint)
        and set(func.attrs.keys()) - {"op_pattern", "s_tir"} == {"tirx.noalias"}
    ]
    if kernels:
        warnings.warn(
            f"TVM has already legalized this module ({', '.join(sorted(kernels)[:3])}), so relaxkit "
            "cannot fuse it, and it will run slowly: pass the module as it was before LegalizeOps",
            stacklevel=1,
        )
    return mod


def _reshape(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    """The VM reshapes in place. TVM would make a copying kernel, and keep it for symbolic shapes."""
    return call if call.op.name == "relax.reshape" else relax.op.reshape(call.args[0], call.ty.shape)


def _by_tvm(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    return call.op.get_attr("FLegalize")(builder, call)


def _range(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    """TVM makes a constant of any range whose length it knows."""
    length = as_dim(call.ty.shape.values[0])
    if not is_static(length) or length <= _LONGEST_STORED:
        return _by_tvm(builder, call)
    if length > _LONGEST_RANGE:
        raise RelaxkitError(f"the model makes a range of {length:,} values; the limit is {_LONGEST_RANGE:,}")
    (start, _, step), dtype = call.args, str(call.ty.dtype)
    wide = "float64" if "float" in dtype else "int64"

    def values(start: Any, step: Any) -> te.Tensor:
        first, each = (tirx.convert(number).astype(wide) for number in (start, step))
        return te.compute(
            [as_expr(length)], lambda i: (first + each * i.astype(wide)).astype(dtype), "arange"
        )

    return builder.call_te(values, start, step, primfunc_name_hint="arange")


def _is_float(call: relax.Call) -> bool:
    return "float" in str(call.args[0].ty.dtype)


def _without_folding(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    """TVM writes a number into the kernel and simplifies at once. Floats and huge integers stay tensors.

    Kernels that differ only in such a number are then one, whatever the weights are.
    """
    for arg in call.args:
        if isinstance(arg, tvm.ir.GenericConst) and arg.ty.ndim == 0:
            if _is_float(call) or abs(arg.value.numpy().item()) >= 2**31:
                return builder.call_te(getattr(topi, call.op.name.removeprefix("relax.")), *call.args)
    return _by_tvm(builder, call)


def _extreme(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    attrs, name = call.attrs, call.op.name.rpartition(".")[2]
    if not _is_float(call) or getattr(attrs, "layout", None) != getattr(attrs, "out_layout", None):
        return _by_tvm(builder, call)
    if name in ("max", "min"):
        arguments = call.args[0], attrs.axis, attrs.keepdims, name == "max"
        return builder.call_te(ordering.extreme_along, *arguments, primfunc_name_hint=name)

    def max_pool(x: te.Tensor) -> te.Tensor:
        pool = getattr(topi.nn, name.removeprefix("max_"))
        window = attrs.pool_size, attrs.strides, attrs.dilation, attrs.padding
        return ordering.values(
            pool(ordering.keys(x), *window, "max", attrs.ceil_mode, attrs.layout), str(x.dtype), True
        )

    return builder.call_te(max_pool, call.args[0], primfunc_name_hint=name)


def _place_of_extreme(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    name, axis, x = call.op.name.removeprefix("relax."), call.attrs.axis, call.args[0]
    if x.ty.dtype == "bool":
        x = builder.emit_te(topi.cast, x, "uint8")
    if axis is None or x.ty.ndim == 0:
        x = builder.emit(relax.op.reshape(x, [-1]))
    along = int(axis or 0) % x.ty.ndim, name == "argmax"
    key = builder.emit_te(ordering.extreme_key, x, *along, primfunc_name_hint=name[3:])
    place = builder.emit_te(ordering.place_of_key, x, key, *along, primfunc_name_hint=name)
    return relax.op.reshape(place, call.ty.shape)


def _in_float32(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    """In 16 bits, a sum of ones stops growing at 2,048, or at 256."""
    if str(call.ty.dtype) not in ("float16", "bfloat16") or getattr(call.attrs, "out_dtype", None):
        return _by_tvm(builder, call)
    wide = relax.Call(call.op, [relax.op.astype(arg, "float32") for arg in call.args], call.attrs)
    return relax.op.astype(wide, call.ty.dtype)


def _take(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    """TVM warns of every unchecked `take`; the checks before the fusions have made them safe."""
    x, indices = call.args
    if times := _repeats(call):
        spread = relax.op.broadcast_to(relax.op.expand_dims(x, -1), [*x.ty.shape.values, as_expr(times)])
        return relax.op.reshape(spread, call.ty.shape)
    if call.attrs.mode != "fast" or call.attrs.axis is None or not isinstance(indices.ty, relax.TensorType):
        return _by_tvm(builder, call)
    axis = int(call.attrs.axis) % x.ty.ndim

    def take(table: te.Tensor, rows: te.Tensor) -> te.Tensor:
        shape, end = [*table.shape[:axis], *rows.shape, *table.shape[axis + 1 :]], axis + rows.ndim
        return te.compute(shape, lambda *i: table(*i[:axis], rows(*i[axis:end]), *i[end:]), name="take")

    return builder.call_te(take, x, indices)


def _repeats(call: relax.Call) -> int:
    """How many times a `take` repeats each element of the last axis, as upsampling does, or 0."""
    (x, indices), axis = call.args, call.attrs.axis
    if not (
        isinstance(indices, tvm.ir.GenericConst)
        and indices.ty.ndim == 1
        and isinstance(x.ty.shape, relax.ShapeExpr)
    ):
        return 0
    places, size = weights.view(indices.value), as_dim(x.ty.shape.values[-1])
    if axis is None or (axis + 1) % x.ty.ndim or not is_static(size) or not 0 < size < len(places):
        return 0
    return len(places) // size * np.array_equal(places, np.arange(size).repeat(len(places) // size))


def _gather_elements(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    """An index may count from the end."""
    axis = int(call.attrs.axis) % call.args[0].ty.ndim

    def gather(x: te.Tensor, indices: te.Tensor) -> te.Tensor:
        def element(*i: Any) -> Any:
            given = indices(*i).astype("int64")
            return x(*i[:axis], given + ((given >> 63) & x.shape[axis].astype("int64")), *i[axis + 1 :])

        return te.compute(indices.shape, element, name="gather")

    return builder.call_te(gather, *call.args)


def _concat(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    """One kernel nests a condition for each part, so many parts are joined in groups first."""
    parts = list(getattr(call.args[0], "fields", ()))
    if len(parts) <= _MOST_PARTS or not isinstance(call.ty.shape, relax.ShapeExpr) or call.attrs.axis is None:
        return _by_tvm(builder, call)
    axis = int(call.attrs.axis)
    for level in itertools.count():
        groups = [parts[at : at + _MOST_PARTS] for at in range(0, len(parts), _MOST_PARTS)]
        # Fusion may put each group's producers into its kernel, but not the groups back together.
        options = {"primfunc_attrs": {"op_pattern": OPAQUE}} if level else {}
        parts = [builder.emit_te(topi.concatenate, group, axis, **options) for group in groups]
        if len(parts) == 1:
            return parts[0]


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
        if name != "ewise_fma" and not _is_float(call):
            return (_without_folding if len(call.args) == 2 else _by_tvm)(builder, call)
        shape, dtype = list(call.ty.shape), call.ty.dtype

        def compute(shape: list[Any], *args: Any) -> te.Tensor:
            def element(*index: Any) -> Any:
                values = (_broadcast(a, index) if isinstance(a, te.Tensor) else a.astype(dtype) for a in args)
                return (OPERATORS | _OF_FLOATS)[short](*values)

            return te.compute(shape, element, name=short, tag=topi.tag.BROADCAST)

        return builder.call_te(compute, shape, *call.args, primfunc_name_hint=short)

    short = name.removeprefix("nn.")
    return legalize


def _broadcast(tensor: te.Tensor, index: tuple[Any, ...]) -> Any:
    own = zip(tensor.shape, index[len(index) - tensor.ndim :], strict=True)
    return tensor(*(0 if isinstance(extent, tirx.IntImm) and extent.value == 1 else i for extent, i in own))


def _layer_norm(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    x, gamma, beta = call.args
    attrs, op = call.attrs, relax.op
    axes = sorted(int(axis) % x.ty.ndim for axis in attrs.axes)
    others = [axis for axis in range(x.ty.ndim) if axis not in axes]
    y = standardized(x, axes, attrs.epsilon)
    y = y * op.expand_dims(gamma, others) if attrs.scale else y
    return y + op.expand_dims(beta, others) if attrs.center else y


# TVM has no legalization for this. Registered for good, it lets FuseFMA's result build in any pipeline.
if tvm.ir.Op.get("relax.ewise_fma").get_attr("FLegalize") is None:
    tvm.ir.register_op_attr("relax.ewise_fma", "FLegalize", _formula("ewise_fma"))
