"""The options of `generate`, checked, and one sequence's progress under them."""

import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from relaxkit.base.errors import RelaxkitError
from relaxkit.generation.config import GenerationConfig
from relaxkit.generation.constraints import Constraints
from relaxkit.generation.decoders import Decoder
from relaxkit.generation.sampling import Sampler, token_ids, whole_number
from relaxkit.generation.text import Stops, Tokenizer

NEW_TOKENS = 64


class Request:
    """What `generate` takes after the prompt. The generation config gives what is None."""

    def __init__(
        self,
        max_new_tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        repetition_penalty: float | None = None,
        eos_token_id: int | Iterable[int] | None = None,
        context_length: int | None = None,
        stop: str | Iterable[str] | None = None,
        tokenizer: Any = None,
        generation_config: Any = None,
    ) -> None:
        options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "stop": stop}
        options |= {"max_new_tokens": max_new_tokens, "repetition_penalty": repetition_penalty}
        given = {name: v for name, v in (options | {"eos_token_id": eos_token_id}).items() if v is not None}
        self.context = None if context_length is None else whole_number("context_length", context_length, 1)
        self.tokenizer = Tokenizer(Path(tokenizer)) if isinstance(tokenizer, str | os.PathLike) else tokenizer
        config = GenerationConfig.of({} if generation_config is None else generation_config)
        with config.blamed(given):
            self._take(config.completed(given), seed)

    def _take(self, settings: dict[str, Any], seed: int | None) -> None:
        self._count = whole_number("max_new_tokens", settings.get("max_new_tokens", NEW_TOKENS), 0)
        length = None if "max_new_tokens" in settings else settings.get("max_length")
        self._length = None if length is None else whole_number("max_length", length, 1)
        self.ends = set(token_ids("eos_token_id", settings.get("eos_token_id", ()), or_one=True))
        self.constraints = Constraints(settings, self.ends)
        draws = settings["temperature"], settings["top_k"], settings.get("top_p"), seed
        self.sampler = functools.partial(
            Sampler, *draws, settings.get("repetition_penalty", 1.0), min_p=settings.get("min_p")
        )
        self.sampler()
        stop = settings["stop"]
        self.stop = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
        if not all(isinstance(text, str) and text for text in self.stop):
            raise RelaxkitError(f"stop must be one or several texts, none of them empty, got {stop!r:.80}")
        if self.stop and not hasattr(self.tokenizer, "decode"):
            raise RelaxkitError(
                "stop needs a tokenizer: the path of a tokenizer.json, or an object with decode"
            )

    def count(self, prompt: list[int]) -> int:
        """The most new tokens."""
        if self._length is not None and len(prompt) >= self._length:
            raise RelaxkitError(
                f"the prompt has {len(prompt)} tokens, and the generation config's max_length is "
                f"{self._length}: give a number of new tokens"
            )
        return self._count if self._length is None else self._length - len(prompt)


class Continuation:
    """`pending` are the tokens that the model has yet to read, and `new` those that it has chosen."""

    def __init__(self, request: Request, prompt: list[int], decoder: Decoder, repeat: int = 0) -> None:
        """Each `repeat` of a prompt draws other numbers."""
        vocabulary = decoder.interface.vocabulary
        self.count = self._room = request.count(prompt)
        if vocabulary is not None and max(prompt) >= vocabulary:
            raise RelaxkitError(
                f"the prompt holds token {max(prompt)}, and the model knows only {vocabulary}"
            )
        if limit := min(filter(None, (request.context, decoder.limit)), default=None):
            if len(prompt) > limit:
                raise RelaxkitError(
                    f"the prompt has {len(prompt)} tokens, and the context holds only {limit}"
                )
            self._room = min(self._room, limit - len(prompt))
        self.prompt, self.pending, self.is_done = prompt, prompt, not self._room
        self.new: list[int] = []
        self._request, self._sampler = request, request.sampler(prompt, repeat)
        self._stops = Stops(request.tokenizer, prompt, request.stop) if request.stop else None

    def advance(self, logits: np.ndarray) -> int:
        token = self._sampler.choose(
            self._request.constraints.apply(logits, self.prompt, self.new, self.count)
        )
        self.pending = [token]
        self.new.append(token)
        self.is_done = token in self._request.ends or len(self.new) == self._room
        if self._stops:
            self._stops.add(token)
            self.is_done |= self._stops.is_met
        return token


def prompt_tokens(name: str, given: Any) -> list[int]:
    if not (prompt := token_ids(name, given)):
        raise RelaxkitError(
            f"{'the prompt' if name == 'prompt_ids' else name} is empty: it needs at least one token"
        )
    return prompt
