"""Text to tokens and back, and the settings that are published beside a model."""

import functools
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from relaxkit.api.model import folders_beside as folders_beside
from relaxkit.base.errors import RelaxkitError
from relaxkit.base.json_files import read_json
from relaxkit.compiler.sources import hub

_FILES = ("generation_config.json", "genai_config.json", "config.json")
# Where a model with several parts, and onnxruntime-genai, keep the decoder's settings.
_SECTIONS = ("text_config", "model")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "context_length")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer:
    """A tokenizer.json, or the folder or repository with one. Its configuration is there, or in `folders`.

    `named_tokens` has the texts of `bos_token` and the like.
    """

    def __init__(self, path: Path, folders: Sequence[Path] = ()) -> None:
        try:
            import tokenizers
        except ImportError:
            raise RelaxkitError(
                "text needs the tokenizers package: pip install 'relaxkit[generate]'"
            ) from None
        if hub.is_address(path):
            path = hub.resolve(path if path.suffix == ".json" else path / "tokenizer.json")
        self.path = path / "tokenizer.json" if path.is_dir() else path
        fields = read_json(self.path)
        config = next(filter(None, map(_tokenizer_config, (self.path.parent, *folders))), {})
        try:
            # A stored truncation would silently cut the prompt, and a stored padding lengthen it.
            plain = json.dumps(fields | {"truncation": None, "padding": None})
            loaded: Any = tokenizers.Tokenizer.from_str(plain)
            self.named_tokens, added = _declared_tokens(fields, config)
            for token in added.values():
                if token not in (fields.get("added_tokens") or ()):
                    flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
                    loaded.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
            self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded  # From 1.0 on.
            self.special_tokens = [text for text, token in added.items() if token.get("special")]
        except Exception as error:
            files = f"{self.path}{' with its configuration' * bool(config)}"
            raise RelaxkitError(f"cannot read {files}: it is not a tokenizer ({error})") from error

    def encode(self, text: str, as_written: bool = False) -> list[int]:
        """With the tokens that the tokenizer puts around a text, unless it is to stay `as_written`."""
        try:
            text.encode()
        except UnicodeError:
            raise RelaxkitError("the prompt is not valid UTF-8") from None
        tokens = [int(token) for token in self._tokenizer.encode(text).ids]
        written = [int(token) for token in self._tokenizer.encode(text, add_special_tokens=False).ids]
        # The tokenizer puts its start token in front, also where the text, as from a chat template, has one.
        doubled = written and tokens[: len(written) + 1] == [written[0], *written]
        return written if as_written else tokens[1:] if doubled else tokens

    def decode(self, tokens: list[int], skip_special_tokens: bool = True) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens))

    def id_of(self, name: str) -> int | None:
        """Of a named token."""
        return self._tokenizer.token_to_id(self.named_tokens[name]) if name in self.named_tokens else None

    def stream(self, prompt: Sequence[int], tokens: Iterable[int], stop: Sequence[str] = ()) -> Iterator[str]:
        """The text of `tokens` piece by piece, without special tokens, up to the first `stop` text."""
        pieces, stops = Pieces(self.decode, prompt), Stops(self, prompt, stop) if stop else None
        # Each token that may be part of a stop text: as it is shown, and as it is spelt.
        held = deque[tuple[str, str]]()
        for token in tokens:
            shown, spelt = pieces.add(token), stops.add(token) if stops else ""
            is_met = stops is not None and stops.is_met
            held.append((shown + pieces.unfinished * is_met, spelt))
            free = sum(len(spelt) for _, spelt in held) - (stops.matched if stops else 0)
            while held and len(held[0][1]) <= free:
                shown, spelt = held.popleft()
                free -= len(spelt)
                yield from filter(None, [shown])
            if is_met:
                shown, spelt = held[0]
                if free > 0 and shown.startswith(spelt[:free]):
                    yield spelt[:free]
                return
        yield from filter(None, [*(shown for shown, _ in held), pieces.unfinished])


def _tokenizer_config(folder: Path) -> dict[str, Any]:
    """As in Transformers, special_tokens_map.json overrides a config that does not list the added tokens."""
    config, legacy = folder / "tokenizer_config.json", folder / "special_tokens_map.json"
    fields = read_json(config) if config.is_file() else {}
    return fields | read_json(legacy) if legacy.is_file() and "added_tokens_decoder" not in fields else fields


