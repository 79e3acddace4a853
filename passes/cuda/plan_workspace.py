"""Give every tensor of a GPU program a fixed place, so that its launches can be recorded and replayed."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from relaxkit.passes.core.modules import module_pass, prim_funcs, with_body
from relaxkit.runtime.cuda import FAULT, REPLAYABLE, WORKSPACE
from relaxkit.runtime.device import HAS_RUNTIME
from relaxkit.tir_kernels.dims import Dim, as_dim, as_expr, find_all, most, product, simplify

_ALLOCATE, _VIEW = "relax.builtin.alloc_tensor", "runtime.TVMTensorCreateView"
_WITHOUT_DEVICE_WORK = {_ALLOCATE, "relax.reshape", "relax.shape_of", "vm.builtin.tuple_getitem", FAULT}
_WITHOUT_DEVICE_WORK |= {"relax.memory.view", "relax.memory.ensure_zero_offset"}
_TYPICAL_SIZE = 64


class _NotReplayable(Exception):
    pass


@module_pass
def PlanWorkspace(mod: tvm.IRModule) -> tvm.IRModule:
    """Make the tensors views of a few blocks, which `main` asks the runtime for once.

    Tensors that are never alive together share a block, whose size is the largest of theirs. A program that
    branches, reads a value on the host or learns a size as it goes is left to `PlanMemory`.
    """
    if HAS_RUNTIME not in mod.attrs:
        return mod
    planned, main = mod.clone(), mod["main"]
    try:
        bindings = _in_blocks(main, _with_scratch(planned, main))
    except _NotReplayable:
        return mod
    body = relax.SeqExpr([relax.BindingBlock(bindings)], main.body.body)
    planned["main"] = with_body(main, body)
    return relax.transform.Normalize()(planned).with_attr(REPLAYABLE, True)


def _callee(value: Any) -> str:
    op = value.op if isinstance(value, relax.Call) else None
    return getattr(op, "global_symbol", None) or getattr(op, "name_hint", None) or getattr(op, "name", "")


def _bound(name: str, value: Any, ty: Any) -> relax.VarBinding:
    return relax.VarBinding(relax.Var(name, ty), value)


def _with_scratch(mod: tvm.IRModule, main: relax.Function) -> list[Any]:
    """Main's bindings, with each kernel given the memory that it would have allocated for itself."""
    kernels = {var.name_hint: f for var, f in prim_funcs(mod).items()}
    scratch: dict[str, list[Any]] = {}
    bindings = []
    for binding in (binding for block in main.body.blocks for binding in block.bindings):
        call, name = binding.value, _callee(binding.value)
        if name in kernels:
            if name not in scratch:
                kernel, scratch[name] = _taking_scratch(kernels[name])
                if scratch[name]:
                    del mod[name]  # Its variable has the old signature as its type.
                    mod[relax.BlockBuilder().add_func(kernel, name)] = kernel
            if own := [_allocation(buffer, kernels[name], call.args) for buffer in scratch[name]]:
                arguments = [*call.args, *(allocation.var for allocation in own)]
                binding = relax.VarBinding(binding.var, relax.Call(mod.get_global_var(name), arguments))
            bindings += own
        elif isinstance(call, relax.If | relax.Function) or not (
            not name or name in _WITHOUT_DEVICE_WORK or name.startswith("prim.")
        ):
            raise _NotReplayable
        bindings.append(binding)
    return bindings


def _taking_scratch(kernel: tirx.PrimFunc) -> tuple[tirx.PrimFunc, list[Any]]:
    """The kernel with the buffers that its launches share as last parameters, and those buffers."""
    if kernel.attrs.get("tirx.is_host_func"):
        return kernel, []
    if any("packed" in _callee(call) for call in find_all(kernel.body, tvm.ir.Call)):
        raise _NotReplayable  # A library may allocate, or wait.
    shared = []

    def takes(buffer: Any) -> bool:
        if is_global := buffer.ty.storage_scope in ("", "global"):
            shared.append(buffer)
        return is_global

    def visit_block(block: s_tir.SBlock, mutator: Any) -> s_tir.SBlock:
        kept = [buffer for buffer in block.alloc_buffers if not takes(buffer)]
        parts = block.iter_vars, block.reads, block.writes, block.name_hint, mutator.mutate(block.body)
        return s_tir.SBlock(*parts, block.init, kept, block.match_buffers, block.annotations)

    def on_the_host(stmt: Any, mutator: Any) -> tirx.Stmt:
        is_loop = isinstance(stmt, tirx.For)
        launches = stmt.kind == tirx.ForKind.THREAD_BINDING if is_loop else stmt.attr_key == "thread_extent"
        return stmt if launches else mutator.default_mutate(stmt)

    visitors = [
        (s_tir.SBlock, visit_block),
        (tirx.For, on_the_host),
        (tirx.AttrStmt, on_the_host),
        (tirx.AllocBuffer, lambda stmt, _: tirx.Evaluate(0) if takes(stmt.buffer) else stmt),
    ]
    body = tvm_ffi.structural_mutate(kernel.body, visitors)
    if not shared:
        return kernel, []
    return tirx.PrimFunc([*kernel.params, *shared], body, kernel.ret_type, kernel.attrs), shared


