"""The two products of tiled attention, for one block of queries and one block of keys."""

from relaxkit.tir_kernels.cpu.arithmetic import Arithmetic, BFloat16
from relaxkit.tir_kernels.cpu.loops import elements
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.micro import MOST_ROWS, RowSplit, Tile
from relaxkit.tir_kernels.dims import Dim, ceil_div
from relaxkit.tir_kernels.script import Buffer, Expr, address, define, either, scratch, serial, store
from relaxkit.tir_kernels.specs import Attention


class Products:
    """In float32, reading k and v in place. `queries` is qᵀ, of which the first `vectors` columns count."""

    def __init__(
        self, math: Arithmetic, spec: Attention, matrix: Dim, vectors: Dim, queries: Buffer, most_keys: int
    ) -> None:
        self.math, self.spec, self.matrix, self.vectors = math, spec, matrix, vectors
        self.queries, self.width = queries, math.machine.widest_tile * math.lanes
        self.offsets = scratch("offsets", MOST_ROWS, "int64")

    def score(self, k: Buffer, key: Dim, count: Dim, scores: Buffer) -> None:
        """scores = k @ qᵀ."""
        view = self.spec.k
        left, strides = address(k, view.offset(self.matrix, key, 0)), (view.stride(-2), view.stride(-1))
        self._multiply(left, count, view.shape[-1], strides, self.queries, scores, 0)

    def mix(self, v: Buffer, key: Dim, count: Dim, weights: Buffer, mixed: Buffer) -> None:
        """mixed += vᵀ @ weights."""
        view = self.spec.v
        left, strides = address(v, view.offset(self.matrix, key, 0)), (view.stride(-1), view.stride(-2))
        self._multiply(left, view.shape[-1], count, strides, weights, mixed, 1)

    def _multiply(
        self, a: Expr, rows: Dim, depth: Dim, strides: tuple[Dim, Dim], b: Buffer, c: Buffer, accumulate: int
    ) -> None:
        """c (+)= a @ b; the last queries of a sequence go one vector at a time."""
        widest = self.math.machine.widest_tile
        for wide in either(self.vectors == widest):
            tile = Tile(self.math, widest if wide else 1)
            split = RowSplit(rows, tile.rows)
            with serial(1 if wide else self.vectors) as vector, serial(split.count) as t:
                first, height, column = (
                    define("row", split.start(t)),
                    split.height(t),
                    vector * self.math.lanes,
                )
                with serial(height) as i:
                    store(self.offsets, i, (first + i) * strides[0])
                right, sums = address(b, column), address(c, first * self.width + column)
                steps = {"a_step": strides[1], "b_step": self.width, "c_step": self.width}
                tile.multiply(height, a, self.offsets, right, sums, depth, accumulate=accumulate, **steps)


def suits_bfloat16(machine: Machine, spec: Attention) -> bool:
    """Converting only pays with the instruction, and from rows that load as vectors."""
    rows = all(view.is_dense_along(-1) and view.shape[-1] % machine.lanes == 0 for view in (spec.k, spec.v))
    return rows and BFloat16(machine).is_native


class PairedProducts(Products):
    """In bfloat16: each operand is first rounded into words that pair neighbours along the sum."""

    def __init__(
        self, math: Arithmetic, spec: Attention, matrix: Dim, vectors: Dim, queries: Buffer, most_keys: int
    ) -> None:
        super().__init__(math, spec, matrix, vectors, queries, most_keys)
        depth, pairs = spec.k.shape[-1], ceil_div(most_keys, 2)
        self.queries = scratch("query_pairs", depth // 2 * self.width, "uint32")
        self.keys = math.staging_buffer(most_keys * depth // 2)
        self.values = scratch("value_pairs", pairs * spec.v.shape[-1], "uint32")
        self.weights = scratch("weight_pairs", pairs * self.width, "uint32")
        self._pair_rows(queries, 0, self.width, depth, vectors * math.lanes, self.queries, self.width)

    def score(self, k: Buffer, key: Dim, count: Dim, scores: Buffer) -> None:
        view, words = self.spec.k, self.spec.k.shape[-1] // 2
        start = define("start", view.offset(self.matrix, key, 0))
        with serial(count) as j:
            self.math.stage(k, start + j * view.stride(-2), 2 * words, self.keys, j * words)
        self._multiply(address(self.keys), count, words, (words, 1), self.queries, scores, 0)

    def mix(self, v: Buffer, key: Dim, count: Dim, weights: Buffer, mixed: Buffer) -> None:
        view, width = self.spec.v, self.spec.v.shape[-1]
        start = define("start", view.offset(self.matrix, key, 0))
        self._pair_rows(v, start, view.stride(-2), count, width, self.values, width)
        self._pair_rows(
            weights, 0, self.width, count, self.vectors * self.math.lanes, self.weights, self.width
        )
        self._multiply(address(self.values), width, ceil_div(count, 2), (1, width), self.weights, mixed, 1)

    def _pair_rows(
        self, source: Buffer, start: Dim, step: Dim, rows: Dim, columns: Dim, target: Buffer, target_step: int
    ) -> None:
        """Rows 2i and 2i + 1 become row i; an odd last row is paired with zeros."""
        with serial(rows // 2) as i:
            for j in elements(columns, self.math.lanes, whole=True):
                low, high = (BFloat16.rounded(source[start + (2 * i + half) * step + j]) for half in (0, 1))
                store(target, i * target_step + j, low | (high << 16))
        with serial(rows % 2):
            for j in elements(columns, self.math.lanes, whole=True):
                store(
                    target,
                    rows // 2 * target_step + j,
                    BFloat16.rounded(source[start + (rows - 1) * step + j]),
                )
