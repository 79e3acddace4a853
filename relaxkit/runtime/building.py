"""From a source to the sections of an archive. The one part of the runtime that needs the compiler."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

import relaxkit
from relaxkit import weights
from relaxkit.errors import RelaxkitError
from relaxkit.runtime import cuda, linking, lowering, recipes, relax_source
from relaxkit.runtime.options import Options, Variant
from relaxkit.runtime.signature import TensorSpec
from relaxkit.runtime.source import Source
from relaxkit.target import required_features, resolve_target, target_architecture

# A module attribute, JSON, in which a preparing pass leaves facts for its caller: `Program.notes`.
NOTES = "relaxkit.notes"

_log = logging.getLogger("relaxkit")


@dataclass
class Build:
    """Fields for the manifest, and sections. `jit` is the executable if it could not be linked."""

    manifest: dict[str, Any]
    sections: dict[str, Any]
    jit: Any = None


@dataclass
class _Imported:
    """`module` is None if the importer `needs` to know some inputs first."""

    module: Any
    interface: dict[str, Any]
    # The model's own names for main's parameters.
    names: list[str]
    needs: dict[str, Any] | None = None


def _import_relax(source: Source) -> _Imported:
    module = relax_source.put_together(source)
    inputs, outputs = lowering.signature_of(module)
    interface: dict[str, Any] = {"inputs": _to_json(inputs), "optional": [], "outputs": _to_json(outputs)}
    return _Imported(module, interface | {"metadata": {}, "broadcast_hint": None}, [s.name for s in inputs])


def _import_onnx(source: Source, imports: Mapping[str, Any]) -> _Imported:
    from relaxkit import frontend
    from relaxkit.runtime import onnx_source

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
            for said, found in zip(outputs, lowering.signature_of(module)[1], strict=True)
        ]
    except frontend.NeedsSpecializing as error:
        needs = {"values": sorted(error.values), "shapes": sorted(error.shapes), "reason": str(error)}
    interface = {
        "inputs": _to_json(specs(info for info in model.inputs if not info.has_default)),
        "optional": _to_json(specs(info for info in model.inputs if info.has_default)),
        "outputs": _to_json(outputs),
        "metadata": onnx_source.metadata(model.proto),
        "broadcast_hint": frontend.BROADCAST_HINT,
    }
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
    inputs, outputs = lowering.signature_of(module)
    if len(set(names)) < len(names):
        raise RelaxkitError(f"the inputs of main need distinct names, got {names}")
    return module, [dataclasses.replace(s, name=name) for s, name in zip(inputs, names, strict=True)], outputs


def _to_json(specs: Any) -> list[dict[str, Any]]:
    return [dataclasses.asdict(spec) for spec in specs]


def _generate(module: tvm.IRModule, target: Target) -> tuple[dict[str, bytes], Any, str | None]:
    """The sections that hold the code; or, if it cannot be linked, an executable for TVM's JIT and why."""
    try:
        support = {"support": linking.link_support()} if target.kind.name == "llvm" else {}
        executable = relax.build(
            lowering.announce_loops(module) if support else module, target, relax_pipeline=None
        )
        return support | {"code": linking.link_executable(executable)}, None, None
    except linking.LinkError as error:
        return {}, relax.build(module, target, relax_pipeline=None).mod, str(error)


def build(source: Source, options: Options, variant: Variant) -> Build:
    """Compile a source. The manifest has no program if the importer needs to know some inputs first."""
    target = resolve_target(options.target)
    pipeline = relaxkit.get_pipeline(
        target, precision=options.precision, disable=options.disable, extra_passes=options.extra_passes
    )
    ledger = recipes.Ledger()
    try:
        with weights.recording() as derivations:
            _log.info("importing the graph")
            imported = (
                _import_relax(source) if source.kind == "relax" else _import_onnx(source, variant.imports)
            )
            manifest = {"interface": imported.interface, "needs": imported.needs, "program": None}
            if imported.needs:
                return Build(manifest, {})
            module, inputs, outputs = _prepared(imported, variant)
            _log.info("fusing and scheduling")
            with target:
                lowered = pipeline(module.clone())
        fresh = lowering.fresh_outputs(lowered["main"], module["main"].ret_ty)
        lowered, used = lowering.lift_weights(lowered, ledger)
        _log.info("generating code")
        with cuda.keeping_source() if target.kind.name == "cuda" else contextlib.nullcontext():
            code, jit, link_error = _generate(lowered, target)
    except RelaxkitError:
        raise
    except Exception as error:
        cause = str(error).strip() or type(error).__name__
        raise RelaxkitError(f"the model could not be compiled: {cause}") from error

    host = target.host or target
    names = [weight["name"] for weight in used]
    made_by = ledger.recipes(derivations, source.tensors, names)
    program = {
        "device": "cpu" if target.kind.name == "llvm" else target.kind.name,
        "architecture": target_architecture(host),
        "features": required_features(host),
        "inputs": _to_json(inputs),
        "outputs": _to_json(outputs),
        "fresh": fresh,
        "notes": json.loads(module.get_attr(NOTES) or "null"),
        "weights": used,
        "recipes": made_by,
        "link_error": link_error,
    }
    origins = [name for name in recipes.ingredients(made_by, names) if name not in made_by]
    sections = {recipes.section(name): ledger.contents[name] for name in [*names, *origins]}
    return Build(manifest | {"program": program}, sections | code, jit)
