"""`torch.export` programs as sources, through TVM's frontend."""

from typing import Any

import torch
import tvm
from tvm import relax
from tvm.relax.frontend import torch as frontend

from relaxkit.errors import RelaxkitError

# torch.export reports a lower bound of 2 for every dynamic size, and itself accepts 0 and 1.
_ASSUMED_LEAST = 2


def _refuse_what_tvm_would_drop(program: Any) -> None:
    signature = program.graph_signature
    if changed := [*signature.buffers_to_mutate.values(), *signature.user_inputs_to_mutate.values()]:
        raise RelaxkitError(
            f"the program changes {changed[0]!r} in place; export it in eval mode, without that"
        )
    for node in program.graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise RelaxkitError(f"the program draws random numbers ({node.target}); export it in eval mode")


def _with_range_checks(main: relax.Function) -> relax.Function:
    """The traced graph holds only for sizes within the exported ranges."""
    lower, upper = (dict(main.attrs.get(f"tir_var_{end}_bound", {})) for end in ("lower", "upper"))
    needs = []
    for size in relax.analysis.definable_tir_vars_in_type(relax.TupleType([p.ty for p in main.params])):
        if (least := int(lower.get(size.name, 0))) > _ASSUMED_LEAST:
            needs.append((size >= least, f"the program was exported for {size.name} >= {least}"))
        if size.name in upper:
            most = int(upper[size.name])
            needs.append((size <= most, f"the program was exported for {size.name} <= {most}"))
    # With the bounds left in, TVM would take the checks as proved.
    main = main.without_attr("tir_var_lower_bound").without_attr("tir_var_upper_bound")
    if not needs:
        return main
    checks = [relax.VarBinding(relax.Var("checked"), relax.op.assert_op(c, format=text)) for c, text in needs]
    body = relax.SeqExpr([relax.BindingBlock(checks), *main.body.blocks], main.body.body)
    return relax.Function(main.params, body, main.ret_ty, False, main.attrs)


def from_exported_program(program: Any) -> tvm.IRModule:
    """`main` takes the program's flattened inputs, under their placeholders' names."""
    try:
        program = program.run_decompositions()
        _refuse_what_tvm_would_drop(program)
        module = frontend.from_exported_program(program, run_ep_decomposition=False)
    except RelaxkitError:
        raise
    except Exception as error:  # TVM's converters fail in many ways.
        raise RelaxkitError(f"TVM cannot import this torch.export program: {error}") from error
    module["main"] = _with_range_checks(module["main"])
    return relax.transform.Normalize()(module)
