"""Seconds from starting Python to the first result, beside an earlier commit.

Each round gives both an empty cache, then the model, and then the same architecture with other weights.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.against import Worker, checkouts
from benchmarks.suite import OCR, SUITE, Case, model_path
from benchmarks.timing import checked_error, report

_CASES = {case.model: case for case in reversed(SUITE + OCR)}


def fine_tuned(path: Path) -> onnx.ModelProto:
    """The model with every learnt number changed a little. Masks, scales and axes have few or round ones."""
    model, random = onnx.load(path), np.random.default_rng(0)
    constants = [a.t for node in model.graph.node for a in node.attribute if a.HasField("t")]
    for tensor in (*model.graph.initializer, *constants):
        array = onnx.numpy_helper.to_array(tensor)
        if array.dtype == np.float32 and array.ndim and np.any(array * 64 % 1 > 0):
            changed = array * (1 + random.standard_normal(array.shape, np.float32) / 1000)
            tensor.CopyFrom(onnx.numpy_helper.from_array(changed, tensor.name))
    return model


def _round(case: Case, roots: tuple[Path, Path], models: list[Path]) -> list[float]:
    """For each model the wait then and now; last, how many kernels the second one compiled."""
    waits, counts = [], []
    with tempfile.TemporaryDirectory() as caches:
        for model in models:
            results = []
            for number, root in enumerate(roots):
                with Worker(root, Path(caches, str(number)), model, case.inputs()) as worker:
                    waits.append(worker.wait)
                    results.append(worker.first)
            checked_error(case.title, results[1], results[0], 1e-3)
            counts.append(len(list(Path(caches, "1", "kernels").iterdir())))
    return [*waits, counts[1] - counts[0]]


def _measure(case: Case, roots: tuple[Path, Path], count: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(fine_tuned(path := model_path(case.model)), other := Path(folder, "other.onnx"))
        rounds = np.array([_round(case, roots, [path, other]) for _ in range(count)])
    then, now, other_then, other_now, compiled = rounds.T
    return {
        "Model": case.title,
        "Then (s)": np.median(then),
        "Empty cache (s)": np.median(now),
        "Sooner": np.median(then / now),
        "Other weights (s)": np.median(other_now),
        "Sooner with those": np.median(other_then / other_now),
        "Kernels compiled for those": int(compiled.max()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("models", nargs="*", default=list(_CASES)[::-1], help=", ".join(_CASES))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with checkouts(args.commit) as roots:
        rows = [_measure(_CASES[name], roots, args.rounds) for name in args.models]
    report("first-result", rows, commit=args.commit)


if __name__ == "__main__":
    main()
