"""Runs a program whose layers switch precision at run time, and watches them."""

import contextvars
import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm_ffi

from relaxkit.api.draws import Draws
from relaxkit.base.decoder import DecoderInterface, keeps_a_past
from relaxkit.base.errors import RelaxkitError
from relaxkit.base.plan import ENTERS, LEAVES, USES

Watcher = Callable[[str, np.ndarray], None]


@dataclass(frozen=True)
class Layer:
    """`kernels` are by precision. Only a linear layer counts its `weights`, and has rows of some `depth`."""

    name: str
    kernels: dict[str, str]
    weights: int
    depth: int


class Trials:
    """`layers` are those that have run so far, and `seconds` their times in the last run."""

    def __init__(self, model: Any, samples: Sequence[Any]) -> None:
        self._model, self.count = model, len(samples)
        self.generates = keeps_a_past(model.inputs, model.outputs)
        self._feeds = [self._feed(number, sample) for number, sample in enumerate(samples)]
        self.layers: dict[str, Layer] = {}
        self.seconds: dict[str, float] = {}
        self._described: dict[str, Layer] = {}

    def _feed(self, number: int, sample: Any) -> Any:
        """A decoder's sample may be its token ids."""
        if isinstance(sample, Mapping):
            return sample
        try:
            interface, tokens = (
                DecoderInterface.of(self._model.inputs, self._model.outputs),
                np.asarray(sample),
            )
            if tokens.ndim == 1 and tokens.size and tokens.dtype.kind in "iu":
                return interface.feed(tokens.tolist(), 0) | interface.empty_pasts()
        except (RelaxkitError, ValueError):
            pass
        raise RelaxkitError(
            f"samples[{number}] must map the inputs' names to arrays, or be a decoder's token ids; "
            f"got {sample!r:.60}"
        )

    def run(self, sample: int, precisions: Mapping[str, str], watcher: Watcher | None = None) -> list[Any]:
        """Layers that are not named stay in float32. `watcher` is shown each linear one's rows."""
        self._precisions, self._watcher, self.seconds = precisions, watcher, {}
        self._model._draws, token = Draws(0), _running.set(self)
        try:
            return self._model.run(self._feeds[sample])
        except RelaxkitError as error:
            raise RelaxkitError(f"samples[{sample}] does not fit the model: {error}") from error
        finally:
            _running.reset(token)

    def _enter(self, description: str, rows: Any) -> None:
        if description not in self._described:
            self._described[description] = Layer(**json.loads(description))
        self._layer = layer = self._described[description]
        if self.layers.setdefault(layer.name, layer).depth == layer.depth > 0 and self._watcher:
            self._watcher(layer.name, np.from_dlpack(rows).reshape(-1, layer.depth))
        self._start = time.perf_counter()

    def _uses(self, precision: str) -> bool:
        self._start = time.perf_counter()
        return self._precisions.get(self._layer.name) == precision

    def _leave(self) -> None:
        name = self._layer.name
        self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - self._start


_running: contextvars.ContextVar[Trials] = contextvars.ContextVar("trials")
tvm_ffi.register_global_func(
    ENTERS, lambda layer, rows: _running.get()._enter(str(layer), rows), override=True
)
tvm_ffi.register_global_func(USES, lambda precision: _running.get()._uses(str(precision)), override=True)
tvm_ffi.register_global_func(LEAVES, lambda: _running.get()._leave(), override=True)
