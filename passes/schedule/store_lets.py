"""Keep the named values of an expression in small cells, which the code generator turns into registers.

TVM's analyzer writes a Let's value out at every use, so a chain such as tanh(tanh(tanh(x))) would take
hours to compile. Its bfloat16 legalization also skips a Let's value, and then reads the bits as an integer.
And it may define a common subexpression after its use in a Let.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from relaxkit.passes.core.modules import kernel_pass
from relaxkit.tir_kernels.cpu.loops import span
from relaxkit.tir_kernels.dims import find_all
from relaxkit.tir_kernels.script import Buffer, Expr


@kernel_pass
def StoreLets(func: tirx.PrimFunc, scope: str) -> tirx.PrimFunc:
    """Replace each floating-point Let in a stored value. It must run after scheduling.

    `scope` is the storage scope in which a small buffer becomes registers.
    """

    def visit_loop(loop: tirx.For, mutator: Any) -> tirx.Stmt:
        if not find_all(loop, tirx.Let):
            return loop
        if loop.kind != tirx.ForKind.VECTORIZED:
            return mutator.default_mutate(loop)
        return _Cells(scope, loop).rewrite(loop) if isinstance(loop.extent, tirx.IntImm) else loop

    if not find_all(func.body, tirx.Let):
        return func
    # TVM only reduces across threads while the block is a single store.
    if any(loop.thread_binding is not None for loop in find_all(func.body, tirx.For)):
        func = s_tir.transform.LowerCrossThreadReduction()(tvm.IRModule({"main": func}))["main"]
    visitors = [(tirx.For, visit_loop), (tirx.BufferStore, lambda s, _: _Cells(scope, None).rewrite(s))]
    return func.with_body(tvm_ffi.structural_mutate(func.body, visitors))


class _Cells:
    """The cells of one store, or of one vector loop: there a cell has a place for each lane."""

    def __init__(self, scope: str, vector_loop: tirx.For | None) -> None:
        self.scope, self.loop = scope, vector_loop
        self.allocations: list[tirx.Stmt] = []
        self.loads: dict[tirx.Var, Expr] = {}

    def rewrite(self, stmt: tirx.Stmt) -> tirx.Stmt:
        lets = find_all(stmt, tirx.Let)
        # Indices and pointers, which only a user's kernel names, are best left in the analyzer's sight.
        if not lets or not all("float" in str(getattr(let.value.ty, "dtype", "")) for let in lets):
            return stmt
        stmt = tvm_ffi.structural_map(
            stmt, (tirx.BufferStore, lambda store: self._store(store.buffer, store.value, store.indices))
        )
        return tirx.stmt_seq(*self.allocations, stmt)

    def _new(self, value: Expr) -> tuple[Buffer, list[Expr]]:
        dtype = tvm_ffi.dtype(str(value.ty.dtype))
        lanes = dtype.lanes if self.loop is None else self.loop.extent.value
        cell = tirx.decl_buffer([lanes], str(dtype.with_lanes(1)), "named", scope=self.scope)
        self.allocations.append(tirx.AllocBuffer(cell))
        return cell, [span(0, lanes) if self.loop is None else self.loop.loop_var - self.loop.min]

    def _store(self, buffer: Buffer, value: Expr, indices: list[Expr]) -> tirx.Stmt:
        before: list[tirx.Stmt] = []

        def visit_let(let: tirx.Let, mutator: Any) -> Expr:
            cell, place = self._new(let.value)
            before.append(self._store(cell, let.value, place))
            self.loads[let.var] = cell[place[0]]
            return mutator.mutate(let.body)

        def visit_call(call: tvm.ir.Call, mutator: Any) -> Expr:
            if getattr(call.op, "name", "") != "prim.if_then_else" or not find_all(call, tirx.Let):
                return mutator.default_mutate(call)
            # The condition may be guarding a load.
            (cell, place), condition = self._new(call), mutator.mutate(call.args[0])
            branches = (self._store(cell, branch, place) for branch in call.args[1:])
            before.append(tirx.IfThenElse(condition, *branches))
            return cell[place[0]]

        visitors = [
            (tirx.Let, visit_let),
            (tvm.ir.Call, visit_call),
            (tirx.Var, lambda var, _: self.loads.get(var, var)),
        ]
        value = tvm_ffi.structural_mutate(value, visitors)
        return tirx.stmt_seq(*before, tirx.BufferStore(buffer, value, indices))
