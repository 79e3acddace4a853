"""The tensors of a graph that is being imported: their types, and their contents where those are known."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from tvm import relax

from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.errors import NotConstant, Unsupported, expect
from relaxkit.frontend.onnx.symbols import Dim
from relaxkit.frontend.onnx.tensors import MAX_RANK, NATIVE, WIDENED

# Tensors of up to this many elements are folded at import; larger ones are left to the pipeline.
FOLD_LIMIT = 4096

# Weights may have these types too.
WIDENED_WEIGHTS = {
    **{f"int{bits}": "int8" for bits in (2, 4)},
    **{f"uint{bits}": "uint8" for bits in (2, 4)},
    **{f"float8_{kind}": "float32" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
    "float4_e2m1fn": "float32",
}


def storage_type(declared: str) -> str:
    if declared not in NATIVE and declared not in WIDENED:
        raise Unsupported(f"the type {declared} is not supported")
    return WIDENED.get(declared, declared)


def _operator(name: str, reflected: bool = False) -> Callable[..., "Value"]:
    return lambda *operands: Value.emit(name, *operands[:: -1 if reflected else 1])


@dataclass(eq=False)
class Value:
    """A tensor of the ONNX graph.

    `array` holds its contents where they are known at import. It has dtype object if some elements are
    symbolic, as in the result of Shape. `declared` is its ONNX type, where that is narrower than `dtype`.
    `sources` names the model inputs whose values it depends on.
    """

    shape: tuple[Dim, ...]
    dtype: str
    array: np.ndarray | None = None
    stored: relax.Expr | None = None
    declared: str | None = None
    sources: frozenset[str] = frozenset()

    # `ops.elementwise`, which is written in terms of this class. As in ONNX, `/` cuts an integer's fraction.
    emit: ClassVar[Callable[..., "Value"]]
    __array_ufunc__ = None
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __and__, __or__, __invert__ = _operator("logical_and"), _operator("logical_or"), _operator("logical_not")
    __neg__, __abs__, __matmul__ = _operator("negative"), _operator("abs"), _operator("matmul")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def onnx_dtype(self) -> str:
        return self.declared or self.dtype

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def is_constant(self) -> bool:
        return self.array is not None and self.array.dtype != object

    @property
    def small(self) -> np.ndarray | None:
        """The contents, if they are known and few enough to fold."""
        return self.array if self.array is not None and self.array.size <= FOLD_LIMIT else None

    @property
    def expr(self) -> relax.Expr:
        return sym.BUILDER.get().materialize(self)

    def constant(self, what: str) -> np.ndarray:
        """The contents, which a converter cannot do without."""
        if self.array is None or not self.is_constant:
            raise NotConstant(what, self.sources)
        return np.asarray(self.array)

    def axis(self, axis: int, extra: int = 0) -> int:
        """An axis counted from the front, of a tensor with `extra` more dimensions than this one."""
        rank = self.rank + extra
        expect(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
        return axis % rank


def constant(data: Any, dtype: str | None = None) -> Value:
    value = described(array := np.asarray(data, dtype))
    if array.dtype.name in WIDENED_WEIGHTS or array.size <= FOLD_LIMIT:
        value.array = array.astype(value.dtype, copy=False)
    return value


def described(array: Any) -> Value:
    """For an array, or for a weight that is read only if `Value.constant` asks for it."""
    name = array.dtype.name
    wide = WIDENED_WEIGHTS.get(name) or storage_type(name)
    return Value(array.shape, wide, array, declared=name if name != wide else None)


def known(items: Any, dtype: str) -> Value:
    """A value from an array or list whose elements may be symbolic."""
    if isinstance(items, np.ndarray) and items.dtype != object:
        return constant(items, dtype)
    flat = [sym.simplify(item) for item in (items.flat if isinstance(items, np.ndarray) else items)]
    shape = items.shape if isinstance(items, np.ndarray) else (len(flat),)
    if not any(map(sym.is_symbolic, flat)):
        return constant(np.array(flat, None if flat else dtype).astype(dtype).reshape(shape))
    array = np.fromiter(flat, object, len(flat)).reshape(shape)
    return Value(shape, dtype, array, sources=sym.BUILDER.get().symbols.sources_of(flat))


def scalar(item: Any, dtype: str = "int64") -> Value:
    return known(np.fromiter([item], object, 1).reshape(()), dtype)


def shape_expr(dims: Sequence[Dim]) -> relax.ShapeExpr:
    return relax.ShapeExpr([sym.prim(dim) for dim in dims])


def check_size(shape: Sequence[Dim]) -> None:
    sizes = [dim for dim in shape if not sym.is_symbolic(dim)]
    expect(min(sizes, default=0) >= 0, f"a tensor cannot have the shape {sizes}")
    if len(shape) > MAX_RANK or math.prod(filter(None, sizes)) > sym.MAX_SIZE:
        raise Unsupported(f"a tensor of shape {sym.show(shape)} is too large")
