"""The settings of a generation_config.json, with the meanings that Transformers gives them."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from relaxkit.base.errors import RelaxkitError
from relaxkit.base.json_files import parse_json, read_json

# What would change the tokens and is not implemented, with the value that turns it off.
_REFUSED = {
    "num_beams": 1,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "token_healing": False,
    **dict.fromkeys(("constraints", "force_words_ids", "dola_layers", "watermarking_config")),
    **dict.fromkeys(("exponential_decay_length_penalty", "max_time")),
}
_REFUSED_IF_GREEDY = {"penalty_alpha": 0}
_REFUSED_IF_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_DEFAULT_TOP_K = 50


class GenerationConfig(dict[str, Any]):
    """The settings that are not null."""

    def __init__(self, fields: Mapping[str, Any], source: Any = "generation_config") -> None:
        super().__init__({name: value for name, value in fields.items() if value is not None})
        self._source = source

    @classmethod
    def of(cls, given: Any) -> "GenerationConfig":
        if isinstance(given, cls):
            return given
        if isinstance(given, bytes):
            return cls(parse_json(given, source := "the model's generation_config.json"), source)
        if isinstance(given, str | os.PathLike):
            return cls(read_json(Path(given)), given)
        if not isinstance(given, Mapping):
            raise RelaxkitError(f"generation_config must be a mapping or a file's path, got {given!r:.80}")
        return cls(given)

    def completed(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that apply, under the `options` that a caller has given."""
        if self.get("do_sample", False) not in (True, False):
            raise RelaxkitError(f"do_sample must be true or false, got {self['do_sample']!r:.80}")
        asks_to_sample = self.get("do_sample") or options.keys() & {"temperature", "top_k", "top_p"}
        settings = {"temperature": 1.0, **self, "stop": self.get("stop_strings", ())}
        settings["top_k"] = self.get("top_k", _DEFAULT_TOP_K if self.get("do_sample") else 0) or None
        is_greedy = not asks_to_sample or options.get("temperature", settings["temperature"]) == 0
        if is_greedy:
            settings |= {"temperature": 0, "top_k": None, "top_p": None, "min_p": None}
        for name, off in (_REFUSED | (_REFUSED_IF_GREEDY if is_greedy else _REFUSED_IF_SAMPLING)).items():
            if self.get(name, off) != off:
                raise RelaxkitError(
                    f"{name} = {self[name]!r:.80} is not supported: give a generation config without it"
                )
        return settings | dict(options)

    @contextlib.contextmanager
    def blamed(self, options: Mapping[str, Any]) -> Iterator[None]:
        """An error that starts with the name of one of these settings says where that was set."""
        try:
            yield
        except RelaxkitError as error:
            name = str(error).split()[0]
            if name in options or (name not in self and (name, "stop_strings" in self) != ("stop", True)):
                raise
            raise RelaxkitError(f"{self._source}: {error}") from None
