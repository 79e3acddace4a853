"""Let leftover kernels that differ only in an offset, or in how their sizes come about, be one kernel.

TVM gives a kernel over an image of (height - 1) // 8 + 1 rows the argument `height`, and that formula. It
also orders such arguments by their addresses, so that no cache would find the kernel again.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from relaxkit.passes.core.modules import module_pass, relax_functions
from relaxkit.tir_kernels.dims import as_expr, find_all, is_static, simplify

_FORMULAS = (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max)
_KEPT = ("global_symbol", "tirx.is_scheduled")
_FEWEST_SHARING = 3


@dataclass(frozen=True)
class _Form:
    """A kernel, and its arguments: each is the place of one in the former call, or a number."""

    func: tirx.PrimFunc
    arguments: list[int | tirx.IntImm]


@module_pass
def ShareLeftovers(mod: tvm.IRModule) -> tvm.IRModule:
    """Run this after FuseTIR, and before the kernels are scheduled."""
    functions = dict(mod.functions_items())
    callers = relax_functions(mod)
    forms = {var: _in_plain_form(functions[var], n) for var, n in _only_called_plainly(functions).items()}
    forms |= _sharing_offsets(forms)
    forms = {var: form for var, form in forms.items() if not form.func.same_as(functions[var])}
    if not forms:
        return mod
    builder, shared = relax.BlockBuilder(), {}
    for var, form in forms.items():
        del functions[var]
        shared[var] = builder.add_func(form.func, var.name_hint)  # It knows an equal function again.
        functions.setdefault(shared[var], form.func)

    def redirect(call: relax.Call) -> relax.Call:
        if not is_plain_call(call) or (var := call.args[0]) not in forms:
            return call
        given = [call.args[1].fields[a] if isinstance(a, int) else a for a in forms[var].arguments]
        return relax.Call(call.op, [shared[var], relax.Tuple(given)], call.attrs, call.ty_args)

    functions |= {var: tvm_ffi.structural_map(f, (relax.Call, redirect)) for var, f in callers.items()}
    return relax.transform.Normalize()(tvm.IRModule(functions, mod.attrs, mod.global_infos))


def is_plain_call(call: Any) -> bool:
    return getattr(call.op, "name", None) == "relax.call_tir" and isinstance(call.args[1], relax.Tuple)


def _only_called_plainly(functions: dict[Any, Any]) -> dict[Any, int]:
    """The private, unscheduled kernels whose every use is a `call_tir`, each with its number of arguments."""
    callers = [f for f in functions.values() if isinstance(f, relax.Function)]
    calls = list(filter(is_plain_call, find_all(callers, relax.Call)))
    bodies = [f.body for f in functions.values() if isinstance(f, relax.Function | tirx.PrimFunc)]
    uses, plain = Counter(find_all(bodies, tvm.ir.GlobalVar)), Counter(call.args[0] for call in calls)
    counts = {call.args[0]: len(call.args[1].fields) for call in calls}
    return {
        var: count
        for var, count in counts.items()
        if uses[var] == plain[var] and not any(key in functions[var].attrs for key in _KEPT)
    }


def _in_plain_form(func: tirx.PrimFunc, count: int) -> _Form:
    """The tensors come first, and then the numbers that are needed, in the order of their use."""
    places = {param: place for place, param in enumerate(list(func.params)[:count])}
    if not (numbers := set(filter(tvm.ir.is_prim_expr, places))):
        return _Form(func, list(places.values()))
    kept = [place for param, place in places.items() if param not in numbers]
    if numbers.isdisjoint(_variables(opened := _with_plain_dimensions(func, numbers))):
        func = opened
    kept += [places[var] for var in _variables(func) if var in numbers]
    params = [*(func.params[place] for place in kept), *list(func.params)[count:]]
    return _Form(tirx.PrimFunc(params, func.body, func.ret_type, func.attrs), list(kept))


def _sharing_offsets(forms: dict[Any, _Form]) -> dict[Any, _Form]:
    """New forms for kernels that read at other offsets and are otherwise equal, as slices of a tensor do."""
    groups: dict[Any, dict[Any, _Form]] = defaultdict(dict)
    for var, form in forms.items():
        if (opened := _with_offsets_passed(form)).arguments[len(form.arguments) :]:
            groups[tvm_ffi.StructuralKey(opened.func)][var] = opened
    return {
        var: form for group in groups.values() if len(group) >= _FEWEST_SHARING for var, form in group.items()
    }


def _with_offsets_passed(form: _Form) -> _Form:
    func, count = form.func, len(form.arguments)
    inputs = set(list(func.params)[:count])
    offsets: dict[int, tirx.Var] = {}

    def passed(index: Any) -> Any:
        if not (
            isinstance(index, tirx.Add) and isinstance(index.b, tirx.IntImm) and index.ty.dtype == "int64"
        ):
            return index
        return index.a + offsets.setdefault(index.b.value, tirx.Var("offset", "int64"))

    def in_load(load: Any) -> Any:
        return (
            load.source[tuple(map(passed, load.indices))] if load.source in inputs and load.indices else load
        )

    body = tvm_ffi.structural_map(func.body, (tvm.ir.TensorLoad, in_load))
    if not offsets:
        return form
    params = list(func.params)
    params[count:count] = offsets.values()
    # The blocks' regions of these inputs are left out of date, and would tell the kernels apart.
    body = tvm_ffi.structural_map(body, (s_tir.SBlock, lambda block: _reading_all_of(block, inputs)))
    arguments = [*form.arguments, *map(as_expr, offsets)]
    return _Form(tirx.PrimFunc(params, body, func.ret_type, func.attrs), arguments)


def _reading_all_of(block: s_tir.SBlock, inputs: set[Any]) -> s_tir.SBlock:
    reads = [
        type(read)(read.source, [tvm.ir.Range(size) for size in read.source.ty.shape], read.ty)
        if read.source in inputs
        else read
        for read in block.reads
    ]
    parts = block.init, block.alloc_buffers, block.match_buffers, block.annotations
    return s_tir.SBlock(block.iter_vars, reads, block.writes, block.name_hint, block.body, *parts)


def _dimensions(func: tirx.PrimFunc) -> list[Any]:
    return [dim for param in func.params if tirx.is_buffer_var(param) for dim in param.ty.shape]


def _variables(func: tirx.PrimFunc) -> list[tirx.Var]:
    inner = [
        dim for block in find_all(func.body, s_tir.SBlock) for b in block.alloc_buffers for dim in b.ty.shape
    ]
    return list(dict.fromkeys(find_all([*_dimensions(func), *inner, func.body], tirx.Var)))


def _with_plain_dimensions(func: tirx.PrimFunc, numbers: set[tirx.Var]) -> tirx.PrimFunc:
    """Each dimension that is a formula of these numbers becomes a variable, which its tensor then gives."""

    def is_formula(expr: Any) -> bool:
        return isinstance(expr, _FORMULAS) and numbers.issuperset(find_all(expr, tirx.Var))

    formulas = {tvm_ffi.StructuralKey(dim): dim for dim in _dimensions(func) if is_formula(dim)}
    sizes = {key: tirx.Var("size", dim.ty) for key, dim in formulas.items()}

    def visit(expr: Any, mutator: Any) -> Any:
        if (key := tvm_ffi.StructuralKey(expr)) in sizes:
            return sizes[key]
        for key, dim in formulas.items() if is_formula(expr) else ():
            if dim.ty == expr.ty and is_static(offset := simplify(expr - dim)):
                return sizes[key] + offset
        return mutator.default_mutate(expr)

    return tvm_ffi.structural_mutate(func, [(kind, visit) for kind in _FORMULAS]) if sizes else func
