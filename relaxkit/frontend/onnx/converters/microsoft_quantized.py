"""The 8-bit operators that ONNX Runtime's quantizers and optimizer write, in terms of ONNX's own."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.converters.convolution import conv
from relaxkit.frontend.onnx.converters.named_activations import activated
from relaxkit.frontend.onnx.converters.pooling import average_pool, max_pool
from relaxkit.frontend.onnx.converters.quantization import (
    along,
    dequantize,
    dynamic_quantize,
    matmul_integer,
    qlinear_conv,
    quantize,
    requantized,
)
from relaxkit.frontend.onnx.converters.reductions import reduce
from relaxkit.frontend.onnx.converters.registry import CONVERTERS, MICROSOFT, converter
from relaxkit.frontend.onnx.converters.shapes import padded
from relaxkit.frontend.onnx.converters.windows import make_window
from relaxkit.frontend.onnx.errors import expect
from relaxkit.frontend.onnx.values import Value, constant

Zero = Value | None


def _is_scalar(scale: Value) -> bool:
    return scale.rank < 2 and all(map(ops.is_one, scale.shape))


def _is_for_columns(scale: Value, b: Value) -> bool:
    """Whether there is one scale for all of `b`, or one for each column of each of its matrices."""
    if scale.rank < 2:
        return _is_scalar(scale) or b.rank == 2
    return [*map(ops.is_one, scale.shape)] == [*map(ops.is_one, (*b.shape[:-2], 1, b.shape[-1]))]


@converter("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Zero = None,
    b_zero: Zero = None,
    bias: Value | None = None,
) -> Value:
    """The scales may come in either order. As in ONNX Runtime, those for rows scale the bias too."""
    total = ops.cast(matmul_integer(a, b, a_zero, b_zero), a_scale.dtype)
    if not _is_scalar(a_scale) and (a_scale.rank == 1 or not ops.is_one(a_scale.shape[-1])):
        a_scale, b_scale = b_scale, a_scale
    scales = [
        (ops.broadcastable(along(scale, b, -1), total.shape, "the scale"), is_early)
        for scale, is_early in ((a_scale, _is_scalar(a_scale)), (b_scale, _is_for_columns(b_scale, b)))
    ]
    early = [scale for scale, is_early in scales if is_early or bias is None]
    y = total * ops.combine("multiply", early) if early else total
    if bias is None:
        return y
    return ops.combine("multiply", [y + bias, *(scale for scale, is_early in scales if not is_early)])


@converter("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    x: Value, b: Value, b_scale: Value, b_zero: Zero = None, bias: Value | None = None
) -> Value:
    a, a_scale, a_zero = dynamic_quantize(x)
    return matmul_integer_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)


@converter("QGemm", domain=MICROSOFT)
def quantized_gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Zero = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    expect(a.rank == b.rank == 2, "A and B must be matrices")
    a, b = (ops.transpose(x, [1, 0]) if swap else x for x, swap in ((a, transA), (b, transB)))
    total = matmul_integer(a, b, a_zero, b_zero)
    total = total if bias is None else total + ops.broadcastable(bias, total.shape, "C")
    factor = ops.reshape(a_scale, ()) * alpha * along(b_scale, b, -1)
    step = ops.reshape(y_scale or constant(1, "float32"), ())
    if y_zero is None:
        return ops.cast(total, "float32") * (factor / step)
    return requantized(total, factor, step, ops.reshape(y_zero, ()))


def _in_layout(channels_last: int, function: Callable[[Value], Value], x: Value) -> Value:
    return ops.move_axis(function(ops.move_axis(x, -1, 1)), 1, -1) if channels_last else function(x)


@converter("QLinearConv", domain=MICROSOFT, like=conv)
def convolve(x: Value, *rest: Value, channels_last: int = 0, **geometry: Any) -> Value:
    return _in_layout(channels_last, lambda x: qlinear_conv(x, *rest, **geometry), x)


@converter("NhwcMaxPool", domain=MICROSOFT, like=max_pool)
def max_pool_channels_last(x: Value, **geometry: Any) -> Value:
    return _in_layout(1, lambda x: max_pool(x, wanted=[True], **geometry)[0], x)


def _in_floats(function: Callable[..., Value], operands: list[Any], scale: Value, zero: Zero = None) -> Value:
    """`operands` has each tensor followed by its scale and its zero point."""
    expect(operands and len(operands) % 3 == 0, "each input needs a scale and a zero point")
    y = function(*(dequantize(*operands[i : i + 3]) for i in range(0, len(operands), 3)))
    return quantize(y, scale, zero or constant(0, operands[0].dtype))


def _binary(function: Callable[..., Value], *inputs: Any) -> Value:
    """Two tensors, each with its scale and zero point, and then those of the result."""
    return _in_floats(function, list(inputs[:6]), *inputs[6:])


converter("QLinearAdd", domain=MICROSOFT)(functools.partial(_binary, operator.add))
converter("QLinearMul", domain=MICROSOFT)(functools.partial(_binary, operator.mul))


def _unary(op_type: str, like: Any = None) -> Callable[..., Any]:
    """Register a function of floats, whose keywords are the attributes, for 8-bit tensors."""

    def register(function: Callable[..., Value]) -> Callable[..., Value]:
        @converter(op_type, domain=MICROSOFT, like=like or function)
        def convert(
            x: Value,
            scale: Value,
            zero: Zero,
            y_scale: Value,
            y_zero: Zero = None,
            *,
            channels_last: int = 0,
            **options: Any,
        ) -> Value:
            def compute(x: Value) -> Value:
                return _in_floats(lambda x: function(x, **options), [x, scale, zero], y_scale, y_zero)

            return _in_layout(channels_last, compute, x)

        return function

    return register


@_unary("QLinearAveragePool", like=average_pool)
def _average_pool(x: Value, *, kernel_shape: list[int], **options: Any) -> Value:
    """Unlike AveragePool's, its padding also counts where `ceil_mode` takes a window beyond it."""
    if options.get("ceil_mode") and options.pop("count_include_pad", 0):
        del options["ceil_mode"]
        window = make_window(x, kernel_shape, **options)
        outputs = window.output_sizes(x.shape[2:], ceil_mode=1)
        axes = zip(x.shape[2:], outputs, window.before, window.strides, window.spans, strict=True)
        widths = [(before, (count - 1) * stride + k - before - n) for n, count, before, stride, k in axes]
        x = padded(x, [(0, 0), (0, 0), *widths], constant(0, x.dtype))
        options = {"strides": window.strides, "dilations": window.dilations}
    return average_pool(x, kernel_shape=kernel_shape, **options)


