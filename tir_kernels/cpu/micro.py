"""The register-tile product under every linear layer, matmul, attention and convolution.

    c[i, :] (+)= sum over s, k of a[rows[i] + s * a_segment + k * a_step] * b[(s * depth + k) * b_step :]

Rows of `a` are given by a table of offsets, so a convolution needs no unrolled copy of its image;
evenly spaced ones need no table.
Each form of tile is compiled once in a program, as a private function that the kernels call.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import s_tir, tirx
from tvm.tirx.script import builder as T

from relaxkit.tir_kernels.cpu.arithmetic import Arithmetic
from relaxkit.tir_kernels.cpu.blockwise import Blockwise
from relaxkit.tir_kernels.cpu.loops import CACHE_LINE, load, prefetch, splat
from relaxkit.tir_kernels.dims import Dim, as_dim, as_expr, ceil_div, is_static, least, most
from relaxkit.tir_kernels.script import (
    Buffer,
    Expr,
    Subroutine,
    address,
    call,
    define,
    either,
    named,
    pointer_argument,
    serial,
    span,
    store,
    when,
)

# More rows would run out of registers for their addresses.
_MOST_ROWS = 8
# A tile this low waits for memory, which is fastest when every line is asked for, in order, 2 KiB early.
_MEMORY_BOUND_ROWS, _WORDS_AHEAD = 2, 512
_STEPS = ("a_step", "a_segment", "b_step", "c_step")
_INTEGERS = (*_STEPS, "segments", "depth", "accumulate", "ahead_step", "row_step")


@dataclass(frozen=True)
class Tile:
    """Up to `rows` × `vectors` accumulator registers.

    A tile of several `panels` has one row, and their offsets in `b` follow that row's in the table.
    """

    arithmetic: Arithmetic
    vectors: int
    panels: int = 1

    @staticmethod
    def fitting(arithmetic: Arithmetic, columns: Dim, products: int = 1) -> "Tile":
        """The tile for `products` weight matrices of `columns` each, which share every panel.

        It is the one that wastes least: padding costs products, and a narrow tile costs loads.
        """
        widest = arithmetic.machine.widest_tile

        def cost(vectors: int) -> float:
            return ceil_div(columns * products, vectors * arithmetic.lanes) * (vectors + 0.4)

        choices = range(products, widest + 1, products)
        return Tile(arithmetic, min(choices, key=cost) if is_static(columns) else widest)

    @property
    def rows(self) -> int:
        """The sums get the registers left by one row of weights and two broadcasts."""
        free = self.arithmetic.machine.registers - self.arithmetic.spare_registers - self.vectors - 2
        return min(_MOST_ROWS, free // self.vectors)

    @property
    def width(self) -> int:
        return self.vectors * self.arithmetic.lanes

    @property
    def prefetches(self) -> int:
        """Cache lines requested at each step: enough for two tiles to fetch the next panel between them."""
        return ceil_div(self.width * 4, 2 * CACHE_LINE)

    def multiply(
        self,
        height: Dim,
        a: Expr,
        rows: Buffer | None,
        b: Expr,
        c: Expr,
        depth: Dim,
        *,
        a_step: Dim = 1,
        b_step: Dim | None = None,
        c_step: Dim | None = None,
        segments: Dim = 1,
        a_segment: Dim = 0,
        accumulate: Dim = 0,
        ahead: Expr = None,
        ahead_step: Dim = 0,
        row_step: Dim = 0,
    ) -> None:
        """Emit the product for `height` rows. With `ahead`, step k prefetches k * `ahead_step` bytes on.

        Without `rows`, row i starts at i * `row_step`.
        """
        steps = [a_step, a_segment, *(self.width if step is None else step for step in (b_step, c_step))]
        integers = [as_dim(value) for value in (*steps, segments, depth, accumulate, ahead_step, row_step)]
        args = [a, a if rows is None else address(rows), b, c, b if ahead is None else ahead, *integers]
        form = _Form.of(self, integers, prefetches=ahead is not None, has_table=rows is not None)
        if isinstance(height, int):
            call(_fixed_height(form, height), *args)
        else:
            call(_any_height(form), *args, height)


class RowSplit:
    """`total` rows in the fewest tiles, of nearly equal heights: a very low tile would run slowly."""

    def __init__(self, total: Dim, most_rows: Dim) -> None:
        self.count = define("tiles", ceil_div(total, most_rows))
        self._low = define("low", total // most(self.count, 1))
        self._taller = define("taller", total - self._low * self.count)

    def start(self, tile: Dim) -> Dim:
        return tile * self._low + least(tile, self._taller)

    def height(self, tile: Dim) -> Dim:
        if isinstance(self._taller, int) and self._taller == 0:
            return self._low
        return define("height", self._low + tirx.Cast("int64", tile < self._taller))


@dataclass(frozen=True)
class _Form:
    """A tile, and the values compiled into its routines: one for each of _INTEGERS, or None."""

    tile: Tile
    constants: tuple[int | None, ...]
    prefetches: bool
    has_table: bool

    @staticmethod
    def of(tile: Tile, integers: list[Dim], prefetches: bool, has_table: bool) -> "_Form":
        # Each form takes time to compile. Layers of many depths share one; attention's short products gain
        # from knowing everything.
        wanted = ("a_step", "b_step", "c_step") if prefetches else _INTEGERS
        pairs = zip(_INTEGERS, integers, strict=True)
        constants = tuple(v if name in wanted and is_static(v) else None for name, v in pairs)
        return _Form(tile, constants, prefetches, has_table)

    def name(self, height: int | str) -> str:
        tile, known = self.tile, "_".join("n" if value is None else str(value) for value in self.constants)
        shape = f"{height}x{tile.panels}x{tile.vectors}x{tile.arithmetic.lanes}"
        kind = "tile" if self.has_table else "even_tile"
        return f"{kind}_{tile.arithmetic.name}_{shape}_{known}".replace("-", "m")


def _arguments(math: Arithmetic) -> list[Expr]:
    dtypes = (math.word, "int64", math.word, math.result, "uint8")
    pointers = map(pointer_argument, ("a", "rows", "b", "c", "ahead"), dtypes)
    return [*pointers, *(T.arg(name, T.int64()) for name in _INTEGERS)]


@functools.cache
def _any_height(form: _Form) -> Subroutine:
    with Subroutine(form.name("any")) as routine:
        args = _arguments(form.tile.arithmetic)
        height = T.arg("height", T.int64())
        for rows in range(1, form.tile.rows + 1):
            with when(height == rows):
                call(_fixed_height(form, rows), *(buffer.data for buffer in args[:5]), *args[5:])
    return routine


@functools.cache
def _fixed_height(form: _Form, height: int) -> Subroutine:
    tile, name = form.tile, form.name(height)
    with Subroutine(f"{name}_sums") as inner:
        body = _TileProduct(form, height)
        with tile.arithmetic.declared():
            body.emit()
    schedule = s_tir.Schedule(inner.func)
    for block in body.blocks:
        schedule.unroll(schedule.get_loops(schedule.get_sblock(block))[-1])
    inner.func = schedule.mod["main"]
    # Two routines, or TVM would allocate the sums outside the scope, and so in memory.
    with Subroutine(name) as routine:
        args = _arguments(tile.arithmetic)
        with routine.out_of_line():
            call(inner, *(buffer.data for buffer in args[:5]), *args[5:])
    return routine


class _TileProduct:
    """The micro-kernel for one height. Its loops over rows are unrolled, so that the sums are registers."""

    def __init__(self, form: _Form, height: int) -> None:
        tile, self.prefetches, self.has_table = form.tile, form.prefetches, form.has_table
        self.tile, self.height, self.math, self.lanes = tile, height, tile.arithmetic, tile.arithmetic.lanes
        self.a, self.rows, self.b, self.c, self.ahead, *integers = _arguments(self.math)
        integers = [
            given if known is None else known for known, given in zip(form.constants, integers, strict=True)
        ]
        self.a_step, self.a_segment, self.b_step, self.c_step = integers[:4]
        self.segments, self.depth, self.accumulate, self.ahead_step, self.row_step = integers[4:]
        self.vectors = tile.vectors * tile.panels
        self.blocks: list[str] = []

    def emit(self) -> None:
        # One buffer for each column of vectors: TVM puts 1 KiB or more on the heap, out of registers' reach.
        dtype = f"{self.math.sum}x{self.lanes}"
        self.sums = [named("sums", T.alloc_buffer([self.height], dtype)) for _ in range(self.vectors)]
        if isinstance(self.math, Blockwise):
            return self._emit_blockwise(self.math)
        zero = splat(tirx.const(0, self.math.sum), self.lanes)
        for resume in either(self.accumulate != 0):
            for i, j in self._each("resume" if resume else "clear"):
                store(self.sums[j], i, self.c[self._place(i, j)] if resume else zero)
        with serial(self.segments) as s, serial(self.depth) as k:
            self._step(s * self.a_segment + k * self.a_step, s * self.depth + k)
        for i, j in self._each("store"):
            store(self.c, self._place(i, j), self.sums[j][i])

    def _emit_blockwise(self, math: Blockwise) -> None:
        """Each segment is one block, whose sums are scaled and added to `c`."""
        with when(as_expr(self.accumulate) == 0):
            for i, j in self._each("clear"):
                store(self.c, self._place(i, j), splat(tirx.const(0, math.result), self.lanes))
        with serial(self.segments) as s:
            a_start, b_start = s * self.a_segment, s * (math.right_header + self.depth)

            def left_header(i: Dim) -> list[Expr]:
                return [self._left(i, a_start + word) for word in range(math.left_header)]

            for i, j in self._each("begin"):
                store(self.sums[j], i, math.initial(left_header(i)))
            for word in range(math.right_header):
                self._prefetch(b_start + word)
            with serial(self.depth) as k:
                self._step(a_start + math.left_header + k * math.parts, b_start + math.right_header + k)
            for i, j in self._each("scale"):
                right_header = [self._right(b_start + word, j) for word in range(math.right_header)]
                place = self._place(i, j)
                store(
                    self.c,
                    place,
                    math.add_block(self.c[place], self.sums[j][i], left_header(i), right_header),
                )

    def _step(self, a_word: Dim, b_row: Dim) -> None:
        self._prefetch(b_row)
        for part in range(self.math.parts):
            for i, j in self._each(f"update{part}"):
                right = self.math.unpack(self._right(b_row, j), part)
                store(self.sums[j], i, self.math.dot(self.sums[j][i], self._left(i, a_word + part), right))

    def _prefetch(self, b_row: Dim) -> None:
        if not self.prefetches:
            return
        if self.height <= _MEMORY_BOUND_ROWS:
            for column in range(0, self.tile.width, CACHE_LINE // 4):
                prefetch(address(self.b, b_row * self.b_step + column + _WORDS_AHEAD))
            return
        for line in range(self.tile.prefetches):
            prefetch(address(self.ahead, b_row * self.ahead_step + line * CACHE_LINE))

    def _each(self, block: str) -> Iterator[tuple[Dim, int]]:
        self.blocks.append(block)
        with serial(self.height) as i, T.sblock(block):
            for j in range(self.vectors):
                yield i, j

    def _left(self, i: Dim, word: Dim) -> Expr:
        return splat(self.a[(self.rows[i] if self.has_table else i * self.row_step) + word], self.lanes)

    def _right(self, row: Dim, j: int) -> Expr:
        panel, j = divmod(j, self.tile.vectors)
        start = self.rows[1 + panel] if self.tile.panels > 1 else 0
        return load(self.b, start + row * self.b_step + j * self.lanes, self.lanes)

    def _place(self, i: Dim, j: int) -> Expr:
        return span(i * self.c_step + j * self.lanes, self.lanes)
