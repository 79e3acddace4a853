"""One compiled function for any (n, m) matrix, in which a threshold chooses what to compute."""

import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R

import relaxkit


@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor(("n", "m"), "float32"), threshold: R.Tensor((), "float32")):
        # Only the branch taken runs. The result has n elements in one, and m in the other.
        if R.greater(R.mean(x), threshold):  # noqa: SIM108
            sums = R.sum(R.exp(x), axis=1)
        else:
            sums = R.sum(R.tanh(x), axis=0)
        return sums


target = relaxkit.host_target()
vm = relax.VirtualMachine(
    relax.build(Module, target, relax_pipeline=relaxkit.get_pipeline(target)), tvm.cpu()
)

for shape in ((3, 5), (40, 7)):
    x = np.random.default_rng(0).random(shape, "float32")
    for threshold, expected in ((0.0, np.exp(x).sum(1)), (1.0, np.tanh(x).sum(0))):
        sums = vm["main"](tvm.runtime.tensor(x), tvm.runtime.tensor(np.float32(threshold))).numpy()
        np.testing.assert_allclose(sums, expected, rtol=1e-5)
        print(f"shape {shape}, threshold {threshold}: {len(sums)} sums")
