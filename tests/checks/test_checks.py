"""Each check is tried through plain `relax.build`: a good input, a bad one, and the good one again."""

import numpy as np
import pytest
import tvm
from tvm import relax, tirx
from tvm.relax import op

import relaxkit
from relaxkit.passes.checks import InsertChecks

N, M = tirx.Var("n", "int64"), tirx.Var("m", "int64")
TABLE = np.arange(20, dtype="float32").reshape(5, 4)


def module(body, **types):
    builder = relax.BlockBuilder()
    params = [relax.Var(name, relax.TensorType(*ty)) for name, ty in types.items()]
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(body(builder, *params))
        builder.emit_func_output(result)
    return builder.get()


def build(body, **types):
    target = relaxkit.host_target()
    executable = relax.build(module(body, **types), target, relax_pipeline=relaxkit.get_pipeline(target))
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return lambda *arrays: main(*map(tvm.runtime.tensor, arrays)).numpy()


def ints(values, dtype="int64"):
    return np.array(values, dtype)


def ones(*shape):
    return np.ones(shape, "float32")


def assert_checked(run, good, expected, bad, message):
    for arguments in bad:
        with pytest.raises((IndexError, ValueError), match=message):
            run(*arguments)
        np.testing.assert_array_equal(run(*good), expected)


def operators(mod):
    bindings = [binding for block in mod["main"].body.blocks for binding in block.bindings]
    return [getattr(b.value.op, "name", "check") for b in bindings if isinstance(b.value, relax.Call)]


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint64"])
def test_take(dtype):
    run = build(lambda b, ids: op.take(relax.const(TABLE), op.add(ids, ids), 0), ids=((N, M), dtype))
    largest = np.iinfo(dtype).max
    bad = [[ints([[0, index]], dtype)] for index in (3, largest, largest // 2)]
    assert_checked(run, [ints([[2, 0]], dtype)], TABLE[ints([[4, 0]])], bad, "size of 5.*'ids'")
    assert run(np.zeros((0, 3), dtype)).shape == (0, 3, 4)


def test_take_with_a_constant_or_scalar_index():
    run = build(lambda b, x: op.take(x, relax.const([0, 3], "int64"), 0), x=((N, 4), "float32"))
    assert_checked(run, [TABLE], TABLE[[0, 3]], [[TABLE[:3]]], "size of n, got 0 to 3")
    run = build(lambda b, i: op.take(relax.const(TABLE), i, 0), i=((), "int64"))
    assert_checked(run, [ints(4)], TABLE[4], [[ints(5)], [ints(-1)]], "size of 5")


def test_gather_elements():
    run = build(lambda b, x, i: op.gather_elements(x, i, 1), x=((N, 4), "float32"), i=((M, 1), "int64"))
    good = [TABLE, ints([[3], [0]])]
    assert_checked(run, good, [[3], [4]], [[TABLE, ints([[4]])]], "size of 4")
    assert_checked(run, good, [[3], [4]], [[TABLE[:1], good[1]]], "to fit within")


def test_gather_nd_checks_each_coordinate_against_its_own_axis():
    run = build(lambda b, x, i: op.gather_nd(x, i), x=((N, 4), "float32"), i=((M, 2), "int64"))
    bad = [[TABLE, ints([[0, 4]])], [TABLE, ints([[5, 0]])]]
    assert_checked(run, [TABLE, ints([[4, 3]])], [19], bad, r"size of \[n, 4\]")


def test_scatter():
    types = {"x": ((4,), "float32"), "i": ((2,), "int64"), "u": ((2,), "float32")}
    run = build(lambda b, x, i, u: op.scatter_elements(x, i, u), **types)
    bad = [[TABLE[0], ints([0, index]), ones(2)] for index in (4, -5)]
    assert_checked(run, [TABLE[0], ints([0, -1]), ones(2)], [1, 1, 2, 1], bad, "size of 4")
    run = build(lambda b, x, i, u: op.scatter_nd(x, op.reshape(i, (2, 1)), u), **types)
    assert_checked(run, [TABLE[0], ints([0, 3]), ones(2)], [1, 1, 2, 1], bad, "size of 4")


def test_index_tensor_counts_from_the_end():
    run = build(lambda b, x, i: op.index_tensor(x, [i]), x=((N, 4), "float32"), i=((M,), "int64"))
    bad = [[TABLE, ints([5])], [TABLE, ints([-6])]]
    assert_checked(run, [TABLE, ints([-1, 1])], TABLE[[-1, 1]], bad, "size of n")


def test_nll_loss_allows_only_the_ignored_target_outside():
    types = {"x": ((2, 4), "float32"), "t": ((2,), "int64")}
    run = build(lambda b, x, t: op.nn.nll_loss(x, t, reduction="sum", ignore_index=-100), **types)
    assert_checked(run, [TABLE[:2], ints([3, -100])], -3, [[TABLE[:2], ints([3, 4])]], "size of 4")


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        (op.divide, [-3, -(2**31), -7]),
        (op.floor_divide, [-4, -(2**31), -7]),
        (op.mod, [-1, 0, 0]),
        (op.floor_mod, [1, 0, 0]),
    ],
)
def test_integer_division(operator, expected):
    run = build(lambda b, x, y: operator(x, y), x=((N,), "int32"), y=((N,), "int32"))
    dividend = ints([-7, -(2**31), 7], "int32")
    bad = [[dividend, ints([1, 0, 1], "int32")]]
    assert_checked(run, [dividend, ints([2, -1, -1], "int32")], expected, bad, "division by zero")


