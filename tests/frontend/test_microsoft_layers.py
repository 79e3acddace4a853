"""ONNX Runtime's products, convolutions, norms and 8-bit operators, on drawn attributes and inputs."""

import numpy as np
import pytest

from relaxkit import RelaxkitError
from tests.frontend.drawn import Draw, agree, one_node
from tests.frontend.support import compiled

GEMM_ACTIVATIONS = [
    *("Celu", "Elu", "HardSigmoid", "LeakyRelu", "ParametricSoftplus", "Relu", "ScaledTanh", "Selu"),
    *("Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu"),
]


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", GEMM_ACTIVATIONS)
def test_fused_gemm(name):
    d = Draw(GEMM_ACTIVATIONS.index(name))
    trans_a, trans_b = d.pick(0, 1), d.pick(0, 1)
    a = (d.floats(6, 5), ".M") if trans_a else (d.floats(5, 6), "M")
    inputs = [a, d.floats(*(7, 6)[:: 2 * trans_b - 1]), d.maybe(d.floats(*d.pick((), (7,), (1, 7))))]
    options = {"activation_alpha": 0.6, "activation_beta": 0.3, "activation_gamma": 1.4}
    options |= {"transA": trans_a, "transB": trans_b, "alpha": d.maybe(0.7), "beta": d.maybe(-2.0)}
    agree(*one_node("FusedGemm", inputs, activation=name, **options))


