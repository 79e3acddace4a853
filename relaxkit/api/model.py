"""A compiled model, and the ways to get one."""

import dataclasses
import functools
import io
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from relaxkit._tvm import interrupts
from relaxkit.api import programs
from relaxkit.api.choosing import Wish, plan_for
from relaxkit.api.draws import Draws, check_seed
from relaxkit.api.programs import Compiled
from relaxkit.api.variants import Variants
from relaxkit.base.errors import RelaxkitError, file_errors
from relaxkit.base.machine.cores import default_threads
from relaxkit.base.plan import Plan
from relaxkit.base.signature import TensorSpec
from relaxkit.compiler.options import Options
from relaxkit.compiler.sources import hub
from relaxkit.compiler.sources.origins import chosen, read_source
from relaxkit.compiler.sources.source import Source
from relaxkit.runtime import stopping
from relaxkit.runtime.devices import DEVICES
from relaxkit.runtime.native import LoadError
from relaxkit.runtime.program import obstacle
from relaxkit.runtime.threads import check_threads
from relaxkit.storage import archive as rkx
from relaxkit.storage import cache, recipes
from relaxkit.storage.archive import Archive
from relaxkit.storage.manifest import StoredSource

_log = logging.getLogger("relaxkit")
_GENERATION_CONFIG = "generation_config.json"


