"""Normalization layers."""

from tvm import relax

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx.converters.reductions import reduce
from relaxkit.frontend.onnx.converters.registry import MICROSOFT, choice, converter
from relaxkit.frontend.onnx.errors import expect
from relaxkit.frontend.onnx.tensors import dtype_name
from relaxkit.frontend.onnx.values import Value


def _moments(x: Value, axes: list[int]) -> tuple[Value, Value, Value]:
    """The mean, the deviations from it, and the variance."""
    mean = reduce("mean", x, axes)
    deviation = x - mean
    return mean, deviation, reduce("mean", deviation * deviation, axes)


def _inverse_root(variance: Value, epsilon: float) -> Value:
    return 1 / ops.sqrt(variance + epsilon)


def _parameter(value: Value | None, default: float, x: Value, axis: int) -> Value | None:
    """A scale or bias in the shape of the normalized axes, or None if it varies along the others."""
    if value is None:
        return ops.full(x.shape[axis:], default, x.dtype)
    value, rank = ops.broadcastable(ops.cast(value, x.dtype), x.shape, "the scale or bias"), x.rank - axis
    if not all(map(ops.is_one, value.shape[:-rank])):
        return None
    return ops.broadcast_to(ops.view(value, value.shape[-rank:]), x.shape[axis:])


@converter("LayerNormalization", standard=False)
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    wanted: list[bool],
) -> list[Value]:
    axis = x.axis(axis)
    axes = list(range(axis, x.rank))
    gamma, beta = _parameter(scale, 1, x, axis), _parameter(bias, 0, x, axis)
    fits_relax = gamma is not None and beta is not None and x.dtype == "float32"
    if fits_relax:
        y = ops.apply(relax.op.nn.layer_norm, x, gamma, beta, [a - x.rank for a in axes], epsilon)
        if not any(wanted[1:]):
            return [y]
    mean, deviation, variance = _moments(x, axes)
    inverse = _inverse_root(variance, epsilon)
    if not fits_relax:
        y = deviation * inverse * scale
        y = y if bias is None else y + bias
    return [y, *(ops.declare(value, dtype_name(stash_type)) for value in (mean, inverse))]


@converter("RMSNormalization")
@converter("SimplifiedLayerNormalization", standard=False)
def rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    axes = list(range(x.axis(axis) - x.rank, 0))
    if x.dtype == scale.dtype == "float32" and (gamma := _parameter(scale, 1, x, x.axis(axis))) is not None:
        return ops.apply(relax.op.nn.rms_norm, x, gamma, axes, epsilon)
    normalized = x * _inverse_root(reduce("mean", x * x, axes), epsilon)
    return ops.cast(normalized, scale.dtype) * scale


def _with_skip(x: Value, skip: Value, bias: Value | None) -> Value:
    return (x if bias is None else x + bias) + skip


@converter("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value | None]:
    total = _with_skip(x, skip, bias)
    return [layer_norm(total, gamma, beta, epsilon=epsilon, wanted=[True])[0], None, None, total]


@converter("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value | None]:
    total = _with_skip(x, skip, bias)
    return [rms_norm(total, gamma, epsilon=epsilon), None, None, total]


def _affine(x: Value, scale: Value, bias: Value) -> Value:
    return x * ops.per_channel(scale, x, "the scale") + ops.per_channel(bias, x, "the bias")


@converter("BatchNormalization")
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 1,
) -> list[Value]:
    choice("spatial", spatial, [1])
    shape, statistics = x.shape, []
    x = ops.unsqueeze(x, 1) if x.rank == 1 else x
    if training_mode:
        own_mean, _, own_variance = _moments(x, [0, *range(2, x.rank)])
        own = [ops.view(value, [x.shape[1]]) for value in (own_mean, own_variance)]
        for old, new in zip((mean, variance), own, strict=True):
            statistics.append(old * momentum + ops.cast(new, old.dtype) * (1 - momentum))
        mean, variance = own
    scale, bias, mean, variance = (ops.cast(value, x.dtype) for value in (scale, bias, mean, variance))
    factor = scale * _inverse_root(variance, epsilon)
    return [ops.view(_affine(x, factor, bias - mean * factor), shape), *statistics]


def _standardized(x: Value, epsilon: float) -> Value:
    _, deviation, variance = _moments(x, list(range(2, x.rank)))
    return deviation * _inverse_root(variance, epsilon)


@converter("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    expect(x.rank >= 3, "the input must have rank 3 or more")
    return _affine(_standardized(x, epsilon), scale, bias)


@converter("GroupNormalization")
def group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int,
) -> Value:
    expect(num_groups > 0, "num_groups must be positive")
    expect(x.rank >= 2, "the input must have channels")
    shape = ops.replaced(x.shape, 1, num_groups, x.shape[1] // num_groups)
    grouped = _standardized(ops.reshape(x, shape), epsilon)
    # Before opset 21, scale and bias have an element for each group.
    if opset < 21:
        return ops.view(_affine(grouped, scale, bias), x.shape)
    return _affine(ops.view(grouped, x.shape), scale, bias)


@converter("LpNormalization")
def lp_norm(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    choice("p", p, [1, 2])
    total = reduce("sum", abs(x) if p == 1 else x * x, [axis])
    return ops.where(ops.equal(total, 0), 0, x / (total if p == 1 else ops.sqrt(total)))
