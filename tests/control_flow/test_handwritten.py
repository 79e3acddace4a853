"""Hand-written Relax through `get_pipeline` and the plain VM."""

# Relax has no conditional expression.
# ruff: noqa: SIM108

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

import relaxkit
from relaxkit.passes.control_flow import NormalizeControlFlow
from relaxkit.passes.control_flow.branches import OutlineBranches
from relaxkit.passes.control_flow.recursion import FlattenTailCalls
from tests.support import calling_a_general_kernel, check_relax

X = np.random.default_rng(0).standard_normal((3, 5)).astype("float32")


def build(module):
    target = relaxkit.host_target()
    assert relax.analysis.check_well_formed(NormalizeControlFlow()(module))
    vm = relax.VirtualMachine(
        relax.build(module, target, relax_pipeline=relaxkit.get_pipeline(target)), tvm.cpu()
    )

    def call(*args, name="main"):
        result = vm[name](*(tvm.runtime.tensor(a) if isinstance(a, np.ndarray) else a for a in args))
        return result.numpy() if hasattr(result, "numpy") else [item.numpy() for item in result]

    return call


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@I.ir_module
class Temporaries:
    """TVM's planner gives the second branch, and the code after it, the first branch's storage."""

    @R.function
    def main(x: R.Tensor((3, 5), "float32"), flag: R.Tensor((), "bool")):
        if flag:
            y = R.nn.softmax(R.nn.softmax(R.exp(x)))
        else:
            y = R.nn.softmax(R.nn.softmax(R.negative(x)))
        return R.nn.softmax(R.nn.softmax(y))


def test_branches_with_temporaries_of_one_size():
    run = build(Temporaries)
    for flag, inner in ((False, -X), (True, np.exp(X))):
        np.testing.assert_allclose(
            run(X, np.array(flag)), softmax(softmax(softmax(softmax(inner)))), rtol=1e-5
        )


