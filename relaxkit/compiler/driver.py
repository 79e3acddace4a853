"""From a source to the manifest and sections of an archive."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm.target import Target

from relaxkit._tvm import interrupts
from relaxkit.base.decoder import keeps_a_past
from relaxkit.base.errors import RelaxkitError
from relaxkit.base.machine.target import required_features, target_architecture
from relaxkit.base.signature import RANDOM_STATE, TensorSpec
from relaxkit.compiler import calling, codegen
from relaxkit.compiler.options import Options, Variant
from relaxkit.compiler.packing import Packing
from relaxkit.compiler.pipeline import get_pipeline
from relaxkit.compiler.progress import stage
from relaxkit.compiler.sources import relax_source
from relaxkit.compiler.sources.source import Source
from relaxkit.passes.backend import STAGES
from relaxkit.passes.backends import backend_of
from relaxkit.passes.lower.site import Watcher, watching
from relaxkit.passes.rewrite.repeats import Repeats
from relaxkit.runtime import native
from relaxkit.runtime.cuda import REPLAYABLE
from relaxkit.runtime.device import HAS_RUNTIME
from relaxkit.runtime.devices import device_of, resolve_target
from relaxkit.storage import cache, weights
from relaxkit.storage.checkpoints import EXPORTER
from relaxkit.storage.draft import Draft
from relaxkit.storage.ledger import Ledger
from relaxkit.storage.manifest import Code, Interface, Manifest, Needs

# A module attribute, JSON, in which a preparing pass leaves facts for its caller: `Program.notes`.
NOTES = "relaxkit.notes"
_log = logging.getLogger("relaxkit")


# A manifest, and the sections beside the weights.
Build = tuple[Manifest, dict[str, Any]]


@dataclass
class _Imported:
    """`module` is None if the importer `needs` to know some inputs first."""

    module: Any
    interface: Interface
    # The model's own names for main's parameters.
    names: list[str]
    needs: Needs | None = None


@dataclass
class _HeadStart:
    """Other cores compile the kernels and store their weights while the passes go on."""

    generator: codegen.Generator
    ledger: Ledger
    packing: Packing

    def kernel(self, kernel: tvm.IRModule) -> tvm.IRModule:
        return self.generator.foresee(kernel)

    def weights(self, constants: Sequence[Any]) -> None:
        own = (each for each in constants if calling.is_weight(each) and not self.ledger.is_group(each))
        self.packing.start([self.ledger.describe(each.value) for each in own])


def _import_relax(source: Source, ledger: Ledger) -> _Imported:
    module = relax_source.put_together(source, ledger)
    inputs, outputs = calling.signature_of(module)
    return _Imported(module, Interface(tuple(inputs), tuple(outputs)), [spec.name for spec in inputs])


def _import_onnx(source: Source, ledger: Ledger, imports: Mapping[str, Any], may_defer: bool) -> _Imported:
    from relaxkit import frontend
    from relaxkit.compiler.sources import onnx_source

    def specs(infos: Iterable[Any]) -> list[TensorSpec]:
        return [
            TensorSpec(i.name, i.dtype, i.shape, "sequence" if i.is_sequence else "tensor") for i in infos
        ]

    model = onnx_source.put_together(source, ledger)
    outputs, module, needs = specs(model.outputs), None, None
    required = specs(info for info in model.inputs if not info.has_default)
    if may_defer and keeps_a_past(required, outputs):
        needs = Needs([], [], "generation compiles a program of its own")
    # An exported checkpoint declares its outputs in full. Of others, importing tells the rest.
    if not (needs and model.proto.producer_name == EXPORTER):
        try:
            module = _with_names_as_hints(model, imports)
            found = iter(calling.signature_of(module)[1])
            of_inputs = {dim for info in model.inputs for dim in info.shape or () if isinstance(dim, str)}
            outputs = [_completed(said, found, of_inputs) for said in outputs]
        except frontend.NeedsSpecializing as error:
            needs = Needs(sorted(error.values), sorted(error.shapes), str(error))
    interface = Interface(
        tuple(required),
        tuple(outputs),
        tuple(specs(info for info in model.inputs if info.has_default)),
        onnx_source.metadata(model.proto),
    )
    fed = [
        info.name
        for info in model.inputs
        if not info.has_default or info.name in imports.get("overridden", ())
    ]
    names = [name for name in fed if name not in imports.get("values", ())]
    names += [RANDOM_STATE] * (module is not None and len(module["main"].params) > len(names))
    return _Imported(module, interface, names, needs)


def _with_names_as_hints(model: Any, imports: Mapping[str, Any]) -> tvm.IRModule:
    """A model that can never run with equal sizes for equal names may still run without."""
    from relaxkit.frontend.onnx.errors import Invalid
    from relaxkit.frontend.onnx.importer import to_relax

    names = [dim for info in model.inputs for dim in info.shape or () if isinstance(dim, str)]
    try:
        return to_relax(model, **imports)
    except Invalid:
        if len(set(names)) < len(names):
            with contextlib.suppress(Invalid):
                return to_relax(model, **{**imports, "loosened": names})
        raise


def _completed(said: TensorSpec, results: Iterator[TensorSpec], of_inputs: set[str]) -> TensorSpec:
    """What the file leaves unsaid about an output, the importer has worked out; also a size with a name.

    A name `of_inputs` stays, as its size may be assumed for a broadcast; but generation needs the width.
    """
    found = next(results)
    if said.kind == "sequence":
        next(results)
    shape = found.shape if said.shape is None and said.kind == "tensor" else said.shape
    if said.kind == "tensor" and shape and found.shape and len(shape) == len(found.shape):
        kept = [isinstance(dim, int) or dim in of_inputs for dim in shape[:-1]] + [isinstance(shape[-1], int)]
        shape = tuple(
            size if isinstance(size, int) and not is_kept else dim
            for dim, size, is_kept in zip(shape, found.shape, kept, strict=True)
        )
    return dataclasses.replace(said, dtype=said.dtype or found.dtype, shape=shape)


def _prepared(imported: _Imported, variant: Variant) -> tuple[Any, list[TensorSpec], list[TensorSpec]]:
    """The module to compile and its signature. Inputs get back the names that Relax could not spell."""
    module, names = imported.module, imported.names
    if variant.prepare:
        spelt = {parameter.name: name for parameter, name in zip(module["main"].params, names, strict=True)}
        module = variant.prepare(module.clone())
        names = [spelt.get(parameter.name, parameter.name) for parameter in module["main"].params]
    inputs, outputs = calling.signature_of(module)
    if len(set(names)) < len(names):
        raise RelaxkitError(f"the inputs of main need distinct names, got {names}")
    return module, [dataclasses.replace(s, name=name) for s, name in zip(inputs, names, strict=True)], outputs


def build(source: Source, options: Options, variant: Variant | None, use_cache: bool, draft: Draft) -> Build:
    """Compile a source, and put its weights into `draft`.

    The manifest has no program if the importer needs to know some inputs first.
    """
    try:
        return _build(source, options, variant or Variant(None), use_cache, draft)
    except RelaxkitError:
        raise
    except Exception as error:
        cause = str(error).strip() or type(error).__name__
        raise RelaxkitError(f"the model could not be compiled: {cause}") from error


def _build(source: Source, options: Options, variant: Variant, use_cache: bool, draft: Draft) -> Build:
    target = resolve_target(options.target)
    pipeline = get_pipeline(target, **options.for_pipeline)
    # Otherwise the module may hold anything, and a later pass may change what the lowerings made.
    all_ours = source.kind == "onnx" and options.cacheable()
    may_defer = variant.name is None and all_ours and options.target is None
    ledger, host = Ledger(source.tensors, all_ours), target.host or target
    with (
        weights.recording(ledger),
        codegen.generator_for(target, use_cache, all_ours) as generator,
        Packing(ledger, draft) as packing,
    ):
        with stage("importing the graph"):
            imported = (
                _import_relax(source, ledger)
                if source.kind == "relax"
                else _import_onnx(source, ledger, variant.imports, may_defer)
            )
        described = cache.VERSIONS, options.brief(), len(options.extra_passes), imported.interface
        if imported.needs:
            return Manifest(*described, None, imported.needs), {}
        module, inputs, outputs = _prepared(imported, variant)
        head_start = _HeadStart(generator, ledger, packing) if all_ours else None
        module = module.with_attr(HAS_RUNTIME, True)
        # Instruments are shown the pipeline as one pass too.
        steps = [pipeline] if tvm.transform.PassContext.current().instruments else list(pipeline.passes)
        # Only in generation: an encoder's padding is skipped by a proof that must see every layer.
        is_uniform = isinstance(options.precision, str)
        if head_start and variant.prepare and is_uniform and backend_of(target).compiles_by_kernel:
            lowered = _lowered_by_layer(module, steps, target, head_start)
        else:
            lowered = _lowered(module, steps, target, head_start)

        with stage("generating code"):
            generator.start(lowered)
            fresh = calling.fresh_outputs(lowered, module["main"].ret_ty)
            lowered, used = calling.lift_weights(lowered, ledger)
            made_by = ledger.replayable(weight["name"] for weight in used) if variant.is_saved else {}
            # A saved model needs these beside the source, to replay the recipes.
            extras = [each for step in made_by.values() for each in step["sources"]]
            stored = made_by.keys() | source.tensors.keys()
            for weight in used + [each for each in extras if each["name"] not in stored]:
                packing.start([weight])
            packing.finish()
            code = native.joined(generator.finish(lowered))
    program = Code(
        device=device_of(target).name,
        architecture=target_architecture(host),
        features=required_features(host),
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        fresh=fresh,
        notes=json.loads(module.get_attr(NOTES) or "null"),
        weights=used,
        recipes=made_by,
        needs_alignment=not (all_ours and backend_of(target).compiles_by_kernel),
        replayable=REPLAYABLE in lowered.attrs,
    )
    return Manifest(*described, program, None), {"code": code}


def _lowered_by_layer(
    module: tvm.IRModule, steps: Sequence[Any], target: Target, head_start: _HeadStart
) -> tvm.IRModule:
    """Layers that are alike take the stages up to "lower" as one."""
    repeats, shared = Repeats(head_start.ledger), STAGES.index("lower") + 1
    try:
        with stage("folding the layers"):
            folded = repeats.fold(module)
        folded = _lowered(folded, steps[:shared], target, head_start)
        with stage(f"unfolding {repeats.count} layers"):
            module, steps = repeats.unfold(folded, head_start.weights), steps[shared:]
    except Exception as error:  # A real fault shows again.
        interrupts.let_through(error)
        _log.info("each layer is optimised on its own: %r", error)
    return _lowered(module, steps, target, head_start)


def _lowered(
    module: tvm.IRModule, steps: Sequence[Any], target: Target, watcher: Watcher | None
) -> tvm.IRModule:
    """Stage by stage, to time each."""
    context, module = tvm.transform.PassContext.current(), module.clone()
    with target:
        for step in steps:
            if (name := step.info.name) not in context.disabled_pass:
                with stage(f"running the stage {name}"), watching(watcher if name == "lower" else None):
                    module = step(module)
    return module
