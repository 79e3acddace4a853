"""Tables and quantities for reports."""

import os
from collections.abc import Sequence
from pathlib import Path

from relaxkit.base.errors import file_errors
from relaxkit.base.errors import printable as printable


def table(rows: Sequence[Sequence[object]], align: str, indent: str = "") -> str:
    """`align` has a "<" or ">" for each column."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        (indent + "  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, align, widths, strict=True))).rstrip()
        for row in cells
    )


def quantity(value: int | str, unit: str) -> str:
    """A number with a decimal prefix; a formula as it is."""
    if isinstance(value, str):
        return value
    scaled = float(value)
    for prefix in ("", "k", "M", "G", "T"):
        if scaled < 999.5 or prefix == "T":
            break
        scaled /= 1000
    return f"{scaled:.3g} {prefix}{unit}".strip()


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with file_errors("write", path):
        Path(path).write_text(text, encoding="utf-8")
