"""Look at values inside a compiled function by calling back into Python."""

import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R

import relaxkit

seen = []


@tvm.register_global_func("example.inspect", override=True)
def inspect(label, tensor):
    values = tensor.numpy()
    seen.append(label)
    print(f"{label}: shape {values.shape}, from {values.min():.2f} to {values.max():.2f}")


@I.ir_module
class Module:
    # The calls have a side effect, so the function is not pure. They keep their order, and no fusion
    # removes a value that they read.
    @R.function(pure=False)
    def main(x: R.Tensor(("n", 8), "float32"), w: R.Tensor((8, 4), "float32")):
        product = R.matmul(x, w)
        R.call_packed("example.inspect", "product", product, ty_args=R.Tuple())
        y = R.nn.relu(product)
        R.call_packed("example.inspect", "after ReLU", y, ty_args=R.Tuple())
        return y


target = relaxkit.host_target()
vm = relax.VirtualMachine(
    relax.build(Module, target, relax_pipeline=relaxkit.get_pipeline(target)), tvm.cpu()
)

rng = np.random.default_rng(0)
x, w = rng.standard_normal((3, 8), "float32"), rng.standard_normal((8, 4), "float32")
y = vm["main"](tvm.runtime.tensor(x), tvm.runtime.tensor(w)).numpy()
np.testing.assert_allclose(y, np.maximum(x @ w, 0), atol=1e-5)
assert seen == ["product", "after ReLU"]
