import json

import numpy as np
import pytest

from relaxkit import RelaxkitError
from relaxkit.debug import profile
from tests.debug import models


def test_kernels_are_listed_with_their_shapes_and_work(tmp_path):
    report = profile(models.mlp(), models.inputs(5), seconds=0.01)
    assert [(row.fusion, row.shapes, row.calls, row.operations) for row in report.sites] == [
        ("fused_linear_relu", "5×64, 64×32, 32 → 5×32", 1, 5 * 32 * (2 * 64 + 2)),
        ("fused_linear", "5×32, 32×10 → 5×10", 1, 5 * 10 * 2 * 32),
    ]
    assert all(0 < row.seconds <= report.seconds for row in report.kernels)
    assert "GFLOP/s" in str(report) and "2 kernel calls" in str(report)

    report.save_trace(tmp_path / "trace.json")
    first, second = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert first["ph"] == "X" and first["name"] == report.sites[0].kernel
    assert first["ts"] + first["dur"] <= second["ts"]
    with pytest.raises(RelaxkitError, match="cannot write"):
        report.save_trace(tmp_path / "missing" / "trace.json")


def test_equal_calls_are_one_row():
    report = profile(models.layers(3), {"x0": np.ones((2, 16), "float32")}, seconds=0.01)
    assert {row.calls for row in report.kernels} == {3} and len(report.sites) == 3 * len(report.kernels)


def test_only_the_branch_taken_is_timed():
    inputs = {"x": np.ones((2, 8), "float32"), "flag": np.array(False)}
    assert [row.kernel for row in profile(models.branching(), inputs, seconds=0.01).kernels] == ["tir_exp"]


def test_each_iteration_counts():
    inputs = {"x": np.ones((2, 8), "float32"), "count": np.array(7)}
    report = profile(models.looping(), inputs, seconds=0.01)
    assert [row.calls for row in report.kernels if row.fusion.startswith("fused_linear")] == [7]


@pytest.mark.parametrize("seconds", [0, float("nan"), "1"])
def test_bad_seconds(seconds):
    with pytest.raises(RelaxkitError, match="seconds"):
        profile(models.mlp(), models.inputs(), seconds=seconds)
