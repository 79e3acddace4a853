"""Timing several runtimes fairly, and reporting the result."""

import json
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

# Longer than any of the runtimes lets its idle workers spin.
_SETTLE_SECONDS = 0.25
RESULTS = Path(os.environ.get("RELAXKIT_RESULTS") or Path(__file__).parent / "results")


def interleaved(
    calls: Mapping[str, Callable[[], Any]], rounds: int, seconds: float, settle: float = _SETTLE_SECONDS
) -> dict[str, float]:
    """Seconds a call: the median over rounds of each round's median. Every round times every runtime.

    A shared machine changes speed between rounds, so each is first scaled to the pace of the median round.
    Calls that share their threads need no time to `settle`.
    """
    medians: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(settle)
            call()
            samples, end = [], time.perf_counter() + seconds
            while len(samples) < 3 or time.perf_counter() < end:
                start = time.perf_counter()
                call()
                samples.append(time.perf_counter() - start)
            medians[name].append(statistics.median(samples))
    paces = np.exp(np.log(list(medians.values())).mean(axis=0))
    return {name: float(np.median(values / paces) * np.median(paces)) for name, values in medians.items()}


def relative_error(found: np.ndarray, wanted: np.ndarray) -> float:
    """The largest difference, as a share of the largest wanted value."""
    if found.shape != wanted.shape:
        raise SystemExit(f"wrong shape: {found.shape}, expected {wanted.shape}")
    return float(np.abs(found - wanted).max() / np.abs(wanted).max())


def checked_error(what: str, found: np.ndarray, wanted: np.ndarray, limit: float = 1e-4) -> float:
    if not (error := relative_error(found, wanted)) < limit:
        raise SystemExit(f"{what} is wrong: relative error {error:.1e}")
    return error


def report(name: str, rows: Sequence[Mapping[str, Any]], **summary: Any) -> None:
    """Print rows as Markdown tables, and write them with the machine's description to results/NAME.json."""
    columns = None
    for row in rows:
        if list(row) != columns:
            columns = list(row)
            print(f"\n| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
        print(f"| {' | '.join(map(_cell, row.values()))} |")
    print("", *(f"{key}: {_cell(value)}" for key, value in summary.items()), sep="\n")
    save(name, rows, **summary)


def save(name: str, rows: Sequence[Mapping[str, Any]], **summary: Any) -> None:
    RESULTS.mkdir(exist_ok=True)
    content = {"machine": _machine(), **summary, "rows": list(rows)}
    (RESULTS / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


def _cell(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return (
        f"{value:.0f}" if value >= 1000 else f"{value:#.3g}".rstrip(".") if value >= 1e-3 else f"{value:.0e}"
    )


def _machine() -> dict[str, str]:
    import relaxkit

    installed = {package.name: package.version for package in metadata.distributions()}
    versions = {name: installed[name] for name in ("onnxruntime", "openvino", "torch") if name in installed}
    return {"cpu": str(relaxkit.host_target().attrs.get("mcpu")), "system": platform.machine(), **versions}
