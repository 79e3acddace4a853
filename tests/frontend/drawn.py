"""Models of one node, whose attributes, inputs and ways of declaring them are drawn from a seed."""

import random

import numpy as np
import onnx
from onnx import helper

from tests.frontend.support import assert_same, compiled, oracle


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.arrays = np.random.default_rng(seed)

    def pick(self, *options):
        return self.choice(options)

    def maybe(self, value, chance=0.5):
        return value if self.random() < chance else None

    def floats(self, *shape):
        return self.arrays.standard_normal(shape).astype("float32")

    def scales(self, *shape):
        return np.float32(self.arrays.uniform(0.02, 0.06, shape))

    def integers(self, low, high, *shape, dtype="int32"):
        return self.arrays.integers(low, high, shape).astype(dtype)

    def bytes(self, dtype, *shape):
        """Seven bits, since ONNX Runtime's sums of pairs saturate on AVX2 with eight."""
        return self.integers(*((0, 128) if dtype == "uint8" else (-64, 64)), *shape, dtype=dtype)


def one_node(op_type, inputs, outputs=("float32",), version=17, **attributes):
    """An input is None, a constant, or a pair of an array and, for each axis, a letter or "." if it is fixed.

    Returns the model and its feed. `outputs` are their types, and attributes that are None are left out.
    """
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    graph, feed = helper.make_graph([], "g", [], []), {}
    for name, x in zip(names, inputs, strict=True):
        if isinstance(x, tuple):
            feed[name] = array = np.asarray(x[0])
            shape = [n if c == "." else c for n, c in zip(array.shape, x[1].ljust(9, "."), strict=False)]
            graph.input.append(_declared(name, array.dtype, shape))
        elif name:
            graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(x), name))
    graph.output.extend(_declared(f"y{i}", dtype, None) for i, dtype in enumerate(outputs))
    domain = "" if version < 10 else "com.microsoft"
    graph.node.append(
        helper.make_node(op_type, names, [y.name for y in graph.output], domain=domain, **attributes)
    )
    imports = [helper.make_opsetid("", version), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=imports), feed


def _declared(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def both(proto, feed):
    """Our outputs and ONNX Runtime's."""
    theirs = oracle(proto).run(None, feed)
    return compiled(proto).run(feed), theirs


def agree(proto, feed):
    """An 8-bit result may round either way where it lies between two steps, which few do."""
    for ours, theirs in zip(*both(proto, feed), strict=True):
        if theirs.dtype.itemsize == 1:
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            steps = np.abs(ours.astype(int) - theirs)
            assert steps.max() <= 1 and steps.mean() < 0.2
        else:
            assert_same([ours], [theirs])
