"""A conversation as the text that a chat model was trained on."""

import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from relaxkit.base.errors import RelaxkitError
from relaxkit.generation.text import Tokenizer, read_bytes, read_json

_WORD_JOINER = "\u2060"


def find_template(folders: Sequence[Path]) -> tuple[str, dict[str, str]] | None:
    """The first folder's chat template, and the special tokens that it may name, such as `bos_token`."""
    for folder in folders:
        files = [folder / name for name in ("special_tokens_map.json", "tokenizer_config.json")]
        fields = {key: value for file in files if file.is_file() for key, value in read_json(file).items()}
        source = fields.get("chat_template")
        if (file := folder / "chat_template.jinja").is_file():
            source = read_bytes(file).decode("utf-8-sig", "replace")
        elif isinstance(source, list):  # Several, by name.
            named = (each for each in source if isinstance(each, dict) and each.get("name") == "default")
            source = next(named, {}).get("template")
        if isinstance(source, str) and source:
            tokens = {key: value for key, value in fields.items() if key.endswith("_token") and value}
            return source, {
                key: v.get("content", "") if isinstance(v, dict) else v for key, v in tokens.items()
            }
    return None


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _environment() -> Any:
    """With what templates expect from Transformers. They come with a download, hence the sandbox."""
    try:
        import jinja2.ext
        import jinja2.sandbox
    except ImportError:
        raise RelaxkitError("chat needs the Jinja2 package: pip install 'relaxkit[generate]'") from None

    class Generation(jinja2.ext.Extension):
        """`{% generation %}` only marks text for training."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
    return environment


class Chat:
    """The messages so far."""

    def __init__(
        self, source: str, names: Mapping[str, str], tokenizer: Tokenizer, system: str | None
    ) -> None:
        self._names, self._tokenizer, environment = names, tokenizer, _environment()
        self._messages: list[dict[str, str]] = []
        try:
            self._template = environment.from_string(source)
        except Exception as error:
            raise RelaxkitError(f"cannot read the model's chat template: {error}") from error
        if system is not None:
            self.add("system", system)

    def add(self, role: str, text: str) -> None:
        """A message stays text: where it spells a special token, that does not end its turn."""
        for token in self._tokenizer.special_tokens:
            text = text.replace(token, token[0] + _WORD_JOINER + token[1:])
        self._messages.append({"role": role, "content": text})

    def prompt(self) -> list[int]:
        """The tokens after which the model's answer starts."""
        try:
            text = self._template.render(self._names, messages=self._messages, add_generation_prompt=True)
        except Exception as error:
            raise RelaxkitError(f"the model's chat template fails on this conversation: {error}") from error
        return self._tokenizer.encode(text, as_written=True)
