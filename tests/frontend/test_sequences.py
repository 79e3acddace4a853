"""Sequences whose length is known only in a call."""

import numpy as np
import pytest

from relaxkit import RelaxkitError
from tests.frontend.support import check, model, rand

NUMBERS = {"zero": 0, "one": 1, "last": -1, "start": [0], "yes": True}


def test_a_loop_fills_a_list_that_is_stacked_and_returned():
    proto = model("""(float[T,4] x) => (float[T,4] y, float[K] z, seq(float[4]) all) {
        s = Shape(x)  n = Gather(s, zero)  empty = SequenceEmpty()
        all = Loop(n, yes, empty) <body = b (int64 i, bool c, seq(float[4]) l) => (bool d, seq(float[4]) m) {
            d = Identity(c)  r = Gather(x, i)  t = Tanh(r)  m = SequenceInsert(l, t) }>
        y = ConcatFromSequence<axis=0, new_axis=1>(all)  z = ConcatFromSequence<axis=0>(all) }""",
        **NUMBERS)  # fmt: skip
    ours = check(proto, *({"x": rand(n, n, 4)} for n in (1, 5, 70)))
    with pytest.raises(RelaxkitError, match="not empty"):
        ours.run({"x": rand(0, 0, 4)})


def test_elements_of_different_sizes_are_read_erased_and_joined():
    proto = model("""(float[2,T] x, int64 at) => (float[2,A] joined, float[2,B] one_of, int64 count,
            seq(float[2,C]) rest, seq(float[2,D]) longer, seq(float[2,E]) all) {
        s = Shape(x)  n = Gather(s, one)  first = SequenceConstruct(x)  axis = Unsqueeze(one, start)
        all = Loop(n, yes, first) <body = b (int64 i, bool c, seq(float[2,F]) l)
                => (bool d, seq(float[2,G]) m) {
            d = Identity(c)  end = Unsqueeze(i, start)  p = Slice(x, start, end, axis)
            m = SequenceInsert(l, p) }>
        joined = ConcatFromSequence<axis=1>(all)  one_of = SequenceAt(all, at)  count = SequenceLength(all)
        rest = SequenceErase(all, at)  twice = Add(x, x)  longer = SequenceInsert(all, twice, at) }""",
        **NUMBERS)  # fmt: skip
    ours = check(proto, *({"x": rand(n, 2, n), "at": at} for n, at in ((3, 0), (5, -2), (4, 3))))
    with pytest.raises(RelaxkitError, match="within a sequence"):
        ours.run({"x": rand(0, 2, 3), "at": np.array(4)})


def test_two_appends_to_one_list_do_not_meet_and_a_branch_may_append():
    proto = model("""(float[T,3] x, bool c) => (seq(float[3]) a, seq(float[3]) b) {
        rows = SplitToSequence<keepdims=0>(x)  r = SequenceAt(rows, last)  more = SequenceInsert(rows, r)
        n = Neg(r)  e = Exp(r)  a = SequenceInsert(more, n)
        b = If(c) < then_branch = t () => (seq(float[3]) p) { p = SequenceInsert(more, e) },
                    else_branch = f () => (seq(float[3]) q) { q = SequenceEmpty() } > }""",
        **NUMBERS)  # fmt: skip
    check(proto, *({"x": rand(n, n, 3), "c": c} for n, c in ((1, True), (4, True), (2, False))))


def test_a_list_of_known_length_is_an_output():
    proto = model("""(float[N,3] x) => (seq(float[]) y, float[N,3] z) {
        s = ReduceSum<keepdims=0>(x)  z = Neg(x)  y = SequenceConstruct(x, s, z) }""")
    proto.graph.output[0].type.sequence_type.elem_type.tensor_type.ClearField("shape")
    check(proto, {"x": rand(0, 2, 3)}, {"x": rand(0, 0, 3)})
