"""Give the linear kernel a lower register tile, and measure what that costs. docs/kernels.md explains it."""

import statistics
import time
from dataclasses import dataclass

import numpy as np
import tvm

import relaxkit
from relaxkit.tir_kernels import pack_weights
from relaxkit.tir_kernels.cpu.linear import linear
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.formats.float32 import Float32
from relaxkit.tir_kernels.view import View

M, K, N = 120, 384, 1536


@dataclass(frozen=True)
class LowTile(Float32):
    rows: int

    def tile_rows(self, vectors: int) -> int:
        return self.rows


target = relaxkit.host_target()
machine, rng = Machine.of(target), np.random.default_rng(0)
x, w = rng.standard_normal((M, K), np.float32), rng.standard_normal((K, N), np.float32)
arguments = tvm.runtime.tensor(x), tvm.runtime.tensor(pack_weights(w, target)), tvm.runtime.empty((M, N))

kernels = {}
for fmt in (Float32(machine), LowTile(machine, 4), LowTile(machine, 2)):
    kernel = tvm.compile(linear(fmt, View.of((M, K)), N, (M, N)), target).jit()["main"]
    kernel(*arguments)
    np.testing.assert_allclose(arguments[-1].numpy(), x @ w, atol=1e-3)
    kernels[f"{fmt.tile(N).rows} × {fmt.tile(N).width}"] = kernel

times: dict[str, list[float]] = {name: [] for name in kernels}
for _ in range(100):
    for name, kernel in kernels.items():
        start = time.perf_counter()
        kernel(*arguments)
        times[name].append(time.perf_counter() - start)
for name, samples in times.items():
    print(f"tile {name}: {1e3 * statistics.median(samples):.2f} ms")
