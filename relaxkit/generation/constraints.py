"""The settings of a generation config that bias, ban or force tokens."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from relaxkit.base.errors import RelaxkitError
from relaxkit.generation.sampling import token_ids, whole_number

_NAMES = (
    *("sequence_bias", "bad_words_ids", "no_repeat_ngram_size", "min_length", "min_new_tokens"),
    *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
)


class Constraints:
    def __init__(self, settings: Mapping[str, Any], ends: set[int]) -> None:
        def ids(name: str) -> list[int]:
            return token_ids(name, settings.get(name, ()), or_one=True)

        def number(name: str) -> int:
            return whole_number(name, settings.get(name, 0), 0)

        self._ends, self._ngram = list(ends), number("no_repeat_ngram_size")
        self._min_new = number("min_new_tokens")
        self._min_length = 0 if "min_new_tokens" in settings else number("min_length")
        self._never, self._not_first = ids("suppress_tokens"), ids("begin_suppress_tokens")
        self._first, self._last = ids("forced_bos_token_id"), ids("forced_eos_token_id")
        # By the tokens before, and by the token itself.
        self._biases = defaultdict[tuple[int, ...], dict[int, float]](dict)
        for name in ("sequence_bias", "bad_words_ids"):
            try:
                for entry in settings.get(name, ()):
                    sequence, bias = entry if name == "sequence_bias" else (entry, -math.inf)
                    *before, token = token_ids(name, sequence)
                    if before or token not in ends or name == "sequence_bias":
                        self._biases[tuple(before)][token] = float(bias)
            except (TypeError, ValueError):
                form = "[token ids, bias] pairs" if name == "sequence_bias" else "lists of token ids"
                raise RelaxkitError(f"{name} must be a list of {form}, got {settings[name]!r:.80}") from None
        self._lengths = {len(before) for before in self._biases}
        self._is_idle = all(settings.get(name) in (None, []) for name in _NAMES)

    def apply(self, logits: np.ndarray, prompt: list[int], new: list[int], most_new: int) -> np.ndarray:
        """The logits of the token after `new`."""
        if self._is_idle:
            return logits
        logits, tokens, banned = logits.astype(np.float32), prompt + new, list[int]()
        for length in (n for n in self._lengths if n <= len(tokens)):
            for token, bias in self._biases.get(tuple(tokens[len(tokens) - length :]), {}).items():
                logits[token : token + 1] += bias
        if 0 < self._ngram <= len(tokens):
            ngrams = np.lib.stride_tricks.sliding_window_view(np.array(tokens), self._ngram)
            banned += ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1), -1].tolist()
        if len(new) < self._min_new or len(tokens) < self._min_length:
            banned += self._ends
        forced = (len(new) == most_new - 1 and self._last) or (len(tokens) == 1 and self._first)
        if forced:
            logits, banned = np.where(np.isin(np.arange(len(logits)), forced), 0, -math.inf), []
        is_first = len(new) == (len(prompt) == 1 and bool(self._first))
        banned += self._never + self._not_first * is_first
        logits[[token for token in banned if token < len(logits)]] = -math.inf
        return logits
