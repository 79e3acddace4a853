"""ONNX Runtime's interface over a compiled model."""

import functools
import itertools
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from relaxkit._tvm import interrupts
from relaxkit.api.model import compile_or_load
from relaxkit.api.programs import require_same_passes
from relaxkit.base.errors import RelaxkitError
from relaxkit.base.plan import Plan
from relaxkit.base.signature import Dimension, TensorSpec
from relaxkit.compiler.sources import hub
from relaxkit.compiler.sources.source import Source
from relaxkit.integrations.onnxruntime import binding, errors
from relaxkit.integrations.onnxruntime.engines import Engines, open_onnxruntime
from relaxkit.runtime import stopping
from relaxkit.runtime.cuda import device as cuda
from relaxkit.storage.archive import is_archive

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


def _node_arg(spec: TensorSpec) -> NodeArg:
    kind = f"tensor({_ONNX_TYPE_NAMES.get(spec.dtype or '', spec.dtype or 'undefined').replace('_', '')})"
    if spec.kind == "sequence":
        return NodeArg(spec.name, f"seq({kind})", [])
    return NodeArg(spec.name, kind, list(spec.shape or ()))


def _node_args(specs: Sequence[TensorSpec]) -> list[NodeArg]:
    return list(map(_node_arg, specs))


def _is_onnxruntime(options: Any, kind: str) -> bool:
    return isinstance(options, getattr(sys.modules.get("onnxruntime"), kind, ()))


@functools.cache
def _option_reader() -> Any:
    """It imports onnx and ONNX Runtime, which a session without their options does not need."""
    with interrupts.postponed():
        from relaxkit.integrations.onnxruntime import session_options
    return session_options


def _handover() -> type[Engines]:
    try:
        import onnxruntime  # noqa: F401
    except ImportError as error:
        raise RelaxkitError(
            f"background=True needs ONNX Runtime: pip install onnxruntime ({error})"
        ) from error
    from relaxkit.integrations.onnxruntime.background import Handover

    return Handover


def _absolute(path: str) -> str:
    """The model is opened again later, perhaps in another working folder."""
    return path if hub.is_address(path) else os.path.abspath(path)


def _gpu_asked_for(providers: Sequence[Any] | None, options: Sequence[Any] | None) -> str | None:
    """Providers are in order of preference, and those that cannot be had are passed over."""
    for provider, listed in itertools.zip_longest(providers or (), options or ()):
        pair = (provider, listed) if provider is None or isinstance(provider, str) else provider
        if not (isinstance(pair, Sequence) and len(pair) == 2 and isinstance(pair[1] or {}, Mapping)):
            raise errors.make(f"expected a provider's name and a dict of options, got {pair!r}", "ValueError")
        name, own = pair
        if name == _CUDA and not cuda.obstacle():
            return f"cuda:{(own or {}).get('device_id', 0)}"
        if name == _CPU:
            break
    return None


