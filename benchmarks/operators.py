"""Each operator on its own beside ONNX Runtime, checked and timed. The slowest come first."""

import argparse
import functools
import re
import statistics
from typing import Any

import numpy as np
import onnxruntime

import relaxkit
from benchmarks.operator_cases import CASES, Case
from benchmarks.timing import interleaved, report
from relaxkit.base.tensors import relative_error

_LIMIT = 2e-4
# ONNX Runtime's workers spin for up to 60 ms.
_SETTLE_SECONDS = 0.1


def _check(case: Case, found: list[np.ndarray], wanted: list[np.ndarray]) -> None:
    for ours, theirs in zip(found, wanted, strict=True):
        if ours.dtype == np.uint8 and "Linear" in case.operator:  # A tie in rounding may go either way.
            ours = np.where(np.abs(ours.astype(int) - theirs) == 1, theirs, ours)
        limit = _LIMIT * (ours.dtype != np.int64)
        if ours.shape != theirs.shape or not (case.is_random or relative_error(ours, theirs) <= limit):
            raise SystemExit(f"{case.title} is wrong: the error is {relative_error(ours, theirs):.1e}")


def _session(content: bytes, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return onnxruntime.InferenceSession(content, options)


def _measure(case: Case, args: argparse.Namespace) -> dict[str, Any]:
    proto, feed = case.build()
    model, content = relaxkit.compile(proto), proto.SerializeToString()
    session = _session(content, model.threads)
    calls = {
        "relaxkit": functools.partial(model.run, feed),
        "ONNX Runtime": functools.partial(session.run, None, feed),
    }
    # On several threads, ONNX Runtime loses updates of a ScatterND that go to one place.
    _check(case, model.run(feed), _session(content, 1).run(None, feed))
    ours, theirs = interleaved(calls, args.rounds, args.seconds, _SETTLE_SECONDS).values()
    row = {"Operator": case.title, "Family": case.family}
    return row | {"relaxkit (ms)": ours * 1e3, "ONNX Runtime (ms)": theirs * 1e3, "Speed-up": theirs / ours}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for titles and families")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.02)
    args = parser.parse_args()
    rows = [_measure(case, args) for case in CASES if re.search(args.pattern, f"{case.title} {case.family}")]
    families: dict[str, list[float]] = {}
    for row in rows:
        for name in {row["Family"], "plain" if row["Family"] == "plain" else "all but plain"}:
            families.setdefault(name, []).append(row["Speed-up"])
    means = {name: statistics.geometric_mean(values) for name, values in families.items()}
    report("operators", sorted(rows, key=lambda row: row["Speed-up"]), **means)


if __name__ == "__main__":
    main()
