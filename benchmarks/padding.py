"""MiniLM on a padded batch of sentences: with `skip_padding`, without it, one by one, and in the peers."""

import argparse
import functools

import numpy as np

import relaxkit
from benchmarks import peers
from benchmarks.suite import model_path
from benchmarks.timing import checked_error, interleaved, report

SENTENCES, LONGEST = 32, 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    args, path, rng = parser.parse_args(), model_path("minilm"), np.random.default_rng(0)
    skipping, plain = relaxkit.compile(path, skip_padding=True), relaxkit.compile(path)
    theirs = {
        "ONNX Runtime": peers.onnxruntime(path, plain.threads),
        "OpenVINO": peers.openvino(path, plain.threads, "f32"),
    }
    rows = []
    for lengths in ([LONGEST, *rng.integers(6, 64, SENTENCES - 1)], [LONGEST] * SENTENCES):
        ids, mask = rng.integers(1000, 20000, (SENTENCES, LONGEST)), np.arange(LONGEST) < np.c_[lengths]
        feed = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}
        singles = [{name: x[i : i + 1, :n] for name, x in feed.items()} for i, n in enumerate(lengths)]
        checked_error("skip_padding", skipping.run(feed)[0], theirs["ONNX Runtime"](feed) * mask[..., None])
        calls = {
            "skip_padding": functools.partial(skipping.run, feed),
            "Without": functools.partial(plain.run, feed),
            "One by one": lambda singles=singles: list(map(plain.run, singles)),
            **{name: functools.partial(run, feed) for name, run in theirs.items()},
        }
        seconds = interleaved(calls, args.rounds, 0.1)
        row = {
            "Real tokens": f"{mask.mean():.0%}",
            **{f"{n} (ms)": 1e3 * time for n, time in seconds.items()},
        }
        rows.append(row | {"Speed-up": min(map(seconds.__getitem__, theirs)) / seconds["skip_padding"]})
    report("padding", rows)


if __name__ == "__main__":
    main()
