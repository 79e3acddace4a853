"""The loop that turns a prompt into new tokens."""

from collections.abc import Iterable, Iterator
from typing import Any

from relaxkit.api.model import Model
from relaxkit.base.errors import RelaxkitError
from relaxkit.generation.decoders import Decoder, open_decoder
from relaxkit.generation.request import Continuation, Request, prompt_tokens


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
    repetition_penalty: float = 1.0,
    stop: str | Iterable[str] = (),
    tokenizer: Any = None,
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
        repetition_penalty: Above 1, tokens that the prompt or the continuation holds are less likely.
        stop: Texts that end the sequence. The token that completes one is yielded.
        tokenizer: For `stop`: the path of a tokenizer.json, or an object with `decode(ids)`.
    """
    require_model(model)
    prompt = prompt_tokens("prompt_ids", prompt_ids)
    sampling: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    ending: dict[str, Any] = {"eos_token_id": eos_token_id, "context_length": context_length, "stop": stop}
    request = Request(
        max_new_tokens, **sampling, **ending, repetition_penalty=repetition_penalty, tokenizer=tokenizer
    )
    decoder = open_decoder(model)
    return stream(decoder, Continuation(request, prompt, decoder))


def require_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise RelaxkitError(f"expected a model from relaxkit.compile or load, got {type(model).__name__}")


def stream(decoder: Decoder, sequence: Continuation) -> Iterator[int]:
    """The rest of a sequence. The decoder has read all but its pending tokens."""
    while not sequence.is_done:
        try:
            logits = decoder.step(sequence.pending)
        except RelaxkitError as error:
            if _is_past_the_context(decoder, sequence.pending, error):
                sequence.is_done = True
                return
            length = len(decoder.tokens) + len(sequence.pending)
            raise RelaxkitError(f"the model cannot run on these {length} tokens: {error}") from error
        yield sequence.advance(logits)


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
