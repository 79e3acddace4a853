"""Gathering and scattering. The pipeline checks the indices of the Relax operators at run time."""

from tvm import relax, tirx

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.converters.registry import choice, converter
from relaxkit.frontend.onnx.errors import expect
from relaxkit.frontend.onnx.integers import integer, sizes
from relaxkit.frontend.onnx.symbols import Dim
from relaxkit.frontend.onnx.values import Value, known

_REDUCTIONS = {"none": "update", "add": "add", "mul": "mul", "min": "min", "max": "max"}


def _from_front(indices: Value, *extents: Dim) -> Value:
    """Indices without negative ones. With several extents, the last axis holds an index for each."""
    if indices.is_constant:
        array = indices.constant("the indices")
        if array.size:
            columns = array.reshape(-1, len(extents))
            for column, size in zip(columns.T, extents, strict=True):
                low, high = int(column.min()), int(column.max())
                worst = high if high >= -low else low
                current().require(max(high + 1, -low) <= size, f"index {worst} to be within {sym.show(size)}")
        if array.min(initial=0) >= 0:
            return ops.cast(indices, "int64")
    indices = ops.cast(indices, "int64")
    limits = extents[0] if len(extents) == 1 else known(extents, "int64")
    return ops.where(indices < 0, indices + limits, indices)