@converter("QLinearGlobalAveragePool", domain=MICROSOFT)
def global_average(
    x: Value, scale: Value, zero: Value, y_scale: Value, y_zero: Value, *, channels_last: int = 0
) -> Value:
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    count = sym.product(x.shape[axis] for axis in axes)
    wide = "int32" if sym.proves(count < 2**23) else "int64"
    flat = ops.view(x, [*x.shape[: axes.start], count, *x.shape[axes.stop :]])
    total = reduce("sum", ops.cast(flat, wide), [axes.start])
    total = ops.view(total, [1 if axis in axes else dim for axis, dim in enumerate(x.shape)])
    total = total - ops.cast(ops.reshape(zero, ()), wide) * count
    return quantize(ops.cast(total, scale.dtype) * ops.reshape(scale, ()) / count, y_scale, y_zero)


_unary("QLinearSigmoid")(lambda x: activated(x, "Sigmoid", {}))
_unary("QLinearLeakyRelu")(lambda x, *, alpha=0.01: activated(x, "LeakyRelu", {"alpha": alpha}))


@_unary("QLinearSoftmax")
def _softmax(x: Value, *, axis: int = -1, opset: int = 13) -> Value:
    return CONVERTERS["", "Softmax"]([x], {"axis": axis}, opset, [True])[0]


@converter("QLinearConcat", domain=MICROSOFT)
def concatenate(y_scale: Value, y_zero: Value, *operands: Value, axis: int) -> Value:
    return _in_floats(lambda *parts: ops.concat(parts, axis), list(operands), y_scale, y_zero)


@converter("QLinearWhere", domain=MICROSOFT)
def choose(condition: Value, *operands: Value) -> Value:
    return _binary(lambda a, b: ops.where(condition, a, b), *operands)
