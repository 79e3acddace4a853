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
    max_new_tokens: int | None = None,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    eos_token_id: int | Iterable[int] | None = None,
    context_length: int | None = None,
    repetition_penalty: float | None = None,
    stop: str | Iterable[str] | None = None,
    tokenizer: Any = None,
    generation_config: Any = None,
) -> Iterator[int]:
    """Continue a sequence of token ids, yielding each new one as soon as it is known.

    The defaults are those of the generation_config.json that lay beside the model's file.

    Args:
        model: A compiled decoder, best with `past_key_values.*` inputs and `present.*` outputs.
        prompt_ids: The ids of one sequence.
        max_new_tokens: The most that are yielded; 64 if no config says.
        temperature: 0 takes the likeliest token. If no config says, it is 0, or 1 with `top_k` or `top_p`.
        top_k: Draw from only this many of the likeliest tokens.
        top_p: Draw from only the likeliest tokens that together have this probability.
        seed: Makes the draws repeatable.
        eos_token_id: One or several tokens that end the sequence. The one that does is yielded.
        context_length: The most tokens that prompt and continuation may have together. A position
            table in the graph sets a limit of its own.
        repetition_penalty: Above 1, tokens that the prompt or the continuation holds are less likely.
        stop: Texts that end the sequence. The token that completes one is yielded.
        tokenizer: For `stop`: the path of a tokenizer.json, or an object with `decode(ids)`.
        generation_config: A mapping, or the path of a JSON file, to take the place of the model's.
    """
    require_model(model)
    prompt = prompt_tokens("prompt_ids", prompt_ids)
    sampling: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    ending: dict[str, Any] = {"eos_token_id": eos_token_id, "context_length": context_length, "stop": stop}
    ending |= {"tokenizer": tokenizer, "generation_config": generation_config}
    request = request_for(model, max_new_tokens, **sampling, **ending, repetition_penalty=repetition_penalty)
    decoder = open_decoder(model)
    return stream(decoder, Continuation(request, prompt, decoder))


def request_for(model: Model, count: int | None, generation_config: Any = None, **options: Any) -> Request:
    config = model._generation_config if generation_config is None else generation_config
    return Request(count, **options, generation_config=config)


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
