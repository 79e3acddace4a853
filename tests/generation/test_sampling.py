import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relaxkit import RelaxkitError
from relaxkit.generation.request import Request
from relaxkit.generation.sampling import Sampler


def probabilities(logits, temperature, top_k, top_p):
    """The plain way, with a full sort."""
    order = np.argsort(-logits, kind="stable")[:top_k]
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    weights /= weights.sum()
    weights[weights.cumsum() - weights >= (top_p or 2)] = 0
    result = np.zeros(len(logits))
    result[order] = weights / weights.sum()
    return result


@settings(max_examples=25)
@given(
    st.lists(st.integers(-12, 12), min_size=1, max_size=12),
    st.sampled_from([0.3, 1.0, 4.0]),
    st.none() | st.integers(1, 14),
    st.sampled_from([None, 0.013, 0.47, 0.93, 1.0]),
)
def test_draws_follow_the_distribution(quarters, temperature, top_k, top_p):
    logits, draws = np.float32(quarters) / 4, 1000
    sampler, wanted = Sampler(temperature, top_k, top_p, 0), probabilities(logits, temperature, top_k, top_p)
    found = np.bincount([sampler.choose(logits) for _ in range(draws)], minlength=len(logits)) / draws
    assert not found[wanted == 0].any()
    assert (np.abs(found - wanted) <= 4.5 * np.sqrt(wanted * (1 - wanted) / draws) + 2 / draws).all()


@pytest.mark.parametrize("options", [(0, None, None), (0, 3, 0.5), (5, 1, None), (1e-320, None, None)])
def test_the_limits_are_greedy(options):
    sampler = Sampler(*options, seed=None)
    assert {sampler.choose(np.float32([1, -np.inf, 3, 2.9])) for _ in range(50)} == {2}


@pytest.mark.parametrize("options", [{"top_k": 2}, {"generation_config": {"do_sample": True, "min_p": 0.5}}])
def test_a_filter_alone_draws(options):
    sampler = Request(seed=0, **options).sampler()
    assert {sampler.choose(np.float32([1, -np.inf, 3, 2.9])) for _ in range(50)} == {2, 3}


@pytest.mark.parametrize("logits", [[1, np.nan], [np.inf, 0], [-np.inf, -np.inf]])
def test_logits_that_mean_nothing_are_an_error(logits):
    with pytest.raises(RelaxkitError, match="no token can be chosen"):
        Sampler(0, None, None, None).choose(np.float32(logits))


def test_the_repetition_penalty_lowers_what_was_seen_or_chosen():
    sampler, logits = Sampler(0, None, None, None, 2.0, [0]), np.float32([3, 2, 1.25, 0.1])
    assert [sampler.choose(logits) for _ in range(2)] == [1, 0] and logits[0] == 3
    assert Sampler(0, None, None, None, 2.0, [0]).choose(np.float32([-1, -1.5])) == 1
    with pytest.raises(RelaxkitError, match="repetition_penalty"):
        Sampler(0, None, None, None, 0)
