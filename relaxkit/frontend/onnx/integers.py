"""Sizes, bounds and axes that arrive as tensors."""

from collections.abc import Sequence

from tvm import relax, tirx

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.errors import expect
from relaxkit.frontend.onnx.symbols import Dim
from relaxkit.frontend.onnx.values import Value, known
from relaxkit.tir_kernels.dims import find_all

# Integers are saturated here, so that adding a dimension to one cannot overflow.
_LARGEST = 2**61
_MOST = 1024


def integers(x: Value, what: str) -> list[Dim]:
    """The elements of a tensor, as numbers where they are known and otherwise as symbols read at run time."""
    count = current().static(sym.product(x.shape), f"the length of {what}")
    expect(x.rank <= 1 or count == 1, f"{what} must be a vector, not of shape {sym.show(x.shape)}")
    x = ops.view(ops.cast(x, "int64"), [count])
    if x.array is not None:
        return [n if sym.is_symbolic(n) else max(-_LARGEST, min(n, _LARGEST)) for n in x.array.tolist()]
    expect(count <= _MOST, f"{what} has {count} elements")
    # TVM takes it that no symbolic variable is negative, so each number is the difference of two.
    x = ops.clamp(x, -_LARGEST, _LARGEST)
    halves = current().read_dims(ops.maximum(ops.concat([x, -x], 0), 0), _LARGEST)
    return [above - below for above, below in zip(halves[:count], halves[count:], strict=True)]


def integer(x: Value, what: str) -> Dim:
    items = integers(x, what)
    expect(len(items) == 1, f"{what} must be one number, not {len(items)}")
    return items[0]


def constant_integers(x: Value, what: str) -> list[int]:
    return [int(item) for item in x.constant(what).flat]


def sizes(dims: Sequence[Dim], what: str) -> list[Dim]:
    """Numbers that must be fit to be dimensions. Those with unwieldy formulas get variables of their own."""
    builder = current()
    dims = [sym.simplify(dim) for dim in dims]
    for dim in dims:
        builder.require(dim >= 0, f"{what} not to be negative")
    unwieldy = [axis for axis, dim in enumerate(dims) if _is_unwieldy(dim)]
    if unwieldy:
        size = sym.prim(1.0, "float64")
        for dim in dims:
            size *= sym.prim(sym.at_least(dim, 1)).astype("float64")
        builder.require(size <= float(sym.MAX_SIZE), f"{what} to fit in memory")
        vector = known([dims[axis] for axis in unwieldy], "int64")
        for axis, var in zip(unwieldy, builder.read_dims(vector), strict=True):
            dims[axis] = var
    return dims


def _is_unwieldy(dim: Dim) -> bool:
    if not sym.is_symbolic(dim) or isinstance(dim, tirx.Var):
        return False
    kinds = [tirx.Select, tirx.Cast, relax.Call]
    if not current().symbols.in_signature(dim):
        kinds += [tirx.Min, tirx.Max]
        if not sym.proves(dim < _LARGEST // 2):
            return True
    return bool(find_all(dim, tuple(kinds)))
