"""What attention, RoPE, norm and convolution kernels compute, on any target."""

from dataclasses import dataclass
from typing import Any

from tvm import tirx

from relaxkit.tir_kernels.dims import Dim, Shape
from relaxkit.tir_kernels.formula import Epilogue
from relaxkit.tir_kernels.view import View

# A score this low gives a weight of exactly zero beside any that is not masked.
HIDDEN = -1e30


def softmax_shift(largest: Any) -> Any:
    """While every score is -inf, subtract 0 instead: the weights are then 0 and not NaN."""
    return tirx.Select(largest == float("-inf"), tirx.const(0, "float32"), largest)


@dataclass(frozen=True, eq=False)
class Attention:
    """out = softmax(score(q @ kᵀ)) @ v. A kernel takes (q, k, v, *score.operands, out).

    The views are (..., length, width) and have equally many matrices. Their last two axes have even
    strides; q and out are dense along the last. The operands of `score` are (..., queries, keys).
    """

    q: View
    k: View
    v: View
    out: View
    score: Epilogue
    # Whether score(0) <= HIDDEN means that the key is masked, whatever the product is.
    maskable: bool
    # Whether a row of NaN weights gives zeros, as PyTorch's exporter writes it.
    zero_nan_rows: bool
    # Whether a row whose every score is -inf gives zeros, as in PyTorch itself. A NaN then stays one.
    zero_hidden_rows: bool = False

    def weighted_mean(self, total: Any, mean: Any, zero: Any) -> Any:
        """What is stored for a row, given the sum of its weights."""
        if self.zero_nan_rows:
            return tirx.Select(total > zero, mean, zero)
        return tirx.Select(total == zero, zero, mean) if self.zero_hidden_rows else mean


@dataclass(frozen=True, eq=False)
class Rotation:
    """RoPE: two formulas of their operands alone, each for half of the last axis of `shape`.

    A kernel takes (*halves[0].operands, *halves[1].operands, out). The halves alternate if `interleaved`.
    """

    shape: Shape
    halves: tuple[Epilogue, Epilogue]
    interleaved: bool


@dataclass(frozen=True, eq=False)
class Normalization:
    """LayerNorm if `centre`, else RMSNorm, of the sum of one or two `addends`, over the last `axes` axes.

    A kernel takes (*addends, *epilogue.operands, [sum,] out). It takes the variance around the mean, so a
    large mean does not cancel it.
    """

    shape: Shape
    axes: int
    epsilon: float
    centre: bool
    addends: int
    keep_sum: bool
    out_shape: Shape
    epilogue: Epilogue

    @property
    def signature(self) -> dict[str, Any]:
        """For `as_module`, and a function of `first`, `second`, `total` and the result."""
        unused = ["second"] * (self.addends == 1) + ["total"] * (not self.keep_sum)
        return {"outputs": 1 + self.keep_sum, "without": unused}


@dataclass(frozen=True, eq=False)
class Window:
    """A sliding window over a channel-last image; a 1-D signal has one row. Pairs are (height, width)."""

    batch: Dim
    size: tuple[Dim, Dim]
    channels: Dim
    out_size: tuple[Dim, Dim]
    out_channels: Dim
    kernel: tuple[int, int]
    strides: tuple[int, int]
    dilation: tuple[int, int]
    before: tuple[int, int]
    after: tuple[int, int]
    groups: int
    # The tensors as they are declared, of rank 3 or 4.
    in_shape: Shape
    out_shape: Shape


# The block of the frontend's serial non-maximum suppression, under a name that no user's kernel has.
SUPPRESSION = "relaxkit_non_max_suppression"