def fused_conv(d):
    kinds = {"Relu": 0, "Tanh": 0, "Sigmoid": 0, "HardSwish": 0, "LeakyRelu": 1, "Clip": 2, "HardSigmoid": 2}
    name, group = d.choice([*kinds]), d.pick(1, 2)
    inputs = [(d.floats(2, 4, 5, 5), "N"), d.floats(6, 4 // group, 3, 3), d.maybe(d.floats(6))]
    inputs.append(d.maybe((d.floats(2, 6, 5, 5), "N")))
    options = {"activation": name, "activation_params": [0.3, 0.8][: kinds[name]] or None}
    return one_node("FusedConv", inputs, group=group, pads=[1] * 4, **options)


def fused_matmul(d):
    options = {name: d.pick(0, 1) for name in ("transA", "transB", "transBatchA", "transBatchB")}
    return one_node("FusedMatMul", [(d.floats(3, 3, 3, 3), "") for _ in "ab"], alpha=d.maybe(0.3), **options)


def causal_conv(d):
    taps, dilation, last, length = d.pick(1, 2, 4), d.pick(1, 1, 2), d.pick(0, 1), d.pick(1, 2, 9)
    channels = d.pick((6,), (2, 3))

    def laid_out(rows):
        return d.floats(2, rows, *channels) if last else d.floats(2, 6, rows)

    inputs = [(laid_out(length), "BS" if last else "B.S"), d.floats(6, 1, taps), d.maybe(d.floats(6))]
    inputs.append(d.maybe((laid_out((taps - 1) * dilation), "B"), 0.7))
    options = {
        "activation": d.pick(None, "none", "silu", "swish"),
        "channels_last": last,
        "dilation": dilation,
    }
    return one_node("CausalConvWithState", inputs, ["float32"] * 2, ndim=1, **options)


def embedding(d):
    axes, kinds, quantized = d.pick("BS", ""), d.pick(0, 1), d.pick(0, 0, 1)
    ids = [(d.integers(0, 9, 3, 5), axes), (d.integers(0, 2, 3, 5), axes) if kinds else None]
    mask = d.integers(-1, 3, 3, 5)
    mask = d.pick(None, (mask, axes), (mask, axes), (mask, "CT"), mask)
    shapes = [(9, 16), (7, 16), (2, 16) if kinds else None, (16,), (16,)]
    if quantized:
        kind = d.pick("int8", "uint8")
        inputs = [*ids, *(s and d.bytes(kind, *s) for s in shapes), mask]
        inputs += [*(s and d.scales() for s in shapes), *(s and d.bytes(kind) for s in shapes)]
        return one_node("QEmbedLayerNormalization", inputs, ["float32", "int32"], epsilon=1e-3)
    places = d.pick(None, (d.integers(0, 7, 3, 5), axes), (d.integers(0, 7, 1, 5), ".S"))
    inputs = [*ids, *(s and d.floats(*s) for s in shapes), mask, places]
    outputs = ["float32", "int32", "float32"][: d.pick(2, 3)]
    return one_node(
        "EmbedLayerNormalization", inputs, outputs, epsilon=d.maybe(0.1), mask_index_type=d.maybe(1)
    )


def skip_norm(d):
    name = d.pick("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
    skip = d.pick((d.floats(2, 3, 16), "BS"), (d.floats(1, 3, 16), ".S"), (d.floats(3, 16), "S"))
    shifts = [d.maybe(d.floats(16)) for _ in range(1 if "Simplified" in name else 2)]
    return one_node(name, [(d.floats(2, 3, 16), "BS"), skip, d.floats(16), *shifts], epsilon=d.maybe(0.1))


def quantized_gemm(d):
    kind, each, trans_a, trans_b = d.pick("int8", "uint8"), d.pick((), (1,), (7,)), d.pick(0, 1), d.pick(0, 1)
    b_kind, a = d.pick("int8", kind), d.bytes(kind, 5, 12)
    b = d.bytes(b_kind, *(7, 12)[:: 2 * trans_b - 1])
    inputs = [(a.T.copy(), ".M") if trans_a else (a, "M"), d.scales(), d.bytes(kind), d.pick(b, b, (b, ""))]
    inputs += [d.scales(*each), d.bytes(b_kind, *each)]
    inputs.append(d.maybe(d.integers(-999, 999, *d.pick((), (7,), (1, 7), (5, 1), (5, 7))), 0.8))
    inputs += [d.maybe(np.float32(0.5)), zero := d.maybe(d.bytes(kind))]
    options = {"transA": trans_a, "transB": trans_b, "alpha": d.maybe(0.6)}
    return one_node("QGemm", inputs, ["float32" if zero is None else kind], **options)


def integer_matmul(d):
    kind, stack = d.pick("int8", "uint8"), d.pick((), (), (2,))
    b_kind, each = d.pick("int8", kind), d.pick((), (7,), (*stack, 1, 7))
    a_scale = d.pick(d.scales(), (d.scales(5, 1), "M"), (d.scales(2, 5, 1), ".M"), (d.scales(1), ""))
    scales = [a_scale, d.scales(*each)][:: d.pick(1, 1, -1)]
    b, bias = d.bytes(b_kind, *stack, 12, 7), d.maybe(d.floats(7) * 99, 0.7)
    zero = d.maybe(d.bytes(b_kind, *(() if stack and len(each) == 1 else each)))
    if d.maybe(True, 0.25):
        return one_node("DynamicQuantizeMatMul", [(d.floats(2, 5, 12), ".M"), b, scales[1], zero, bias])
    inputs = [(d.bytes(kind, 2, 5, 12), ".M"), b, *scales, d.maybe(d.bytes(kind)), zero, bias]
    return one_node("MatMulIntegerToFloat", inputs)


def few_bits(d):
    bits, depth, block = d.pick(2, 4, 8), d.pick(64, 72), d.pick(16, 32)
    blocks = -(-depth // block)
    packed = d.integers(0, 256, d.pick(9, 9, 9, 9, 0), blocks, block * bits // 8, dtype="uint8")
    zeros = [None, d.integers(0, 256, 9, -(-blocks * bits // 8), dtype="uint8"), d.floats(9, blocks) + 2]
    groups = d.maybe(d.integers(0, blocks, depth)) if bits == 4 else None
    inputs = [(d.floats(3, depth), "M"), packed, d.scales(9, blocks), d.choice(zeros[: 2 + (bits == 4)])]
    if groups is not None:  # Beside g_idx, ONNX Runtime overlooks packed zero points.
        inputs[3] = d.maybe(zeros[2])
    inputs += [groups, d.maybe(d.floats(9))]
    return one_node("MatMulNBits", inputs, K=depth, N=9, bits=bits, block_size=block)


def eight_bit(d, shape=(2, 4, 7, 7)):
    """A type, and an input of it with its scale and zero point, and those of the output."""
    kind = d.pick("int8", "uint8")
    return kind, [(d.bytes(kind, *shape), "N"), d.scales(), d.bytes(kind), d.scales(), d.bytes(kind)]


def quantized_pool(d):
    kind, inputs = eight_bit(d)
    if d.maybe(True, 0.2):
        return one_node("QLinearGlobalAveragePool", inputs, [kind], channels_last=d.pick(0, 1))
    options = {"kernel_shape": [3, 2], "strides": d.maybe([2, 2]), "ceil_mode": d.pick(0, 1)}
    options |= d.pick({}, {"pads": [1, 0, 1, 1]}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"})
    if d.maybe(True, 0.3):
        return one_node("NhwcMaxPool", inputs[:1], [kind], **options)
    options |= {"channels_last": d.pick(0, 1), "count_include_pad": d.pick(0, 1)}
    return one_node("QLinearAveragePool", inputs, [kind], **options)


def quantized_elementwise(d):
    kind, (x, scale, zero, *result) = eight_bit(d)
    name = d.pick("Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "Concat", "Where")
    other, options = [d.bytes(kind, *d.pick((), (7,), (4, 1, 1))), d.scales(), d.bytes(kind)], {}
    if name == "Concat":
        inputs, options = [*result, x, scale, zero, x, *other[1:]], {"axis": d.pick(1, -1)}
    elif name == "Where":
        inputs = [d.floats(7, 7) > 0, x, scale, zero, *other, *result]
    elif name == "Softmax":
        inputs = [x, scale, zero, np.float32(1 / 256), np.array(-128 * (kind == "int8"), kind)]
        options = {"axis": d.pick(None, 1, -2), "opset": d.pick(11, 13)}
    else:
        is_binary = name in ("Add", "Mul")
        inputs = [x, scale, zero, *other, *result] if is_binary else [x, scale, d.maybe(zero), *result]
        options = {"alpha": d.maybe(0.3)} if name == "LeakyRelu" else {}
    return one_node(f"QLinear{name}", inputs, [kind], **options)


def quantized_conv(d):
    kind, (x, scale, zero, _, y_zero) = eight_bit(d, (2, 4, 4, 4))
    group, each = d.pick(1, 2, 4), d.pick((), (8,))
    weight = [d.bytes("int8", 8, 4 // group, 3, 2), d.scales(*each), np.zeros(each, "int8")]
    inputs = [x, scale, zero, *weight, np.float32(0.4), y_zero, d.maybe(d.integers(-999, 999, 8))]
    options = {"channels_last": d.pick(0, 1), "pads": d.maybe([1, 0, 2, 1]), "strides": d.maybe([2, 1])}
    return one_node("QLinearConv", inputs, [kind], group=group, **options)


def rounding(d):
    kind, axis = d.pick("int8", "uint8", "int16", "uint16"), d.pick(None, 1, -1)
    each = d.pick((), (4,))
    parameters = [d.scales(*each), d.integers(0, 99, *each, dtype=kind)]
    if d.maybe(True):
        return one_node("QuantizeLinear", [(d.floats(2, 4, 4) * 4, "N"), *parameters], [kind], axis=axis)
    return one_node(
        "DequantizeLinear", [(d.integers(0, 127, 2, 4, 4, dtype=kind), "N"), *parameters], axis=axis
    )


def quantized_lstm(d):
    direction, kind = d.pick("forward", "reverse", "bidirectional"), d.pick("int8", "uint8")
    count = 1 + (direction == "bidirectional")
    each = d.pick((count,), (count, 32))
    inputs = [(d.floats(4, 3, 6), "TB"), d.bytes(kind, count, 6, 32), d.bytes(kind, count, 8, 32)]
    inputs += [d.maybe(d.floats(count, 64)), None, *(d.maybe((d.floats(count, 3, 8), ".B")) for _ in "hc")]
    inputs += [
        d.maybe(d.floats(count, 24)),
        *[d.scales(*each) / 4, np.full(each, 64 * (kind == "uint8"), kind)] * 2,
    ]
    options = {"direction": direction, "clip": d.maybe(0.8), "input_forget": d.maybe(1, 0.3)}
    return one_node("DynamicQuantizeLSTM", inputs, ["float32"] * 3, hidden_size=8, **options)


LAYERS = [
    *(fused_conv, fused_matmul, causal_conv, embedding, skip_norm, quantized_gemm, integer_matmul, few_bits),
    *(quantized_pool, quantized_elementwise, quantized_conv, rounding, quantized_lstm),
]


@pytest.mark.sample(3)
@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("layer", LAYERS)
def test_a_drawn_layer(layer, seed):
    agree(*layer(Draw(seed)))


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("op_type", "constants", "attributes"),
    [
        ("ImageScaler", [], {"scale": 0.5, "bias": [1.0, -2.0]}),
        ("Affine", [], {"alpha": 0.5, "beta": 2.0}),
        ("Scale", [], {"scale": 3.0}),
        ("ScaledTanh", [], {"alpha": 0.5, "beta": 2.0}),
        ("ParametricSoftplus", [], {"alpha": 0.5, "beta": 2.0}),
        ("Crop", [], {"border": [1, 2, 0, 1]}),
        ("Crop", [], {"border": [1, 2, 0, 1], "scale": [2, 3]}),
        ("DynamicSlice", [[1, -3], [9, -1], [3, 2]], {}),
    ],
)
def test_operators_that_onnx_has_dropped(op_type, constants, attributes):
    agree(*one_node(op_type, [(Draw(0).floats(2, 2, 5, 6), "N.HW"), *constants], version=9, **attributes))


@pytest.mark.slow
@pytest.mark.parametrize(("ceil_mode", "pads"), [(1, [0] * 4), (1, [1, 1, 0, 1]), (0, [1] * 4)])
def test_padding_counts_beyond_the_input_in_a_quantized_average(ceil_mode, pads):
    kind, inputs = eight_bit(Draw(0), (2, 3, 6, 7))
    inputs[0] = inputs[0][0], "N.HW"
    options = {"ceil_mode": ceil_mode, "pads": pads, "kernel_shape": [3, 2], "strides": [2, 2]}
    agree(*one_node("QLinearAveragePool", inputs, [kind], count_include_pad=1, **options))


def test_embeddings_refuse_a_mask_of_another_shape_and_negative_ids():
    d = Draw(0)
    ids, table = d.integers(0, 9, 2, 4), d.floats(9, 8)
    inputs = [(ids, "BS"), None, table, table, None, table[0], table[1], (ids % 2, "CT")]
    proto, feed = one_node("EmbedLayerNormalization", inputs, ["float32", "int32"])
    run = compiled(proto).run
    np.testing.assert_array_equal(run(feed)[1], (ids % 2).sum(1))
    with pytest.raises(RelaxkitError, match="the shape of the mask"):
        run(feed | {"x7": np.ones((2, 6), "int32")})
    with pytest.raises(RelaxkitError, match="ids that are not negative"):
        run(feed | {"x0": ids - 9})
