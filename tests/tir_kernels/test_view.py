import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from relaxkit.tir_kernels.dims import as_dim, same
from relaxkit.tir_kernels.view import View


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_a_view_finds_what_numpy_finds(shape, data):
    array, view = np.arange(np.prod(shape)).reshape(shape), View.of(shape)
    for kind in data.draw(
        st.lists(st.sampled_from(["permute", "reshape", "slice", "broadcast"]), max_size=5)
    ):
        if kind == "permute":
            order = data.draw(st.permutations(range(array.ndim)))
            moved = array.transpose(order), view.permute(order)
        elif kind == "reshape":
            first = data.draw(st.sampled_from([n for n in range(1, array.size + 1) if array.size % n == 0]))
            moved = array.reshape(first, -1), view.reshape([first, array.size // first])
        elif kind == "slice":
            begin = data.draw(st.integers(0, len(array) - 1))
            moved = array[begin::2], view.slice(0, begin, len(array[begin::2]), 2)
        else:
            moved = np.broadcast_to(array, (2, *array.shape)), view.broadcast_to((2, *array.shape))
        array, view = moved if moved[1] else (array, view)
    assert view.shape == array.shape
    assert [view.offset(i) for i in range(array.size)] == array.ravel().tolist()
    assert view.is_reshape() == (array.ravel().tolist() == list(range(np.prod(shape))))


def test_symbolic_heads_split_and_merge():
    batch, past, new = map(as_dim, ("batch", "past", "new"))
    heads = View.of((batch, past + new, 12)).reshape((batch, new + past, 3, 4)).permute([0, 2, 1, 3])
    merged = heads.reshape((batch * 3, past + new, 4))
    assert merged.stride(0) is None and same(merged.stride(1), 12) and merged.is_dense_along(2)
    assert heads.reshape((batch, 3, past, 4)) is None
