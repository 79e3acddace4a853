"""One sequence's way through a model, with whatever the model keeps from one step to the next."""

import dataclasses
import json
import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relaxkit.api.model import Model
from relaxkit.base.errors import RelaxkitError
from relaxkit.base.signature import numpy_dtype
from relaxkit.compiler.options import Variant
from relaxkit.generation.cache import Cache
from relaxkit.generation.interface import Interface
from relaxkit.runtime.devices import resolve_target
from relaxkit.runtime.program import Program

_log = logging.getLogger("relaxkit")

# Scales that a quantized model takes from a whole tensor let later tokens change earlier ones by less.
_LEAK = 0.1

# What is known of the models seen so far.
_refused: "weakref.WeakSet[Model]" = weakref.WeakSet()
_looks_ahead: "weakref.WeakKeyDictionary[Model, bool]" = weakref.WeakKeyDictionary()


class Decoder:
    """Runs the model as it is, feeding presents back as pasts. Without any, all tokens are run again."""

    # How many positions the graph has a table for.
    limit: int | None = None

    def __init__(self, model: Model, interface: Interface) -> None:
        self.model, self.interface = model, interface
        self.tokens: list[int] = []
        self._pasts: dict[str, np.ndarray] | None = None
        fixed = interface.fixed_length
        if fixed is not None and (fixed != 1 or not interface.presents):
            raise RelaxkitError(
                f"cannot generate with this model: it takes exactly {fixed} tokens; "
                "export it with a symbolic length"
            )
        self.one_at_a_time = fixed == 1

    def step(self, tokens: Sequence[int]) -> np.ndarray:
        """Add tokens to the sequence, and return the logits of the one that follows."""
        for piece in ([token] for token in tokens) if self.one_at_a_time else [tokens]:
            logits = self._run(piece)
            self.tokens += piece
        return logits

    def rewind(self, prompt: list[int]) -> list[int]:
        """Keep what was read of the start of `prompt`, and return the rest: one token at least."""
        pairs = zip(self.tokens, prompt[:-1], strict=False)
        shared = next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(self.tokens), len(prompt) - 1))
        if shared < len(self.tokens) and self._pasts:  # A state cannot be cut short.
            shared, self._pasts = 0, None
        if self.interface.having("has_past") and shared < len(prompt) - 1:  # That branch may take only one.
            shared, self._pasts = 0, None
        self.tokens = prompt[:shared]
        return prompt[shared:]

    def _run(self, tokens: Sequence[int]) -> np.ndarray:
        interface = self.interface
        if interface.presents:
            self._pasts = self._pasts or interface.empty_pasts()
            outputs = self.model.run(interface.feed(tokens, len(self.tokens)) | self._pasts)
            self._pasts = {name: outputs[i] for name, i in zip(self._pasts, interface.presents, strict=True)}
        else:
            outputs = self.model.run(interface.feed([*self.tokens, *tokens], 0))
        logits = outputs[interface.logits]
        return logits.reshape(-1, logits.shape[-1])[-1].astype(np.float32)


class InPlaceDecoder(Decoder):
    """Runs the model as `passes.kv_cache` has rewritten it."""

    def __init__(self, model: Model, interface: Interface, program: Program) -> None:
        super().__init__(model, interface)
        self._program, self._names = program, [spec.name for spec in program.inputs]
        self._token_type = numpy_dtype(program.inputs[0].dtype or "int64")
        self.limit = program.notes["positions"]
        self.cache = Cache(program)

    def _run(self, tokens: Sequence[int]) -> np.ndarray:
        past = len(self.tokens)
        self.cache.make_room(past + len(tokens), past)
        if not past and self.interface.having("has_past"):
            # Traced with one token, a merged export's branch for a past may lack the causal mask.
            logits = super()._run(tokens)
            self.cache.write(list((self._pasts or {}).values()), len(tokens))
            self._pasts = None
            return logits
        arguments = np.array([tokens], self._token_type), np.array([past]), self.cache.tensor
        return self._program.run(dict(zip(self._names, arguments, strict=True)))[0].reshape(-1)

    def looks_ahead(self) -> bool:
        """Whether a token's keys depend on the next token, as where an export has lost its causal mask."""
        if self.one_at_a_time or self.interface.having("has_past"):
            return False
        firsts = []
        for following in (0, 1):
            self._run([1, following])
            firsts.append(self.cache.read(1))
        return any(abs(a - b).max() > _LEAK * abs(a).max() for a, b in zip(*firsts, strict=True))


def open_decoder(model: Model) -> Decoder:
    """A decoder at the start of a sequence. The first one for a model compiles its in-place form."""
    interface = Interface.of(model.inputs, model.outputs)
    plain = Decoder(model, interface)
    if interface.presents and model not in _refused:
        try:
            return _open_in_place(model, interface)
        except RelaxkitError as error:
            _refused.add(model)
            _log.warning("the KV cache is copied for each token, which is slower: %s", error)
    return plain


def _open_in_place(model: Model, interface: Interface) -> InPlaceDecoder:
    decoder = InPlaceDecoder(model, interface, _in_place_program(model, interface))
    if model not in _looks_ahead:
        _looks_ahead[model] = decoder.looks_ahead()
        if _looks_ahead[model]:
            _log.warning("the model has no causal mask, so a prompt is read one token at a time")
    decoder.one_at_a_time |= _looks_ahead[model]
    return decoder


def _in_place_program(model: Model, interface: Interface) -> Program:
    def rewrite(*arguments: Any) -> Any:
        from relaxkit.passes.rewrite.kv_cache import cache_in_place

        cached = cache_in_place(*arguments)
        return with_notes(cached.module, cached.parts, positions=cached.positions)

    return rewritten_program(model, interface, "generate", rewrite)


def with_notes(module: Any, parts: Sequence[Any], **more: Any) -> Any:
    from relaxkit.compiler.driver import NOTES

    notes = {"parts": [dataclasses.asdict(part) for part in parts], "bytes_per_token": parts[-1].end}
    return module.with_attr(NOTES, json.dumps(notes | more))


def rewritten_program(model: Model, interface: Interface, name: str, rewrite: Callable[..., Any]) -> Program:
    """The program for the module that `rewrite` makes from the arguments of `cache_in_place`."""

    def prepare(module: Any) -> Any:
        from relaxkit.passes.core.graph import Refusal
        from relaxkit.tir_kernels.cpu.machine import Machine

        options = model._options
        narrow = options.precision not in ("float32", "int16") and (
            options.is_for_gpu or Machine.of(resolve_target(options.target)).converts_float16
        )
        roles = [role for role in interface.roles if role not in ("has_past", "one")]
        try:
            return rewrite(module, roles, interface.logits, interface.presents, narrow)
        except Refusal as refusal:
            raise RelaxkitError(str(refusal)) from None

    step = interface.feed([0], past=1)
    values = {spec.name: step[spec.name] for spec in interface.having("has_past", "one")}
    return model._variants.program(Variant(name, {"values": values}, prepare))
