"""The register-tile product under every linear layer, matmul, attention and convolution.

    c[i, :] (+)= sum over s, k of a[rows[i] + s * a_segment + k * a_step] * b[(s * depth + k) * b_step :]

Rows of `a` are given by a table of offsets, so a convolution needs no unrolled copy of its image.
Each tile shape is compiled once in a program, as a private function that the kernels call.
"""

import functools
from dataclasses import dataclass

from tvm import s_tir, tirx
from tvm.tirx.script import builder as T

from relaxkit.tir_kernels.cpu.arithmetic import Arithmetic
from relaxkit.tir_kernels.cpu.loops import load, splat
from relaxkit.tir_kernels.dims import Dim, ceil_div, least, most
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

_CACHE_LINE = 64
_INTEGERS = ("a_step", "a_segment", "b_step", "c_step", "segments", "depth", "accumulate", "ahead_step")


@dataclass(frozen=True)
class Tile:
    """Up to `rows` × `vectors` accumulator registers."""

    arithmetic: Arithmetic
    rows: int
    vectors: int

    @property
    def width(self) -> int:
        return self.vectors * self.arithmetic.lanes

    @property
    def prefetches(self) -> int:
        """Cache lines requested at each step: enough for two tiles to fetch the next panel between them."""
        return ceil_div(self.width * 4, 2 * _CACHE_LINE)

    def multiply(
        self,
        height: Dim,
        a: Expr,
        rows: Buffer,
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
    ) -> None:
        """Emit the product for `height` rows. Step k prefetches at `ahead` + k * `ahead_step` bytes."""
        steps = [a_step, a_segment, *(self.width if step is None else step for step in (b_step, c_step))]
        args = [a, address(rows), b, c, b if ahead is None else ahead, *steps]
        args += [segments, depth, accumulate, ahead_step]
        if isinstance(height, int):
            call(_fixed_height(self, height), *args)
        else:
            call(_any_height(self), *args, height)


class RowSplit:
    """`total` rows in the fewest tiles, of nearly equal heights: a very low tile would run slowly."""

    def __init__(self, total: Dim, most_rows: int) -> None:
        self.count = define("tiles", ceil_div(total, most_rows))
        self._low = define("low", total // most(self.count, 1))
        self._taller = define("taller", total - self._low * self.count)

    def start(self, tile: Dim) -> Dim:
        return tile * self._low + least(tile, self._taller)

    def height(self, tile: Dim) -> Dim:
        if isinstance(self._taller, int) and self._taller == 0:
            return self._low
        return define("height", self._low + tirx.Cast("int64", tile < self._taller))


def _arguments(math: Arithmetic) -> list[Expr]:
    dtypes = (math.word, "int64", math.word, math.sum, "uint8")
    pointers = map(pointer_argument, ("a", "rows", "b", "c", "ahead"), dtypes)
    return [*pointers, *(T.arg(name, T.int64()) for name in _INTEGERS)]


@functools.cache
def _any_height(tile: Tile) -> Subroutine:
    with Subroutine(f"tile_{tile.arithmetic.name}_{tile.width}") as routine:
        args = _arguments(tile.arithmetic)
        height = T.arg("height", T.int64())
        for rows in range(1, tile.rows + 1):
            with when(height == rows):
                call(_fixed_height(tile, rows), *(buffer.data for buffer in args[:5]), *args[5:])
    return routine


@functools.cache
def _fixed_height(tile: Tile, height: int) -> Subroutine:
    routine = _product(tile, height)
    schedule = s_tir.Schedule(routine.func)
    for block in ("resume", "clear", "update", "store"):
        schedule.unroll(schedule.get_loops(schedule.get_sblock(block))[-1])
    routine.func = schedule.mod["main"]
    return routine


def _product(tile: Tile, height: int) -> Subroutine:
    math, lanes = tile.arithmetic, tile.arithmetic.lanes
    with Subroutine(f"tile_{math.name}_{height}x{tile.width}") as routine:
        a, rows, b, c, ahead, *integers = _arguments(math)
        a_step, a_segment, b_step, c_step, segments, depth, accumulate, ahead_step = integers
        math.declare()
        # One buffer for each column of vectors: TVM puts 1 KiB or more on the heap, out of registers' reach.
        sums = [named("sums", T.alloc_buffer([height], f"{math.sum}x{lanes}")) for _ in range(tile.vectors)]

        for resume in either(accumulate != 0):
            with serial(height) as i, T.sblock("resume" if resume else "clear"):
                for j, column in enumerate(sums):
                    zero = splat(tirx.const(0, math.sum), lanes)
                    store(column, i, load(c, i * c_step + j * lanes, lanes) if resume else zero)
        with serial(segments) as s, serial(depth) as k:
            step = s * depth + k
            for line in range(tile.prefetches):
                wanted = address(ahead, step * ahead_step + line * _CACHE_LINE)
                T.evaluate(T.call_llvm_intrin("void", "llvm.prefetch", wanted, 0, 2, 1))  # Read, into L2.
            with serial(height) as i, T.sblock("update"):
                left = splat(a[rows[i] + s * a_segment + k * a_step], lanes)
                for j, column in enumerate(sums):
                    store(column, i, math.dot(column[i], left, load(b, step * b_step + j * lanes, lanes)))
        with serial(height) as i, T.sblock("store"):
            for j, column in enumerate(sums):
                store(c, span(i * c_step + j * lanes, lanes), column[i])
    return routine
