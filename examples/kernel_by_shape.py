"""Choose a kernel by shape inside the IR, and measure what symbolic shapes cost against static ones."""

import functools
import timeit

import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

import relaxkit

WEIGHT = np.random.default_rng(0).standard_normal((512, 512), "float32")


@I.ir_module
class Module:
    @R.function(private=True)
    def one_row(x: R.Tensor((1, 512), "float32")) -> R.Tensor((1, 512), "float32"):
        return R.nn.relu(R.matmul(x, R.const(WEIGHT)))

    @R.function(private=True)
    def any_rows(x: R.Tensor(("n", 512), "float32")) -> R.Tensor(("n", 512), "float32"):
        return R.nn.relu(R.matmul(x, R.const(WEIGHT)))

    @R.function
    def main(x: R.Tensor(("n", 512), "float32")):
        n = T.int64()
        # Each function gets its own kernel, and the first is compiled for exactly one row.
        if n == 1:  # noqa: SIM108
            y = Module.one_row(x)
        else:
            y = Module.any_rows(x)
        return y


def build(module):
    target = relaxkit.host_target()
    executable = relax.build(module, target, relax_pipeline=relaxkit.get_pipeline(target))
    return relax.VirtualMachine(executable, tvm.cpu())["main"]


def without_branch(function):
    return tvm.IRModule({"main": function.with_attr("global_symbol", "main")})


chosen, symbolic = build(Module), build(without_branch(Module["any_rows"]))
for rows in (1, 64):
    static = build(without_branch(Module["any_rows"].bind_symbolic_vars({"n": rows})))
    x = np.random.default_rng(1).standard_normal((rows, 512), "float32")
    programs = {"static": static, "symbolic": symbolic, "chosen in the IR": chosen}
    calls = {name: functools.partial(program, tvm.runtime.tensor(x)) for name, program in programs.items()}
    for call in calls.values():
        np.testing.assert_allclose(call().numpy(), np.maximum(x @ WEIGHT, 0), atol=1e-3)
    # The rounds are interleaved, so that a busy moment slows all three alike.
    rounds = [[timeit.timeit(call, number=20) / 20 for call in calls.values()] for _ in range(25)]
    times = dict(zip(calls, np.median(rounds, axis=0), strict=True))
    report = (f"{name} {time * 1e6:.1f} µs ({time / times['static']:.2f}×)" for name, time in times.items())
    print(f"n = {rows}: {', '.join(report)}")