class Model:
    """What `relaxkit.compile` and `relaxkit.load` return. Safe to call from many threads, and to pickle."""

    def __init__(
        self,
        source: Source,
        compiled: Compiled,
        options: Options,
        threads: int | None,
        use_cache: bool,
        seed: int | None = None,
        generation_config: bytes | None = None,
    ) -> None:
        self._source, self._generation_config = source.at_rest(), generation_config
        self._compiled, self._options, self._use_cache = compiled, options, use_cache
        self._threads_asked, self._threads = threads, threads or default_threads()
        self._variants = Variants(self._source, compiled, options, self._threads, use_cache)
        self._interface, self._draws = compiled.archive.manifest.interface, Draws(seed)
        self._gives_lists = any(spec.kind == "sequence" for spec in self._interface.outputs)
        # Whether a call goes straight to the first program; not once any has needed another.
        self._is_direct = not self._gives_lists and (not compiled.needs or compiled.needs.is_deferred)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype and shape of each input."""
        return self._interface.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype and shape of each output."""
        return self._interface.outputs

    @property
    def threads(self) -> int:
        """How many threads one call uses."""
        return self._threads

    @property
    def plan(self) -> Plan:
        """The precision of each layer. `compile` and `get_pipeline` take it as `precision`."""
        return self._options.plan

    def __repr__(self) -> str:
        return (
            f"<relaxkit.Model ({', '.join(map(str, self.inputs))}) -> ({', '.join(map(str, self.outputs))})>"
        )

    def run(
        self, inputs: Mapping[str, Any], *, timeout: float | None = None, keep_on_device: bool = False
    ) -> list[Any]:
        """Take arrays, lists or DLPack tensors by name, and return the outputs in the graph's order.

        An output that is a sequence is a list of arrays. After `timeout` seconds, the call raises at its next
        kernel, with an error that is also a `TimeoutError`. With `keep_on_device`, a GPU's results stay
        there, as finished tensors that offer DLPack.
        """
        if timeout is not None:
            return stopping.after(timeout, functools.partial(self.run, inputs, keep_on_device=keep_on_device))
        if self._is_direct and not (self._interface.optional and self._overrides_a_default(inputs)):
            program = self._compiled.loaded or self._variants.first().program()
            try:
                if len(program.inputs) == len(self._interface.inputs):
                    return program.run(inputs, keep_on_device)
            except RelaxkitError as error:
                if not self._variants.could_serve(error):
                    raise
        outputs = self._variants.run(inputs, self._draws.next, keep_on_device and not self._gives_lists)
        self._is_direct &= not self._variants.is_general
        return _with_lists(outputs, self._interface.outputs) if self._gives_lists else outputs

    def _overrides_a_default(self, inputs: Any) -> bool:
        return isinstance(inputs, Mapping) and any(spec.name in inputs for spec in self._interface.optional)

    @interrupts.kept()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one .rkx file. It appears whole or not at all."""
        with file_errors("write", path, ValueError):
            destination = Path(os.path.realpath(path))
            if destination.exists() and not destination.is_file():
                raise RelaxkitError(f"cannot write {path}: it is not a regular file")
            with rkx.replacing(destination) as file:
                self._write(file)
                os.fsync(file.fileno())

    def _write(self, file: IO[bytes]) -> None:
        archive, source = self._variants.first().archive, self._source
        weights, made_by = (code.weights, code.recipes) if (code := archive.manifest.program) else ([], {})
        needed = recipes.ingredients(made_by, (weight["name"] for weight in weights))
        names = [recipes.section(n) for n in needed if n not in made_by and n not in source.tensors]
        names += ["code"] * ("code" in archive)
        own = ((name, (archive.home_of(name) or archive).array(name)) for name in names)
        config = [] if self._generation_config is None else [(_GENERATION_CONFIG, self._generation_config)]
        manifest = dataclasses.replace(
            archive.manifest,
            options=self._options.to_json(),
            source=StoredSource(source.kind, list(source.tensors)),
        )
        rkx.write(file, manifest.to_json(), itertools.chain(source.sections(), own, config))

    @interrupts.kept()
    def __reduce__(self) -> tuple[Any, ...]:
        content = io.BytesIO()
        self._write(content)
        return _unpickle, (
            content.getvalue(),
            self._threads_asked,
            self._use_cache,
            self._draws.seed,
            self._options.gpu,
        )


def _with_lists(arrays: list[np.ndarray], specs: Sequence[TensorSpec]) -> list[Any]:
    """A program gives a sequence as its values end to end, and a row of sizes for each element."""

    def split(values: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
        parts = np.split(values, np.abs(sizes).prod(axis=1).cumsum())
        return [part.reshape(row[row >= 0]) for part, row in zip(parts, sizes, strict=False)]

    rest = iter(arrays)
    return [split(next(rest), next(rest)) if spec.kind == "sequence" else next(rest) for spec in specs]


@interrupts.kept()
def compile(
    source: Any,
    target: Any = None,
    precision: str | Plan = "float32",
    threads: int | None = None,
    *,
    disable: Iterable[str] = (),
    extra_passes: Iterable[Any] = (),
    cache: bool = True,
    entry: str | None = None,
    params: Mapping[str, Any] | Sequence[Any] | None = None,
    seed: int | None = None,
    skip_padding: bool = False,
    device: Any = None,
    samples: Iterable[Any] | None = None,
    tolerance: float | None = None,
    metric: Callable[[list[Any], list[Any]], float] | None = None,
) -> Model:
    """Compile a model once for every value of its symbolic dimensions.

    Args:
        source: An ONNX model as a path, bytes or ModelProto; a Transformers model's folder; either of those
            as "hf://owner/name"; an IRModule; or a `torch.export` program.
        target: None for this CPU, "cuda", or a TVM target.
        precision, disable, extra_passes, skip_padding: As for `get_pipeline`. The precision "auto" gives each
            layer the cheapest one that keeps the error on `samples` within `tolerance`.
        threads: How many one call uses; by default one for each core that the process may use.
        cache: Whether to read and write the compile cache.
        entry: The function of an IRModule to run; by default "main", or the only public one.
        params: Its weights, by name or in the order of the parameters after `num_input`.
        seed: For random operators. With one, the calls draw the same numbers as any other model's with it.
        device: Which GPU runs it, as 1 or "cuda:1"; by default the first. It implies the target "cuda".
        samples: Real inputs, each as `run` takes them or a decoder's token ids. Also for "int8" and "int4".
        tolerance: For "auto": the largest error to accept; by default 0.01.
        metric: For "auto": the error, given one sample's outputs and float32's. By default it is the largest
            L2 norm of an output's difference, over that output's.
    """
    threads, seed = check_threads(threads), check_seed(seed)
    target = "cuda" if target is None and device is not None else target
    options = Options.checked(target, precision, disable, extra_passes, skip_padding).on(device)
    wish = Wish.checked(options, samples, tolerance, metric)
    source = hub.resolve(source) if isinstance(source, str | os.PathLike) else source
    read, config = read_source(chosen(source, entry, params), cache), _generation_config_beside(source)

    def build(precision: str | Plan) -> Model:
        own = dataclasses.replace(options, precision=precision)
        compiled = programs.obtain(read, own, threads or default_threads(), cache)
        return Model(read, compiled, own, threads, cache, seed, config)

    return build(plan_for(read, options, wish, cache, build) if wish else options.precision)


def folders_beside(model: Path) -> list[Path]:
    """A repository keeps its ONNX files at the top, or in a folder named onnx."""
    folder = model.absolute() if os.path.isdir(model) else model.absolute().parent
    return [folder, folder.parent] if folder.name == "onnx" else [folder]


def _generation_config_beside(source: Any) -> bytes | None:
    """A model keeps the file's content, so that a copy of it elsewhere generates the same."""
    for folder in folders_beside(Path(source)) if isinstance(source, str | os.PathLike) else ():
        with file_errors("read", file := folder / _GENERATION_CONFIG):
            if file.is_file():
                return file.read_bytes()
    return None


