"""Writing new keys or values into their place in a cache."""

import tvm

from relaxkit.tir_kernels.cpu.loops import kernel, threaded
from relaxkit.tir_kernels.dims import Dim, Shape, product, unravel
from relaxkit.tir_kernels.parser import T
from relaxkit.tir_kernels.script import reshaped
from relaxkit.tir_kernels.view import View


def append(new: View, cache_shape: Shape, axis: int, past: Dim) -> tvm.IRModule:
    """main(cache, new): write `new` at `past` along `axis`. The caller checks that it fits."""
    *leading, width = new.shape
    place = View.of(cache_shape, new.dtype).slice(axis, past, new.shape[axis])
    assert place is not None

    @T.prim_func(s_tir=True)
    def main(cache: T.Buffer(cache_shape, new.dtype), source: T.Buffer(new.base, new.dtype)) -> None:
        for row in T.parallel(product(leading), annotations=threaded(product(new.shape))):
            slot = reshaped(cache, (width,), place.offset(*unravel(row, leading), 0), [place.stride(-1)])
            values = reshaped(source, (width,), new.offset(*unravel(row, leading), 0), [new.stride(-1)])
            for j in T.serial(width):
                slot[j] = values[j]

    return kernel(main, outputs=0)
