"""Schedule an add and a matmul one step at a time, checking the result after each step."""

import numpy as np
import tvm
from tvm import s_tir
from tvm.script import tirx as T

import relaxkit
from relaxkit.debug import check_kernel

N = 256


@T.prim_func(s_tir=True)
def add(a: T.Buffer((N, N), "float32"), b: T.Buffer((N, N), "float32"), c: T.Buffer((N, N), "float32")):
    T.func_attr({"tirx.noalias": True})
    for i, j in T.grid(N, N):
        with T.sblock("add"):
            vi, vj = T.axis.remap("SS", [i, j])
            c[vi, vj] = a[vi, vj] + b[vi, vj]


def schedule_add(sch):
    rows, columns = sch.get_loops(sch.get_sblock("add"))
    _, lanes = sch.split(columns, [None, 16])
    sch.vectorize(lanes)
    sch.parallel(rows)


@T.prim_func(s_tir=True)
def matmul(a: T.Buffer((N, N), "float32"), b: T.Buffer((N, N), "float32"), c: T.Buffer((N, N), "float32")):
    T.func_attr({"tirx.noalias": True})
    for i, j, k in T.grid(N, N, N):
        with T.sblock("matmul"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                c[vi, vj] = T.float32(0)
            c[vi, vj] += a[vi, vk] * b[vk, vj]


def schedule_matmul(sch):
    block = sch.get_sblock("matmul")
    i, j, k = sch.get_loops(block)
    # A 4×16 tile of sums fits in the registers, and uses each loaded value several times.
    i_tile, i_inner = sch.split(i, [None, 4])
    j_tile, j_inner = sch.split(j, [None, 16])
    sch.reorder(j_tile, i_tile, k, i_inner, j_inner)
    sch.reverse_compute_at(sch.cache_write(block, 0, "local"), i_tile)
    sch.vectorize(j_inner)
    sch.unroll(i_inner)
    # Each thread keeps its own columns of b in its cache.
    sch.parallel(j_tile)
    # Zero the tile once, instead of testing for k == 0 in the inner loop.
    sch.decompose_reduction(block, k)


def schedule_matmul_badly(sch):
    """Reads a through a float16 copy. TVM allows it, and the checker names the step."""
    schedule_matmul(sch)
    copy = sch.cache_read(sch.get_sblock("matmul_update"), 1, "global")
    sch.unsafe_set_dtype(copy, 0, "float16")


def microseconds(kernel):
    built = tvm.tirx.build(kernel, relaxkit.host_target())
    tensors = [tvm.runtime.tensor(np.ones((N, N), "float32")) for _ in range(3)]
    return built.time_evaluator(built.entry_name, tvm.cpu(), number=3, repeat=3)(*tensors).min * 1e6


check = check_kernel(add, np.add, schedule_add)
print(f"add\n{check}\n")
assert check

# A finished Schedule serves as well as a function.
sch = s_tir.Schedule(matmul)
schedule_matmul(sch)
check = check_kernel(matmul, np.matmul, sch)
print(f"matmul\n{check}")
assert check
print(f"{microseconds(matmul):.0f} µs as written, {microseconds(sch.mod):.0f} µs scheduled\n")

check = check_kernel(matmul, np.matmul, schedule_matmul_badly)
print(*check.problems, sep="\n")
assert "unsafe_set_dtype" in check.broken_by
