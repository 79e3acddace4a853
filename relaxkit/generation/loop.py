"""The loop that turns a prompt into new tokens."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from relaxkit.api.model import Model
from relaxkit.base.errors import RelaxkitError
from relaxkit.generation.decoders import Decoder, open_decoder
from relaxkit.generation.sampling import Sampler, whole_number


def generate(
    model: Model,
    prompt_ids: Iterable[int],
    max_new_tokens: int = 64,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    eos_token_id: int | Iterable[int] | None = None,
    context_length: int | None = None,
) -> Iterator[int]:
    """Continue a sequence of token ids, yielding each new one as soon as it is known.

    Args:
        model: A compiled decoder, best with `past_key_values.*` inputs and `present.*` outputs.
        prompt_ids: The ids of one sequence.
        max_new_tokens: The most that are yielded.
        temperature: 0 takes the likeliest token. That is the default, or 1 with `top_k` or `top_p`.
        top_k: Draw from only this many of the likeliest tokens.
        top_p: Draw from only the likeliest tokens that together have this probability.
        seed: Makes the draws repeatable.
        eos_token_id: One or several tokens that end the sequence. The one that does is yielded.
        context_length: The most tokens that prompt and continuation may have together. A position
            table in the graph sets a limit of its own.
    """
    if not isinstance(model, Model):
        raise RelaxkitError(f"expected a model from relaxkit.compile or load, got {type(model).__name__}")
    prompt = _token_ids("prompt_ids", prompt_ids)
    if not prompt:
        raise RelaxkitError("the prompt is empty: it needs at least one token")
    count = whole_number("max_new_tokens", max_new_tokens, 0)
    asked = None if context_length is None else whole_number("context_length", context_length, 1)
    ends = set() if eos_token_id is None else set(_token_ids("eos_token_id", eos_token_id, or_one=True))
    sampler = Sampler(temperature, top_k, top_p, seed)

    decoder = open_decoder(model)
    vocabulary = decoder.interface.vocabulary
    if vocabulary is not None and max(prompt) >= vocabulary:
        raise RelaxkitError(f"the prompt holds token {max(prompt)}, and the model knows only {vocabulary}")
    if limit := min(filter(None, (asked, decoder.limit)), default=None):
        if len(prompt) > limit:
            raise RelaxkitError(f"the prompt has {len(prompt)} tokens, and the context holds only {limit}")
        count = min(count, limit - len(prompt))
    return _continue(decoder, prompt, count, sampler, ends)


def _continue(
    decoder: Decoder, tokens: list[int], count: int, sampler: Sampler, ends: set[int]
) -> Iterator[int]:
    for _ in range(count):
        try:
            logits = decoder.step(tokens)
        except RelaxkitError as error:
            if _is_past_the_context(decoder, tokens, error):
                return
            length = len(decoder.tokens) + len(tokens)
            raise RelaxkitError(f"the model cannot run on these {length} tokens: {error}") from error
        tokens = [sampler.choose(logits)]
        yield tokens[0]
        if tokens[0] in ends:
            return


def _is_past_the_context(decoder: Decoder, tokens: list[int], error: RelaxkitError) -> bool:
    """Whether a bounds check refused a new token that is fine at the start of a sequence.

    That finds the limits which no plain position table shows: shifted tables, or a stored causal mask.
    """
    if len(tokens) > 1 or len(decoder.tokens) < 2 or not isinstance(error.__cause__, IndexError | ValueError):
        return False
    try:
        fresh = open_decoder(decoder.model)
        fresh.step(tokens)
        fresh.step(tokens)
    except RelaxkitError:
        return False
    return True


def _token_ids(name: str, given: Any, or_one: bool = False) -> list[int]:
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