@converter("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = x.axis(axis)
    size, shape = x.shape[axis], ops.replaced(x.shape, axis, *indices.shape)
    indices = _from_front(indices, size)
    if x.small is not None and indices.is_constant and ops.foldable(shape):
        return known(x.small.take(indices.constant("the indices").reshape(-1), axis).reshape(shape), x.dtype)
    if indices.small is not None and indices.small.size == 1:
        index = indices.small.item()
        within = tirx.all(sym.prim(index) >= 0, sym.prim(index) < size)
        current().require(within, f"index {sym.show(index)} to be within {sym.show(size)}")
        return ops.view(ops.window(x, axis, index, 1), shape)
    return ops.take(x, indices, axis)


def _require_inside(x: Value, indices: Value, axis: int) -> None:
    expect(x.rank == indices.rank, "the data and the indices differ in rank")
    for other in set(range(x.rank)) - {axis}:
        need = f"indices of shape {sym.show(indices.shape)} to fit in {sym.show(x.shape)}"
        current().require(indices.shape[other] <= x.shape[other], need)


def _varying_axes(indices: relax.Expr, depth: int = 4) -> set[int]:
    """Counted from the end. Along the others, the indices were only broadcast."""
    for name in ("broadcast_to", "astype", "where", "less", "add") if depth else ():
        if (call := current().producer(indices, f"relax.{name}")) is not None:
            tensors = [arg for arg in call.args if isinstance(arg.ty, relax.TensorType)]
            return set().union(*(_varying_axes(arg, depth - 1) for arg in tensors))
    shape = list(map(sym.plain, indices.ty.shape.values))
    return {axis - len(shape) for axis, dim in enumerate(shape) if not ops.is_one(dim)}


def _without_repeats(indices: Value, axis: int) -> Value:
    """Indices that broadcast to these, and have all of `axis`."""
    varying = {axis} | {each % indices.rank for each in _varying_axes(indices.expr)}
    for other in set(range(indices.rank)) - varying:
        if not sym.is_symbolic(indices.shape[other]) and indices.shape[other] > 1:
            indices = ops.window(indices, other, 0, 1)
    return indices


def _is_vector(indices: Value, axis: int) -> bool:
    return all(map(ops.is_one, ops.replaced(indices.shape, axis)))


@converter("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = x.axis(axis)
    _require_inside(x, indices, axis)
    distinct = _from_front(_without_repeats(indices, axis), x.shape[axis])
    if _is_vector(distinct, axis) and _spans(x, indices, axis):
        return ops.take(x, ops.view(distinct, [indices.shape[axis]]), axis)
    return ops.apply(relax.op.gather_elements, x, ops.broadcast_to(distinct, indices.shape), axis)


def _spans(x: Value, indices: Value, axis: int) -> bool:
    is_whole = ops.same_shape(ops.replaced(x.shape, axis), ops.replaced(indices.shape, axis))
    return is_whole and not ops.is_empty(indices.shape)


def _coordinates(x: Value, indices: Value, first_axis: int) -> tuple[Value, int]:
    expect(indices.rank > first_axis >= 0, "the indices have too few dimensions")
    depth = current().static(indices.shape[-1], "the last dimension of the indices")
    expect(1 <= depth <= x.rank - first_axis, f"{depth} coordinates cannot index rank {x.rank}")
    return _from_front(indices, *x.shape[first_axis : first_axis + depth]), depth


@converter("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    indices, _ = _coordinates(x, indices, batch_dims)
    indices = ops.conform(indices, [*x.shape[:batch_dims], *indices.shape[batch_dims:]], "the indices")
    if indices.rank == 1:
        return ops.squeeze(ops.apply(relax.op.gather_nd, x, ops.unsqueeze(indices, 0)), 0)
    return ops.apply(relax.op.gather_nd, x, indices, batch_dims)


@converter("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    choice("reduction", reduction, list(_REDUCTIONS))
    indices, depth = _coordinates(x, indices, 0)
    updates = ops.conform(updates, [*indices.shape[:-1], *x.shape[depth:]], "the updates")
    if ops.is_empty(updates.shape):
        return x
    count = sym.product(indices.shape[:-1])
    indices, updates = ops.view(indices, [count, depth]), ops.view(updates, [count, *x.shape[depth:]])
    return ops.apply(relax.op.scatter_nd, x, indices, updates, _REDUCTIONS[reduction])


@converter("ScatterElements", "Scatter")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    choice("reduction", reduction, list(_REDUCTIONS))
    axis = x.axis(axis)
    _require_inside(x, indices, axis)
    updates = ops.conform(updates, indices.shape, "the updates")
    if _spans(x, indices, axis):
        distinct = _without_repeats(indices, axis)
        if axis == 0 and x.rank > 1 and _is_vector(distinct, axis):
            return scatter_nd(x, ops.view(distinct, [indices.shape[0], 1]), updates, reduction=reduction)
        # The operator itself counts negative indices from the end.
        distinct = (
            _from_front(distinct, x.shape[axis]) if distinct.is_constant else ops.cast(distinct, "int64")
        )
        indices = ops.broadcast_to(distinct, indices.shape)
        return ops.apply(relax.op.scatter_elements, x, indices, updates, axis, _REDUCTIONS[reduction])
    # TVM's kernel takes it that the indices span the other axes.
    return scatter_nd(
        x, _with_other_coordinates(ops.cast(indices, "int64"), axis), updates, reduction=reduction
    )


def positions(shape: tuple[Dim, ...] | list[Dim], axis: int) -> Value:
    """0, 1, 2, ... along one axis, shaped to broadcast against `shape`."""
    return ops.view(ops.arange(0, shape[axis]), ops.replaced([1] * len(shape), axis, shape[axis]))


def _with_other_coordinates(indices: Value, axis: int) -> Value:
    parts = [indices if other == axis else positions(indices.shape, other) for other in range(indices.rank)]
    return ops.stack([ops.broadcast_to(part, indices.shape) for part in parts], -1)


@converter("TensorScatter")
def tensor_scatter(
    cache: Value, update: Value, write_indices: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    choice("mode", mode, ["linear", "circular"])
    axis = cache.axis(axis)
    expect(axis > 0, "the sequence axis cannot be the batch axis")
    update = ops.conform(update, ops.replaced(cache.shape, axis, None), "the update")
    places = positions(update.shape, axis)
    if write_indices is not None:
        places = places + ops.per_channel(
            write_indices, ops.broadcast_to(places, update.shape), "write_indices", 0
        )
    if mode == "circular":
        places = ops.elementwise("floor_mod", places, cache.shape[axis])
    return scatter_elements(cache, ops.broadcast_to(places, update.shape), update, axis=axis)


@converter("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    axis = indices.axis(axis, 1)
    (size,) = sizes([integer(depth, "depth")], "depth")
    off, on = ops.unstack(ops.conform(values, [2], "values"), 2)
    indices = ops.unsqueeze(ops.cast(indices, "int64"), axis)
    indices = ops.where(indices < 0, indices + size, indices)
    return ops.where(ops.equal(indices, positions(ops.replaced(indices.shape, axis, size), axis)), on, off)


@converter("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    expect({batch_axis, time_axis} == {0, 1} and x.rank >= 2, "batch_axis and time_axis must be 0 and 1")
    ends = ops.conform(lengths, [x.shape[batch_axis]], "the lengths")
    ends, times = ops.unsqueeze(ends, time_axis), positions(x.shape[:2], time_axis)
    sources = ops.where(times < ends, ends - 1 - times, times)
    return ops.apply(relax.op.gather_nd, x, _with_other_coordinates(sources, time_axis))
