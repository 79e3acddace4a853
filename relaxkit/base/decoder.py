"""What each input and output of a decoder is for, going by the names that exporters give them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from relaxkit.base.errors import RelaxkitError
from relaxkit.base.signature import TensorSpec, numpy_dtype

_ROLES = {
    "input_ids": "tokens",
    "attention_mask": "mask",
    "position_ids": "positions",
    "cache_position": "positions",
    "token_type_ids": "zeros",
    # A merged export: one branch for the prompt, another for the steps that have a past.
    "use_cache_branch": "has_past",
    "num_logits_to_keep": "one",
    "logits_to_keep": "one",
}
_PAST = re.compile(r"past(_key_values?(?=[._]\d))?[._]?(?P<rest>.*)")
_PRESENT = re.compile(r"present(_key_values?(?=[._]\d))?[._]?(?P<rest>.*)")


@dataclass(frozen=True)
class DecoderInterface:
    """`roles` has one for each input. `logits` is an output's index, and `presents` has one for each past."""

    inputs: tuple[TensorSpec, ...]
    roles: tuple[str, ...]
    logits: int
    presents: tuple[int, ...]
    vocabulary: int | None

    @staticmethod
    def of(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> "DecoderInterface":
        roles = [_ROLES.get(s.name, "past" if _PAST.fullmatch(s.name) else "") for s in inputs]
        if "tokens" not in roles and roles.count("") == 1 and "int" in (inputs[roles.index("")].dtype or ""):
            roles[roles.index("")] = "tokens"
        if unknown := [spec.name for spec, role in zip(inputs, roles, strict=True) if not role]:
            raise _not_a_decoder(f"nothing is known to feed its input {unknown[0]!r}")
        if "tokens" not in roles:
            raise _not_a_decoder("it has no input 'input_ids'")
        for spec, role in zip(inputs, roles, strict=True):
            ranks = {"tokens": [2], "mask": [2], "zeros": [2], "positions": [1, 2]}.get(role)
            if ranks and spec.shape is not None and len(spec.shape) not in ranks:
                raise _not_a_decoder(f"its input {spec} is not (batch, length)")

        named = {found["rest"]: i for i, s in enumerate(outputs) if (found := _PRESENT.fullmatch(s.name))}
        others = [i for i in range(len(outputs)) if i not in named.values()]
        logits = next((i for i in others if outputs[i].name == "logits"), others[0] if others else None)
        if logits is None or "float" not in (outputs[logits].dtype or "float") or _is_hidden(outputs[logits]):
            raise _not_a_decoder("it has no output 'logits'")
        pasts = [found for spec in inputs if (found := _PAST.fullmatch(spec.name))]
        if all(past["rest"] in named for past in pasts):
            presents = [named[past["rest"]] for past in pasts]
        elif not named and len(outputs) == len(pasts) + 1:
            presents = [i for i in others if i != logits]
        else:
            lone = next(past.string for past in pasts if past["rest"] not in named)
            raise _not_a_decoder(f"it has no 'present' output for its input {lone!r}")
        widths = {
            past.string: (outputs[i].shape or [None])[-1] for past, i in zip(pasts, presents, strict=True)
        }
        inputs = [_with_width(spec, widths.get(spec.name)) for spec in inputs]
        size = (outputs[logits].shape or [None])[-1]
        return DecoderInterface(tuple(inputs), tuple(roles), logits, tuple(presents), _fixed(size))

    def having(self, *roles: str) -> list[TensorSpec]:
        return [spec for spec, role in zip(self.inputs, self.roles, strict=True) if role in roles]

    @property
    def graph_roles(self) -> list[str]:
        """Those of the inputs that a rewritten program does not take as constants."""
        return [role for role in self.roles if role not in ("has_past", "one")]

    @property
    def fixed_length(self) -> int | None:
        """How many tokens every call must have, if the export did not leave that open."""
        return _fixed((self.having("tokens")[0].shape or [None])[-1])

    def feed(self, tokens: Sequence[int], past: int) -> dict[str, np.ndarray]:
        """Every input but the pasts, for `tokens` that come after `past` others."""
        values: dict[str, Any] = {
            "tokens": tokens,
            "mask": np.ones(past + len(tokens)),
            "positions": np.arange(past, past + len(tokens)),
            "zeros": np.zeros(len(tokens)),
            "has_past": past > 0,
            "one": 1,
        }
        arrays = {}
        for spec, role in zip(self.inputs, self.roles, strict=True):
            if role != "past":
                array = np.asarray(values[role]).astype(numpy_dtype(spec.dtype or "int64"))
                rank = array.ndim + 1 if spec.shape is None else len(spec.shape)
                arrays[spec.name] = array.reshape((1,) * (rank - array.ndim) + array.shape)
        return arrays

    def empty_pasts(self) -> dict[str, np.ndarray]:
        return {
            spec.name: np.zeros(self._empty_shape(spec), numpy_dtype(spec.dtype or "float32"))
            for spec in self.having("past")
        }

    def _empty_shape(self, past: TensorSpec) -> list[int]:
        """A state without a length, as in a recurrent layer, keeps its size and starts as zeros."""
        if past.shape is None:
            raise _not_a_decoder(f"the rank of its input {past.name!r} is unknown")
        batch = (self.having("tokens")[0].shape or [None])[0]
        shape = [1 if isinstance(size, str) and size == batch else size for size in past.shape]
        unknown = [axis for axis, size in enumerate(shape) if _fixed(size) is None]
        if len(unknown) == 2 and (unknown[0] == 0 or (unknown[0] == 1 and len(shape) == 5)):
            shape[unknown.pop(0)] = 1
        if len(unknown) > 1:
            raise _not_a_decoder(f"its input {past} leaves more than the batch and the length open")
        return [_fixed(size) or 0 for size in shape]


def _fixed(size: Any) -> int | None:
    return size if isinstance(size, int) else None


def _with_width(past: TensorSpec, width: Any) -> TensorSpec:
    """onnxruntime-genai leaves the width of a head open, which the present shows."""
    is_open = len(past.shape or ()) == 4 and not any(map(_fixed, (past.shape or ())[2:]))
    return replace(past, shape=(*(past.shape or ())[:3], width)) if is_open and _fixed(width) else past


def _is_hidden(output: TensorSpec) -> bool:
    """An encoder's output has the shape of logits, and would give tokens that mean nothing."""
    return "hidden_state" in output.name or "embedding" in output.name


def _not_a_decoder(reason: str) -> RelaxkitError:
    return RelaxkitError(f"cannot generate with this model: {reason}")


def keeps_a_past(inputs: Iterable[Any], outputs: Iterable[Any]) -> bool:
    """Whether a model is a decoder with a KV cache, even one with inputs that generation cannot feed."""
    return any(_PAST.fullmatch(each.name) for each in inputs) and any(
        each.name == "logits" for each in outputs
    )
