"""Random chains of operators give the same result fused as stock TVM gives unfused."""

from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax

from tests.support import check_relax, rand, relax_module

op, nn = relax.op, relax.op.nn


def weights(*shape):
    return relax.const(rand(*shape) / max(shape) ** 0.5)


def sizes(x):
    return [getattr(dim, "value", dim) for dim in x.ty.shape]


def attend(x):
    return op.matmul(nn.softmax(op.matmul(x, op.permute_dims(x, [0, 1, 3, 2])) * relax.const(0.2)), x)


def gate(x, n):
    return nn.silu(op.matmul(x, weights(sizes(x)[-1], n))) * op.matmul(x, -weights(sizes(x)[-1], n))


# Each takes a tensor (batch, a, b, c) and a small number.
STEPS = {
    "linear": lambda x, n: op.matmul(x, weights(sizes(x)[-1], n)),
    "gate": gate,
    "attend": lambda x, n: attend(x),
    "conv": lambda x, n: nn.conv2d(x, weights(n, sizes(x)[1], 3, 1 + n % 3), 1 + n % 2, padding=1),
    "pool": lambda x, n: nn.max_pool2d(x, 3, 1 + n % 2, padding=1),
    "norm": lambda x, n: nn.rms_norm(x, weights(sizes(x)[-1]), -1, 0.1),
    "softmax": lambda x, n: nn.softmax(x, 1 + n % 3),
    "bias": lambda x, n: x + weights(sizes(x)[-1 - n % 3], *[1] * (n % 3)),
    "scale": lambda x, n: weights(sizes(x)[-1 - n % 3], *[1] * (n % 3)) * x,
    "activation": lambda x, n: [nn.relu, nn.gelu, nn.silu, op.tanh][n % 4](x),
    "centre": lambda x, n: x - op.mean(x, 1 + n % 3, keepdims=True) * relax.const(0.5),
    "permute": lambda x, n: op.permute_dims(x, [[0, 2, 1, 3], [0, 1, 3, 2], [0, 3, 1, 2]][n % 3]),
    "reshape": lambda x, n: op.reshape(x, [sizes(x)[0], *sizes(x)[:0:-1]]),
    "slice": lambda x, n: op.strided_slice(x, [1 + n % 3], [-2], [99]),
    "concat": lambda x, n: op.concat([x, -x], 1 + n % 3),
}
steps = st.tuples(
    st.sampled_from(list(STEPS)), st.integers(1, 20), st.sampled_from(["", "", "residual", "output"])
)


@settings(max_examples=5)
@given(st.tuples(*[st.sampled_from([1, 3, 5, 17])] * 3), st.lists(steps, min_size=3, max_size=8))
def test_random_graphs(shape, chain):
    def body(emit, x):
        values, outputs = [x], []
        for name, number, also in chain:
            x = emit(STEPS[name](x, number))
            earlier = [value for value in values if sizes(value)[1:] == sizes(x)[1:]]
            x = emit(x + earlier[0]) if also == "residual" and earlier else x
            outputs += [x] * (also == "output")
            values.append(x)
        return relax.Tuple([*outputs, x])

    check_relax(relax_module(body, x=("n", *shape)), [rand(1, *shape)], [rand(3, *shape)], tolerance=1e-4)
