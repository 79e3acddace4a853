"""Call MiniLM from several threads with ever-changing shapes and some bad inputs, and watch the memory.

python -m benchmarks.soak [--calls 10000] [--callers 4]
"""

import argparse
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import relaxkit
from benchmarks.suite import Case, model_path
from benchmarks.timing import report

_ALLOWED_GROWTH_MB = 50


def _resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def _faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--callers", type=int, default=4)
    parser.add_argument("--largest", type=int, nargs=2, default=(8, 128), metavar=("BATCH", "LENGTH"))
    args = parser.parse_args()
    model = relaxkit.compile(model_path("minilm"))
    largest = Case("", "minilm", tuple(args.largest)).inputs()
    first = model.run(largest)[0]

    def call(seed: int) -> float:
        # Log-uniform, as requests are: mostly small.
        batch, length = (
            int((most + 1) ** share) for most, share in zip(args.largest, shares[seed], strict=True)
        )
        inputs = {name: array[:batch, :length].copy() for name, array in largest.items()}
        if bad := seed % 100 == 99:
            inputs["input_ids"][0, 0] = 10**9
        try:
            right = np.isfinite(model.run(inputs)[0]).all() and not bad
        except relaxkit.RelaxkitError:
            right = bad
        if not right:
            raise SystemExit(f"call {seed}, of shape {batch}×{length}, went wrong")
        return _resident_mb()

    shares = np.random.default_rng(0).random((args.calls, 2))
    before, faults, peak = _resident_mb(), _faults(), 0.0
    with ThreadPoolExecutor(args.callers) as pool:
        for start in range(0, args.calls, 500):
            peak = max(peak, *pool.map(call, range(start, min(start + 500, args.calls))))
    row = {
        "calls": args.calls,
        "growth, MB": peak - before,
        "faults a call": (_faults() - faults) / args.calls,
    }
    if not np.array_equal(model.run(largest)[0], first):
        raise SystemExit("the model's answer changed")
    held = _resident_mb()
    model = first = None
    report("soak", [row | {"returned when dropped, MB": held - _resident_mb()}])
    if peak - before > _ALLOWED_GROWTH_MB:
        raise SystemExit(f"memory grew by more than {_ALLOWED_GROWTH_MB} MB")


if __name__ == "__main__":
    main()
