"""From a source to the manifest and sections of an archive."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import tvm
from tvm.target import Target

from relaxkit.base import weights
from relaxkit.base.errors import RelaxkitError
from relaxkit.base.signature import TensorSpec
from relaxkit.base.target import required_features, target_architecture
from relaxkit.compiler import calling, codegen, link
from relaxkit.compiler.options import Options, Variant
from relaxkit.compiler.pipeline import get_pipeline
from relaxkit.compiler.progress import stage
from relaxkit.compiler.sources import relax_source
from relaxkit.compiler.sources.origins import Source
from relaxkit.runtime.devices import device_of, resolve_target
from relaxkit.storage import cache, recipes
from relaxkit.storage.manifest import Code, Interface, Manifest, Needs, StoredSource

# A module attribute, JSON, in which a preparing pass leaves facts for its caller: `Program.notes`.
NOTES = "relaxkit.notes"


@dataclass
class Build:
    """`jit` is the executable if it could not be linked."""

    manifest: Manifest
    sections: dict[str, Any]
    jit: Any = None


@dataclass
class _Imported:
    """`module` is None if the importer `needs` to know some inputs first."""

    module: Any
    interface: Interface
    # The model's own names for main's parameters.
    names: list[str]
    needs: Needs | None = None


def _import_relax(source: Source) -> _Imported:
    module = relax_source.put_together(source)
    inputs, outputs = calling.signature_of(module)
    return _Imported(module, Interface(tuple(inputs), tuple(outputs)), [spec.name for spec in inputs])


def _import_onnx(source: Source, imports: Mapping[str, Any]) -> _Imported:
    from relaxkit import frontend
    from relaxkit.compiler.sources import onnx_source

    def specs(infos: Iterable[Any]) -> list[TensorSpec]:
        return [TensorSpec(info.name, info.dtype, info.shape) for info in infos]

    model = onnx_source.put_together(source)
    outputs, module, needs = specs(model.outputs), None, None
    try:
        module = model.to_relax(**imports)
        # What the file leaves unsaid about an output, the importer has worked out.
        outputs = [
            TensorSpec(
                said.name, said.dtype or found.dtype, found.shape if said.shape is None else said.shape
            )
            for said, found in zip(outputs, calling.signature_of(module)[1], strict=True)
        ]
    except frontend.NeedsSpecializing as error:
        needs = Needs(sorted(error.values), sorted(error.shapes), str(error))
    interface = Interface(
        tuple(specs(info for info in model.inputs if not info.has_default)),
        tuple(outputs),
        tuple(specs(info for info in model.inputs if info.has_default)),
        onnx_source.metadata(model.proto),
        frontend.BROADCAST_HINT,
    )
    fed = [
        info.name
        for info in model.inputs
        if not info.has_default or info.name in imports.get("overridden", ())
    ]
    return _Imported(
        module, interface, [name for name in fed if name not in imports.get("values", ())], needs
    )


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


def build(source: Source, options: Options, variant: Variant | None, use_cache: bool = False) -> Build:
    """Compile a source. The manifest has no program if the importer needs to know some inputs first."""
    try:
        with weights.recording() as derivations:
            built = _build(source, options, variant or Variant(None), use_cache, derivations)
    except RelaxkitError:
        raise
    except Exception as error:
        cause = str(error).strip() or type(error).__name__
        raise RelaxkitError(f"the model could not be compiled: {cause}") from error
    if not variant:  # A variant is never saved, and its model already holds the source.
        stored = StoredSource(source.kind, list(source.tensors))
        built.manifest = dataclasses.replace(built.manifest, source=stored)
        built.sections["graph"] = source.graph
        built.sections |= {recipes.section(name): data for name, data in source.tensors.items()}
    return built


def _build(
    source: Source, options: Options, variant: Variant, use_cache: bool, derivations: list[weights.Derivation]
) -> Build:
    target = resolve_target(options.target)
    pipeline = get_pipeline(
        target, precision=options.precision, disable=options.disable, extra_passes=options.extra_passes
    )
    with stage("importing the graph"):
        imported = _import_relax(source) if source.kind == "relax" else _import_onnx(source, variant.imports)
    described = cache.VERSIONS, options.to_json(), len(options.extra_passes), imported.interface
    if imported.needs:
        return Build(Manifest(*described, None, imported.needs, files=source.files), {})
    module, inputs, outputs = _prepared(imported, variant)
    lowered = _lowered(module, pipeline, target)

    ledger, host, jit, link_error = recipes.Ledger(source.tensors), target.host or target, None, None
    with stage("generating code"), codegen.generating(lowered, target, use_cache) as finish:
        fresh = calling.fresh_outputs(lowered["main"], module["main"].ret_ty)
        lowered, used = calling.lift_weights(lowered, ledger)
        names = [weight["name"] for weight in used]
        made_by = ledger.recipes(derivations, source.tensors, names)
        try:
            code = finish(lowered)
        except link.LinkError as error:
            code, jit, link_error = {}, codegen.whole(lowered, target).mod, str(error)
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
        link_error=link_error,
    )
    origins = [name for name in recipes.ingredients(made_by, names) if name not in made_by]
    sections = {recipes.section(name): ledger.contents[name] for name in [*names, *origins]}
    return Build(Manifest(*described, program, None, files=source.files), sections | code, jit)


def _lowered(module: tvm.IRModule, pipeline: Any, target: Target) -> tvm.IRModule:
    """Stage by stage, to time each; but instruments are shown the pipeline as one pass too."""
    context, module = tvm.transform.PassContext.current(), module.clone()
    with target:
        for step in [pipeline] if context.instruments else pipeline.passes:
            if step.info.name not in context.disabled_pass:
                with stage(f"running the stage {step.info.name}"):
                    module = step(module)
    return module