class InferenceSession:
    """Takes the place of `onnxruntime.InferenceSession`; the path may be any that `compile` or `load` takes.

    Each of `sess_options` that changes results is obeyed or refused. An error is also of the class that ONNX
    Runtime would raise. The keywords besides `background` are as for `relaxkit.compile`.
    With `background`, ONNX Runtime serves while another process compiles: see `engine` and `wait_for_switch`.
    """

    # Set if ONNX Runtime may serve. Then it holds the sessions that do the work, and this one has no model.
    _engines: Engines | None = None
    _kind_of_engines: type[Engines] | None = None
    # Sessions that were pickled without these.
    _model_path: str | None = None
    _model_bytes: bytes | None = None

    @interrupts.kept()
    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Any = None,
        *,
        seed: int | None = None,
        precision: str | Plan = "float32",
        skip_padding: bool = False,
        background: bool = False,
        samples: Iterable[Any] | None = None,
        tolerance: float | None = None,
        metric: Any = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(path_or_bytes, str | os.PathLike):
            self._model_path = os.fspath(path_or_bytes)
        settings: dict[str, Any] = {"seed": seed, "precision": precision, "skip_padding": skip_padding}
        kept = list(samples) if isinstance(samples, Iterator) else samples  # It may be opened twice.
        settings |= {"samples": kept, "tolerance": tolerance, "metric": metric}
        if kind := _handover() if background else self._kind_of_engines:
            given = path_or_bytes if self._model_path is None else _absolute(self._model_path)
            arguments = given, sess_options, providers, provider_options
            self._engines = kind(
                repr(self._model_path) if self._model_path else "a model",
                functools.partial(InferenceSession, *arguments, **settings),
                functools.partial(open_onnxruntime, *arguments, **kwargs),
            )
            return
        gpu = _gpu_asked_for(providers, provider_options)
        try:
            self._open(path_or_bytes, sess_options, gpu, **settings)
        except RelaxkitError as error:
            odd_type = ["TypeError"] * (not isinstance(path_or_bytes, str | bytes | os.PathLike))
            raise errors.translated(error, [*errors.WHILE_OPENING, *odd_type]) from error.__cause__
        self._options = sess_options
        self._positions = {spec.name: position for position, spec in enumerate(self._model.outputs)}

    def _open(self, given: Any, options: Any, gpu: str | None, **settings: Any) -> None:
        if isinstance(given, str | os.PathLike):
            given = hub.resolve(given)
        threads, is_saved, changed = getattr(options, "intra_op_num_threads", 0), is_archive(given), None
        if _is_onnxruntime(options, "SessionOptions"):
            changed = _option_reader().source_with(options, given)
        self._model = compile_or_load(
            changed if changed and not is_saved else given,
            threads if threads > 0 else None,
            device=None if gpu == "cuda:0" and is_saved else gpu,
            **settings,
        )
        if changed and is_saved:  # With the settings that it was saved with.
            self._compile_again(changed)
        self._model._variants.first()  # A session is ready once it is made.

    def _compile_again(self, source: Source, **changes: Any) -> None:
        require_same_passes(self._model._compiled.archive, self._model._options, "the session changes it")
        options: dict[str, Any] = self._model._options.to_json() | {"device": self._gpu} | changes
        self._model = compile_or_load(
            source, self._model._threads_asked, seed=self._model._draws.seed, **options
        )

    @property
    def _gpu(self) -> str | None:
        options = self._model._options
        return f"cuda:{options.gpu}" if options.is_for_gpu else None

    @property
    def _providers(self) -> list[str]:
        return self.get_providers()

    @property
    def _provider_options(self) -> dict[str, dict[str, str]]:
        return self.get_provider_options()

    @property
    def engine(self) -> str:
        """Which serves the next call: "relaxkit" or "onnxruntime"."""
        return "onnxruntime" if self._engines and self._engines.theirs else "relaxkit"

    def wait_for_switch(self, timeout: float | None = None) -> bool:
        """Wait while relaxkit compiles and is tried, and tell whether it serves. The trial needs one call."""
        if self._engines:
            self._engines.wait(timeout)
        return self.engine == "relaxkit"

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
        *,
        timeout: float | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them for None or an empty list. `timeout` is as for `Model.run`."""
        if timeout is None:
            return self._run(output_names, input_feed, run_options)
        return stopping.after(timeout, functools.partial(self._run, output_names, input_feed, run_options))

    def _run_keeping_on_device(
        self, names: Sequence[str], feed: Mapping[str, Any], options: Any
    ) -> list[Any]:
        return (
            self._run(names, feed, options, True)
            if self._engines or self._gpu
            else self.run(names, feed, options)
        )

    def _run(
        self, output_names: Sequence[str] | None, feed: Mapping[str, Any], options: Any, stays: bool = False
    ) -> list[Any]:
        if self._engines:
            return self._engines.run(output_names, feed, options, stays)
        if output_names and (
            isinstance(output_names, str) or not self._positions.keys() >= set(output_names)
        ):
            self._require_inputs(feed)
            raise errors.make(
                f"expected a list of outputs from {list(self._positions)}, got {output_names!r}",
                "TypeError" if isinstance(output_names, str) else "InvalidArgument",
            )
        try:
            if options is None:
                outputs = self._model.run(feed, keep_on_device=stays)
            else:
                outputs = self._run_with_options(feed, options, stays)
        except RelaxkitError as error:
            interrupts.let_through(error)
            raise errors.translated(error, errors.WHILE_RUNNING) from error.__cause__
        return [outputs[self._positions[name]] for name in output_names] if output_names else outputs

    def _require_inputs(self, feed: Mapping[str, Any]) -> None:
        """ONNX Runtime looks at this before all else."""
        if missing := [a.name for a in self.get_inputs() if a.name not in feed and "optional" not in a.type]:
            raise errors.make(f"missing inputs {missing}: got {list(feed)}", "ValueError")

    def _run_with_options(self, feed: Mapping[str, Any], options: Any, stays: bool) -> list[Any]:
        if getattr(options, "terminate", False):
            raise RelaxkitError("the run was not started: RunOptions.terminate is set")
        if _is_onnxruntime(options, "RunOptions"):
            _option_reader().refuse_adapters(options)
        try:
            run = functools.partial(self._model.run, feed, keep_on_device=stays)
            return stopping.when(lambda: getattr(options, "terminate", False), run)
        except RelaxkitError as error:
            if getattr(options, "terminate", False):
                raise RelaxkitError("the run was stopped: RunOptions.terminate is set") from error
            raise

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run in another thread, which calls `callback(outputs, user_data, error)`; no error is ""."""

        def call(feed: Mapping[str, Any]) -> None:
            try:
                outputs, error = self.run(output_names, feed, run_options), ""
            except Exception as failure:
                outputs, error = [], str(failure)
            try:
                callback(outputs, user_data, error)
            except Exception:
                logging.getLogger("relaxkit").exception("the callback of run_async failed")

        self._require_inputs(input_feed)
        _helpers(os.getpid()).submit(call, dict(input_feed))

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        feed = {name: binding.as_array(value) for name, value in input_dict_ort_values.items()}
        return list(map(binding.as_ort_value, self.run(output_names, feed, run_options)))

    def run_with_ortvaluevector(
        self,
        run_options: Any,
        feed_names: Sequence[str],
        feeds: Any,
        fetch_names: Sequence[str],
        fetches: Any,
        fetch_devices: Any,
    ) -> None:
        feed = {name: feeds[place].numpy() for place, name in enumerate(feed_names)}
        for output in self.run(fetch_names, feed, run_options):
            fetches.push_back(binding.as_ort_value(output)._get_c_value())

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> Any:
        device = binding.device_named(device_type, device_id)
        return binding.as_ort_value(binding.moved_to(device, np.zeros(shape, binding.dtype_of(element_type))))

    def io_binding(self) -> binding.IOBinding:
        return binding.IOBinding(self)

    def run_with_iobinding(self, iobinding: binding.IOBinding, run_options: Any = None) -> None:
        if not isinstance(iobinding, binding.IOBinding) or iobinding._session is not self:
            raise errors.make("an IOBinding must be used with the session that made it", "ValueError")
        try:
            iobinding._run(run_options)
        except RelaxkitError as error:
            interrupts.let_through(error)
            raise errors.make(str(error), "RuntimeError") from error

    def get_inputs(self) -> list[NodeArg]:
        return _node_args(self._model.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _node_args(self._outputs)

    @functools.cached_property
    @interrupts.kept()
    def _outputs(self) -> Sequence[TensorSpec]:
        source, outputs = self._model._source, self._model.outputs
        if source.kind != "onnx":
            return outputs
        with interrupts.postponed():
            from relaxkit.integrations.onnxruntime.shapes import inferred_outputs
        return inferred_outputs(source.graph, outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _node_args(self._model._interface.optional)

    def get_modelmeta(self) -> ModelMetadata:
        fields = self._model._interface.metadata
        names = ("producer_name", "graph_name", "graph_description", "domain", "description")
        return ModelMetadata(
            **{name: fields.get(name, "") for name in names},
            version=_UNSET_VERSION if fields.get("version") is None else fields["version"],
            custom_metadata_map=dict(fields.get("custom_metadata_map", {})),
        )

    def get_providers(self) -> list[str]:
        return [_CUDA, _CPU] if self._gpu else [_CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        gpu = {"device_id": str(self._model._options.gpu)}
        return {provider: gpu if provider == _CUDA else {} for provider in self.get_providers()}

    @interrupts.kept()
    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: Any = None) -> None:
        """Moving to another device compiles the model for it."""
        if (gpu := _gpu_asked_for(providers, provider_options)) != self._gpu:
            try:
                self._compile_again(self._model._source, target=None, device=gpu)
            except RelaxkitError as error:
                raise errors.translated(error, errors.WHILE_OPENING) from error.__cause__

    def get_session_options(self) -> Any:
        if self._options is None and "onnxruntime" in sys.modules:
            return sys.modules["onnxruntime"].SessionOptions()
        return self._options

    def get_input_memory_infos(self) -> list[Any]:
        return [binding.host_memory() for _ in self._model.inputs]

    def get_output_memory_infos(self) -> list[Any]:
        return [binding.host_memory() for _ in self._model.outputs]

    def get_input_epdevices(self) -> list[Any]:
        return [binding.host_device() for _ in self._model.inputs]

    # The rest is about parts of ONNX Runtime that relaxkit has no need of. Each answers as ONNX Runtime does
    # where that part is off.

    def get_provider_graph_assignment_info(self) -> list[Any]:
        return []

    def get_tuning_results(self) -> list[Any]:
        return []

    def set_tuning_results(self, results: Any, *, error_on_invalid: bool = False) -> None:
        if results and error_on_invalid:
            raise errors.make(
                "ONNX Runtime's tuning results do not apply to relaxkit's kernels", "RuntimeError"
            )

    def get_profiling_start_time_ns(self) -> int:
        return 0

    def end_profiling(self) -> str:
        """The path of no trace: `relaxkit.debug.profile` times the kernels."""
        return ""

    def disable_fallback(self) -> None:
        """Nothing falls back from one provider to another."""

    def enable_fallback(self) -> None:
        """Nothing falls back from one provider to another."""

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """They tune other providers."""

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Graphs are recorded and dropped unasked."""


def _of_the_engine_that_serves(own: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(own)
    def method(self: InferenceSession, *args: Any, **kwargs: Any) -> Any:
        return (
            self._engines.call(own.__name__, *args, **kwargs) if self._engines else own(self, *args, **kwargs)
        )

    return method


for _name, _own in list(vars(InferenceSession).items()):
    if _name.startswith(("get_", "set_", "end_")):
        setattr(InferenceSession, _name, _of_the_engine_that_serves(_own))


@functools.cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """The threads of `run_async`. A forked child has none of its parent's."""
    return ThreadPoolExecutor(thread_name_prefix="relaxkit-async")
