"""Put the checks into a function, out of the way of the fusions."""

from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, sym, tirx

from relaxkit.base.errors import RelaxkitError
from relaxkit.passes.checks import kernels, shapes, values
from relaxkit.passes.checks.shapes import Need, show
from relaxkit.passes.core.graph import shape_of
from relaxkit.storage import weights
from relaxkit.tir_kernels.dims import Dim, as_dim, as_expr

Expr = Any
_LARGEST_SIZE = 2**44
_INPUTS_NAMED = 3


class Inserter(relax.PyExprMutator):
    """A condition on sizes known before a block is checked ahead of it, once, by a call with a side effect.

    Any other check sits between an operator and its argument, and so lives as long as the operator does.
    """

    def __init__(self, mod: tvm.IRModule) -> None:
        super().__init__(mod)
        self.host_functions: dict[str, tirx.PrimFunc] = {}
        self._analyzer = sym.Analyzer()
        self._known: set[Any] = set()  # The variables bound before the current block.
        self._checked: set[Any] = set()
        self._ahead: list[Need] = []
        self._inputs_behind: dict[Any, tuple[str, ...]] = {}
        self._has_side_effects = False
        self._operator = ""

    def visit_function_(self, function: relax.Function) -> relax.Function:
        outer = self._known, self._has_side_effects
        self._known, self._has_side_effects = set(self._known), False
        for parameter in function.params:
            self._inputs_behind[parameter] = (parameter.name,)
            self._known |= {parameter, *self._define(parameter.ty)}
        function = self.visit_expr_post_order(function)
        if self._has_side_effects and function.is_pure:
            function = function.with_attr("relax.force_pure", True)
        self._known, self._has_side_effects = outer
        return function

    def _define(self, ty: Any) -> list[Any]:
        for size in shapes.sizes_in(ty):
            if isinstance(size, tvm.ir.Var) and not self._analyzer.const_int_bound_is_bound(size):
                self._analyzer.update(size, sym.ConstIntBound(0, _LARGEST_SIZE))
        return list(relax.analysis.definable_tir_vars_in_type(ty))

    def visit_seq_expr_(self, sequence: relax.SeqExpr) -> relax.SeqExpr:
        outer = self._known, self._checked, self._ahead
        self._known, self._checked = set(self._known), set(self._checked)
        blocks = []
        for block in sequence.blocks:
            self._ahead = []
            casts = [
                self._define(binding.ty) for binding in block.bindings if isinstance(binding, relax.MatchCast)
            ]
            changed = self.visit_binding_block(block)
            if self._ahead:
                self._has_side_effects = True
                check, variables = kernels.conditions_hold(self._ahead)
                call = relax.Call(self._extern(check), variables, ty_args=[relax.TupleType([])])
                call = self.builder_.normalize(call)
                blocks.append(relax.BindingBlock([relax.VarBinding(relax.Var("checked", call.ty), call)]))
            blocks.append(changed)
            self._known.update(*casts)
        self._known, self._checked, self._ahead = outer
        return relax.SeqExpr(blocks, self.visit_expr(sequence.body), sequence.span)

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        call = self.visit_expr(binding.value)
        if isinstance(call, relax.Call):
            call = self._checked_call(self.builder_.normalize(call), binding.var)
        call = self.builder_.normalize(call)
        var = self.with_type(self.visit_var_def(binding.var), call.ty)
        self.set_var_remap(binding.var, var)
        self._trace(var, call)
        self.builder_.emit_normalized(relax.VarBinding(var, call, binding.span))

    def _trace(self, var: relax.Var, value: Expr) -> None:
        """Note which inputs an integer tensor's values come from, for the message."""
        if isinstance(value, relax.Call) and "float" not in str(getattr(var.ty, "dtype", "float")):
            names = (name for argument in value.args for name in self._inputs_behind.get(argument, ()))
            self._inputs_behind[var] = tuple(dict.fromkeys(names))[:_INPUTS_NAMED]

    def _checked_call(self, call: relax.Call, var: relax.Var) -> Expr:
        name = getattr(call.op, "name", "a call")
        self._operator = f"{name.removeprefix('relax.').removeprefix('nn.')} {var.name!r}"
        if name in values.RULES:
            call = self.builder_.normalize(values.RULES[name](self, call))
        late = self._place(list(shapes.needs_of(call, call)))
        if not late:
            return call
        for position, argument in enumerate(call.args):
            if isinstance(argument.ty, relax.TensorType):
                return values.with_argument(call, position, self._after_conditions(argument, late))
        return self._after_conditions(self.emit(call), late)

    def _place(self, needs: Sequence[Need]) -> list[Need]:
        """Queue the conditions that can be checked ahead of the block, and return those that cannot."""
        late = []
        for condition, need in needs:
            condition = (
                tirx.const(condition, "bool") if isinstance(condition, bool) else _as_condition(condition)
            )
            key = tvm_ffi.StructuralKey(condition)
            if key in self._checked or self._analyzer.can_prove(condition):
                self._checked.add(key)
                continue
            entry = self.safe(condition), f"{self._operator} needs {need}"
            if self._known.issuperset(tirx.analysis.undefined_vars(condition)):
                self._checked.add(key)
                self._ahead.append(entry)
            else:
                late.append(entry)
        return late

    def safe(self, expr: Any) -> Any:
        return shapes.without_division_by_zero(expr, lambda value: self._analyzer.can_prove(value >= 0))

    def _extern(self, function: tirx.PrimFunc) -> relax.ExternFunc:
        """A pure call cannot name a PrimFunc, so host functions are called by their symbols."""
        name = f"check_{tvm_ffi.structural_hash(function) % 2**64:016x}"
        self.host_functions[name] = function.with_attr("global_symbol", name)
        return relax.ExternFunc(name)

    def _after(self, value: Expr, check: tirx.PrimFunc, *arguments: Expr) -> Expr:
        """`value` itself, uncopied, once `check` has passed."""
        passed = self.emit(relax.call_pure_packed(self._extern(check), *arguments, ty_args=relax.AnyType()))
        pair = relax.Tuple([value, passed])
        return self.emit(
            relax.call_pure_packed("vm.builtin.tuple_getitem", pair, as_expr(0), ty_args=value.ty)
        )

    def _after_conditions(self, value: Expr, needs: Sequence[Need]) -> Expr:
        if not needs:
            return value
        check, variables = kernels.conditions_hold(needs)
        return self._after(value, check, *variables)

    def _after_elements(self, tensor: Expr, bounds: list[Any], need: str) -> Expr:
        names = self._inputs_behind.get(tensor, ())
        source = (
            f", and the values that come from {' and '.join(map(repr, names))} break that" if names else ""
        )
        return self.check_elements(tensor, bounds, need, f"{self._operator} needs {need}{source}")

    def check_elements(self, tensor: Expr, bounds: list[Any], need: str, message: str) -> Expr:
        """On the host, wherever the tensor lies. A back end may know a quicker way."""
        check = kernels.elements_hold(tensor.ty, len(bounds) // 2, message, copy=False, threads=False)
        cpu = as_expr(int(tvm.cpu().dlpack_device_type())), as_expr(0)
        on_host = self.emit(
            relax.call_pure_packed("vm.builtin.to_device", tensor, *cpu, ty_args=relax.AnyType())
        )
        return self._after(tensor, check, on_host, *bounds)

    def emit(self, expr: Expr) -> Expr:
        return self.builder_.emit(expr)

    def producer(self, value: Expr, operator: str) -> relax.Call | None:
        call = self.builder_.lookup_binding(value) if isinstance(value, relax.Var) else None
        return call if getattr(getattr(call, "op", None), "name", "") == f"relax.{operator}" else None

    def size(self, tensor: Expr, axis: int) -> Dim:
        if (shape := shape_of(tensor)) is None:
            if tensor.ty.ndim < 0:
                raise RelaxkitError(
                    f"{self._operator} needs the rank of its arguments: give it with match_cast"
                )
            shape = tuple(tirx.Var(f"size{n}", "int64") for n in range(tensor.ty.ndim))
            self.builder_.match_cast(tensor, relax.TensorType(shape, tensor.ty.dtype))
        return shape[axis]

    def within(self, indices: Expr, sizes: list[Dim], from_end: bool = False) -> Expr:
        if len(sizes) == 1 and (source := self.producer(indices, "broadcast_to")) is not None:
            return self.emit(values.with_argument(source, 0, self.within(source.args[0], sizes, from_end)))
        ranges = [(as_expr(-size if from_end else 0), as_expr(size)) for size in sizes]
        need = f"every index to be in range for a size of {show(sizes if len(sizes) > 1 else sizes[0])}"
        if isinstance(indices, tvm.ir.GenericConst):
            columns = weights.view(indices.value).reshape(-1, len(sizes)).T
            extremes = [
                (int(column.min()), min(int(column.max()), 2**63 - 1)) for column in columns if column.size
            ]
        elif isinstance(indices.ty, tvm.ir.PrimType):
            extremes = [(as_dim(indices), as_dim(indices))]
        else:
            return self._after_elements(indices, [bound for pair in ranges for bound in pair], need)
        needs = [
            (
                tirx.all(low <= as_expr(least), as_expr(most) < high),
                f"{need}, got {show(least)} to {show(most)}",
            )
            for (low, high), (least, most) in zip(ranges, extremes, strict=False)
        ]
        return self._after_conditions(indices, self._place(needs))

    def nonzero(self, divisor: Expr) -> Expr:
        if isinstance(divisor, tvm.ir.GenericConst) and weights.view(divisor.value).all():
            return divisor
        return self._after_elements(divisor, [], "no integer division by zero")


def _as_condition(condition: Any) -> Any:
    """`a == b` on expressions is a Python object until it is used."""
    return condition.asobject() if hasattr(condition, "asobject") else condition
