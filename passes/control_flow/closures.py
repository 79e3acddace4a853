"""What a piece of a function needs from around it, in order to become a function of its own."""

from collections.abc import Collection, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax


def symbolic_variables(node: Any) -> list[relax.Var]:
    """The int64 variables that an expression or a type mentions, in order."""
    found: dict[relax.Var, None] = {}

    def note(var: relax.Var) -> None:
        if tvm.ir.is_prim_var(var) and var.ty.dtype == "int64":
            found[var] = None

    tvm_ffi.structural_walk(node, (tvm.ir.Var, note))
    return list(found)


class Captures:
    """`params` to give the new function and `args` to call it with, so that `pieces` can move into it.

    `own` are parameters that it has anyway, and `dimensions` the symbolic variables defined around it.
    """

    def __init__(
        self, pieces: Sequence[relax.Expr], own: Sequence[relax.Var], dimensions: Collection[relax.Var]
    ) -> None:
        free = dict.fromkeys(var for piece in pieces for var in relax.analysis.free_vars(piece))
        mine = set(own).union(*(symbolic_variables(var.ty) for var in own))
        self.params = [var for var in free if var not in mine and var not in dimensions]
        self.args: list[relax.Expr] = list(self.params)
        if used := [var for var in symbolic_variables(list(pieces)) if var in dimensions]:
            self.params.append(relax.Var("dimensions", relax.ShapeType(used)))
            self.args.append(relax.ShapeExpr(used))