@interrupts.kept()
def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    cache: bool = True,
    extra_passes: Iterable[Any] = (),
    seed: int | None = None,
    device: Any = None,
) -> Model:
    """Read a model written by `Model.save`. The file holds native code, so it must be trusted.

    If that code does not suit this CPU or these versions, the model is compiled again from its graph.
    The file cannot hold `extra_passes`, so that needs the ones it was built with. The other
    arguments are as for `compile`.
    """
    if not isinstance(path, str | os.PathLike):
        raise RelaxkitError(f"expected the path of a .rkx file, got {type(path).__name__}")
    return _open(Archive.open(path), check_threads(threads), cache, extra_passes, check_seed(seed), device)


@interrupts.kept()
def compile_or_load(source: Any, threads: int | None = None, cache: bool = True, **options: Any) -> Model:
    """Load `source` if it is a saved model, and otherwise compile it with `options`."""
    if rkx.is_archive(source):
        return load(source, threads, cache=cache, seed=options.get("seed"), device=options.get("device"))
    return compile(source, threads=threads, cache=cache, **options)


@interrupts.kept()
def _unpickle(
    content: bytes, threads: int | None, use_cache: bool, seed: int | None = None, gpu: int = 0
) -> Model:
    # Spilled to a nameless file, or the source weights would stay in memory beside the packed ones.
    return _open(
        cache.spill(lambda file: file.write(content), "the pickled model"),
        threads,
        use_cache,
        (),
        seed,
        gpu or None,
    )


def _reason_to_recompile(archive: Archive) -> str | None:
    for name, version in cache.VERSIONS.items():
        if (found := archive.manifest.versions.get(name)) != version:
            return f"it was built with {name} {found}, and this is {version}"
    if archive.manifest.needs or not archive.manifest.program:
        return None
    return obstacle(archive.manifest.program) or (None if "code" in archive else "it holds no code")


def _open(
    archive: Archive,
    threads: int | None,
    use_cache: bool,
    extra_passes: Iterable[Any] = (),
    seed: int | None = None,
    device: Any = None,
) -> Model:
    archive.verify()
    count = threads or default_threads()
    config = archive.read(_GENERATION_CONFIG) if _GENERATION_CONFIG in archive else None
    try:
        source = Source.stored_in(archive)
        options = Options.checked(**archive.manifest.options, extra_passes=extra_passes).on(device)
        if options.extra_passes and len(options.extra_passes) != archive.manifest.extra_passes:
            raise RelaxkitError(f"{archive.name} was built with {archive.manifest.extra_passes} extra passes")
        if not (reason := _reason_to_recompile(archive)):
            try:
                compiled = Compiled(archive, count, gpu=options.gpu)
                return Model(source, compiled, options, threads, use_cache, seed, config)
            except LoadError as error:
                reason = str(error)
        programs.require_same_passes(archive, options, reason)
        if (program := archive.manifest.program) and obstacle(program):
            options = dataclasses.replace(options, target=DEVICES[program.device].default_target)
        _log.info("compiling %s again: %s", archive.name, reason)
        compiled = programs.obtain(source, options, count, use_cache)
        return Model(source, compiled, options, threads, use_cache, seed, config)
    except rkx.MALFORMED as error:
        raise archive.damaged(f"the manifest is malformed ({error!r})") from error