def _declared_tokens(fields: dict[str, Any], config: dict[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
    """The named tokens' texts, and all added tokens by text. A configuration may add some."""

    def special(token: Any) -> dict[str, Any]:
        return {"content": token, "special": True} if isinstance(token, str) else token | {"special": True}

    added = {token["content"]: token for token in fields.get("added_tokens") or ()}
    for index, token in sorted((int(i), t) for i, t in (config.get("added_tokens_decoder") or {}).items()):
        added[token["content"]] = {"id": index, **token}
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    given = {"pad_token": (fields.get("padding") or {}).get("pad_token")}
    given |= {name: token for name, token in config.items() if name.endswith("_token")}
    given |= extra if isinstance(extra, dict) else {}
    named = {name: special(token) for name, token in given.items() if token and isinstance(token, str | dict)}
    for token in named.values():
        added[token["content"]] = special(added.get(token["content"], token))
    for token in map(special, extra if isinstance(extra, list) else ()):
        added.setdefault(token["content"], token)
    return {name: token["content"] for name, token in named.items()}, added


class Pieces:
    """Decodes token by token. A character that spans tokens comes when it is whole."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        self._decode, self._shown, self.unfinished = decode, list(prompt), ""
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        # Decoders treat a text's first token differently, so new ones are decoded behind earlier ones.
        self._pending.append(token)
        text = self._decode(self._shown + self._pending)[len(self._decode(self._shown)) :]
        if not text or text.endswith("\N{REPLACEMENT CHARACTER}"):
            self.unfinished = text
            return ""
        self._shown, self._pending, self.unfinished = self._pending, [], ""
        return str(text)


class Stops:
    """Finds stop texts as Transformers does: special tokens count, and one may begin in the prompt.

    The last `matched` characters start with a stop text if one `is_met`, and else are the start of one.
    """

    def __init__(self, tokenizer: Any, prompt: Sequence[int], texts: Sequence[str]) -> None:
        decode: Any = functools.partial(tokenizer.decode, skip_special_tokens=False)
        try:
            self._tail = str(decode(list(prompt)))
        except TypeError:  # `decode(ids)` is all that a caller's object must have.
            self._tail = str((decode := tokenizer.decode)(list(prompt)))
        self._pieces, self._texts, self.matched, self.is_met = Pieces(decode, prompt), texts, 0, False

    def add(self, token: int) -> str:
        """Returns the token's spelling."""
        piece, old = self._pieces.add(token), self._tail[-max(map(len, self._texts)) :]
        self._tail = text = old + piece
        whole = text + self._pieces.unfinished
        places = [whole.find(stop, max(len(old) - len(stop) + 1, 0)) for stop in self._texts]
        if found := [place for place in places if place >= 0]:
            self.matched, self.is_met = len(whole) - min(found), True
            return whole[len(old) :]
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._texts))
        self.matched = len(text) - next(starts, len(text))
        return piece


class Settings:
    """What a model's configuration files say, from the first of the folders that has them.

    `generation` has the fields of the file `source`: the generation config, or what stands in for it.
    """

    def __init__(self, folders: Sequence[Path], generation_config: Path | None = None) -> None:
        paths = [folder / name for name in _FILES[bool(generation_config) :] for folder in folders]
        files = {path: read_json(path) for path in (generation_config, *filter(Path.is_file, paths)) if path}
        parts = (part for fields in files.values() for part in (fields, *map(fields.get, _SECTIONS)))
        found = [part for part in parts if isinstance(part, dict)]
        self.eos_token_id = _first(found, ["eos_token_id"])
        self.bos_token_id = _first(found, ["bos_token_id"])
        self.context_length = _first(found, _CONTEXT_KEYS)
        self.source = next(iter(files), None)
        self.generation = files[self.source] if self.source else {}
        if isinstance(search := self.generation.get("search"), dict):
            self.generation = search | {
                "max_length": None
            }  # onnxruntime-genai puts the context length there.


def _first(files: Sequence[dict[str, Any]], keys: Sequence[str]) -> Any:
    return next((fields[key] for fields in files for key in keys if fields.get(key) is not None), None)
