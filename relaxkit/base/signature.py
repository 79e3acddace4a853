"""What a model takes and gives."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from relaxkit.base.errors import BadArgument, MissingInput, RelaxkitError, printable

Dimension = int | str | None
# The last input of a program that draws random numbers: uint64 [seed, how many calls came before].
RANDOM_STATE = "relaxkit_random_state"
# Among an import's `stretched`: the caller keeps every key, so a sliding window's cache grows like others.
WHOLE_CACHES = "whole caches"


class NamesDisagree(RelaxkitError):
    """Two dimensions with one name have different sizes."""


@dataclass(frozen=True)
class TensorSpec:
    """One input or output. A dimension is a size, a symbolic name, or None; None also means unknown."""

    name: str
    dtype: str | None
    shape: tuple[Dimension, ...] | None
    # Hand-written Relax can also take a "shape" or a "scalar", and ONNX can give a "sequence".
    kind: str = "tensor"

    def __str__(self) -> str:
        many = "list of " * (self.kind == "sequence")
        return printable(f"{self.name}: {many}{self.dtype or 'any'} {format_shape(self.shape)}")


def specs_from_json(items: Iterable[Mapping[str, Any]]) -> tuple[TensorSpec, ...]:
    return tuple(
        TensorSpec(
            item["name"], item["dtype"], None if item["shape"] is None else tuple(item["shape"]), item["kind"]
        )
        for item in items
    )


def format_shape(shape: Sequence[Dimension] | None) -> str:
    if shape is None:
        return "[...]"
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


def numpy_dtype(name: str) -> np.dtype:
    """The NumPy dtype of a TVM dtype; importing ml_dtypes teaches NumPy bfloat16 and its kin."""
    import ml_dtypes  # noqa: F401

    try:
        return np.dtype(name)
    except TypeError as error:
        raise RelaxkitError(f"the dtype {name} has no NumPy equivalent") from error


def check_names(inputs: Any, required: Sequence[str], optional: Sequence[str] = ()) -> None:
    """Refuse a missing or unknown input."""
    if not isinstance(inputs, Mapping):
        raise RelaxkitError(
            f"inputs must be a dict with the keys {list(required)}, got {type(inputs).__name__}"
        )
    missing = [name for name in required if name not in inputs]
    unknown = [name for name in inputs if name not in required and name not in optional]
    problems = [
        f"{problem} input{'s' * (len(names) > 1)} {', '.join(map(repr, names))}"
        for problem, names in (("missing", missing), ("unknown", unknown))
        if names
    ]
    if problems:
        kind = MissingInput if missing else BadArgument
        raise kind(f"{' and '.join(problems)}: expected {list(required)}, got {list(inputs)}")


def check_shape(spec: TensorSpec, shape: Sequence[int], bound: dict[str, tuple[int, str]] | None) -> None:
    """Refuse a shape that does not fit `spec`. `bound` has each symbolic size and the input that set it.

    Without it, names are not compared.
    """
    if spec.shape is None:
        return
    if len(shape) != len(spec.shape):
        raise BadArgument(
            f"input {spec.name!r}: expected rank {len(spec.shape)} {format_shape(spec.shape)}, "
            f"got rank {len(shape)} {format_shape(shape)}"
        )
    for axis, (expected, size) in enumerate(zip(spec.shape, shape, strict=True)):
        if isinstance(expected, str):
            known, setter = (size, "") if bound is None else bound.setdefault(expected, (size, spec.name))
            if known != size:
                raise NamesDisagree(
                    f"input {spec.name!r}: expected {expected} = {known} on axis {axis}, as in input "
                    f"{setter!r}, got {size} in shape {format_shape(shape)}"
                )
        elif expected is not None and expected != size:
            raise BadArgument(
                f"input {spec.name!r}: expected size {expected} on axis {axis} of "
                f"{format_shape(spec.shape)}, got {size} in shape {format_shape(shape)}"
            )
