"""A NaN, an infinity or a huge value reaches only the outputs that it has a part in."""

import functools

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

from tests.pytorch.support import check, check_exported

OUTLIERS = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30])


def spoilt(*shape, outliers=OUTLIERS):
    """A batch for each outlier, with a channel for each place that it can have."""
    count = torch.Size(shape).numel()
    x = torch.randn(len(outliers), count, count)
    x.diagonal(0, 1, 2).copy_(outliers[:, None])
    return x.unflatten(2, shape)


def compare(function, x, *others):
    """Element by element, so that the huge value widens no tolerance."""
    found = torch.compile(function, backend="relaxkit", options={"strict": True})(x, *others)
    torch.testing.assert_close(found, function(x, *others), rtol=1e-4, atol=1e-4, equal_nan=True)


def resized(mode, *size, **options):
    return functools.partial(F.interpolate, size=size, mode=mode, **options)


# Where an axis keeps its size, PyTorch adds 0 times the element itself, and so makes a NaN of an infinity.
FINITE_OR_NAN = OUTLIERS[::3]
CASES = {
    "linear": (resized("linear", 17, align_corners=True), spoilt(9)),
    "bilinear": (resized("bilinear", 10, 14), spoilt(5, 7)),
    "bilinear, one axis": (resized("bilinear", 5, 14), spoilt(5, 7, outliers=FINITE_OR_NAN)),
    "trilinear": (resized("trilinear", 3, 6, 8), spoilt(3, 3, 4, outliers=FINITE_OR_NAN)),
    "bicubic": (resized("bicubic", 10, 14), spoilt(5, 7)),
    "adaptive pool": (lambda x: F.adaptive_avg_pool2d(x, (3, 4)), spoilt(5, 7)),
    "leaky": (lambda x: F.leaky_relu(x, 0.0), spoilt(3)),
    "unread product": (lambda x: torch.addmm(torch.ones(4), x[:, 0], x[:, 0].T, alpha=0), spoilt(3)),
}


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", CASES)
def test_an_outlier_goes_where_it_does_in_pytorch(name):
    compare(*CASES[name])


@pytest.mark.slow
@pytest.mark.parametrize("exported", [False, True])
def test_a_scale_that_leaves_an_axis_its_size_copies_it(exported):
    function = functools.partial(F.interpolate, scale_factor=1.1, mode="bilinear")
    calls = [(torch.randn(1, 2, n, 12).contiguous(memory_format=torch.channels_last),) for n in (25, 5)]
    if exported:
        check_exported(function, *calls, dynamic_shapes=({2: Dim.AUTO},))
    else:
        check(function, *calls, dynamic=True)
