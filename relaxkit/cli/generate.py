"""Continue a text with a decoder model.

The new text goes to standard output as it is made, and the speed to standard error.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from relaxkit.base.errors import RelaxkitError
from relaxkit.cli import _common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _common.add_model_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="the text to continue, or - for standard input")
    text = "a tokenizer.json, or its folder (default: beside the model)"
    parser.add_argument("--tokenizer", type=Path, metavar="PATH", help=text)
    parser.add_argument(
        "-n", "--max-new-tokens", type=_common.positive, default=64, metavar="N", help="default: 64"
    )
    text = "default: 0, the likeliest token, or 1 with --top-k or --top-p"
    parser.add_argument("--temperature", type=float, metavar="T", help=text)
    parser.add_argument(
        "--top-k", type=_common.positive, metavar="K", help="draw from the K likeliest tokens"
    )
    parser.add_argument("--top-p", type=float, metavar="P", help="draw from the likeliest that make up P")
    parser.add_argument("--seed", type=int, help="makes the draws repeatable")
    text = "a token that ends the text (default: from generation_config.json or config.json)"
    parser.add_argument("--eos-token-id", type=int, action="append", metavar="ID", help=text)
    text = "the most tokens, with the prompt's (default: from config.json)"
    parser.add_argument("--context-length", type=_common.positive, metavar="N", help=text)


def _for_terminal(text: str) -> str:
    """A model can write control codes too."""
    return "".join(
        repr(c)[1:-1] if c not in "\n\t" and (c < " " or "\x7f" <= c < "\xa0") else c for c in text
    )


def _summary(times: list[float], prompt_length: int, reason: str) -> str:
    parts = [f"{len(times) - 1} new tokens, stopped at {reason}"]
    if len(times) > 1:
        parts.append(f"{prompt_length} prompt tokens in {times[1] - times[0]:.2f} s")
    if len(times) > 2:
        parts.append(f"then {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s")
    return "; ".join(parts)


def run(args: argparse.Namespace) -> None:
    from relaxkit.generation import generate
    from relaxkit.generation.sampling import Sampler
    from relaxkit.generation.text import Settings, Tokenizer, folders_beside

    # All that can be refused without compiling comes first.
    Path(args.model).stat()
    sampling = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "seed")}
    Sampler(**sampling)
    folders = folders_beside(Path(args.model))
    place = args.tokenizer or next((f for f in folders if (f / "tokenizer.json").is_file()), None)
    if place is None:
        raise RelaxkitError(f"there is no tokenizer.json beside {args.model}: name one with --tokenizer")
    tokenizer = Tokenizer(place)
    settings = Settings([tokenizer.path.parent, *folders])
    text = sys.stdin.buffer.read().decode(errors="surrogateescape") if args.prompt == "-" else args.prompt
    prompt = tokenizer.encode(text) or ([] if settings.bos_token_id is None else [settings.bos_token_id])
    ends = args.eos_token_id or settings.eos_token_id
    ends = tokenizer.usual_end_tokens() if ends is None else ends if isinstance(ends, list) else [ends]

    model = _common.open_model(args)
    with _common.progress("preparing the decoder"):
        context = args.context_length or settings.context_length
        tokens = generate(
            model, prompt, args.max_new_tokens, **sampling, eos_token_id=ends, context_length=context
        )
    times, reason = [time.perf_counter()], "the context limit"

    def timed() -> Iterator[int]:
        nonlocal reason
        for token in tokens:
            times.append(time.perf_counter())
            if token in ends:
                reason = "the end token"
                return
            yield token
        if len(times) > args.max_new_tokens:
            reason = "--max-new-tokens"

    encoding = sys.stdout.encoding or "utf-8"
    for piece in tokenizer.stream(prompt, timed()):
        piece = piece.encode(encoding, "backslashreplace").decode(encoding)
        print(_for_terminal(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    print(flush=True)
    print(_summary(times, len(prompt), reason), file=sys.stderr)
