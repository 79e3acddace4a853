"""The passes that take a Relax module to what `relax.build` compiles."""

from collections.abc import Iterable

import tvm
from tvm import relax
from tvm.ir.transform import Pass
from tvm.target import Target

from relaxkit import passes
from relaxkit.errors import RelaxkitError
from relaxkit.passes.checks import InsertChecks
from relaxkit.passes.control_flow import NormalizeControlFlow
from relaxkit.passes.isolate_unfusable import IsolateUnfusable
from relaxkit.passes.legalize import Legalize
from relaxkit.passes.plan_memory import PlanMemory
from relaxkit.passes.precompute import Precompute
from relaxkit.passes.schedule import DropUnusedKernels, KeepSubroutinesPrivate, Schedule
from relaxkit.passes.share_shapes import ShareShapes
from relaxkit.passes.store_lets import StoreLets

_PRECISIONS = {"llvm": ("float32", "bfloat16", "int8"), "cuda": ("float32", "float16")}


def get_pipeline(
    target: Target | str,
    *,
    precision: str = "float32",
    disable: Iterable[str] = (),
    extra_passes: Iterable[Pass] = (),
) -> Pass:
    """Return the `relax_pipeline` for `relax.build`.

    `disable` names fusions to leave out, such as "FuseAttention". `extra_passes` see the canonical
    graph before relaxkit's own fusions do.
    """
    try:
        target = Target(target)
    except (TypeError, ValueError, RuntimeError) as error:
        raise RelaxkitError(f"{target!r} is not a TVM target: {error}") from error
    _check_precision(target, precision)
    fusions = [
        Precompute(lambda host: get_pipeline(host, disable=["Precompute"])),
        passes.HoistSlices(),
        passes.UseChannelsLast(),
        passes.FuseQuantized(),
        passes.FuseLinear4Bit(),
        passes.FuseGatedMLP(),
        passes.FuseQKV(),
        passes.FuseRoPE(),
        passes.FuseAttention(),
        passes.FuseConv(),
        passes.FuseLinear(),
        passes.FuseNorm(),
        passes.FuseFMA(),
    ]
    steps = [
        NormalizeControlFlow(),
        InsertChecks(),
        relax.transform.CanonicalizeBindings(),
        passes.Canonicalize(),
        *_checked(extra_passes),
        *_without(disable, fusions),
        passes.LowerToKernels(target, precision),
        # TVM compiles the rest.
        relax.backend.DispatchSampling(),
        relax.backend.DispatchSortScan(),
        Legalize(),
        relax.transform.AnnotateTIROpPattern(),
        IsolateUnfusable(),
        relax.transform.FuseOps(),
        relax.transform.FuseTIR(),
        DropUnusedKernels(),
        Schedule(target),
        StoreLets(target),
        relax.transform.ToNonDataflow(),
        relax.transform.RemovePurityChecking(),
        relax.transform.CallTIRRewrite(),
        PlanMemory(),
        relax.transform.LowerRuntimeBuiltin(),
        relax.transform.ComputePrimValue(),
        relax.transform.VMShapeLower(),
        ShareShapes(),
        relax.transform.AttachGlobalSymbol(),
        KeepSubroutinesPrivate(),
    ]

    def run(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        with target:
            for step in steps:
                mod = step(mod)
        return mod

    return tvm.transform.module_pass(run, opt_level=0, name="relaxkit")


def _check_precision(target: Target, precision: str) -> None:
    kind = target.kind.name
    if kind not in _PRECISIONS:
        raise RelaxkitError(f"relaxkit builds for llvm and cuda targets, not for {kind!r}")
    if precision not in _PRECISIONS[kind]:
        raise RelaxkitError(
            f"precision must be one of {', '.join(_PRECISIONS[kind])} for {kind}, not {precision!r}"
        )


def _checked(extra_passes: Iterable[Pass]) -> list[Pass]:
    given = [extra_passes] if callable(extra_passes) else list(extra_passes)
    for extra in given:
        if not isinstance(extra, Pass):
            raise RelaxkitError(
                f"extra_passes holds {extra!r}, which is not a TVM pass; a pass factory must be called"
            )
    return given


def _without(names: Iterable[str], fusions: list[Pass]) -> list[Pass]:
    names, known = (
        [names] if isinstance(names, str) else list(names),
        [fusion.info.name for fusion in fusions],
    )
    for name in names:
        if name not in known:
            raise RelaxkitError(f"cannot disable {name!r}: the fusions are {', '.join(known)}")
    return [fusion for fusion in fusions if fusion.info.name not in names]
