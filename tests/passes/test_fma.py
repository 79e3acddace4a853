import numpy as np
import pytest
from tvm import relax

from relaxkit.passes import FuseFMA
from tests.support import apply, check_relax, close, operators, rand, relax_module, runner

ROWS = ("n", 5)


@pytest.mark.parametrize("body", [lambda _, a, b, c: a * b + c, lambda _, a, b, c: c + a * b])
def test_fires_in_either_order_and_builds_with_stock_tvm(body):
    mod, _ = apply(relax_module(body, a=ROWS, b=ROWS, c=ROWS), FuseFMA())
    assert operators(mod) == ["ewise_fma"]
    a, b, c = (rand(3, 5, seed=seed) for seed in range(3))
    close(runner(relax.build(mod, "llvm"))(a, b, c)[0], a * b + c)


def test_lone_fma_gets_the_kernel():
    mod = relax_module(lambda _, a, b, c: a * b + c, a=ROWS, b=ROWS, c=ROWS)
    feeds = [[rand(n, 5, seed=seed) for seed in range(3)] for n in (0, 1, 7, 9001)]
    assert check_relax(mod, *feeds).kernels == ["fma"]


def test_takes_the_product_that_is_free():
    def body(emit, a, b):
        kept = emit(a * a)
        return relax.Tuple([emit(kept + a * b), kept])

    mod, _ = apply(relax_module(body, a=ROWS, b=ROWS), FuseFMA())
    assert operators(mod) == ["multiply", "ewise_fma"]


@pytest.mark.parametrize(
    ("body", "c", "reason"),
    [
        (lambda emit, a, b, c: ((p := emit(a * b)) + c) - p, ROWS, "also used by"),
        (lambda emit, a, b, c: relax.Tuple([p := emit(a * b), emit(p + c)]), ROWS, "is an output"),
        (lambda emit, a, b, c: (p := emit(a * b)) + p, ROWS, "added to itself"),
        (lambda _, a, b, c: a * b + c, (5,), "is broadcast"),
        (lambda _, a, b, c: a * b + c, ("m", 5), "is unknown"),
    ],
)
def test_look_alikes_are_left_alone(body, c, reason):
    mod, log = apply(relax_module(body, a=ROWS, b=ROWS, c=c), FuseFMA())
    assert "ewise_fma" not in operators(mod) and reason in log.reasons


def test_integers_are_left_alone():
    spec = ((4,), "int32")
    mod = relax_module(lambda _, a, b, c: a * b + c, a=spec, b=spec, c=spec)
    built = check_relax(mod, [np.arange(4, dtype=np.int32)] * 3)
    assert not built.fused and "not floating point" in built.reasons
