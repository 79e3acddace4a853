"""Draws docs/images/speed.svg from the last float32 results of `benchmarks.models`."""

import json
from pathlib import Path

from matplotlib import pyplot

from benchmarks.timing import RESULTS

_PEERS = {"ONNX Runtime": "#2a6fb0", "OpenVINO": "#e08a2e"}


def main() -> None:
    files = (RESULTS / f"models-{name}-float32.json" for name in ("suite", "others"))
    rows = [row for file in files for row in json.loads(file.read_text())["rows"]]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "relaxkit", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(7, 0.36 * len(rows) + 0.8), layout="constrained")
    for offset, (peer, colour) in zip((-0.2, 0.2), _PEERS.items(), strict=True):
        ratios = [row[f"{peer} (ms)"] / row["relaxkit (ms)"] for row in rows]
        bars = axes.barh(
            [i + offset for i in range(len(rows))], ratios, 0.38, color=colour, label=f"against {peer}"
        )
        axes.bar_label(bars, fmt="%.2f×", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        yticks=range(len(rows)), yticklabels=[row["Model"] for row in rows], ylim=(len(rows) - 0.4, -0.6)
    )
    axes.set_xlabel("relaxkit's speed-up in float32 (right of the line is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(Path(__file__).parents[1] / "docs/images/speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
