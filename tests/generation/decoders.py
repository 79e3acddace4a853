"""Tiny decoders in the spellings that exporters use, and what ONNX Runtime generates with them."""

import itertools

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

VOCABULARY = 50
HEADS, WIDTH = 4, 16
HIDDEN = HEADS * WIDTH
LAST = 2**62


class Builder:
    """`b.Add(x, 1.0)` adds a node and returns its output's name. Numbers and arrays become initializers."""

    def __init__(self, dtype="float32"):
        self.dtype, self.random, self.names = np.dtype(dtype), np.random.default_rng(0), itertools.count()
        self.nodes, self.initializers, self.inputs, self.outputs = [], [], [], []

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [f"v{next(self.names)}" for _ in range(outputs)]
            self.nodes.append(helper.make_node(op, [*map(self.named, inputs)], names, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def named(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(self.dtype) if array.dtype == np.float64 else array
        self.initializers.append(numpy_helper.from_array(array, f"c{next(self.names)}"))
        return self.initializers[-1].name

    def table(self, rows, columns, scale=1.0):
        return self.named(self.random.standard_normal((rows, columns)) * scale)

    def linear(self, x, rows, columns):
        return self.MatMul(x, self.table(rows, columns, 1.5 / rows**0.5))

    def size(self, x, axis):
        return self.Gather(self.Shape(x), axis)

    def info(self, name, shape, dtype=None):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        return helper.make_tensor_value_info(name, kind, shape)

    def input(self, name, shape, dtype=None):
        self.inputs.append(self.info(name, shape, dtype))
        return name

    def output(self, name, value, shape):
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(self.info(name, shape))

    def model(self):
        graph = helper.make_graph(self.nodes, "decoder", self.inputs, self.outputs, self.initializers)
        opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def _rotary_angles(positions):
    return np.outer(np.arange(positions), 100.0 ** -np.linspace(0, 1, WIDTH // 2))


def _pasts(b, layer, groups):
    shape = ["batch", groups, "past", WIDTH]
    return [b.input(f"past_key_values.{layer}.{part}", shape) for part in ("key", "value")]


def _finish(b, logits, presents, groups):
    b.output("logits", logits, ["batch", "new", VOCABULARY])
    for i, present in enumerate(presents):
        b.output(f"present.{i // 2}.{('key', 'value')[i % 2]}", present, ["batch", groups, "total", WIDTH])
    return b.model()


def llama(groups=2, positions=400, dtype="float32", layers=2, then=lambda b, states: states[-1]):
    """Layers of RMSNorm, RoPE, grouped attention and a gated MLP. `then` takes their results so far."""
    b = Builder(dtype)
    ids = b.input("input_ids", ["batch", "new"], "int64")
    mask = b.input("attention_mask", ["batch", "total"], "int64")
    places = b.input("position_ids", ["batch", "new"], "int64")
    angles = np.tile(_rotary_angles(positions), 2)
    cos, sin = (b.Unsqueeze(b.Gather(f(angles), places), [1]) for f in (np.cos, np.sin))
    causal = b.LessOrEqual(b.Range(0, b.size(mask, 1), 1), b.Unsqueeze(places, [1, 3]))
    bias = b.Where(b.And(causal, b.Unsqueeze(b.Cast(mask, to=TensorProto.BOOL), [1, 2])), 0.0, -np.inf)

    def norm(x):
        root = b.Sqrt(b.Add(b.ReduceMean(b.Pow(x, 2.0), [-1]), 1e-5))
        return b.Mul(b.random.uniform(0.5, 1.5, HIDDEN), b.Mul(x, b.Div(1.0, root)))

    def heads(x, count):
        return b.Transpose(
            b.Reshape(b.linear(x, HIDDEN, count * WIDTH), [0, 0, count, WIDTH]), perm=[0, 2, 1, 3]
        )

    def rotated(x):
        first, second = b.Slice(x, [0], [WIDTH // 2], [3]), b.Slice(x, [WIDTH // 2], [LAST], [3])
        return b.Add(b.Mul(x, cos), b.Mul(b.Concat(b.Neg(second), first, axis=3), sin))

    def repeated(x):
        return b.Reshape(b.Expand(b.Unsqueeze(x, [2]), [1, 1, HEADS // groups, 1, 1]), [0, HEADS, -1, WIDTH])

    x, presents = b.Gather(b.table(VOCABULARY, HIDDEN), ids), []
    states = []
    for layer in range(layers):
        y = norm(x)
        q, news = rotated(heads(y, HEADS)), [rotated(heads(y, groups)), heads(y, groups)]
        presents += [b.Concat(*pair, axis=2) for pair in zip(_pasts(b, layer, groups), news, strict=True)]
        k, v = map(repeated, presents[-2:])
        scores = b.Add(b.Mul(b.MatMul(q, b.Transpose(k, perm=[0, 1, 3, 2])), WIDTH**-0.5), bias)
        mixed = b.Transpose(b.MatMul(b.Softmax(scores, axis=-1), v), perm=[0, 2, 1, 3])
        x = b.Add(x, b.linear(b.Reshape(mixed, [0, 0, HIDDEN]), HIDDEN, HIDDEN))
        y = norm(x)
        gate = b.linear(y, HIDDEN, 96)
        x = b.Add(x, b.linear(b.Mul(b.Mul(gate, b.Sigmoid(gate)), b.linear(y, HIDDEN, 96)), 96, HIDDEN))
        states.append(x)
        x = then(b, states)
    return _finish(b, b.linear(norm(x), HIDDEN, VOCABULARY), presents, groups)


def microsoft(groups=2, positions=40, dtype="float32", layers=2, **product):
    """As ONNX Runtime's model builder writes one: contributed operators, and 4-bit weights."""
    b, ms = Builder(dtype), {"domain": "com.microsoft"}
    ids = b.input("input_ids", ["batch", "new"], "int64")
    mask = b.input("attention_mask", ["batch", "total"], "int64")
    last = b.Cast(b.Sub(b.ReduceSum(mask, [1]), [1]), to=TensorProto.INT32)
    total = b.Cast(b.size(mask, 1), to=TensorProto.INT32)
    cos, sin = (b.named(f(_rotary_angles(positions))) for f in (np.cos, np.sin))

    def linear(x, columns):
        packed = b.random.integers(0, 256, (columns, HIDDEN // 32, 16), np.uint8)
        scales = b.random.uniform(0.02, 0.05, columns * HIDDEN // 32)
        return b.MatMulNBits(x, packed, scales, K=HIDDEN, N=columns, bits=4, block_size=32, **product, **ms)

    x, presents = b.Gather(b.table(VOCABULARY, HIDDEN), ids), []
    y = b.SimplifiedLayerNormalization(x, b.random.uniform(0.5, 1.5, HIDDEN), axis=-1, epsilon=1e-5)
    for layer in range(layers):
        mixed, *both = b.GroupQueryAttention(
            *(
                linear(y, (HEADS + 2 * groups) * WIDTH),
                "",
                "",
                *_pasts(b, layer, groups),
                last,
                total,
                cos,
                sin,
            ),
            **{"num_heads": HEADS, "kv_num_heads": groups, "do_rotary": 1, "outputs": 3, **ms},
        )
        presents += both
        gamma = b.random.uniform(0.5, 1.5, HIDDEN)
        y, _, _, x = b.SkipSimplifiedLayerNormalization(x, linear(mixed, HIDDEN), gamma, outputs=4, **ms)
        b.nodes[-1].output[1:3] = ["", ""]
    return _finish(b, linear(y, VOCABULARY), presents, groups)


def attending(*, mix=None, angles=None, scores=None):
    """One head of rotary attention.

    `mix(b, x)` changes the embeddings, `angles(b, places, total)` gives the rotary angles, and
    `scores(b, x)` changes the scores.
    """
    b = Builder()
    ids = b.input("input_ids", ["batch", "new"], "int64")
    total = b.size(b.input("attention_mask", ["batch", "total"], "int64"), 1)
    places = b.input("position_ids", ["batch", "new"], "int64")
    turns = angles(b, places, total) if angles else b.Gather(_rotary_angles(200), places)
    cos, sin = (f(b.Unsqueeze(b.Concat(turns, turns, axis=2), [1])) for f in (b.Cos, b.Sin))
    x = b.Gather(b.table(VOCABULARY, WIDTH), ids)
    x = b.Unsqueeze(mix(b, x) if mix else x, [1])

    def rotated(x):
        first, second = b.Slice(x, [0], [WIDTH // 2], [3]), b.Slice(x, [WIDTH // 2], [LAST], [3])
        return b.Add(b.Mul(x, cos), b.Mul(b.Concat(b.Neg(second), first, axis=3), sin))

    q, k, v = (b.linear(x, WIDTH, WIDTH) for _ in range(3))
    k, v = (b.Concat(*pair, axis=2) for pair in zip(_pasts(b, 0, 1), (rotated(k), v), strict=True))
    products = b.Mul(b.MatMul(rotated(q), b.Transpose(k, perm=[0, 1, 3, 2])), WIDTH**-0.5)
    causal = b.Where(b.LessOrEqual(b.Range(0, total, 1), b.Unsqueeze(places, [1, 3])), 0.0, -np.inf)
    weights = b.Softmax(b.Add(scores(b, products) if scores else products, causal), axis=-1)
    return _finish(b, b.linear(b.Squeeze(b.MatMul(weights, v), [1]), WIDTH, VOCABULARY), [k, v], 1)


def summing(
    *, window=0, shift=0, positions=40, length="new", past=True, merged=False, mix=None, dtype="float32"
):
    """No attention, so it compiles quickly: the logits follow from the sum of all embeddings so far.

    Its one past is (batch, features, length). `window` keeps only that many in the present, `shift` is
    added to the positions, and `merged` puts it behind an `If` whose cached branch takes only one token.
    `mix(b, x)` changes the embeddings.
    """
    b = Builder(dtype)
    ids = b.input("input_ids" if past else "x", ["batch", length], "int64")
    words, places, head = b.table(VOCABULARY, 8), b.table(positions + shift, 8), b.table(8, VOCABULARY)
    old = b.input("past_key_values.0.key", ["batch", 8, "past"]) if past else None

    def body(old, causal=True):
        start = b.size(old, 2) if old else 0
        at = b.Range(start, b.Add(start, b.size(ids, 1)), 1)
        x = b.Gather(words, ids)
        x = mix(b, x) if mix else x
        x = x if window else b.Add(x, b.Gather(places, b.Add(at, shift) if shift else at))
        x = b.Transpose(x, perm=[0, 2, 1])
        present = b.Concat(old, x, axis=2) if old else x
        keys, queries = b.Range(0, b.size(present, 2), 1), b.Unsqueeze(at, [1])
        seen = b.LessOrEqual(keys, queries if causal else b.Add(queries, 1000))
        seen = b.And(seen, b.Less(b.Sub(queries, keys), window)) if window else seen
        sums = b.MatMul(b.Where(seen, 1.0, 0.0), b.Transpose(present, perm=[0, 2, 1]))
        return b.MatMul(b.Sin(sums), head), b.Slice(present, [-window], [LAST], [2]) if window else present

    def branch(*arguments):
        outer, b.nodes = b.nodes, []
        outputs = [b.info(name, None) for name in body(*arguments)]
        inner, b.nodes = b.nodes, outer
        return helper.make_graph(inner, f"branch{next(b.names)}", [], outputs)

    if merged:
        branches = {"then_branch": branch(old, False), "else_branch": branch(None)}
        logits, present = b.If(b.input("use_cache_branch", [1], "bool"), outputs=2, **branches)
    else:
        logits, present = body(old)
    b.output("logits", logits, ["batch", length, VOCABULARY])
    if past:
        b.output("present.0.key", present, ["batch", 8, "total"])
    return b.model()


class Reference:
    """ONNX Runtime on a whole sequence at once. It shares no cache logic with what is tested."""

    def __init__(self, model):
        given = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(given, options)

    def logits(self, tokens):
        """A row for each token."""
        ids = np.array([tokens], np.int64)
        known = {
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(len(tokens))[None],
            "use_cache_branch": np.array([False]),
        }
        feed = {}
        for info in self.session.get_inputs():
            if info.name.startswith("past"):
                shape = [1, *(size if isinstance(size, int) else 0 for size in info.shape[1:])]
                feed[info.name] = np.zeros(shape, "float16" if "16" in info.type else "float32")
            else:
                feed[info.name] = known.get(info.name, ids)
        return self.session.run(["logits"], feed)[0][0]

    def greedy(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return tokens[len(prompt) :]
