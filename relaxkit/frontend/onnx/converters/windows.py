"""The geometry that convolution and pooling share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from relaxkit.frontend.onnx import symbols as sym
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.converters.registry import choice
from relaxkit.frontend.onnx.errors import expect
from relaxkit.frontend.onnx.symbols import Dim
from relaxkit.frontend.onnx.values import Value

# TVM keeps these attributes in 32 bits.
_LARGEST = 2**30
Ints = list[int] | None


@dataclass
class Sliding:
    """How a kernel slides over the spatial axes; each list has an entry for each."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[Dim]
    after: list[Dim]

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    @property
    def is_static(self) -> bool:
        return not any(map(sym.is_symbolic, self.before + self.after))

    def pad_evenly(self, axis: int, total: Dim, extra_before: bool) -> None:
        half, rest = (sym.simplify(part) for part in (total // 2, total - total // 2))
        self.before[axis], self.after[axis] = (rest, half) if extra_before else (half, rest)

    def output_sizes(self, sizes: Sequence[Dim], ceil_mode: int = 0) -> list[Dim]:
        result = []
        for size, span, stride, before, after in zip(
            sizes, self.spans, self.strides, self.before, self.after, strict=True
        ):
            room = size + before + after - span + (stride - 1 if ceil_mode else 0)
            current().require(room >= 0, f"an input of size {sym.show(size)} to hold a window of {span}")
            count = room // stride + 1
            # A last window must start inside the input.
            if ceil_mode and not sym.proves(after + stride - 1 < span):
                count = sym.at_least(sym.at_most(count, (size + before + stride - 1) // stride), 0)
            result.append(sym.simplify(count))
        return result


def make_window(
    x: Value,
    kernel: Sequence[int],
    *,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
) -> Sliding:
    choice("auto_pad", auto_pad or "NOTSET", ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
    rank = x.rank - 2
    lists: list[Any] = [list(kernel), list(strides or [1] * rank), list(dilations or [1] * rank)]
    widths = list(pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank)
    fits = rank >= 1 and all(len(items) == rank for items in lists) and len(widths) == 2 * rank
    expect(fits, f"the kernel, strides, dilations and pads do not fit an input of rank {x.rank}")
    expect(
        all(0 < n < _LARGEST for items in lists for n in items),
        "kernel sizes, strides and dilations must be positive",
    )
    expect(all(0 <= width < _LARGEST for width in widths), "pads must not be negative")
    window = Sliding(lists[0], lists[1], lists[2], widths[:rank], widths[rank:])
    if auto_pad.startswith("SAME"):
        for axis, stride in enumerate(window.strides):
            total = sym.simplify(window.spans[axis] - 1 - (x.shape[2 + axis] + stride - 1) % stride)
            window.pad_evenly(axis, sym.at_least(total, 0), auto_pad == "SAME_LOWER")
    return window
