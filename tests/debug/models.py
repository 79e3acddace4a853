"""Small ONNX models for the reports."""

import numpy as np
import onnx
import onnx.parser


def model(graph, **weights):
    """`graph` is in ONNX's text syntax. A weight is an array, or the shape of a random one."""
    proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> {graph}')
    random = np.random.default_rng(0)
    for name, given in weights.items():
        array = given if isinstance(given, np.ndarray) else random.uniform(0.1, 0.4, given).astype("float32")
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return proto


def mlp():
    return model(
        """mlp (float[batch, 64] x) => (float[batch, 10] y) {
            ["/hidden/MatMul"] a = MatMul(x, w1)
            ["/hidden/Add"] b = Add(a, b1)
            ["/hidden/Relu"] c = Relu(b)
            ["/head/MatMul"] y = MatMul(c, w2)
        }""",
        w1=(64, 32),
        b1=(32,),
        w2=(32, 10),
    )


def conv_bn_relu():
    return model(
        """block (float[batch, 16, 32, 32] image) => (float[batch, 32, 32, 32] features) {
            ["/stem/Conv"] a = Conv <pads = [1, 1, 1, 1]> (image, w)
            ["/stem/BatchNorm"] b = BatchNormalization(a, scale, shift, mean, variance)
            ["/stem/Relu"] features = Relu(b)
        }""",
        w=(32, 16, 3, 3),
        **dict.fromkeys(("scale", "shift", "mean", "variance"), (32,)),
    )


def layers(count):
    nodes = " ".join(
        f"a{n} = MatMul(x{n}, w{n}) b{n} = Softmax(a{n}) x{n + 1} = Mul(b{n}, x{n})" for n in range(count)
    )
    graph = f"deep (float[n, 16] x0) => (float[n, 16] x{count}) {{ {nodes} }}"
    return model(graph, **{f"w{n}": (16, 16) for n in range(count)})


def inputs(batch=4):
    return {"x": np.random.default_rng(1).standard_normal((batch, 64), np.float32)}


def branching():
    return model(
        """branching (float[n, 8] x, bool flag) => (float[n, 8] y) {
            [choice] y = If(flag) <
                then_branch = yes () => (float[n, 8] a) { product = MatMul(x, w) a = Relu(product) },
                else_branch = no () => (float[n, 8] b) { b = Exp(x) }
            >
        }""",
        w=(8, 8),
    )


def looping():
    return model(
        """looping (float[n, 8] x, int64 count) => (float[n, 8] y) {
            [repeat] y = Loop(count, "", x) <
                body = step (int64 i, bool go, float[n, 8] state) => (bool again, float[n, 8] next) {
                    again = Identity(go)
                    product = MatMul(state, w)
                    next = Tanh(product)
                }
            >
        }""",
        w=(8, 8),
    )
