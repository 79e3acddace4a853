"""A `match_cast` gives a tensor of unknown shape a symbolic one, and catches a wrong shape at run time."""

import numpy as np
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

import relaxkit


@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor(ndim=2, dtype="float32")):
        n = T.int64()
        # The first n is defined here, and the second is checked against it.
        square = R.match_cast(x, R.Tensor((n, n), "float32"))
        return R.matmul(square, square)


model = relaxkit.compile(Module)

x = np.arange(9, dtype="float32").reshape(3, 3)
np.testing.assert_allclose(model.run({"x": x})[0], x @ x)
print("(3, 3) is accepted")

try:
    model.run({"x": x[:2]})
except relaxkit.RelaxkitError as error:
    print("(2, 3) is refused:", error)
else:
    raise AssertionError("a matrix that is not square was accepted")
