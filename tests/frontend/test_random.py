"""Random operators: their distributions, and what a seed promises."""

import math
import pickle

import numpy as np
import pytest

import relaxkit
from tests.frontend.support import model

COUNT = 200_000
ALL = model("""(float[N] x, float[1,3] logits)
    => (float[N] u, float[N] n, double[N] m, float[N] b, int32[1,K] c,
        float[2,3] fixed, float[2,3] twin, float[4,2] turns) {
    u = RandomUniformLike<low=-1.0, high=3.0>(x)  n = RandomNormalLike<mean=2.0, scale=0.5>(x)
    m = RandomNormalLike<dtype=11>(x)  b = Bernoulli(x)  c = Multinomial<sample_size=20000>(logits)
    fixed = RandomNormal<shape=[2,3], seed=7.0>()  twin = RandomNormal<shape=[2,3], seed=7.0>()
    turns = Loop(four, "") <body = g (int64 i, bool go) => (bool on, float[2] r) {
        on = Identity(go)  r = RandomUniform<shape=[2]>() }> }""", four=4)  # fmt: skip
FEED = {"x": np.full(COUNT, 0.3, "float32"), "logits": np.log(np.float32([[1, 2, 5]]))}


@pytest.fixture(scope="module")
def seeded():
    return relaxkit.compile(ALL, seed=5)


def distance(sample, cdf):
    """Kolmogorov and Smirnov's statistic, scaled: a true sample passes 2 less than once in 1,000 times."""
    return np.abs(cdf(np.sort(sample)) - np.linspace(0, 1, len(sample))).max() * len(sample) ** 0.5


def normal_cdf(x):
    return (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2


def test_distributions(seeded):
    u, n, m, b, c, fixed, twin, turns = pickle.loads(pickle.dumps(seeded)).run(FEED)
    assert -1 <= u.min() < u.max() < 3 and distance(u, lambda x: (x + 1) / 4) < 2
    assert distance((n - 2) / 0.5, normal_cdf) < 2 and distance(m, normal_cdf) < 2
    assert (m.dtype, set(b.tolist())) == ("float64", {0, 1}) and abs(b.mean() - 0.3) < 0.005
    np.testing.assert_allclose(np.bincount(c[0]) / c.size, [1 / 8, 2 / 8, 5 / 8], atol=0.015)
    correlations = np.corrcoef([u, np.roll(u, 1), n, np.roll(n, 1), m, b]) - np.eye(6)
    assert np.abs(correlations).max() < 5 / COUNT**0.5
    assert np.array_equal(fixed, twin) and np.unique(turns).size == turns.size


def test_a_seed_repeats_the_calls_and_each_call_differs(seeded, tmp_path):
    seeded.save(path := tmp_path / "random.rkx")

    def two_calls(**options):
        loaded = relaxkit.load(path, **options)
        return np.stack([loaded.run(FEED)[1] for _ in range(2)])

    first = two_calls(seed=1, threads=1)
    np.testing.assert_array_equal(first, two_calls(seed=1, threads=2))
    draws = [*first, *two_calls(seed=2), *two_calls(), *two_calls()]
    assert np.abs(np.corrcoef(draws) - np.eye(8)).max() < 0.02
    with pytest.raises(relaxkit.RelaxkitError, match="seed must be"):
        relaxkit.load(path, seed="1")
