"""One sequence's way through a model, with whatever the model keeps from one step to the next."""

import dataclasses
import json
import logging
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relaxkit.api.model import Model
from relaxkit.base import tensors
from relaxkit.base.errors import RelaxkitError
from relaxkit.base.signature import numpy_dtype
from relaxkit.compiler.options import Variant
from relaxkit.generation.interface import Interface
from relaxkit.runtime.devices import DEVICES, resolve_target
from relaxkit.runtime.program import Program

_log = logging.getLogger("relaxkit")
# Every part of a cache is aligned if its capacity is a multiple of this.
_CAPACITY_STEP = tensors.ALIGNMENT
# Room for this many new tokens is made at first; after that the cache doubles when it is full.
FIRST_ROOM = 256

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
        self._bytes = np.empty((0, program.notes["bytes_per_token"]), np.uint8)
        self._cache: Any = None

    def _run(self, tokens: Sequence[int]) -> np.ndarray:
        past = len(self.tokens)
        if past + len(tokens) > len(self._bytes):
            self._grow(max(2 * past, past + len(tokens) + FIRST_ROOM))
        if not past and self.interface.having("has_past"):
            # Traced with one token, a merged export's branch for a past may lack the causal mask.
            logits = super()._run(tokens)
            self._fill(list((self._pasts or {}).values()), len(tokens))
            self._pasts = None
            return logits
        arguments = np.array([tokens], self._token_type), np.array([past]), self._cache
        return self._program.run(dict(zip(self._names, arguments, strict=True)))[0].reshape(-1)

    def looks_ahead(self) -> bool:
        """Whether a token's keys depend on the next token, as where an export has lost its causal mask."""
        if self.one_at_a_time or self.interface.having("has_past"):
            return False
        firsts = []
        for following in (0, 1):
            self._run([1, following])
            firsts.append([part.copy() for part in self.parts(1)])
        return any(abs(a - b).max() > _LEAK * abs(a).max() for a, b in zip(*firsts, strict=True))

    def _grow(self, wanted: int) -> None:
        capacity, width = aligned_capacity(wanted), self._bytes.shape[1]
        filled = self.parts(len(self.tokens))
        self._bytes = tensors.aligned_bytes(capacity * width).reshape(capacity, width)
        self._cache = tensors.borrow(self._bytes)
        self._fill(filled, len(self.tokens))

    def _fill(self, values: list[np.ndarray], length: int) -> None:
        for part, value in zip(self.parts(length), values, strict=True):
            part[...] = value

    def parts(self, length: int) -> list[np.ndarray]:
        return cache_parts(self._program, self._bytes, length)


def cache_parts(program: Program, cache: np.ndarray, length: int) -> list[np.ndarray]:
    """The first `length` tokens of each past, in the memory of a cache of ([slots,] capacity, bytes)."""
    (*slots, capacity, _), parts = cache.shape, []
    for part in program.notes["parts"]:
        axis, shape = part["axis"], [*slots, *part["shape"][len(slots) :]]
        shape[axis], start = capacity, part["offset"] * capacity * math.prod(slots)
        whole: np.ndarray = np.ndarray(shape, numpy_dtype(part["dtype"]), cache, start)
        parts.append(whole[(slice(None),) * axis + (slice(length),)])
    return parts


def aligned_capacity(tokens: int) -> int:
    return math.ceil(tokens / _CAPACITY_STEP) * _CAPACITY_STEP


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

        options = model._variants.options
        narrow = (
            options.precision not in ("float32", "int16")
            and Machine.of(resolve_target(options.target)).converts_float16
        )
        roles = [role for role in interface.roles if role not in ("has_past", "one")]
        try:
            return rewrite(module, roles, interface.logits, interface.presents, narrow)
        except Refusal as refusal:
            raise RelaxkitError(str(refusal)) from None

    if (code := model._compiled.archive.manifest.program) and not DEVICES[code.device].is_host:
        raise RelaxkitError("it is only kept in place on a CPU")
    step = interface.feed([0], past=1)
    values = {spec.name: step[spec.name] for spec in interface.having("has_past", "one")}
    return model._variants.program(Variant(name, {"values": values}, prepare))