def test_a_sequence_longer_than_the_position_table():
    def body(builder, x):
        return op.add(x, op.strided_slice(relax.const(TABLE), [0], [0], [N], assume_inbound=True))

    assert_checked(build(body, x=((N, 4), "float32")), [ones(5, 4)], TABLE + 1, [[ones(6, 4)]], "size of 5")


@pytest.mark.parametrize(("start", "stop", "step"), [(-2, 99, 1), (99, -99, -1), (-1, 0, -2), (-3, -9, -1)])
def test_a_slice_from_the_end_of_a_symbolic_axis(start, stop, step):
    run = build(lambda b, x: op.strided_slice(x, [0], [start], [stop], [step]), x=((N, 4), "float32"))
    for rows in (1, 2, 5):
        np.testing.assert_array_equal(run(TABLE[:rows]), TABLE[:rows][start:stop:step])


def test_dynamic_slice():
    vector = ((2,), "int64")
    run = build(
        lambda b, *a: op.dynamic_strided_slice(*a), x=((5, 4), "float32"), a=vector, b=vector, c=vector
    )
    good = [TABLE, ints([-2, 0]), ints([5, 4]), ints([1, 2])]
    assert_checked(run, good, TABLE[-2:, ::2], [[*good[:3], ints([1, 0])]], "by zero")


def test_an_impossible_reshape():
    run = build(lambda b, x: op.reshape(x, (N, -1, 4)), x=((N, M), "float32"))
    assert_checked(run, [ones(2, 8)], ones(2, 2, 4), [[ones(2, 7)]], "as many elements")


