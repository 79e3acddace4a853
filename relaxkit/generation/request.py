"""The options of `generate`, checked, and one sequence's progress under them."""

import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from relaxkit.base.errors import RelaxkitError
from relaxkit.generation.decoders import Decoder
from relaxkit.generation.sampling import Sampler, whole_number
from relaxkit.generation.text import Pieces, Stops, Tokenizer


class Request:
    """What `generate` takes after the prompt."""

    def __init__(
        self,
        max_new_tokens: int = 64,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        repetition_penalty: float = 1.0,
        eos_token_id: int | Iterable[int] | None = None,
        context_length: int | None = None,
        stop: str | Iterable[str] = (),
        tokenizer: Any = None,
    ) -> None:
        self.count = whole_number("max_new_tokens", max_new_tokens, 0)
        self.context = None if context_length is None else whole_number("context_length", context_length, 1)
        self.ends = (
            set() if eos_token_id is None else set(token_ids("eos_token_id", eos_token_id, or_one=True))
        )
        self.sampler = functools.partial(Sampler, temperature, top_k, top_p, seed, repetition_penalty)
        self.sampler()
        self.stop = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
        if not all(isinstance(text, str) and text for text in self.stop):
            raise RelaxkitError(f"stop must be one or several texts, none of them empty, got {stop!r:.80}")
        self.tokenizer = Tokenizer(Path(tokenizer)) if isinstance(tokenizer, str | os.PathLike) else tokenizer
        if self.stop and not hasattr(self.tokenizer, "decode"):
            raise RelaxkitError(
                "stop needs a tokenizer: the path of a tokenizer.json, or an object with decode"
            )


class Continuation:
    """`pending` are the tokens that the model has yet to read, and `new` those that it has chosen."""

    def __init__(self, request: Request, prompt: list[int], decoder: Decoder, repeat: int = 0) -> None:
        """Each `repeat` of a prompt draws other numbers."""
        vocabulary, self._room = decoder.interface.vocabulary, request.count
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
        self._ends, self._sampler = request.ends, request.sampler(prompt, repeat)
        self._text = (Pieces(request.tokenizer, prompt), Stops(request.stop)) if request.stop else None

    def advance(self, logits: np.ndarray) -> int:
        token = self._sampler.choose(logits)
        self.pending = [token]
        self.new.append(token)
        self.is_done = token in self._ends or len(self.new) == self._room
        if self._text:
            pieces, stops = self._text
            stops.release(pieces.add(token))
            self.is_done |= stops.is_met
        return token


def prompt_tokens(name: str, given: Any) -> list[int]:
    if not (prompt := token_ids(name, given)):
        raise RelaxkitError(
            f"{'the prompt' if name == 'prompt_ids' else name} is empty: it needs at least one token"
        )
    return prompt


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
