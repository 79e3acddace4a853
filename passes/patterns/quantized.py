"""Reads an operand of an integer product, and weights that are integers with scales."""

from dataclasses import dataclass, replace

from relaxkit.passes.core.graph import Graph, Node, require
from relaxkit.passes.core.rule import FUSION
from relaxkit.passes.core.views import Traced, trace
from relaxkit.tir_kernels.dims import is_static, product
from relaxkit.tir_kernels.formats import FEWEST_PACKED
from relaxkit.tir_kernels.formats.scaled_floats import kind_holding

_BYTES = ("int8", "uint8")
# Values in the widest vector: a block is a whole number of them.
BLOCK_UNIT = 16
# Where scales go across the columns, rows are packed in blocks as long as the widest tile is wide.
_ROWS_PER_BLOCK = 64


@dataclass(frozen=True)
class Centred:
    """An int32 operand that is `values` less `zero`, perhaps with its channels then moved last."""

    values: Node
    zero: Node | None
    permutation: Node | None
    nodes: list[Node]

    @staticmethod
    def read(node: Node) -> "Centred":
        nodes, permutation, zero = [], None, None
        if node.op == "permute_dims":
            nodes, permutation, node = [node], node, node.args[0]
        if node.op == "subtract":
            nodes.append(node)
            node, zero = node.args
            if zero.op == "astype":
                nodes.append(zero)
                zero = zero.args[0]
            require(zero.dtype in _BYTES, f"the zero point {zero.name!r} is not 8-bit")
        require(
            node.op == "astype" and node.args[0].dtype in _BYTES,
            f"{node.name!r} is not a widened 8-bit tensor",
        )
        return Centred(node.args[0], zero, permutation, [*nodes, node])


@dataclass(frozen=True)
class Scaled:
    """A constant (K, N) matrix of integers, with a scale and zero point for each `block` down a column.

    `matrix` views a `dequantize`, or the function that unpacks the weights of MatMulNBits.
    """

    matrix: Traced
    block: int
    # Whether the model allows the other operand to be rounded to bytes.
    rounds: bool = False
    # If not 0, each row has scales of its own instead, one for so many columns.
    across: int = 0
    # The type of 4- or 8-bit floats that stand in place of the integers.
    floats: str | None = None

    @staticmethod
    def read(graph: Graph, node: Node, transposed: bool = False) -> "Scaled | None":
        if node.dtype != "float32" or len(node.known_shape or ()) != 2 or not is_static(*node.shape):
            return None
        found = trace(node)
        base, view = found.base, found.view.swap_last_axes() if transposed else found.view
        if not base.args or any(arg.op != "constant" for arg in base.args) or len(base.shape) != 2:
            return None
        (depth, columns), length = view.shape, base.shape[0]
        strides, matrix = (view.stride(0), view.stride(1)), Traced(base, view, found.nodes)
        if not is_static(view.start, *strides) or view.start != 0 or depth * columns == 0:
            return None
        if base.op == "function":
            attrs = graph.builder.get()[base.value.op].attrs
            unpacks = str(attrs.get(FUSION)).startswith("unpack_") and view.swap_last_axes().is_reshape()
            block = int(attrs["block_size"]) if unpacks and columns == length else 1
            return Scaled(matrix, block, bool(attrs.get("rounds"))) if block % BLOCK_UNIT == 0 else None
        if base.op != "dequantize" or product(base.shape) < FEWEST_PACKED:
            return None
        values, _, zeros = base.args
        scaled = _blocks_of(matrix)
        if not scaled or values.dtype in _BYTES:
            return scaled
        plain = values.dtype == "float16" and not scaled.across and not zeros.array.any()
        return replace(scaled, floats=kind) if plain and (kind := kind_holding(values.array)) else None


def _blocks_of(matrix: Traced) -> Scaled | None:
    """Where the channels of a `dequantize` lie in this view of it."""
    base, view = matrix.base, matrix.view
    (depth, columns), (length, width), strides = view.shape, base.shape, (view.stride(0), view.stride(1))
    per_tensor = all(arg.scalar is not None for arg in base.args[1:])
    axis, whole_column = base.axis(base.attrs.axis), Scaled(matrix, depth + -depth % BLOCK_UNIT)
    if per_tensor or (axis == 1 and strides == (width, 1) and columns == width):
        return whole_column
    down, across, in_vectors = -(-depth // width), -(-columns // width), width % BLOCK_UNIT == 0
    if axis == 0 and strides == (1, down * width) and columns * down == length:
        return whole_column if down == 1 else Scaled(matrix, width) if in_vectors else None
    if (
        axis == 0
        and strides == (across * width, 1)
        and depth * across == length
        and across > 1
        and in_vectors
    ):
        return Scaled(matrix, _ROWS_PER_BLOCK, across=width)
    return None


def is_row_lookup(take: Node) -> bool:
    """Whether it takes rows of a float32 matrix, at indices that have been checked."""
    table = take.args[0]
    is_matrix = len(table.known_shape or ()) == 2 and table.dtype == "float32"
    return is_matrix and len(take.args) == 2 and take.attrs.axis == 0 and take.attrs.mode == "fast"