def _allocation(buffer: Any, kernel: tirx.PrimFunc, arguments: Any) -> relax.VarBinding:
    """Of a kernel's buffer, in its caller's terms."""
    sizes = {}
    for parameter, argument in zip(kernel.params, arguments, strict=True):
        if not tirx.is_buffer_var(parameter):
            sizes[parameter] = argument
        elif isinstance(argument.ty.shape, relax.ShapeExpr):
            pairs = zip(parameter.ty.shape, argument.ty.shape.values, strict=True)
            sizes.update((own, size) for own, size in pairs if isinstance(own, tvm.ir.Var))
    if not sizes.keys() >= set(find_all(buffer.ty.shape, tvm.ir.Var)):
        raise _NotReplayable
    shape = [
        size.astype("int64") for size in tvm_ffi.structural_map(buffer.ty.shape, (tvm.ir.Var, sizes.get))
    ]
    dtype = str(buffer.ty.dtype.dtype)
    call = relax.op.builtin.alloc_tensor(relax.ShapeExpr(shape), dtype, 0)
    return _bound("scratch", call, relax.TensorType(shape, dtype))


@dataclass(eq=False)
class _Block:
    sizes: dict[Any, Dim] = field(default_factory=dict)
    typical: int = 0
    taken_until: float = -1


def _last_uses(main: relax.Function, bindings: list[Any]) -> dict[relax.Var, float]:
    """For each allocation, the last binding that reaches it, by whichever name."""
    reached: dict[relax.Var, set[relax.Var]] = {}
    last: dict[relax.Var, float] = {}

    def used_by(expr: Any) -> set[relax.Var]:
        return set().union(*(reached.get(var, ()) for var in relax.analysis.free_vars(expr)))

    for position, binding in enumerate(bindings):
        used = {binding.var} if _callee(binding.value) == _ALLOCATE else used_by(binding.value)
        reached[binding.var] = used
        last.update(dict.fromkeys(used, position))
    return last | dict.fromkeys(used_by(main.body.body), math.inf)


def _assign(main: relax.Function, bindings: list[Any]) -> dict[relax.Var, _Block]:
    """Each allocation gets the free block that has to grow least, and of those the smallest."""
    known = {var for p in main.params for var in relax.analysis.definable_tir_vars_in_type(p.ty)}
    typical = dict.fromkeys(known | set(main.params), as_expr(_TYPICAL_SIZE))
    last, homes = _last_uses(main, bindings), {}
    blocks: list[_Block] = []
    for position, binding in enumerate(bindings):
        if _callee(binding.value) != _ALLOCATE:
            continue
        shape, dtype = binding.value.args[0], tvm_ffi.dtype(str(binding.var.ty.dtype.dtype))
        if not isinstance(shape, relax.ShapeExpr) or set(find_all(shape.values, tvm.ir.Var)) - typical.keys():
            raise _NotReplayable
        size = simplify(product(map(as_dim, shape.values)) * dtype.itemsize)
        guess = simplify(tvm_ffi.structural_map(as_expr(size), (tvm.ir.Var, typical.get)))
        guess = guess if isinstance(guess, int) else 0
        if not (free := [block for block in blocks if block.taken_until < position]):
            blocks += (free := [_Block()])
        block = homes[binding.var] = min(free, key=lambda b: (max(guess - b.typical, 0), b.typical))
        block.sizes[tvm_ffi.StructuralKey(as_expr(size))] = size
        block.typical, block.taken_until = max(block.typical, guess), last[binding.var]
    return homes


def _in_blocks(main: relax.Function, bindings: list[Any]) -> list[Any]:
    homes = _assign(main, bindings)
    # From the largest down, since the programs on one GPU share their blocks by position.
    blocks = sorted(dict.fromkeys(homes.values()), key=lambda block: -block.typical)
    sizes = [as_expr(functools.reduce(most, block.sizes.values())) for block in blocks]
    memory = relax.TupleType([relax.TensorType(ndim=1, dtype="uint8")] * len(blocks))
    workspace = _bound(
        "workspace",
        relax.Call(relax.ExternFunc(WORKSPACE), [relax.ShapeExpr(sizes)], ty_args=[memory]),
        memory,
    )
    places = {
        block: _bound("block", relax.TupleGetItem(workspace.var, n), memory.fields[n])
        for n, block in enumerate(blocks)
    }
    placed, opening = [], [workspace, *places.values()]
    for binding in bindings:
        if binding.var in homes:
            placed += opening  # Not before the first tensor: the sizes have been checked by then.
            arguments, opening = (places[homes[binding.var]].var, *binding.value.args[:2], as_expr(0)), []
            binding = relax.VarBinding(
                binding.var, relax.Call(relax.ExternFunc(_VIEW), arguments, ty_args=[binding.var.ty])
            )
        placed.append(binding)
    return placed
