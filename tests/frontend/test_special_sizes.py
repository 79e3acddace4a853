"""Sizes that mean something else when they happen to be 0, -1 or 1."""

import numpy as np
import pytest

import relaxkit
from tests.frontend.support import check, model, rand


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("nodes", "lengths"),
    [
        ("target = Concat<axis=0>(n, rest)  y = Reshape(x, target)", [2, 0, 3]),
        ("target = Concat<axis=0>(n, six)  y = Reshape(x, target)", [4, 0]),
        ("target = Concat<axis=0>(rest, n)  y = Reshape(x, target)", [0, 8]),
        ("target = Concat<axis=0>(n, rest)  r = Reshape(x, target)  y = Add(r, x)", [0, 4]),
        ("m = Add(n, rest)  target = Concat<axis=0>(m, six)  y = Reshape(x, target)", [5, 1, 0]),
        (
            "f = NonZero(e)  m = Shape<start=1>(f)  target = Concat<axis=0>(m, rest)  y = Reshape(x, target)",
            [3, 0],
        ),
    ],
)
def test_a_computed_target_of_reshape(nodes, lengths):
    text = f"(float[A,6] x, float[K] e) => (float[?,?] y) {{ n = Shape(e)  {nodes} }}"
    check(model(text, rest=[-1], six=[6]), *({"x": rand(0, 4, 6), "e": rand(1, n)} for n in lengths))


def test_a_zero_in_the_target_is_a_size_where_copying_could_not_fit():
    text = """(float[N,6] x, float[B,S] e) => (float[?,?,6] y) {
        n = Shape(e)  target = Concat<axis=0>(n, six)  y = Reshape(x, target) }"""
    (y,) = relaxkit.compile(model(text, six=[6])).run({"x": rand(0, 0, 6), "e": rand(0, 3, 0)})
    assert y.shape == (3, 0, 6)


def test_squeeze_after_non_max_suppression():
    text = """(float[1,N,4] boxes, float[1,1,N] scores) => (float[] y) {
        kept = NonMaxSuppression(boxes, scores, most, overlap, least)
        column = Gather<axis=1>(kept, last)  rows = Squeeze(column)  y = Gather<axis=1>(boxes, rows) }"""
    boxes = (np.arange(4)[:, None] * 2 + [0, 0, 1, 1]).astype("float32")[None]
    feeds = [
        {"boxes": boxes, "scores": np.float32([[np.arange(4) < n]]) * np.float32([1, 0.9, 0.8, 0.7])}
        for n in (3, 1, 0, 1, 2)
    ]
    proto = model(text, most=[10], overlap=[0.5], least=[0.5], last=[2])
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    check(proto, *feeds)


def test_a_graph_that_is_valid_only_for_one_match():
    text = """(float[N] x) => (int64[2] y) {
        found = NonZero(x)  at = Squeeze(found)  row = Unsqueeze(at, zero)  y = Concat<axis=0>(row, zero) }"""
    compiled = check(model(text, zero=[0]), {"x": np.float32([0, 0, 1])}, {"x": np.float32([0, 1, 0, 0])})
    with pytest.raises(relaxkit.RelaxkitError, match="Squeeze"):
        compiled.run({"x": np.float32([1, 1])})


def test_branches_of_two_ranks_on_a_size_from_the_data():
    text = """(float[N,2] x) => (float[] y) {
        found = NonZero(x)  count = Shape<start=1>(found)  single = Equal(count, one)  f = Cast<to=1>(found)
        y = If(single) <then_branch = a () => (float[2] s) { s = Squeeze(f, one) },
                        else_branch = b () => (float[2,?] w) { w = Identity(f) }> }"""
    proto = model(text, one=[1])
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    check(proto, *({"x": np.float32(x)} for x in ([[0, 1], [1, 1]], [[0, 0], [0, 1]], [[0, 0], [0, 0]])))


@pytest.mark.parametrize(
    "nodes", ["y = LogSoftmax<axis=1>(x)", "j = Concat<axis=2>(x, x)  y = LogSoftmax<axis=2>(j)"]
)
def test_log_softmax_over_a_size_that_is_a_formula(nodes):
    check(model(f"(float[2,S,S] x) => (float[2,S,?] y) {{ {nodes} }}", 11), {"x": rand(0, 2, 5, 5)})
