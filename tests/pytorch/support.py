"""Comparing with eager PyTorch."""

import contextlib
import warnings
from unittest import mock

import torch
from torch.utils import _pytree as pytree

import relaxkit

# Relative to each element; a tenth of it is also allowed relative to the largest, for sums that cancel.
TOLERANCE = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-4, torch.float64: 1e-9}


def assert_same(found, wanted, values=True, strides=True):
    (ours, our_form), (theirs, their_form) = pytree.tree_flatten(found), pytree.tree_flatten(wanted)
    assert our_form.num_leaves == their_form.num_leaves
    for a, b in zip(ours, theirs, strict=True):
        if not isinstance(b, torch.Tensor):
            assert a == b or (a != a and b != b) or type(b).__eq__ is object.__eq__, f"{a!r} is not {b!r}"
            continue
        assert (a.dtype, a.shape, a.layout) == (b.dtype, b.shape, b.layout)
        a, b = (x.detach().to_dense() for x in (a, b))
        assert not strides or a.stride() == b.stride()
        if values:
            share = TOLERANCE.get(b.dtype.to_real(), 0) if b.is_floating_point() or b.is_complex() else 0
            largest = b[b.isfinite()].abs().max().item() if share and b.isfinite().any() else 0
            torch.testing.assert_close(a, b, rtol=share, atol=share / 10 * max(largest, 1), equal_nan=True)


class Watch(contextlib.ExitStack):
    """Notes the models that are compiled, and the warnings about what is left to PyTorch."""

    def __enter__(self):
        self.models, real = [], relaxkit.compile

        def compile(*arguments, **options):
            self.models.append(real(*arguments, **options))
            return self.models[-1]

        self.enter_context(mock.patch.object(relaxkit, "compile", compile))
        self._warnings = self.enter_context(warnings.catch_warnings(record=True, action="always"))
        return self

    @property
    def fallbacks(self):
        return [str(w.message) for w in self._warnings if "relaxkit leaves" in str(w.message)]


def check(function, *calls, dynamic=None, strides=True, **options):
    """Compile, by default strictly, and compare results and arguments on each call. Returns the Watch."""
    torch.compiler.reset()
    compiled = torch.compile(
        function, backend="relaxkit", dynamic=dynamic, options={"strict": True} | options
    )
    assert calls
    with Watch() as watch, torch.no_grad():
        for arguments in calls:
            ours, theirs = (pytree.tree_map_only(torch.Tensor, torch.clone, arguments) for _ in range(2))
            torch.manual_seed(0)
            found = compiled(*ours)
            torch.manual_seed(0)
            assert_same((found, ours), (function(*theirs), theirs), strides=strides)
    assert watch.models
    return watch


def mlp():
    nn = torch.nn
    return nn.Sequential(
        nn.Linear(48, 64), nn.GELU(), nn.LayerNorm(64), nn.Dropout(), nn.Linear(64, 5)
    ).eval()


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def run_exported(model, *arguments):
    names = [spec.name for spec in model.inputs]
    arrays = model.run(dict(zip(names, pytree.tree_leaves(arguments), strict=True)))
    return [torch.from_numpy(array) for array in arrays]


def check_exported(function, *calls, dynamic_shapes=None):
    """Export for the first call, and compare on each. Returns the model."""
    module = function if isinstance(function, torch.nn.Module) else Function(function)
    dynamic_shapes = dynamic_shapes if module is function or not dynamic_shapes else (dynamic_shapes,)
    model = relaxkit.compile(torch.export.export(module, calls[0], dynamic_shapes=dynamic_shapes))
    for arguments in calls:
        assert_same(run_exported(model, *arguments), function(*arguments), strides=False)
    return model
