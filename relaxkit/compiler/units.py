"""Cuts a lowered module's PrimFuncs into units, each of which can be compiled and cached alone.

A unit is a kernel, or a subroutine that kernels share. Its symbol comes from its structure, so that it is the
same in every model.
"""

from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from relaxkit.passes.core.modules import prim_funcs
from relaxkit.tir_kernels.cpu.loops import SMALL_WORK
from relaxkit.tir_kernels.cpu.memory import POOL_NOTICE
from relaxkit.tir_kernels.cpu.subroutines import SUBROUTINE
from relaxkit.tir_kernels.dims import find_all


@dataclass(frozen=True)
class UnitsOfModule:
    """The units of one module by symbol, and for each name that the VM calls, its kernel's symbol."""

    units: dict[str, tvm.IRModule]
    aliases: dict[str, str]


class Units:
    """Equal functions get one symbol and others different ones, in all the modules that it cuts."""

    def __init__(self) -> None:
        self._units: dict[str, tvm.IRModule] = {}
        self._symbols: dict[Any, str] = {}
        # For a function already seen: its own symbol, then those of its subroutines.
        self._seen: dict[Any, list[str]] = {}
        self._functions: dict[tvm.ir.GlobalVar, tirx.PrimFunc] = {}
        self._callees: dict[tvm.ir.GlobalVar, list[tvm.ir.GlobalVar]] = {}

    def cut(self, module: tvm.IRModule) -> UnitsOfModule:
        self._functions = prim_funcs(module)
        self._callees = {var: _callees(function) for var, function in self._functions.items()}
        kernels = {var: f for var, f in self._functions.items() if SUBROUTINE not in f.attrs}
        # A user's functions that call each other, or have a convention of their own, keep their names.
        named = {callee for var in kernels for callee in self._callees[var] if callee in kernels}
        named |= {
            var
            for var, function in kernels.items()
            if "calling_conv" in function.attrs or named.intersection(self._callees[var])
        }
        # TVM's own arithmetic on shapes is so little code that it goes with them.
        named |= {var for var, function in kernels.items() if _is_shape_arithmetic(function)}
        symbols: list[str] = []
        aliases = {}
        for var, function in kernels.items():
            if var not in named and "global_symbol" in function.attrs:
                symbols += (found := self._kernel(var))
                aliases[str(function.attrs["global_symbol"])] = found[0]
        rest = {"": tvm.IRModule({var: self._linked(var, symbols) for var in named})} if named else {}
        return UnitsOfModule({symbol: self._units[symbol] for symbol in symbols} | rest, aliases)

    def _kernel(self, var: tvm.ir.GlobalVar) -> list[str]:
        key = tvm_ffi.StructuralKey(self._functions[var].without_attr("global_symbol"))
        if key not in self._seen:
            routines: list[str] = []
            self._seen[key] = [self._add("kernel", self._linked(var, routines), {}), *routines]
        return self._seen[key]

    def _linked(self, var: tvm.ir.GlobalVar, routines: list[str]) -> tirx.PrimFunc:
        """A kernel that works with pool.c, and calls subroutines by symbols, which it adds to `routines`."""
        symbols = {
            callee: self._routine(callee)
            for callee in self._callees[var]
            if SUBROUTINE in self._functions[callee].attrs
        }
        routines += symbols.values()

        def by_symbol(call: tvm.ir.Call) -> Any:
            return tirx.call_extern("int32", symbols[call.op], *call.args) if call.op in symbols else call

        function = for_the_pool(self._functions[var])
        if not symbols:
            return function
        return function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.Call, by_symbol)))

    def _routine(self, var: tvm.ir.GlobalVar) -> str:
        if var not in self._seen:
            below = {callee: self._functions[callee] for callee in self._below(var)}
            self._seen[var] = [self._add("routine", self._functions[var], below)]
        return self._seen[var][0]

    def _below(self, var: tvm.ir.GlobalVar) -> set[tvm.ir.GlobalVar]:
        return set(self._callees[var]).union(*map(self._below, self._callees[var]))

    def _add(self, kind: str, function: tirx.PrimFunc, private: dict[Any, tirx.PrimFunc]) -> str:
        # Outside a module, a callee would be hashed by its address.
        nameless = tvm.IRModule({"main": function.without_attr("global_symbol"), **private})
        if (key := tvm_ffi.StructuralKey(nameless)) not in self._symbols:
            symbol = f"{kind}_{tvm_ffi.structural_hash(nameless) % 2**64:016x}"
            while symbol in self._units:
                symbol += "_"
            self._symbols[key] = symbol
            self._units[symbol] = tvm.IRModule(
                {symbol: function.with_attr("global_symbol", symbol), **private}
            )
        return self._symbols[key]


def _is_shape_arithmetic(function: tirx.PrimFunc) -> bool:
    return str(function.attrs.get("global_symbol")).startswith(("shape_func", "compute_symbolic_expr"))


def _callees(function: tirx.PrimFunc) -> list[tvm.ir.GlobalVar]:
    return list(dict.fromkeys(find_all(function.body, tvm.ir.GlobalVar)))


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
