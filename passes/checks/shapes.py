"""What each operator assumes about symbolic sizes, which TVM's kernels take on trust."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from relaxkit.passes.core.graph import shape_of
from relaxkit.tir_kernels.dims import Dim, Shape, as_dim, as_expr, find_all, most, product, same

# A condition, and what it asks for in words that can follow "needs".
Need = tuple[Any, str]
Rule = Callable[..., Iterable[Need]]

RULES: dict[str, Rule] = {}
DIVISIONS = (tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod)


def sizes_in(ty: Any) -> Iterator[Any]:
    """The symbolic sizes of a tensor, or of the tensors in a tuple."""
    if isinstance(ty, relax.TupleType):
        for field in ty.fields:
            yield from sizes_in(field)
    elif isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr):
        yield from (size for size in ty.shape.values if not isinstance(size, tirx.IntImm))


def show(item: Any) -> str:
    """A size or a shape as a user would write it."""
    if isinstance(item, list | tuple):
        return f"[{', '.join(map(show, item))}]"
    return re.sub(r"T\.int64\((-?\d+)\)", r"\1", str(item)).replace("T.", "")


def new_size(size: Any) -> Iterator[Need]:
    """For a size that an operator computes."""
    for division in find_all(size, DIVISIONS):
        # An empty tensor may be reshaped with a -1.
        yield tirx.any(division.b != 0, division.a == 0), f"{show(division.b)} not to be zero"
    yield size >= 0, f"a size of {show(size)} not to be negative"


def _rule(*names: str) -> Callable[[Rule], Rule]:
    """A rule takes the call, the result's shape, and the shape of each tensor argument."""

    def register(rule: Rule) -> Rule:
        RULES.update({f"relax.{name}": rule for name in names})
        return rule

    return register


def _equal(a: Dim, b: Dim, what: str) -> Iterator[Need]:
    if not same(a, b):
        yield tirx.EQ(as_expr(a), as_expr(b)), f"{show(a)} == {show(b)} for {what}"


def _all_equal(a: Iterable[Dim], b: Iterable[Dim], what: str) -> Iterator[Need]:
    for one, other in zip(a, b, strict=False):
        yield from _equal(one, other, what)


def _broadcast(shape: Shape, wanted: Shape, what: str) -> Iterator[Need]:
    """TVM repeats an axis only where its size is the constant 1."""
    for size, want in zip(reversed(shape), reversed(wanted), strict=False):
        if not same(size, 1):
            yield from _equal(size, want, what)


@_rule("reshape")
def _reshape(call: Any, out: Shape, x: Shape) -> Iterator[Need]:
    if not same(product(x), product(out)):
        yield as_expr(product(x)) == as_expr(product(out)), f"as many elements in {show(out)} as in {show(x)}"


@_rule("broadcast_to")
def _broadcast_to(call: Any, out: Shape, x: Shape) -> Iterator[Need]:
    return _broadcast(x, out, f"broadcasting {show(x)} to {show(out)}")


@_rule("squeeze")
def _squeeze(call: Any, out: Shape, x: Shape) -> Iterator[Need]:
    for axis in call.attrs.axis or ():
        yield from _equal(x[int(axis)], 1, "a squeezed axis")


@_rule("strided_slice")
def _strided_slice(call: Any, out: Shape, x: Shape) -> Iterator[Need]:
    if not all(isinstance(argument, relax.Tuple) for argument in call.args[1:]):
        return
    axes, starts = call.args[1].fields, call.args[2].fields
    steps = call.args[4].fields if len(call.args) > 4 else [as_expr(1)] * len(axes)
    if all(isinstance(as_dim(number), int) for number in (*x, *starts, *call.args[3].fields, *steps)):
        return  # TVM clamps a slice when it knows every number.
    for axis, first, step in zip(axes, starts, steps, strict=True):
        size, count = as_expr(x[int(axis)]), as_expr(out[int(axis)])
        if isinstance(first, tirx.IntImm) and isinstance(step, tirx.IntImm) and not call.attrs.assume_inbound:
            first = size + first if first.value < 0 else first
            first = tirx.max(first, 0) if step.value > 0 else tirx.min(first, size - 1)
        last = first + (count - 1) * step
        inside = tirx.all(first >= 0, first < size, last >= 0, last < size)
        need = f"{show(count)} elements from position {show(first)} to lie within a size of {show(size)}"
        yield tirx.any(count == 0, inside), need


@_rule("split")
def _split(call: Any, out: None, x: Shape) -> Iterator[Need]:
    size, cuts = as_expr(x[int(call.attrs.axis)]), call.attrs.indices_or_sections
    if isinstance(cuts, tvm_ffi.Array) and len(cuts):
        yield size >= int(cuts[-1]), f"a size of {show(size)} to reach the cut at {int(cuts[-1])}"


@_rule("matmul")
def _matmul(call: Any, out: Shape, a: Shape, b: Shape) -> Iterator[Need]:
    return _equal(a[-1], b[-2:][0], f"the product of {show(a)} and {show(b)}")


@_rule(*(f"nn.conv{rank}d{kind}" for rank in (1, 2, 3) for kind in ("", "_transpose")))
def _convolution(call: Any, out: Shape, x: Shape, kernel: Shape) -> Iterator[Need]:
    data_layout, kernel_layout = str(call.attrs.data_layout), str(call.attrs.kernel_layout)
    if data_layout.isupper() and kernel_layout.isupper():
        groups = 1 if call.op.name.endswith("transpose") else int(call.attrs.groups)
        yield from _equal(
            x[data_layout.index("C")], kernel[kernel_layout.index("I")] * groups, "the channels"
        )


