"""Text to tokens and back, and the settings that are published beside a model."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from relaxkit.base.errors import RelaxkitError

_FILES = ("generation_config.json", "genai_config.json", "config.json")
# Where a model with several parts, and onnxruntime-genai, keep the decoder's settings.
_SECTIONS = ("text_config", "model")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "context_length")
# For a tokenizer that comes with no settings.
_USUAL_ENDS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "</s>",
    "<eos>",
    "<end_of_turn>",
    "<|end|>",
)


class Tokenizer:
    """A tokenizer.json, or the folder that holds one."""

    def __init__(self, path: Path) -> None:
        try:
            import tokenizers
        except ImportError:
            raise RelaxkitError(
                "text needs the tokenizers package: pip install 'relaxkit[generate]'"
            ) from None
        self.path = path / "tokenizer.json" if path.is_dir() else path
        try:
            # A stored truncation would silently cut the prompt, and a stored padding lengthen it.
            fields = read_json(self.path) | {"truncation": None, "padding": None}
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(fields))
            self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded  # From 1.0 on.
            self.special_tokens = [t["content"] for t in fields.get("added_tokens") or () if t.get("special")]
        except RelaxkitError:
            raise
        except Exception as error:
            raise RelaxkitError(f"cannot read {self.path}: it is not a tokenizer ({error})") from error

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

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def usual_end_tokens(self) -> list[int]:
        return [token for name in _USUAL_ENDS if (token := self._tokenizer.token_to_id(name)) is not None]

    def stream(self, prompt: Sequence[int], tokens: Iterable[int], stop: Sequence[str] = ()) -> Iterator[str]:
        """The text of `tokens` piece by piece, up to the first of the `stop` strings."""
        pieces, stops = Pieces(self, prompt), Stops(stop)
        for token in tokens:
            if text := stops.release(pieces.add(token)):
                yield text
            if stops.is_met:
                return
        if text := stops.release(pieces.unfinished) + stops.held:
            yield text


class Pieces:
    """Decodes token by token. A character that spans tokens comes when it is whole."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int]) -> None:
        self._decode, self._shown, self.unfinished = tokenizer.decode, list(prompt), ""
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
    """Finds stop strings in a text that comes in pieces. What may be the start of one is `held`."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings, self.held, self.is_met = strings, "", False

    def release(self, piece: str) -> str:
        """What is now known to come before any stop string."""
        text = self.held + piece
        if places := [place for string in self._strings if (place := text.find(string)) >= 0]:
            self.held, self.is_met = "", True
            return text[: min(places)]
        starts = (i for i in range(len(text)) if any(string.startswith(text[i:]) for string in self._strings))
        start = next(starts, len(text))
        self.held = text[start:]
        return text[:start]


def folders_beside(model: Path) -> list[Path]:
    """A repository keeps its ONNX files at the top, or in a folder named onnx."""
    folder = model.absolute().parent
    return [folder, folder.parent] if folder.name == "onnx" else [folder]


class Settings:
    """What a model's configuration files say, from the first of the folders that has them."""

    def __init__(self, folders: Sequence[Path]) -> None:
        files = [
            read_json(folder / name) for folder in folders for name in _FILES if (folder / name).is_file()
        ]
        parts = (part for fields in files for part in (fields, *map(fields.get, _SECTIONS)))
        found = [part for part in parts if isinstance(part, dict)]
        self.eos_token_id = _first(found, ["eos_token_id"])
        self.bos_token_id = _first(found, ["bos_token_id"])
        self.context_length = _first(found, _CONTEXT_KEYS)


def _first(files: Sequence[dict[str, Any]], keys: Sequence[str]) -> Any:
    return next((fields[key] for fields in files for key in keys if fields.get(key) is not None), None)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise RelaxkitError(f"cannot read {path}: {error.strerror}") from error


def read_json(path: Path) -> dict[str, Any]:
    content = read_bytes(path)
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise RelaxkitError(f"cannot read {path}: it is not JSON ({error})") from error
    if not isinstance(fields, dict):
        raise RelaxkitError(f"cannot read {path}: it is not a JSON object")
    return fields
