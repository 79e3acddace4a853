import numpy as np
import pytest
import tvm
from tvm import relax, s_tir, tirx
from tvm.script import tirx as T

import relaxkit
from relaxkit import RelaxkitError
from relaxkit.debug import check_calls, check_kernel
from tests.debug import models

n = tirx.Var("n", "int64")


@T.prim_func(s_tir=True)
def matmul(
    a: T.Buffer((n, 24), "float32"), b: T.Buffer((24, 16), "float32"), c: T.Buffer((n, 16), "float32")
):
    for i, j, k in T.grid(n, 16, 24):
        with T.sblock("c"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                c[vi, vj] = T.float32(0)
            c[vi, vj] += a[vi, vk] * b[vk, vj]


@T.prim_func(s_tir=True)
def two_stages(a: T.Buffer((17,), "float32"), c: T.Buffer((16,), "float32")):
    b = T.sblock_alloc_buffer((17,), "float32")
    for i in range(17):
        with T.sblock("b"):
            vi = T.axis.spatial(17, i)
            b[vi] = a[vi] * 2
    for i in range(16):
        with T.sblock("c"):
            vi = T.axis.spatial(16, i)
            T.reads(b[vi])
            T.writes(c[vi])
            c[vi] = b[vi] + b[vi + 1]


def tile(sch):
    i, j, k = sch.get_loops(sch.get_sblock("c"))
    outer, inner = sch.split(i, [None, 4])
    sch.reorder(outer, k, inner, j)
    sch.vectorize(j)
    sch.parallel(outer)


def test_a_good_schedule_is_run_after_each_step():
    check = check_kernel(matmul, np.matmul, tile)
    assert check and check.broken_by is None
    words = ["before scheduling", "split", "reorder", "vectorize", "parallel"]
    assert all(word in step and error < 1e-5 for word, (step, error) in zip(words, check.errors, strict=True))


def test_the_step_that_breaks_the_result_is_named():
    sch = s_tir.Schedule(matmul)
    block = sch.get_sblock("c")
    sch.split(sch.get_loops(block)[0], [None, 4])
    sch.unsafe_set_dtype(sch.cache_read(block, 0, "global"), 0, "float16")
    sch.unroll(sch.get_loops(block)[1])
    check = check_kernel(matmul, np.matmul, sch)
    assert not check and "unsafe_set_dtype" in check.broken_by
    assert "unroll" not in str(check) and "output 0 at [" in check.problems[0]


def test_a_missing_read_is_reported_with_the_step_that_it_misleads():
    def schedule(sch):
        sch.compute_at(sch.get_sblock("b"), sch.get_loops(sch.get_sblock("c"))[0])

    check = check_kernel(two_stages, lambda a: 2 * a[:-1] + 2 * a[1:], schedule)
    assert check.problems[0] == "block 'c' reads b[vi:vi + 2], but T.reads declares b[vi]"
    assert "compute_at" in check.broken_by


def test_a_buffer_that_is_missing_from_the_writes():
    @T.prim_func(s_tir=True)
    def kernel(a: T.Buffer((8,), "float32"), b: T.Buffer((8,), "float32"), c: T.Buffer((8,), "float32")):
        for i in range(8):
            with T.sblock("both"):
                vi = T.axis.spatial(8, i)
                T.reads(a[vi])
                T.writes(b[vi])
                b[vi] = a[vi]
                c[vi] = -a[vi]

    check = check_kernel(kernel, lambda a: (a, -a), outputs=2)
    assert check.problems == ("block 'both' writes c[vi], but T.writes declares nothing of it",)


def test_a_spatial_axis_that_should_be_a_reduction():
    @T.prim_func(s_tir=True)
    def kernel(a: T.Buffer((8, 5), "float32"), b: T.Buffer((8,), "float32")):
        for i, k in T.grid(8, 5):
            with T.sblock("sum"):
                vi, vk = T.axis.remap("SS", [i, k])
                if vk == 0:
                    b[vi] = T.float32(0)
                b[vi] += a[vi, vk]

    (problem,) = check_kernel(kernel, lambda a: a.sum(1)).problems
    assert "axis vk is spatial" in problem and "reduction" in problem


def test_padding_and_gathers_are_not_mistakes():
    @T.prim_func(s_tir=True)
    def kernel(a: T.Buffer((n,), "float32"), at: T.Buffer((n,), "int64"), b: T.Buffer((n,), "float32")):
        for i in range(n):
            with T.sblock("b"):
                vi = T.axis.spatial(n, i)
                b[vi] = T.if_then_else(vi > 0, a[vi - 1], T.float32(0)) + a[at[vi]]

    assert check_kernel(kernel, lambda a, at: np.pad(a[:-1], (1, 0)) + a[at])


def test_a_buffer_that_is_too_small_is_reported_instead_of_overrun():
    @T.prim_func(s_tir=True)
    def kernel(a: T.Buffer((4, 6), "float32"), b: T.Buffer((4, 6), "float32")):
        for i, j in T.grid(4, 6):
            with T.sblock("b"):
                vi, vj = T.axis.remap("SS", [i, j])
                b[vj, vi] = a[vi, vj]

    assert check_kernel(kernel, np.transpose).problems == (
        "axis 0 of b is indexed with 4, but its size is 4",
    )


@pytest.mark.parametrize(
    ("reference", "inputs", "problem"),
    [
        (
            lambda a, b: (a @ b).T,
            None,
            "buffer c has the shape (37, 16), but the reference's result has (16, 37)",
        ),
        (lambda a, b: a @ b > 0, None, "buffer c is float32, but the reference's result is bool"),
        (
            np.matmul,
            [np.ones((3, 24)), np.ones((24, 16), "f")],
            "buffer a is float32, but the input is float64",
        ),
        (lambda a, b: a @ b + 1, None, "wrong before scheduling: output 0 at"),
    ],
)
def test_shapes_dtypes_and_values(reference, inputs, problem):
    assert check_kernel(matmul, reference, inputs=inputs).problems[0].startswith(problem)


def test_an_output_that_is_not_initialized():
    @T.prim_func(s_tir=True)
    def kernel(a: T.Buffer((5,), "float32"), b: T.Buffer((), "float32")):
        for k in range(5):
            with T.sblock("sum"):
                vk = T.axis.reduce(5, k)
                b[()] += a[vk]

    assert "is nan" in check_kernel(kernel, np.sum).problems[0]


def test_relaxkits_own_kernels_pass():
    target = relaxkit.host_target()
    assert check_kernel(relaxkit.tir_kernels.matmul("m", 20, 70, target), np.matmul, dims={"m": 9})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: check_kernel("matmul", np.matmul), "expected a PrimFunc"),
        (lambda: check_kernel(matmul, np.matmul, dims={"m": 3}), "no dimension or scalar 'm'"),
        (lambda: check_kernel(matmul, np.matmul, dims={"n": -1}), "whole number"),
        (lambda: check_kernel(matmul, np.matmul, outputs=4), "has 3 buffers"),
        (lambda: check_kernel(matmul, np.matmul, s_tir.Schedule(two_stages)), "not made from this kernel"),
        (lambda: check_kernel(matmul, np.matmul, target="cuda"), "on the CPU"),
        (lambda: check_calls(matmul), "expected an IRModule"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(RelaxkitError, match=message):
        call()


def calling(out_shape, dtype="float32", arguments=2):
    rows = tirx.Var("rows", "int64")
    params = [
        relax.Var("a", relax.TensorType([rows, 24], "float32")),
        relax.Var("b", relax.TensorType([24, 16], "float32")),
    ]
    builder = relax.BlockBuilder()
    kernel = builder.add_func(matmul, "matmul")
    with builder.function("main", params):
        call = relax.call_tir(kernel, params[:arguments], relax.TensorType(out_shape(rows), dtype))
        builder.emit_func_output(builder.emit(call, "y"))
    return builder.get()


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (
            (lambda rows: [rows, 17],),
            "output 0 is declared as rows×17 float32, but the kernel's c is rows×16 float32",
        ),
        ((lambda rows: [rows + 1, 16],), "declared as (rows + 1)×16"),
        ((lambda rows: [rows * 16],), "declared as (16*rows) float32"),
        ((lambda rows: [rows, 16], "float16"), "declared as rows×16 float16"),
        ((lambda rows: [rows, 16], "float32", 1), "1 arguments and 1 outputs to 3 parameters"),
    ],
)
def test_a_call_that_disagrees_with_its_kernel(arguments, problem):
    (found,) = check_calls(calling(*arguments)).problems
    assert found.startswith("main, y = call_tir(matmul): ") and problem in found


def test_right_calls_pass():
    assert check_calls(calling(lambda rows: [rows, 16]))
    steps = [relaxkit.passes.FuseLinear(), relaxkit.passes.LowerToKernels(relaxkit.host_target())]
    lowered = tvm.transform.Sequential(steps)(relaxkit.from_onnx(models.mlp()))
    assert "call_tir" in lowered["main"].script() and check_calls(lowered)


def test_a_kernel_that_raises():
    @T.prim_func(s_tir=True)
    def kernel(a: T.Buffer((1,), "float32"), b: T.Buffer((1,), "float32")):
        assert a[0] > T.float32(100), "too small"
        b[0] = a[0]

    assert "cannot be built or run: too small" in check_kernel(kernel, lambda a: a).problems[0]
