"""Writing new keys or values into their place in a cache."""

import tvm

from relaxkit.tir_kernels.cpu.loops import tasks
from relaxkit.tir_kernels.dims import Dim, Shape, product, unravel
from relaxkit.tir_kernels.script import Kernel, define, serial, store
from relaxkit.tir_kernels.view import View


def append(new: View, cache_shape: Shape, axis: int, past: Dim) -> tvm.IRModule:
    """main(cache, new): write `new` at `past` along `axis`. The caller checks that it fits."""
    *leading, width = new.shape
    place = View.of(cache_shape, new.dtype).slice(axis, past, new.shape[axis])
    assert place is not None
    with Kernel() as kernel:
        cache, source = (
            kernel.input("cache", cache_shape, new.dtype),
            kernel.input("new", new.base, new.dtype),
        )
        for row in tasks(product(leading), product(new.shape)):
            to, start = (define("start", view.offset(*unravel(row, leading), 0)) for view in (place, new))
            with serial(width) as j:
                store(cache, to + j * place.stride(-1), source[start + j * new.stride(-1)])
    return kernel.module
