"""The state that a model's random operators draw from."""

import itertools
import secrets
from numbers import Integral
from typing import Any

import numpy as np

from relaxkit.base.errors import RelaxkitError
from relaxkit.base.signature import RANDOM_STATE


def check_seed(seed: Any) -> int | None:
    """The `seed` option, validated."""
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, Integral)):
        raise RelaxkitError(f"seed must be None or an integer, got {seed!r}")
    return None if seed is None else int(seed) % 2**64


class Draws:
    def __init__(self, seed: int | None) -> None:
        self.seed, self._calls = seed, itertools.count()

    def next(self) -> dict[str, np.ndarray]:
        """The extra input of one call. Without a seed each gets its own, so forked children differ."""
        seed = secrets.randbits(64) if self.seed is None else self.seed
        return {RANDOM_STATE: np.array([seed, next(self._calls)], np.uint64)}