def test_a_size_that_divides_by_zero():
    run = build(lambda b, x, y: op.reshape(x, (M, N // M)), x=((N,), "float32"), y=((M,), "float32"))
    assert_checked(run, [ones(6), ones(2)], ones(2, 3), [[ones(6), ones(0)]], "m not to be zero")
    assert run(ones(0), ones(0)).shape == (0, 0)


@pytest.mark.parametrize(
    ("body", "good", "expected", "bad"),
    [
        (lambda x: op.matmul(x, relax.const(TABLE)), (2, 5), ones(2, 5) @ TABLE, (2, 4)),
        (lambda x: op.broadcast_to(x, (N, 3)), (2, 3), ones(2, 3), (2, 2)),
        (lambda x: op.squeeze(x, [1]), (2, 1), ones(2), (2, 0)),
        (lambda x: op.split(x, [3], 1)[0], (1, 4), ones(1, 3), (1, 2)),
        (lambda x: op.ones((N - 2, M - 2), "float32"), (3, 4), ones(1, 2), (1, 1)),
        (lambda x: op.nn.pad(x, [0, 0, 2, 2], "reflect"), (1, 3), ones(1, 7), (1, 2)),
        (lambda x: op.einsum([x, relax.const(TABLE)], "ij,jk->ik"), (2, 5), ones(2, 5) @ TABLE, (2, 6)),
    ],
)
def test_sizes_that_tvm_takes_on_trust(body, good, expected, bad):
    run = build(lambda b, x: body(x), x=((N, M), "float32"))
    assert_checked(run, [ones(*good)], expected, [[ones(*bad)]], "needs")


def test_a_size_found_inside_the_block_is_checked_there():
    def body(builder, x):
        count = tirx.Var("count", "int64")
        seen = builder.match_cast(x, relax.TensorType((count,), "float32"))
        return op.sum(op.reshape(seen, (count // 2, 2)))

    types = {"x": (None, "float32", None, 1)}
    assert len(InsertChecks()(module(body, **types))["main"].body.blocks) == 1
    assert_checked(build(body, **types), [ones(6)], 6, [[ones(7)]], "as many elements")


def test_a_branch_that_is_not_taken_is_not_checked():
    from tvm.script import relax as R

    @R.function
    def main(x: R.Tensor(("n", 4), "float32"), long: R.Tensor((), "bool")):
        if long:  # noqa: SIM108
            y = R.take(x, R.const(3, "int64"), axis=0)
        else:
            y = R.take(x, R.const(0, "int64"), axis=0)
        return y

    model = relaxkit.compile(tvm.IRModule({"main": main}))
    np.testing.assert_array_equal(model.run({"x": TABLE[:1], "long": False})[0], TABLE[0])
    with pytest.raises(relaxkit.RelaxkitError, match="got 3"):
        model.run({"x": TABLE[:1], "long": True})


def test_nothing_is_added_where_the_conditions_can_be_proved():
    def body(builder, x, ids):
        heads = builder.emit(op.permute_dims(op.reshape(x, (N, M, 2, 4)), (0, 2, 1, 3)))
        half = builder.emit(op.strided_slice(heads, [3], [2], [4]))
        scores = builder.emit(op.matmul(half, op.permute_dims(half, (0, 1, 3, 2))))
        row = op.take(op.reshape(scores, (N * 2, M * M)), ids, 0, mode="clip")
        return relax.Tuple([op.divide(row, row), op.divide(ids, relax.const(2, "int64"))])

    before = module(body, x=((N, M, 8), "float32"), ids=((3,), "int64"))
    tvm.ir.assert_structural_equal(InsertChecks()(before), before)


def test_a_repeated_condition_is_checked_once_and_apart_from_the_data():
    def body(builder, x):
        return op.add(op.reshape(op.exp(x), (N // 2, 2)), op.reshape(x, (N // 2, 2)))

    before = module(body, x=((N,), "float32"))
    after = relax.transform.DeadCodeElimination()(InsertChecks()(before))
    relax.analysis.well_formed(after)
    assert operators(after) == ["check", *operators(before)]
    assert after.script().count("as many elements") == 1


def test_under_a_gpu_target_indices_are_checked_on_the_host():
    before = module(lambda b, ids: op.take(relax.const(TABLE), ids, 0), ids=((N,), "int64"))
    with tvm.target.Target({"kind": "cuda", "arch": "sm_80"}):
        after = InsertChecks()(before)
    assert "vm.builtin.to_device" in after.script()
    main = relax.VirtualMachine(relax.build(after, "llvm"), tvm.cpu())["main"]
    run = lambda ids: main(tvm.runtime.tensor(ids)).numpy()  # noqa: E731
    assert_checked(run, [ints([4])], TABLE[[4]], [[ints([5])]], "size of 5")
