"""A transformer block, a decoder layer and a CNN, small enough to emulate, as exporters spell them."""

import numpy as np

from tests.frontend.support import model, rand

WIDTH, HEADS, HEAD, WORDS = 48, 4, 12, 50


def _weights(**shapes):
    return {
        name: rand(seed, *shape) / np.sqrt(np.prod(shape[1:]) if len(shape) == 4 else shape[0]).astype("f")
        for seed, (name, shape) in enumerate(shapes.items())
    }


def encoder():
    square = WIDTH, WIDTH
    projections = "".join(
        f"""{x}0 = MatMul(h, w{x})  {x}1 = Add({x}0, bias)  {x}2 = Reshape({x}1, split)
        {x} = Transpose<perm={order}>({x}2)\n"""
        for x, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    return model(
        f"""(int64[batch, length] ids, float[batch, length] mask) => (float[batch, length, {WIDTH}] y) {{
        e = Gather(table, ids)
        h = LayerNormalization(e, gain, bias)
        {projections}
        m0 = Unsqueeze(mask, axes)  m1 = Sub(one, m0)  m = Mul(m1, lowest)
        s0 = MatMul(q, k)  s1 = Div(s0, root)  s = Add(s1, m)  p = Softmax(s)
        a0 = MatMul(p, v)  a1 = Transpose<perm=[0, 2, 1, 3]>(a0)  a = Reshape(a1, merge)
        o0 = MatMul(a, wo)  o = Add(o0, h)
        n = LayerNormalization(o, gain, bias)
        u0 = MatMul(n, up)  u = Gelu(u0)  d0 = MatMul(u, down)  d = Add(d0, n)
        y = LayerNormalization(d, gain, bias)
        }}""",
        opset=20,
        **_weights(wq=square, wk=square, wv=square, wo=square, up=(WIDTH, 100), down=(100, WIDTH)),
        table=rand(9, WORDS, WIDTH),
        gain=rand(10, WIDTH),
        bias=rand(11, WIDTH),
        split=[0, 0, HEADS, HEAD],
        merge=[0, 0, WIDTH],
        axes=[1, 2],
        one=1.0,
        lowest=np.finfo(np.float32).min,
        root=HEAD**0.5,
    )


def encoder_inputs(batch, length):
    ids = np.random.default_rng(0).integers(0, WORDS, (batch, length))
    return {"ids": ids, "mask": (np.arange(length) <= length // (1 + np.arange(batch)[:, None])).astype("f")}


def decoder():
    """RMSNorm, RoPE, one key head for all queries, a cache, and a gated MLP."""

    def rms(x, y):
        return f"""{y}0 = Pow({x}, two)  {y}1 = ReduceMean<axes=[-1]>({y}0)  {y}2 = Add({y}1, epsilon)
        {y}3 = Sqrt({y}2)  {y}4 = Div({x}, {y}3)  {y} = Mul({y}4, gain)"""

    def heads(x):
        return (
            f"{x}0 = MatMul(h, w{x})  {x}1 = Reshape({x}0, split)  {x} = Transpose<perm=[0, 2, 1, 3]>({x}1)"
        )

    def rope(x):
        return f"""{x}a = Slice({x}, zero, half, last)  {x}b = Slice({x}, half, whole, last)  {x}n = Neg({x}b)
        {x}j = Concat<axis=-1>({x}n, {x}a)  {x}c = Mul({x}, cos)
        {x}s = Mul({x}j, sin)  {x}r = Add({x}c, {x}s)"""

    cache, table = f"float[1, 1, past, {HEAD}]", f"float[length, {HEAD}]"
    return model(
        f"""(float[1, length, {WIDTH}] x, {cache} old_k, {cache} old_v, {table} cos, {table} sin)
        => (float[1, length, {WIDTH}] y, float[1, 1, total, {HEAD}] keys) {{
        {rms("x", "h")}  {heads("q")}  {heads("k")}  {heads("v")}  {rope("q")}  {rope("k")}
        keys = Concat<axis=2>(old_k, kr)  values = Concat<axis=2>(old_v, v)
        kt = Transpose<perm=[0, 1, 3, 2]>(keys)  s0 = MatMul(qr, kt)
        size = Shape<start=2>(s0)  hidden = Expand(lowest, size)
        past1 = Shape<start=2, end=3>(old_k)  past0 = Squeeze(past1)  first = Add(past0, step)
        mask = Trilu(hidden, first)  s = Add(s0, mask)  p = Softmax(s)
        a0 = MatMul(p, values)  a1 = Transpose<perm=[0, 2, 1, 3]>(a0)  a = Reshape(a1, merge)
        o0 = MatMul(a, wo)  o = Add(o0, x)  {rms("o", "n")}
        g0 = MatMul(n, gate)  g1 = Sigmoid(g0)  g = Mul(g0, g1)  u = MatMul(n, up)  f = Mul(g, u)
        d = MatMul(f, down)  y = Add(d, o)
        }}""",
        **_weights(wq=(WIDTH, WIDTH), wk=(WIDTH, HEAD), wv=(WIDTH, HEAD), wo=(WIDTH, WIDTH)),
        **_weights(gate=(WIDTH, 72), up=(WIDTH, 72), down=(72, WIDTH)),
        gain=rand(10, WIDTH),
        split=[0, 0, -1, HEAD],
        merge=[0, 0, WIDTH],
        zero=[0],
        half=[HEAD // 2],
        whole=[HEAD],
        last=[-1],
        two=2.0,
        step=1,
        epsilon=1e-5,
        lowest=np.finfo(np.float32).min,
    )


def decoder_inputs(past, length):
    (old_k, old_v), angles = rand(0, 2, 1, 1, past, HEAD), rand(1, length, HEAD)
    tables = {"cos": np.cos(angles), "sin": np.sin(angles)}
    return {"x": rand(2, 1, length, WIDTH), "old_k": old_k, "old_v": old_v, **tables}


def cnn():
    return model(
        """(float[batch, 3, height, width] x) => (float[batch, 10] y) {
        a0 = Conv<strides=[2, 2], pads=[2, 2, 2, 2]>(x, stem, bias)  a1 = Relu(a0)
        a = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(a1)
        b0 = Conv<pads=[1, 1, 1, 1]>(a, square)  b1 = BatchNormalization(b0, bias, bias, bias, variance)
        b2 = Add(b1, a)  b = Relu(b2)
        c = Conv<group=16, pads=[1, 1, 1, 1]>(b, depthwise)
        d = Conv<group=2>(c, grouped)
        e0 = GlobalAveragePool(d)  e = Flatten(e0)
        z = Gemm<transB=1>(e, classes)  y = Softmax(z)
        }""",
        **_weights(stem=(16, 3, 5, 5), square=(16, 16, 3, 3), depthwise=(16, 1, 3, 3), grouped=(20, 8, 1, 1)),
        classes=rand(8, 10, 20),
        bias=rand(9, 16),
        variance=np.exp(rand(10, 16)),
    )
