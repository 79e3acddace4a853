"""The passes that take a Relax module to what `relax.build` compiles."""

from collections.abc import Iterable

import tvm
from tvm import relax
from tvm.target import Target

from relaxkit.passes.checks import InsertChecks
from relaxkit.passes.control_flow import NormalizeControlFlow
from relaxkit.passes.plan_memory import PlanMemory


def get_pipeline(
    target: Target,
    *,
    precision: str = "float32",
    disable: Iterable[str] = (),
    extra_passes: Iterable[tvm.transform.Pass] = (),
) -> tvm.transform.Pass:
    """Return the `relax_pipeline` for `relax.build`."""
    return tvm.transform.Sequential(
        [
            NormalizeControlFlow(),
            InsertChecks(),
            *extra_passes,
            relax.transform.DecomposeOpsForInference(),
            relax.backend.DispatchSampling(),
            relax.backend.DispatchSortScan(),
            relax.transform.LegalizeOps(),
            relax.transform.AnnotateTIROpPattern(),
            relax.transform.FuseOps(),
            relax.transform.FuseTIR(),
            relax.transform.RewriteDataflowReshape(),
            relax.transform.ToNonDataflow(),
            relax.transform.RemovePurityChecking(),
            relax.transform.CallTIRRewrite(),
            PlanMemory(),
            relax.transform.LowerRuntimeBuiltin(),
            relax.transform.ComputePrimValue(),
            relax.transform.VMShapeLower(),
            relax.transform.AttachGlobalSymbol(),
        ],
        name="relaxkit",
    )
