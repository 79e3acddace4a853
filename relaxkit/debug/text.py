"""Tables and quantities for reports."""

from collections.abc import Sequence


def printable(text: object) -> str:
    """Names from a model's file must not reach the terminal as control codes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def table(rows: Sequence[Sequence[object]], align: str, indent: str = "") -> str:
    """`align` has a "<" or ">" for each column."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        (indent + "  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, align, widths, strict=True))).rstrip()
        for row in cells
    )
