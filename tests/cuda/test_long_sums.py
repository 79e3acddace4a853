"""As on a CPU, at lengths that the emulator can take."""

import pytest

from tests.passes.test_long_sums import SUMS, check_attention, check_sum


@pytest.mark.sample(1)
@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("nodes", SUMS)
def test_a_long_sum_does_not_drift(gpu, nodes, is_static):
    check_sum(nodes, 40_000, is_static, target="cuda")


@pytest.mark.slow
def test_attention_over_many_keys(gpu):
    check_attention(40_000, 3e-5, target="cuda")