def test_branch_on_a_shape_with_tuples_and_a_helper():
    @I.ir_module
    class Module:
        @R.function(private=True)
        def both(x: R.Tensor(("a", "b"), "float32")):
            return R.sum(x, axis=0), R.sum(x, axis=1)

        @R.function
        def main(x: R.Tensor(("n", "m"), "float32")):
            n, m = T.int64(), T.int64()
            if n > m:
                pair = Module.both(R.reshape(x, (m, n)))
            else:
                pair = Module.both(R.exp(x))
            return pair[1], pair[0]

    run = build(Module)
    for x, seen in ((X, np.exp(X)), (X.T.copy(), X.T.reshape(3, 5))):
        for actual, expected in zip(run(x), (seen.sum(1), seen.sum(0)), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_a_match_cast_inside_a_branch_still_checks_the_outer_dimension():
    @I.ir_module
    class Module:
        @R.function
        def main(
            x: R.Tensor(("n",), "float32"), y: R.Tensor(ndim=1, dtype="float32"), flag: R.Tensor((), "bool")
        ):
            n = T.int64()
            if flag:
                checked = R.match_cast(y, R.Tensor((n,), "float32"))
                z = R.exp(checked)
            else:
                z = x
            return z

    run = build(Module)
    np.testing.assert_allclose(run(X[0], X[1], np.array(True)), np.exp(X[1]), rtol=1e-6)
    np.testing.assert_array_equal(run(X[0], X[1, :2], np.array(False)), X[0])
    with pytest.raises(RuntimeError, match="match_cast"):
        run(X[0], X[1, :2], np.array(True))


@I.ir_module
class Recursive:
    @R.function
    def main(count: R.Tensor((), "int64"), x: R.Tensor(("n",), "int64")) -> R.Tensor(("n",), "int64"):
        if R.greater(count, R.const(0, "int64")):
            y = Recursive.main(R.subtract(count, R.const(1, "int64")), R.add(x, count))
        else:
            y = x
        return y

    @R.function
    def nested(count: R.Tensor((), "int64")) -> R.Tensor((), "int64"):
        if R.greater(count, R.const(0, "int64")):
            y = R.add(Recursive.nested(R.subtract(count, R.const(1, "int64"))), count)
        else:
            y = count
        return y


@pytest.fixture(scope="module")
def recursive():
    return build(Recursive)


@pytest.mark.parametrize("count", [0, 1, 2, 3, 100_000])
def test_tail_recursion_has_no_depth_limit(recursive, count):
    np.testing.assert_array_equal(
        recursive(np.array(count), np.arange(3)), np.arange(3) + count * (count + 1) // 2
    )


def test_other_recursion_raises_before_the_stack_overflows(recursive):
    with pytest.raises(ValueError, match="calls nest more than"):
        recursive(np.array(100_000), name="nested")
    assert recursive(np.array(1400), name="nested") == 1400 * 1401 // 2


def test_only_tail_calls_are_flattened():
    names = {name.name_hint for name in FlattenTailCalls()(Recursive).get_global_vars()}
    assert "main_step" in names
    assert "nested_step" not in names


def test_a_scalar_parameter_and_a_local_function():
    @I.ir_module
    class Module:
        @R.function
        def repeat(k: T.int64, x: R.Tensor((3, 5), "float32")) -> R.Tensor((3, 5), "float32"):
            if k > 0:
                y = Module.repeat(k - 1, R.add(x, x))
            else:
                y = x
            return y

        @R.function
        def main(k: T.int64, x: R.Tensor((3, 5), "float32")):
            @R.function
            def shifted(z: R.Tensor((3, 5), "float32")) -> R.Tensor((3, 5), "float32"):
                return R.subtract(z, x)

            return shifted(Module.repeat(k, x))

    run = build(Module)
    np.testing.assert_allclose(run(3, X), 7 * X, rtol=1e-6)
    np.testing.assert_array_equal(run(-2, X), 0 * X)


def test_callbacks_keep_their_order_and_are_not_fused_away():
    seen = []
    tvm.register_global_func("tests.note", lambda tag, x: seen.append((tag, x.numpy())), override=True)

    @I.ir_module
    class Module:
        @R.function(pure=False)
        def main(x: R.Tensor((3, 5), "float32"), flag: R.Tensor((), "bool")):
            product = R.multiply(x, x)
            R.call_packed("tests.note", "product", product, ty_args=R.Tuple())
            total = R.add(product, x)
            if flag:
                R.call_packed("tests.note", "branch", R.negative(total), ty_args=R.Tuple())
                y = total
            else:
                y = x
            R.call_packed("tests.note", "unused", R.exp(y), ty_args=R.Tuple())
            return y

    run = build(Module)
    run(X, np.array(True))
    run(X, np.array(False))
    total = X * X + X
    expected = [
        ("product", X * X),
        ("branch", -total),
        ("unused", np.exp(total)),
        ("product", X * X),
        ("unused", np.exp(X)),
    ]
    assert [tag for tag, _ in seen] == [tag for tag, _ in expected]
    for (_, actual), (_, wanted) in zip(seen, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-6)


def test_an_assertion_on_a_shape_is_compiled_and_kept():
    @I.ir_module
    class Module:
        @R.function(pure=False)
        def main(x: R.Tensor(("n", 5), "float32")):
            n = T.int64()
            R.assert_op(n < 3, format="too many rows")
            return R.exp(x)

    assert "assert_op" not in NormalizeControlFlow()(Module).script()
    run = build(Module)
    with pytest.raises(ValueError, match="too many rows"):
        run(X)
    np.testing.assert_allclose(run(X[:2]), np.exp(X[:2]), rtol=1e-6)


def test_users_kernels_are_kept_as_scheduled_or_scheduled_for_them():
    @T.prim_func(private=True, s_tir=True)
    def double(a: T.Buffer((512, 512), "float32"), b: T.Buffer((512, 512), "float32")):
        for i, j in T.grid(512, 512):
            with T.sblock("double"):
                row, column = T.axis.remap("SS", [i, j])
                b[row, column] = a[row, column] * 2.0

    builder = relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType((512, 512), "float32"))
    kernels = {"plain": double, "scheduled": double.with_attr("tirx.is_scheduled", True)}
    with builder.function("main", [x]):
        with builder.dataflow():
            y = builder.emit(relax.call_tir(builder.add_func(kernels["scheduled"], "scheduled"), [x], x.ty))
            z = builder.emit(relax.op.nn.softmax(builder.emit(relax.op.add(y, x))))
            result = builder.emit_output(
                relax.call_tir(builder.add_func(kernels["plain"], "plain"), [z], x.ty)
            )
        builder.emit_func_output(result)

    lowered = relaxkit.get_pipeline(relaxkit.host_target())(builder.get())
    tvm.ir.assert_structural_equal(lowered["scheduled"].body, double.body, map_free_vars=True)
    assert "T.parallel" in lowered["plain"].script()
    data = np.resize(X, (512, 512))
    np.testing.assert_allclose(build(builder.get())(data), 2 * softmax(3 * data), rtol=1e-4)


def test_a_branch_that_computes_nothing_or_recurses_stays_in_place():
    assert len(OutlineBranches()(Recursive).get_global_vars()) == 2
    assert len(OutlineBranches()(Temporaries).get_global_vars()) == 3


def test_indices_are_checked_inside_a_recursive_branch():
    @I.ir_module
    class Module:
        @R.function
        def main(at: R.Tensor((1,), "int64"), chain: R.Tensor((4,), "int64")) -> R.Tensor((1,), "int64"):
            if R.greater(R.sum(at), R.const(0, "int64")):
                y = R.add(Module.main(R.take(chain, at, axis=0), chain), at)
            else:
                y = at
            return y

    run = build(Module)
    assert run(np.array([3]), np.array([0, 0, 1, 2])) == [6]
    with pytest.raises(Exception, match="index"):
        run(np.array([3]), np.array([0, 0, 1, 10**12]))


def test_a_kernel_for_any_length_is_called_with_a_formula():
    check_relax(calling_a_general_kernel(), [X[0]])
