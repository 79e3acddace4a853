"""Choosing the next token from its logits."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from relaxkit.base.errors import RelaxkitError


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise RelaxkitError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def token_ids(name: str, given: Any, or_one: bool = False) -> list[int]:
    if isinstance(given, str | bytes):
        raise RelaxkitError(f"{name} must be token ids, not text: encode it with the model's tokenizer")
    try:
        listed = isinstance(given, Iterable) and not hasattr(given, "__array__")
        ids = np.asarray(list(given) if listed else given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise RelaxkitError(f"{name} must be one sequence of token ids ({error})") from error
    if not (ids.ndim == 1 or ids.shape[:-1] == (1,) or (or_one and ids.ndim == 0)):
        raise RelaxkitError(f"{name} must be one sequence of token ids, got the shape {list(ids.shape)}")
    if ids.size and (ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= 2**31):
        raise RelaxkitError(f"{name} must hold whole numbers from 0 to 2**31 - 1, got {given!r:.80}")
    return list(ids.reshape(-1).tolist())


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real)


class Sampler:
    """Divides by the temperature, keeps the `top_k` likeliest, then the fewest that make up `top_p`,
    then those with `min_p` of the likeliest's probability.

    Before that, the penalty lowers the logits of the tokens that were `seen` or chosen.
    """

    def __init__(
        self,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
        penalty: float = 1.0,
        seen: Iterable[int] = (),
        stream: int = 0,
        min_p: float | None = None,
    ) -> None:
        if not (_is_number(temperature) and 0 <= temperature < math.inf):
            raise RelaxkitError(f"temperature must be a finite number of at least 0, got {temperature!r}")
        if top_p is not None and not (_is_number(top_p) and 0 < top_p <= 1):
            raise RelaxkitError(f"top_p must be above 0 and at most 1, got {top_p!r}")
        if min_p is not None and not (_is_number(min_p) and 0 <= min_p <= 1):
            raise RelaxkitError(f"min_p must be from 0 to 1, got {min_p!r}")
        if not (_is_number(penalty) and 0 < penalty < math.inf):
            raise RelaxkitError(f"repetition_penalty must be a finite number above 0, got {penalty!r}")
        self._penalty, self._seen, self._min_p = float(penalty), set(seen), min_p
        self._temperature, self._top_p = float(temperature), float(top_p or 1)
        self._top_k = None if top_k is None else whole_number("top_k", top_k, 1)
        seeds = None if seed is None else [whole_number("seed", seed, 0), *[stream] * (stream > 0)]
        self._random = np.random.default_rng(seeds)

    def choose(self, logits: np.ndarray) -> int:
        if self._penalty != 1:
            logits, seen = logits.astype(np.float32), np.fromiter(self._seen, np.int64)
            logits[seen] *= np.where(logits[seen] < 0, self._penalty, 1 / self._penalty)
        self._seen.add(token := self._draw(logits))
        return token

    def _draw(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())  # A NaN counts as the largest.
        if not math.isfinite(logits[best]):
            raise RelaxkitError(f"no token can be chosen: the model's largest logit is {logits[best]}")
        if not self._temperature:
            return best
        tokens = _largest(logits, self._top_k or len(logits))
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self._temperature)
        if self._top_p < 1:
            wanted = self._top_p * weights.sum()
            # Lighter ones cannot make up the share that is left out, and need not be sorted.
            heavy = np.flatnonzero(weights >= (1 - self._top_p) / len(weights))
            totals = np.sort(weights[heavy])[::-1].cumsum()
            kept = heavy[_largest(weights[heavy], int(totals.searchsorted(wanted)) + 1)]
            tokens, weights = tokens[kept], weights[kept]
        totals = (weights * (weights >= self._min_p) if self._min_p else weights).cumsum()
        return int(tokens[totals.searchsorted(self._random.random() * totals[-1], side="right")])


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` largest values, in order of index. Ties go to the first, as in argmax."""
    if count >= len(values):
        return np.arange(len(values))
    least = np.partition(values, -count)[-count]
    chosen = values > least
    chosen[np.flatnonzero(values == least)[: count - np.count_nonzero(chosen)]] = True
    return np.flatnonzero(chosen)
