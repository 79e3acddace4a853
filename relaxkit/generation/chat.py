"""A conversation as the text that a chat model was trained on."""

import json
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from relaxkit.base.errors import RelaxkitError
from relaxkit.base.json_files import read_bytes, read_json
from relaxkit.generation.text import Tokenizer

_WORD_JOINER = "\u2060"


def find_template(folders: Sequence[Path]) -> Path | str | None:
    """The first folder's chat template, or the file that holds it."""
    for folder in folders:
        if (file := folder / "chat_template.jinja").is_file():
            return file
        config = folder / "tokenizer_config.json"
        source = read_json(config).get("chat_template") if config.is_file() else None
        if isinstance(source, list):  # Several, by name.
            source = {each.get("name"): each.get("template") for each in source if isinstance(each, dict)}
        source = source.get("default") if isinstance(source, dict) else source
        if isinstance(source, str) and source:
            return source
    return None


def _read_template(path: Path) -> str:
    try:
        source = read_bytes(path).decode("utf-8-sig")
    except UnicodeError as error:
        raise RelaxkitError(f"cannot read {path}: it is not UTF-8 ({error})") from error
    if "\0" in source:
        raise RelaxkitError(f"cannot read {path}: it is not UTF-8 text (it holds zero bytes)")
    if not source:
        raise RelaxkitError(f"there is no chat template in {path}: it is empty")
    return source


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _environment() -> Any:
    """With what templates expect from Transformers. They come with a download, hence the sandbox."""
    try:
        import jinja2.ext
        import jinja2.nodes
        import jinja2.sandbox
    except ImportError:
        raise RelaxkitError("chat needs the Jinja2 package: pip install 'relaxkit[generate]'") from None

    class Generation(jinja2.ext.Extension):
        """`{% generation %}` only marks text for training."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form)
    )
    return environment


class Chat:
    """The messages so far."""

    def __init__(self, template: Path | str, tokenizer: Tokenizer, system: str | None) -> None:
        source = _read_template(template) if isinstance(template, Path) else template
        self._tokenizer, environment = tokenizer, _environment()
        self._names = tokenizer.named_tokens | {"tools": None, "documents": None}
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
