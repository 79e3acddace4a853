"""A Llama block with run-time weights, beside constant ones: `python -m benchmarks.parameters`."""

import functools
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.relax.frontend import nn

import relaxkit
from benchmarks import timing


class Block(nn.Module):
    def __init__(self, width: int, hidden: int, heads: int) -> None:
        self.heads, self.first, self.second = heads, *(nn.RMSNorm(width, -1, bias=False) for _ in range(2))
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        normed, (_, rows, width) = self.first(x), x.shape
        heads = (
            f(normed).reshape(1, rows, self.heads, width // self.heads) for f in (self.q, self.k, self.v)
        )
        mixed = nn.wrap_nested(relax.op.nn.attention(*(each._expr for each in heads)), "attention")
        x = x + self.o(mixed.reshape(1, rows, width))
        normed = self.second(x)
        return x + self.down(nn.silu(self.gate(normed)) * self.up(normed))


def exported(width: int, hidden: int, heads: int, **modes: str) -> tuple[tvm.IRModule, list[Any]]:
    """The module, whose entry is `forward`, and random weights for it."""
    spec = {"forward": {"x": nn.spec.Tensor((1, "rows", width), "float32"), "$": modes}}
    module, named = Block(width, hidden, heads).export_tvm(spec)
    rng = np.random.default_rng(0)
    shapes = [[int(size) for size in weight.shape] for _, weight in named]
    return module, [tvm.runtime.tensor(rng.standard_normal(s, np.float32) / s[-1] ** 0.5) for s in shapes]


def machine(module: tvm.IRModule, **options: Any) -> relax.VirtualMachine:
    target = relaxkit.host_target()
    executable = relax.build(module, target, relax_pipeline=relaxkit.get_pipeline(target, **options))
    return relax.VirtualMachine(executable, tvm.cpu())


def main() -> None:
    module, weights = exported(576, 1536, 9)
    names = [param.name for param in module["forward"].params[1:]]
    constant = relax.transform.BindParams("forward", dict(zip(names, weights, strict=True)))(module)
    lifted = machine(module, extra_passes=[relax.transform.LiftTransformParams()])
    ways = {
        "Constants": (machine(constant)["forward"], []),
        "Packed once": (lifted["forward"], lifted["forward_transform_params"](weights)),
        "Packed in each call": (machine(module)["forward"], weights),
    }
    rows = []
    for count in (1, 64):
        x = tvm.runtime.tensor(np.random.default_rng(1).standard_normal((1, count, 576), np.float32))
        calls = {name: functools.partial(run, x, *given) for name, (run, given) in ways.items()}
        for name, call in calls.items():
            timing.checked_error(name, call().numpy(), calls["Constants"]().numpy())
        times = timing.interleaved(calls, rounds=31, seconds=0.05, settle=0)
        rows.append({"Rows": count, **{f"{name} (ms)": 1e3 * time for name, time in times.items()}})
    timing.report("parameters", rows)


if __name__ == "__main__":
    main()
