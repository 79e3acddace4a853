"""Cuts a lowered module's PrimFuncs into units, each of which can be compiled and cached alone.

A unit is a kernel, or a subroutine that kernels share. Its symbol comes from its structure, so that it is the
same in every model.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from relaxkit.tir_kernels.cpu.loops import POOL_NOTICE, SMALL_WORK
from relaxkit.tir_kernels.dims import find_all
from relaxkit.tir_kernels.script import SUBROUTINE


class Units:
    """`modules` are the units. `aliases` gives, for each name that the VM calls, the kernel's symbol."""

    def __init__(self, module: tvm.IRModule) -> None:
        self.modules: list[tvm.IRModule] = []
        self.aliases: dict[str, str] = {}
        self._functions = {var: f for var, f in module.functions_items() if isinstance(f, tirx.PrimFunc)}
        self._callees = {var: _callees(function) for var, function in self._functions.items()}
        self._symbols: dict[Any, str] = {}
        self._subroutines: dict[tvm.ir.GlobalVar, str] = {}
        kernels = {var: f for var, f in self._functions.items() if SUBROUTINE not in f.attrs}
        # A user's functions that call each other, or have a convention of their own, keep their names.
        named = {callee for var in kernels for callee in self._callees[var] if callee in kernels}
        named |= {
            var for var in kernels if "calling_conv" in kernels[var].attrs or named & self._callees[var]
        }
        for var, function in kernels.items():
            if var not in named and "global_symbol" in function.attrs:
                self.aliases[str(function.attrs["global_symbol"])] = self._add(
                    "kernel", self._linked(var), {}
                )
        if named:
            self.modules.append(tvm.IRModule({var: self._linked(var) for var in named}))

    def _linked(self, var: tvm.ir.GlobalVar) -> tirx.PrimFunc:
        """A kernel that calls its subroutines by their symbols, and works with pool.c."""

        def by_symbol(call: tvm.ir.Call) -> Any:
            if not isinstance(call.op, tvm.ir.GlobalVar) or SUBROUTINE not in self._functions[call.op].attrs:
                return call
            if call.op not in self._subroutines:
                below = {callee: self._functions[callee] for callee in self._below(call.op)}
                self._subroutines[call.op] = self._add("routine", self._functions[call.op], below)
            return tirx.call_extern("int32", self._subroutines[call.op], *call.args)

        function = for_the_pool(self._functions[var])
        if not self._callees[var]:
            return function
        return function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.Call, by_symbol)))

    def _below(self, var: tvm.ir.GlobalVar) -> set[tvm.ir.GlobalVar]:
        return self._callees[var].union(*map(self._below, self._callees[var]))

    def _add(self, kind: str, function: tirx.PrimFunc, private: dict[Any, tirx.PrimFunc]) -> str:
        nameless = function.without_attr("global_symbol")
        if (key := tvm_ffi.StructuralKey(nameless)) not in self._symbols:
            symbol = f"{kind}_{tvm_ffi.structural_hash(nameless) % 2**64:016x}"
            while symbol in self._symbols.values():
                symbol += "_"
            self._symbols[key] = symbol
            self.modules.append(
                tvm.IRModule({symbol: nameless.with_attr("global_symbol", symbol), **private})
            )
        return self._symbols[key]


def _callees(function: tirx.PrimFunc) -> set[tvm.ir.GlobalVar]:
    return set(find_all(function.body, tvm.ir.GlobalVar))


def for_the_pool(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Tell pool.c the length of each parallel loop, so that it can cut the loop into small tasks.

    It runs a loop of length 1 on the calling thread, so a loop needs no serial twin for small work.
    The kernel's own notices to it become calls as well.
    """
    # With these pragmas a kernel lays out its own launch, and may wait at a barrier for every task.
    fixed_teams = False

    def expect(iterations: Any) -> tirx.Stmt:
        return tirx.Evaluate(tirx.call_extern("void", "relaxkit_expect", iterations.astype("int64")))

    def visit_loop(loop: tirx.For, mutator: Any) -> tirx.Stmt:
        nonlocal fixed_teams
        fixed_teams |= any(str(key).startswith("pragma_parallel") for key in loop.annotations)
        inner = mutator.default_mutate(loop)
        return tirx.SeqStmt([expect(loop.extent), inner]) if loop.kind == tirx.ForKind.PARALLEL else inner

    def visit_branch(branch: tirx.IfThenElse, mutator: Any) -> tirx.Stmt:
        loop, twin = branch.then_case, branch.else_case
        if not (isinstance(twin, tirx.For) and SMALL_WORK in twin.annotations and isinstance(loop, tirx.For)):
            return mutator.default_mutate(branch)
        iterations = tirx.Select(branch.condition, loop.extent, tirx.const(1, str(loop.extent.ty.dtype)))
        return tirx.SeqStmt([expect(iterations), mutator.default_mutate(loop)])

    def visit_attribute(attribute: tirx.AttrStmt, mutator: Any) -> tirx.Stmt:
        nonlocal fixed_teams
        fixed_teams |= str(attribute.attr_key).startswith("pragma_parallel")
        if attribute.attr_key != POOL_NOTICE:
            return mutator.default_mutate(attribute)
        notice = tirx.Evaluate(tirx.call_extern("void", *attribute.value.args))
        return tirx.SeqStmt([notice, mutator.mutate(attribute.body)])

    visitors = [(tirx.For, visit_loop), (tirx.IfThenElse, visit_branch), (tirx.AttrStmt, visit_attribute)]
    body = tvm_ffi.structural_mutate(function.body, visitors)
    return function if fixed_teams else function.with_body(body)


def announce_loops(module: tvm.IRModule) -> tvm.IRModule:
    """`for_the_pool` on each kernel of a module."""
    return tirx.transform.Apply(for_the_pool)(module)
