"""What the translation of PyTorch programs needs and ONNX lacks.

Saved models hold these operators, so their names and meanings are part of the .rkx format.
"""

import functools
from typing import Any

import numpy as np
from tvm import relax, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.converters.elementwise import from_scalars
from relaxkit.frontend.onnx.converters.reductions import softmax
from relaxkit.frontend.onnx.converters.registry import choice, converter
from relaxkit.frontend.onnx.errors import expect
from relaxkit.frontend.onnx.graphs import PRIVATE
from relaxkit.frontend.onnx.integers import integer, integers
from relaxkit.frontend.onnx.values import Value, scalar
from relaxkit.tir_kernels import c_math

_C_FUNCTIONS = """acos acosh asin asinh atan atan2 atanh copysign cosh erfc exp2 hypot lgamma log10 log2
    nextafter sinh tan"""


@converter("Traced", domain=PRIVATE)
def traced(x: Value, shape: Value, *, dtype: str) -> Value:
    """`x`, which must have the type and shape that PyTorch traced. A size of -1 is not known."""
    dims = integers(shape, "the traced shape")
    expect(x.dtype == dtype, f"the result is {x.dtype}, where PyTorch traced {dtype}")
    expect(x.rank == len(dims), f"the result is {sym.show(x.shape)}, where PyTorch traced {sym.show(dims)}")
    for own, dim in zip(x.shape, dims, strict=True):
        if not sym.identical(dim, -1):
            current().unify(own, dim, "the shape that PyTorch traced")
    return x


@converter("Require", domain=PRIVATE)
def require(x: Value, condition: Value, *, need: str) -> Value:
    """`x`, in a program that fails unless the condition holds throughout."""
    if condition.small is None:
        current().require_all_equal(condition, 1, need)
    else:
        for holds in condition.small.reshape(-1).tolist():
            current().require(holds, need)
    return x


@converter("Symbol", domain=PRIVATE)
def as_symbol(x: Value, *, natural: int) -> Value:
    """An int64 scalar, read once, so that the shapes it goes into keep their other sizes known."""
    if x.array is not None or not natural:
        return scalar(integer(x, "the number"))
    vector = ops.view(x, [1])
    bounded = ops.clamp(vector, 0, sym.MAX_SIZE)
    current().require_all_equal(ops.equal(vector, bounded), 1, "a number that can be a size")
    return scalar(*current().read_dims(bounded))


@converter("FloorDiv", domain=PRIVATE)
def floor_divide(a: Value, b: Value) -> Value:
    return ops.elementwise("floor_divide", a, b)


@converter("Math", domain=PRIVATE)
def c_function(*operands: Value, function: str) -> Value:
    """A function of the C library."""
    choice("function", function, _C_FUNCTIONS.split())
    dtype = operands[0].dtype
    expect(all(x.is_float and x.dtype == dtype for x in operands), "the operands must be floats of one type")
    return from_scalars(function, functools.partial(c_math.call, function), *operands)


@converter("WrappingPow", domain=PRIVATE)
def wrapping_power(base: Value, exponent: Value) -> Value:
    """An int64 power by squaring. ONNX's Pow goes through floats, and loses the low bits."""
    shape = ops.broadcast_shapes(base.shape, exponent.shape)
    flat = [ops.view(ops.broadcast_to(x, shape), [sym.product(shape)]) for x in (base, exponent)]
    return ops.view(ops.apply(current().blocks.call_te, _by_squaring, *flat), shape)


def _by_squaring(bases: te.Tensor, exponents: te.Tensor) -> te.Tensor:
    def body(inputs: list[Any], outputs: list[Any]) -> Any:
        (base, exponent), (power,) = inputs, outputs
        with IRBuilder() as builder, T.parallel(0, bases.shape[0]) as i, T.seq_scope():
            T.buffer_store(power, sym.prim(1), [i])
            with T.serial(0, sym.prim(63)) as step:
                factor = tirx.Select((exponent[i] >> (62 - step)) & 1 == 1, base[i], sym.prim(1))
                T.buffer_store(power, power[i] * power[i] * factor, [i])
        return builder.get()

    return te.extern([bases.shape], [bases, exponents], body, dtype="int64", name="power")


@converter("SafeSoftmax", domain=PRIVATE)
def safe_softmax(x: Value, *, axis: int) -> Value:
    """A softmax that gives zeros where all is -inf, in the spelling that attention looks for."""
    axis = x.axis(axis)
    hidden = ops.equal(ops.apply(relax.op.max, x, [axis], True), -np.inf)
    return ops.where(hidden, 0, softmax(x, axis))