@_rule("nn.batch_norm", "nn.group_norm", "nn.instance_norm", "nn.prelu", "quantize", "dequantize")
def _per_channel(call: Any, out: Shape, x: Shape, *vectors: Shape) -> Iterator[Need]:
    axis = call.attrs.channel_axis if hasattr(call.attrs, "channel_axis") else call.attrs.axis
    for vector in vectors:
        if vector and x:
            yield from _broadcast(vector, (x[int(axis)],), "one value a channel")


@_rule("nn.attention", "nn.attention_bias")
def _attention(call: Any, out: Shape, q: Shape, k: Shape, v: Shape, *bias: Shape) -> Iterator[Need]:
    yield from _all_equal((q[0], q[0], q[3], k[1], k[2]), (k[0], v[0], k[3], v[1], v[2]), "attention")
    yield from _equal(q[2] % most(k[2], 1), 0, "the query heads that are left over from attention's groups")
    for shape in bias:
        yield from _broadcast(shape, (q[0], q[2], q[1], k[1]), "attention's bias")


@_rule("einsum")
def _einsum(call: Any, out: Shape, *operands: Shape) -> Iterator[Need]:
    sizes: dict[str, Dim] = {}
    terms = str(call.attrs.subscripts).replace(" ", "").partition("->")[0].split(",")
    for term, shape in zip(terms, operands, strict=False):
        head, _, tail = term.partition("...")
        for label, size in (*zip(head, shape, strict=False), *zip(tail[::-1], shape[::-1], strict=False)):
            if not same(size, 1):
                yield from _equal(sizes.setdefault(label, size), size, f"the index {label}")


@_rule("gather_elements", "scatter_elements")
def _by_element(call: Any, out: Shape, x: Shape, indices: Shape, *updates: Shape) -> Iterator[Need]:
    for axis, (size, count) in enumerate(zip(x, indices, strict=True)):
        if axis != int(call.attrs.axis) % len(x):
            yield as_expr(count) <= as_expr(size), f"indices of shape {show(indices)} to fit within {show(x)}"
    for shape in updates:
        yield from _all_equal(shape, indices, "one update an index")


@_rule("gather_nd")
def _gather_nd(call: Any, out: Shape, x: Shape, indices: Shape) -> Iterator[Need]:
    return _all_equal(x[: int(call.attrs.batch_dims)], indices, "the batch axes")


@_rule("scatter_nd")
def _scatter_nd(call: Any, out: Shape, x: Shape, indices: Shape, updates: Shape) -> Iterator[Need]:
    if isinstance(indices[-1], int):
        yield from _all_equal(updates, (*indices[:-1], *x[indices[-1] :]), "the updates")


@_rule("image.resize2d", "image.resize3d", "image.grid_sample")
def _sampling(call: Any, out: Shape, x: Shape, *_: Shape) -> Iterator[Need]:
    holds = tirx.any(as_expr(product(out)) == 0, tirx.all(*(as_expr(size) > 0 for size in x)))
    yield holds, f"something to sample in {show(x)}"


@_rule("nn.pad")
def _pad(call: Any, out: Shape, x: Shape) -> Iterator[Need]:
    mode, widths = str(call.attrs.pad_mode), [int(width) for width in call.attrs.pad_width]
    for size, width in zip(x, map(max, widths[::2], widths[1::2]), strict=False):
        if mode != "constant" and width > 0:
            least = width + 1 if mode == "reflect" else 1
            yield as_expr(size) >= least, f"a size of {show(size)} to be at least {least}, to {mode} it"


def needs_of(call: relax.Call, result: Any) -> Iterator[Need]:
    """The conditions on symbolic sizes under which `call`, bound to `result`, stays inside its tensors."""
    given = [size for argument in call.args for size in sizes_in(argument.ty)]
    made = list(sizes_in(result.ty))
    for size in made:
        if not any(tvm_ffi.structural_equal(size, old) for old in given):
            yield from new_size(size)
    rule = RULES.get(call.op.name) if isinstance(call.op, tvm.ir.Op) else None
    if rule:
        operands = call.args[0].fields if isinstance(call.args[0], relax.Tuple) else call.args
        shapes = [shape_of(operand) for operand in operands if isinstance(operand.ty, relax.TensorType)]
        if None not in shapes and (shape_of(result) is not None or isinstance(result.ty, relax.TupleType)):
            yield from rule(call, shape_of(result), *shapes)


def without_division_by_zero(expr: Any, never_negative: Callable[[Any], bool]) -> Any:
    """Make every symbolic divisor safe: the VM computes all sizes on entry, before any check has run."""

    def guard(division: Any) -> Any:
        divisor = division.b
        if isinstance(divisor, tirx.IntImm) or "int" not in str(divisor.ty) or never_negative(divisor - 1):
            return division
        one = tirx.IntImm(divisor.ty, 1)
        safe = tirx.Max(divisor, one) if never_negative(divisor) else tirx.Select(divisor == 0, one, divisor)
        return type(division)(division.a, safe)

    return tvm_ffi.structural_map(expr, (DIVISIONS, guard))
