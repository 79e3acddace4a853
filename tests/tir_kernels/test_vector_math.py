import math

import numpy as np
import pytest
from tvm import relax

from tests.support import ALL_TARGETS, build, relax_module

# Function, exact value, and the most units in the last place that it may be off.
FUNCTIONS = [
    (relax.op.exp, np.exp, 2),
    (relax.op.erf, np.vectorize(math.erf), 8),
    (relax.op.tanh, np.tanh, 8),
    (relax.op.sigmoid, lambda x: 1 / (1 + np.exp(-x)), 4),
]


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_error_in_ulps_and_special_values(target):
    mod = relax_module(lambda emit, x: relax.Tuple([emit(f(x)) for f, _, _ in FUNCTIONS]), x=("n",))
    run = build(mod, target).run
    positive = np.arange(0x00800000, 0x42AE0000, 4099, np.int32).view(np.float32)  # Normal numbers up to 87.
    x = np.concatenate([positive, -positive])
    for found, (_, exact, limit) in zip(run(x), FUNCTIONS, strict=True):
        wanted = exact(x.astype(np.float64))
        assert (np.abs(found - wanted) / np.spacing(np.abs(wanted).astype(np.float32))).max() <= limit

    special = np.tile(np.array([np.nan, np.inf, -np.inf, 0, 1e30, -1e30, 200, -200], "float32"), 5)
    with np.errstate(all="ignore"):
        for found, (_, exact, _) in zip(run(special), FUNCTIONS, strict=True):
            np.testing.assert_array_equal(found, exact(special.astype(np.float64)).astype(np.float32))
        edges = np.array([88.7, 88.8, -90, -103], "float32")
        np.testing.assert_allclose(run(edges)[0], np.exp(edges), rtol=1e-6, atol=1.5e-45)


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_sin_and_cos_of_any_float(target):
    mod = relax_module(lambda emit, x: relax.Tuple([emit(relax.op.sin(x)), emit(relax.op.cos(x))]), x=("n",))
    positive = np.arange(0, 0x7F800000, 4099, np.int32).view(np.float32)
    x = np.concatenate([positive, -positive, np.float32(np.arange(1, 9999) * np.pi / 2)])
    run = build(mod, target).run
    for found, exact in zip(run(x), (np.sin, np.cos), strict=True):
        wanted = exact(x.astype(np.float64))
        assert (np.abs(found - wanted) / np.spacing(np.abs(wanted).astype(np.float32))).max() <= 3
    assert np.isnan(run(np.float32([np.nan, np.inf, -np.inf] * 9))).all()
