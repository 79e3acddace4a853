"""What the rules decided, for reports."""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Decision:
    """`nodes` are names of Relax variables, which `from_onnx` takes from the ONNX nodes.

    `detail` is the sub-function when "fused", the kernels when "lowered", and otherwise the reason.
    `function` is the sub-function that was lowered or declined, if there was one.
    """

    outcome: Literal["fused", "refused", "lowered", "declined"]
    rule: str
    nodes: tuple[str, ...]
    detail: str
    function: str = ""


_log: contextvars.ContextVar[list[Decision] | None] = contextvars.ContextVar("decisions", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[Decision]]:
    """Collect the decisions of all passes that run inside the block."""
    log: list[Decision] = []
    token = _log.set(log)
    try:
        yield log
    finally:
        _log.reset(token)


def record(decision: Decision) -> None:
    if (log := _log.get()) is not None:
        log.append(decision)
