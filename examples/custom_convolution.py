"""Your own TVMScript convolution, called from Relax through `call_tir`."""

import numpy as np
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

import relaxkit


@I.ir_module
class Module:
    # The pipeline vectorizes and threads this kernel. Give it the attribute "tirx.is_scheduled" to keep
    # its loops as they are written.
    @T.prim_func(private=True, s_tir=True)
    def convolve(image_handle: T.handle, taps: T.Buffer((3, 3), "float32"), result_handle: T.handle):
        height, width = T.int64(), T.int64()
        image = T.match_buffer(image_handle, (height, width), "float32")
        result = T.match_buffer(result_handle, (height - 2, width - 2), "float32")
        for i, j, di, dj in T.grid(height - 2, width - 2, T.int64(3), T.int64(3)):
            with T.sblock("convolve"):
                y, x, dy, dx = T.axis.remap("SSRR", [i, j, di, dj])
                with T.init():
                    result[y, x] = 0.0
                result[y, x] += image[y + dy, x + dx] * taps[dy, dx]

    @R.function
    def main(image: R.Tensor(("height", "width"), "float32"), taps: R.Tensor((3, 3), "float32")):
        height, width = T.int64(), T.int64()
        edges = R.call_tir(
            Module.convolve, (image, taps), out_ty=R.Tensor((height - 2, width - 2), "float32")
        )
        return R.abs(edges)


model = relaxkit.compile(Module)

sobel = np.float32([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])
for shape in ((5, 9), (240, 320)):
    image = np.random.default_rng(0).random(shape, "float32")
    (edges,) = model.run({"image": image, "taps": sobel})
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3))
    np.testing.assert_allclose(edges, np.abs((windows * sobel).sum((2, 3))), atol=1e-5)
    print(f"{shape} -> {edges.shape}")
