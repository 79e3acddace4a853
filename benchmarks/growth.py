"""How compile time and memory grow with a graph's depth and width. Each compile has a process of its own."""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable

import numpy as np
import onnx

from benchmarks.timing import report

_HEADER = '<ir_version: 9, opset_import: ["": 18]> g '
_WORKER = """
import json, resource, sys, time
sys.modules["torch"] = None
import relaxkit
from benchmarks import growth
def compile(size):
    model, start = growth.GRAPHS[sys.argv[1]][0](size), time.perf_counter()
    compiled = relaxkit.compile(model, cache=False)
    seconds = time.perf_counter() - start
    growth.check(model, compiled)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
compile(4)  # Imports the compiler.
print(json.dumps(compile(int(sys.argv[2]))))
"""


def _model(signature: str, nodes: list[str], weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f"{_HEADER}{signature} {{ {' '.join(nodes)} }}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array, np.float32), name) for name, array in weights.items()
    )
    return model


def layers(size: int) -> onnx.ModelProto:
    random, count = np.random.default_rng(0), size // 4
    nodes = [
        f"a{i} = MatMul(x{i}, w{i}) b{i} = Add(a{i}, c{i}) t{i} = Tanh(b{i}) x{i + 1} = Add(t{i}, x{i})"
        for i in range(count)
    ]
    weights = {f"w{i}": random.normal(0, 1e-3, (32, 32)) for i in range(count)}
    weights |= {f"c{i}": random.normal(0, 1e-2, 32) for i in range(count)}
    return _model(f"(float[N,32] x0) => (float[N,32] x{count})", nodes, weights)


def elementwise(size: int) -> onnx.ModelProto:
    steps = ["Mul(x{0}, c{0})", "Tanh(x{0})", "Add(x{0}, c{0})", "Abs(x{0})"]
    nodes = [f"x{i + 1} = {steps[i % 4].format(i)}" for i in range(size)]
    weights = {f"c{i}": np.array(0.5 + i / size) for i in range(0, size, 2)}
    return _model(f"(float[N,32] x0) => (float[N,32] x{size})", nodes, weights)


def concat(size: int) -> onnx.ModelProto:
    nodes = [f"t{i} = Add(x, c{i})" for i in range(size)]
    nodes.append(f"y = Concat<axis=1>({', '.join(f't{i}' for i in range(size))})")
    weights = {f"c{i}": np.array(i) for i in range(size)}
    return _model(f"(float[N,8] x) => (float[N,{8 * size}] y)", nodes, weights)


def total(size: int) -> onnx.ModelProto:
    names = [f"x{i}" for i in range(size)]
    inputs = ", ".join(f"float[N,8] {name}" for name in names)
    return _model(f"({inputs}) => (float[N,8] y)", [f"y = Sum({', '.join(names)})"], {})


def split(size: int) -> onnx.ModelProto:
    nodes = [f"{', '.join(f't{i}' for i in range(size))} = Split<axis=1, num_outputs={size}>(x)"]
    nodes += [f"y{i} = Relu(t{i})" for i in range(size)]
    outputs = ", ".join(f"float[N,8] y{i}" for i in range(size))
    return _model(f"(float[N,{8 * size}] x) => ({outputs})", nodes, {})


def heads(size: int) -> onnx.ModelProto:
    weights = {f"w{i}": np.random.default_rng(i).normal(size=(32, 8)) for i in range(size)}
    outputs = ", ".join(f"float[N,8] y{i}" for i in range(size))
    return _model(
        f"(float[N,32] x) => ({outputs})", [f"y{i} = MatMul(x, w{i})" for i in range(size)], weights
    )


_DEPTHS, _WIDTHS = (200, 2000, 20000), (50, 150, 500)
GRAPHS: dict[str, tuple[Callable[[int], onnx.ModelProto], tuple[int, ...]]] = {
    **{graph.__name__: (graph, _DEPTHS) for graph in (layers, elementwise)},
    **{graph.__name__: (graph, _WIDTHS) for graph in (concat, total, split, heads)},
}


def check(model: onnx.ModelProto, compiled: object) -> None:
    from onnx.reference import ReferenceEvaluator

    random = np.random.default_rng(0)
    shapes = {v.name: [dim.dim_value or 3 for dim in v.type.tensor_type.shape.dim] for v in model.graph.input}
    inputs = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    for found, wanted in zip(compiled.run(inputs), ReferenceEvaluator(model).run(None, inputs), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", default=list(GRAPHS), help=", ".join(GRAPHS))
    rows = []
    for name in parser.parse_args().graphs:
        for size in GRAPHS[name][1]:
            output = subprocess.check_output([sys.executable, "-c", _WORKER, name, str(size)])
            seconds, megabytes = json.loads(output)
            each = 1e3 * seconds / size
            rows.append(
                {"Graph": name, "Size": size, "Seconds": seconds, "ms each": each, "Peak MB": megabytes}
            )
    report("growth", rows)


if __name__ == "__main__":
    main()
