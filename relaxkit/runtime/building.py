"""From a source to the sections of an archive. The one part of the runtime that needs the compiler."""

import dataclasses
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

import relaxkit
from relaxkit import weights
from relaxkit.errors import RelaxkitError
from relaxkit.runtime import linking, lowering, recipes, relax_source
from relaxkit.runtime.options import Options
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


def _import(source: Source) -> tuple[tvm.IRModule, dict[str, Any]]:
    if source.kind == "relax":
        module = relax_source.put_together(source)
        names, metadata = None, {}
    else:
        from relaxkit.runtime import onnx_source

        model = onnx_source.put_together(source)
        module = relaxkit.from_onnx(model)
        names, metadata = [output.name for output in model.graph.output], onnx_source.metadata(model)
    inputs, outputs = lowering.signature_of(module)
    if names and len(names) == len(outputs):
        outputs = [dataclasses.replace(spec, name=name) for spec, name in zip(outputs, names, strict=True)]
    return module, {"inputs": _to_json(inputs), "outputs": _to_json(outputs), "metadata": metadata}


def _to_json(specs: Any) -> list[dict[str, Any]]:
    return [dataclasses.asdict(spec) for spec in specs]


def _link(executable: Any, on_cpu: bool) -> dict[str, Any]:
    support = {"support": linking.link_support()} if on_cpu else {}
    return support | {"code": linking.link_executable(executable)}


def build(source: Source, options: Options, prepare: Callable[[Any], Any] | None = None) -> Build:
    """Compile a source, after `prepare` has changed its module."""
    target = resolve_target(options.target)
    pipeline = relaxkit.get_pipeline(
        target, precision=options.precision, disable=options.disable, extra_passes=options.extra_passes
    )
    ledger = recipes.Ledger()
    try:
        with weights.recording() as derivations:
            _log.info("importing the graph")
            module, interface = _import(source)
            module = prepare(module) if prepare else module
            inputs, outputs = lowering.signature_of(module)
            _log.info("fusing and scheduling")
            with target:
                lowered = pipeline(module.clone())
        fresh = lowering.fresh_outputs(lowered["main"], module["main"].ret_ty)
        lowered, used = lowering.lift_weights(lowered, ledger)
        _log.info("generating code")
        executable = relax.build(lowered, target, relax_pipeline=None)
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
    }
    origins = [name for name in recipes.ingredients(made_by, names) if name not in made_by]
    sections = {recipes.section(name): ledger.contents[name] for name in [*names, *origins]}
    result = Build({"interface": interface, "program": program}, sections)
    try:
        result.sections |= _link(executable, program["device"] == "cpu")
    except RelaxkitError as error:
        program["link_error"], result.jit = str(error), executable.mod
    return result
