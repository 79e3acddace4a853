"""The two products of tiled attention, for one block of queries and one block of keys."""

from collections.abc import Callable

from tvm import tirx

from relaxkit.tir_kernels.cpu.arithmetic import Arithmetic, BFloat16
from relaxkit.tir_kernels.cpu.loops import elements, tasks
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.micro import RowSplit, Tile
from relaxkit.tir_kernels.dims import Dim, ceil_div, least, product, unravel
from relaxkit.tir_kernels.script import Buffer, Expr, address, alias, define, either, scratch, serial, store
from relaxkit.tir_kernels.specs import Attention

# A block's scores then fill L1; smaller blocks rescale the sums more often.
KEYS_PER_BLOCK = 256
# More would run no faster, and leave too few tasks for a large CPU.
_MOST_QUERIES = 32
_PAIRS_PER_TASK = 16


def query_tile(math: Arithmetic) -> Tile:
    """A task takes this tile's width of queries."""
    return Tile(math, min(math.machine.widest_tile, _MOST_QUERIES // math.lanes))


class Products:
    """In float32, reading k and v in place. `queries` is qᵀ, of which the first `vectors` columns count."""

    def __init__(self, math: Arithmetic, spec: Attention, matrix: Dim, vectors: Dim, queries: Buffer) -> None:
        self.math, self.spec, self.matrix, self.vectors = math, spec, matrix, vectors
        self.queries, self.width = queries, query_tile(math).width

    def score(self, k: Buffer, key: Dim, count: Dim, scores: Buffer) -> None:
        """scores = k @ qᵀ."""
        view = self.spec.k
        left = k, view.offset(self.matrix, key, 0), view.stride(-2), view.stride(-1)
        self._multiply(left, count, view.shape[-1], self.queries, scores, 0)

    def mix(self, v: Buffer, key: Dim, count: Dim, weights: Buffer, mixed: Buffer) -> None:
        """mixed += vᵀ @ weights."""
        view = self.spec.v
        left = v, view.offset(self.matrix, key, 0), view.stride(-1), view.stride(-2)
        self._multiply(left, view.shape[-1], count, weights, mixed, 1)

    def _multiply(
        self,
        matrix: tuple[Buffer, Dim, Dim, Dim],
        rows: Dim,
        depth: Dim,
        b: Buffer,
        c: Buffer,
        accumulate: int,
    ) -> None:
        """c (+)= `matrix` @ b, given its words, start and strides. Last queries go one vector at a time."""
        a, start, row_step, step = matrix[0], define("start", matrix[1]), *matrix[2:]
        widest = query_tile(self.math).vectors
        for wide in either(self.vectors == widest):
            tile = Tile(self.math, widest if wide else 1)
            split = RowSplit(rows, tile.rows)
            with serial(1 if wide else self.vectors) as vector, serial(split.count) as t:
                first, column = define("row", split.start(t)), vector * self.math.lanes
                left, right = address(a, start + first * row_step), address(b, column)
                sums = address(c, first * self.width + column)
                steps = {"row_step": row_step, "a_step": step, "b_step": self.width, "c_step": self.width}
                tile.multiply(split.height(t), left, None, right, sums, depth, accumulate=accumulate, **steps)


def suits_bfloat16(machine: Machine, spec: Attention) -> bool:
    """Converting only pays with the instruction, and from rows that load as vectors."""
    rows = all(view.is_dense_along(-1) and view.shape[-1] % machine.lanes == 0 for view in (spec.k, spec.v))
    return rows and BFloat16(machine).is_native


def paired(math: Arithmetic, spec: Attention, k: Buffer, v: Buffer) -> tuple[Buffer, Buffer]:
    """k and v, rounded into words that pair neighbours along the sum: k's columns, and v's rows."""
    matrices, (length, depth), width = product(spec.k.shape[:-2]), spec.k.shape[-2:], spec.v.shape[-1]
    pairs = ceil_div(length, 2)
    keys = math.staging_buffer(matrices * length * (depth // 2))
    values = scratch("value_pairs", matrices * pairs * width + 1, "uint32")
    extents = [matrices, ceil_div(pairs, _PAIRS_PER_TASK)]
    for task in tasks(product(extents), matrices * length * (depth + width)):
        turn, part = (define("at", i) for i in unravel(task, extents))
        matrix, first = define("matrix", matrix_of_turn(spec, turn)), part * (2 * _PAIRS_PER_TASK)
        count = define("count", least(2 * _PAIRS_PER_TASK, length - first))
        k_start, v_start = (define("start", view.offset(matrix, first, 0)) for view in (spec.k, spec.v))
        with serial(count) as j:
            word = (matrix * length + first + j) * (depth // 2)
            math.stage(k, k_start + j * spec.k.stride(-2), depth, keys, word)
        target = (matrix * pairs + part * _PAIRS_PER_TASK) * width
        _pair_rows(math, v, v_start, spec.v.stride(-2), count, width, values, target, width)
    return alias("key_pairs", keys.data, matrices * length * (depth // 2), "uint32"), values


def matrix_of_turn(spec: Attention, turn: Dim) -> Dim:
    """Heads outermost: every thread then gets its share of a ragged batch's long sequences."""
    *sequences, heads = (1, *spec.q.shape[:-2])
    head, sequence = unravel(turn, [heads, product(sequences)])
    return sequence * heads + head


class PairedProducts(Products):
    """In bfloat16. k and v are as `paired` returns them, and a block of keys starts at an even one."""

    def __init__(self, math: Arithmetic, spec: Attention, matrix: Dim, vectors: Dim, queries: Buffer) -> None:
        super().__init__(math, spec, matrix, vectors, queries)
        depth, width = spec.k.shape[-1], self.width
        self.queries = scratch("query_pairs", depth // 2 * width, "uint32")
        self.weights = scratch("weight_pairs", KEYS_PER_BLOCK // 2 * width, "uint32")
        _pair_rows(math, queries, 0, width, depth, vectors * math.lanes, self.queries, 0, width)

    def score(self, k: Buffer, key: Dim, count: Dim, scores: Buffer) -> None:
        length, depth = self.spec.k.shape[-2:]
        left = k, (self.matrix * length + key) * (depth // 2), depth // 2, 1
        self._multiply(left, count, depth // 2, self.queries, scores, 0)

    def mix(self, v: Buffer, key: Dim, count: Dim, weights: Buffer, mixed: Buffer) -> None:
        (length, columns), width = self.spec.v.shape[-2:], self.width
        used = self.vectors * self.math.lanes
        _pair_rows(self.math, weights, 0, width, count, used, self.weights, 0, width, _rounded_weight)
        left = v, (self.matrix * ceil_div(length, 2) + key // 2) * columns, 1, columns
        self._multiply(left, columns, ceil_div(count, 2), self.weights, mixed, 1)


def _rounded_weight(weight: Expr) -> Expr:
    """Ties go up, which is cheaper. A NaN may be lost here, but the weights' total keeps it."""
    return (tirx.reinterpret("uint32", weight) + tirx.const(0x8000, "uint32")) >> 16


def _pair_rows(
    math: Arithmetic,
    source: Buffer,
    start: Dim,
    step: Dim,
    rows: Dim,
    columns: Dim,
    target: Buffer,
    target_start: Dim,
    target_step: int,
    rounded: Callable[[Expr], Expr] = BFloat16.rounded,
) -> None:
    """Rows 2i and 2i + 1 become row i; an odd last row is paired with zeros."""
    with serial(rows // 2) as i:
        for j in elements(columns, math.lanes, whole=True):
            low, high = (rounded(source[start + (2 * i + half) * step + j]) for half in (0, 1))
            store(target, target_start + i * target_step + j, low | (high << 16))
    with serial(rows % 2):
        for j in elements(columns, math.lanes, whole=True):
            last = rounded(source[start + (rows - 1) * step + j])
            store(target, target_start + rows // 2 * target_step + j, last)
