"""Random operators. Each number is a hash of the seed, the call, the node, the loops' counters and its index.

So no state is carried from one number to the next, and threads and vectors do not change the result.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import te, tirx

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.converters.reductions import reduce, running, softmax
from relaxkit.frontend.onnx.converters.registry import choice, converter
from relaxkit.frontend.onnx.errors import expect
from relaxkit.frontend.onnx.symbols import Dim
from relaxkit.frontend.onnx.tensors import dtype_name
from relaxkit.frontend.onnx.values import Value, constant, scalar, storage_type

# Of SplitMix64 (Steele, Lea and Flood, 2014).
_INCREMENT, _MIXING = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_DIGITS = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53}


def _next(state: Value, steps: Value) -> Value:
    """What SplitMix64 gives so many steps after `state`."""

    def element(index: list[Any], state: te.Tensor, steps: te.Tensor) -> Any:
        def mixed(x: Any, rounds: Sequence[tuple[int, int]]) -> Any:
            name = tirx.Var("bits", "uint64")
            shift, factor = (tirx.const(n, "uint64") for n in (rounds[0] if rounds else (31, 1)))
            folded = name ^ (name >> shift)
            return tirx.Let(name, x, mixed(folded * factor, rounds[1:]) if rounds else folded)

        count = steps(*index).astype("uint64") + tirx.const(1, "uint64")
        return mixed(state() + count * tirx.const(_INCREMENT, "uint64"), _MIXING)

    # TVM copies a named integer to each use, so fused with other work this would take minutes to compile.
    return ops.compute("random_bits", steps.shape, element, state, steps, fusable=False)


def _uniform(shape: Sequence[Dim], dtype: str, seed: float | None, stream: int = 0) -> Value:
    """In [0, 1), with as many digits as the type has. Nodes with one `seed` draw the same numbers."""
    builder = current()
    choice("the type", dtype, list(_DIGITS))
    assert builder.random_state
    builder.draws += 1
    key, call = ops.unstack(builder.random_state, 2)
    if seed is not None:
        key = constant(np.float64(seed).view(np.uint64))
    for number in (call, *map(scalar, (stream if seed is not None else builder.draws, *builder.counters))):
        key = _next(key, number)
    bits = _next(key, ops.arange(0, sym.product(shape)))
    digits = ops.cast(
        ops.elementwise("right_shift", bits, 64 - _DIGITS[dtype]), "int64" if dtype == "float64" else "int32"
    )
    return ops.view(ops.cast(digits, storage_type(dtype)) * 2.0 ** (-_DIGITS[dtype]), shape)


def _type(x: Value, dtype: int | None) -> str:
    return x.onnx_dtype if dtype is None else dtype_name(dtype)


@converter("RandomUniformLike")
def uniform_like(
    x: Value, *, dtype: int | None = None, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Value:
    drawn = _uniform(x.shape, _type(x, dtype), seed)
    return ops.declare(drawn * (high - low) + low, _type(x, dtype))


@converter("RandomNormalLike")
def normal_like(
    x: Value, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    """Box and Muller's transform."""
    choice("the type", name := _type(x, dtype), list(_DIGITS))
    first, second = (_uniform(x.shape, storage_type(name), seed, stream) for stream in (0, 1))
    radius = ops.sqrt(ops.elementwise("log", 1 - first) * -2)
    drawn = radius * ops.elementwise("cos", second * (2 * math.pi))
    return ops.declare(drawn * scale + mean, name)


def _of_shape(shape: list[int]) -> Value:
    expect(min(shape, default=0) >= 0, f"a tensor cannot have the shape {shape}")
    return Value(tuple(shape), "float32")


@converter("RandomUniform", like=uniform_like)
def uniform(*, shape: list[int], **options: Any) -> Value:
    return uniform_like(_of_shape(shape), **options)


@converter("RandomNormal", like=normal_like)
def normal(*, shape: list[int], **options: Any) -> Value:
    return normal_like(_of_shape(shape), **options)


@converter("Bernoulli")
def bernoulli(x: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    return ops.declare(_uniform(x.shape, x.dtype, seed) < x, _type(x, dtype))


@converter("Multinomial")
def multinomial(x: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Value:
    expect(x.rank == 2 and sample_size > 0, "the input must be a matrix, and sample_size positive")
    current().require(sym.prim(x.shape[1]) > 0, "a class to choose")
    bounds = running("cumsum", ops.cast(softmax(x), "float64"), 1)
    total = ops.window(bounds, 1, x.shape[1] - 1, 1)
    drawn = _uniform([x.shape[0], sample_size], "float64", seed) * total
    passed = ops.unsqueeze(bounds, 1) <= ops.unsqueeze(drawn, 2)
    return ops.declare(reduce("sum", ops.cast(passed, "int64"), [2], keep=False), dtype_name(dtype))
