"""ONNX Runtime's interface over a compiled model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from relaxkit.api.model import compile_or_load
from relaxkit.base.errors import RelaxkitError
from relaxkit.base.signature import Dimension, TensorSpec
from relaxkit.integrations.onnxruntime import session_options
from relaxkit.runtime.devices import cuda

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_ONNX_TYPE_NAMES = {"float32": "float", "float64": "double"}
_UNSET_VERSION = 2**63 - 1


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as ONNX Runtime describes it."""

    name: str
    type: str
    shape: list[Dimension]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def _node_args(specs: Sequence[TensorSpec]) -> list[NodeArg]:
    names = [
        _ONNX_TYPE_NAMES.get(spec.dtype or "", spec.dtype or "undefined").replace("_", "") for spec in specs
    ]
    return [NodeArg(s.name, f"tensor({n})", list(s.shape or ())) for s, n in zip(specs, names, strict=True)]


def _wants_cuda(providers: Sequence[Any] | None) -> bool:
    """Providers are in order of preference, and those that cannot be had are passed over."""
    names = [provider if isinstance(provider, str) else provider[0] for provider in providers or ()]
    return next((name for name in names if name in (_CPU, _CUDA)), _CPU) == _CUDA and not cuda.obstacle()


class InferenceSession:
    """Takes the place of `onnxruntime.InferenceSession`; the path may also be a .rkx file.

    Of `sess_options`, `intra_op_num_threads` and `add_initializer` are honoured. Any other that changes
    results is refused.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Any = None,
        **kwargs: Any,
    ) -> None:
        threads = getattr(sess_options, "intra_op_num_threads", 0)
        target = "cuda" if _wants_cuda(providers) else None
        self._model = compile_or_load(path_or_bytes, target=target, threads=threads if threads > 0 else None)
        if session_options.is_onnxruntime(sess_options, "SessionOptions"):
            if changed := session_options.source_with(sess_options, self._model._compiled.archive):
                self._model = compile_or_load(
                    changed, self._model._threads_asked, **self._model._options.to_json()
                )
        self._model._variants.first()  # A session is ready once it is made.
        self._options = sess_options
        self._providers = [_CUDA, _CPU] if target else [_CPU]
        self._positions = {spec.name: position for position, spec in enumerate(self._model.outputs)}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[np.ndarray]:
        """The named outputs, or all of them for None or an empty list."""
        if getattr(run_options, "terminate", False):
            raise RelaxkitError("the run was not started: RunOptions.terminate is set")
        if self._model._optional_inputs and session_options.is_onnxruntime(run_options, "RunOptions"):
            session_options.refuse_adapters(run_options)
        if not output_names:
            return self._model.run(input_feed)
        if isinstance(output_names, str) or any(name not in self._positions for name in output_names):
            raise RelaxkitError(
                f"expected a list of outputs from {list(self._positions)}, got {output_names!r}"
            )
        outputs = self._model.run(input_feed)
        return [outputs[self._positions[name]] for name in output_names]

    def get_inputs(self) -> list[NodeArg]:
        return _node_args(self._model.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _node_args(self._model.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _node_args(self._model._optional_inputs)

    def get_modelmeta(self) -> ModelMetadata:
        fields = self._model._metadata
        names = ("producer_name", "graph_name", "graph_description", "domain", "description")
        return ModelMetadata(
            **{name: fields.get(name, "") for name in names},
            version=_UNSET_VERSION if fields.get("version") is None else fields["version"],
            custom_metadata_map=dict(fields.get("custom_metadata_map", {})),
        )

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_session_options(self) -> Any:
        return self._options
