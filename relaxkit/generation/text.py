"""Text to tokens and back, and the settings that are published beside a model."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from relaxkit.base.errors import RelaxkitError

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "context_length")
# For a tokenizer that comes with no settings.
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "</s>", "<eos>")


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
            fields = _read_json(self.path) | {"truncation": None, "padding": None}
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(fields))
            self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded  # From 1.0 on.
        except RelaxkitError:
            raise
        except Exception as error:
            raise RelaxkitError(f"cannot read {self.path}: it is not a tokenizer ({error})") from error

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeError:
            raise RelaxkitError("the prompt is not valid UTF-8") from None
        tokens = [int(token) for token in self._tokenizer.encode(text).ids]
        written = [int(token) for token in self._tokenizer.encode(text, add_special_tokens=False).ids]
        # The tokenizer puts its start token in front, also where the text, as from a chat template, has one.
        doubled = written and tokens[: len(written) + 1] == [written[0], *written]
        return tokens[1:] if doubled else tokens

    def usual_end_tokens(self) -> list[int]:
        return [token for name in _USUAL_ENDS if (token := self._tokenizer.token_to_id(name)) is not None]

    def stream(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of `tokens`, piece by piece. A character that spans tokens comes when it is whole."""
        # Decoders treat a text's first token differently, so new ones are decoded behind earlier ones.
        shown, pending, text = list(prompt), [], ""
        for token in tokens:
            pending.append(token)
            before = self._tokenizer.decode(shown)
            text = self._tokenizer.decode(shown + pending)[len(before) :]
            if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text
                shown, pending, text = pending, [], ""
        if text:
            yield text


def folders_beside(model: Path) -> list[Path]:
    """A repository keeps its ONNX files at the top, or in a folder named onnx."""
    folder = model.absolute().parent
    return [folder, folder.parent] if folder.name == "onnx" else [folder]


class Settings:
    """What generation_config.json and config.json say, from the first of the folders that has them."""

    def __init__(self, folders: Sequence[Path]) -> None:
        files = [folder / name for folder in folders for name in ("generation_config.json", "config.json")]
        found = [_read_json(file) for file in files if file.is_file()]
        self.eos_token_id = _first(found, ["eos_token_id"])
        self.bos_token_id = _first(found, ["bos_token_id"])
        self.context_length = _first(found, _CONTEXT_KEYS)


def _first(files: Sequence[dict[str, Any]], keys: Sequence[str]) -> Any:
    return next((fields[key] for fields in files for key in keys if fields.get(key) is not None), None)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise RelaxkitError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise RelaxkitError(f"cannot read {path}: it is not JSON ({error})") from error
    if not isinstance(fields, dict):
        raise RelaxkitError(f"cannot read {path}: it is not a JSON object")
    return fields
