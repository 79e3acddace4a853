"""compile, run and bench."""

import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest

from relaxkit.cli import main
from tests.runtime.models import ROOT, compiled_encoder, encoder, expected, feed, write


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(encoder(), "encoder.onnx")
    compiled_encoder().save("saved.rkx")
    np.savez("inputs.npz", **feed(3))
    np.save("x.npy", feed(3)["x"])
    np.save("ids.npy", feed(3)["token.ids"])
    np.save("pickled.npy", np.array([{}]))


def test_compile_then_run(capsys):
    assert main(["compile", "encoder.onnx"]) == 0
    assert "input  x: float32 [rows, 256]" in capsys.readouterr().out
    assert main(["run", "encoder.rkx", "inputs.npz", "-o", "out.npz"]) == 0
    np.testing.assert_allclose(np.load("out.npz")["y"], expected(feed(3)), atol=1e-4)
    assert main(["run", "encoder.rkx", "-o", "out.npy", "token.ids=ids.npy", "--input", "x.npy"]) == 0
    np.testing.assert_array_equal(np.load("out.npy"), np.load("out.npz")["y"])
    assert capsys.readouterr().out == "y: float32 [3, 256]\n" * 2


def test_bench_beside_onnx_runtime(capsys):
    assert main(["bench", "encoder.onnx", "--dim", "rows=5", "--compare", "--seconds", ".01", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["inputs"] == {"token.ids": [5], "x": [5, 256]} and report["relative_error"] < 1e-5
    assert report["speedup"] == report["onnxruntime"]["median_ms"] / report["relaxkit"]["median_ms"]


def test_bench_on_files_writes_json(capsys):
    assert (
        main(["bench", "saved.rkx", "inputs.npz", "--threads", "1", "--seconds", ".01", "--json", "t.json"])
        == 0
    )
    assert "x [3, 256]; threads: 1" in capsys.readouterr().out
    with open("t.json") as file:
        assert json.load(file)["relaxkit"]["runs"] >= 5


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compile absent.onnx", "cannot read absent.onnx"),
        ("compile x.npy", "not an ONNX model"),
        ("compile encoder.onnx -o encoder.onnx", "the model being read"),
        ("compile encoder.onnx -o absent/a.rkx", "does not exist"),
        ("compile encoder.onnx --precision float7", "float7"),
        ("run saved.rkx x.npy", "missing input 'token.ids'"),
        ("run saved.rkx inputs.npz x.npy", "'x' is given twice"),
        ("run saved.rkx token.ids=x.npy x.npy", "expected dtype int64"),
        ("run saved.rkx x=pickled.npy", "not a .npy or .npz file of numbers"),
        ("run saved.rkx x=absent.npy", "cannot read absent.npy"),
        ("run saved.rkx inputs.npz -o out.txt", ".npy or .npz"),
        ("run saved.rkx inputs.npz -o absent/out.npz", "cannot write absent/out.npz"),
        ("run saved.rkx inputs.npz --target cuda", "already compiled"),
        ("bench saved.rkx --dim batch=2", "no dimension 'batch'; its symbolic dimensions are ['rows']"),
        ("bench saved.rkx --dim rows=99999999999999", "too large"),
        ("bench saved.rkx --dim rows", "NAME=SIZE"),
        ("bench saved.rkx --threads 0", "above zero"),
        ("bench saved.rkx --compare", "needs the ONNX file"),
        ("bench saved.rkx --fast", "unrecognized"),
        ("frobnicate", "invalid choice"),
        ("run \x1b[2J.onnx", r"\x1b[2J.onnx"),
    ],
)
def test_a_mistake_is_one_line_and_a_failure(capfd, command, message):
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(command.split()))
    printed = capfd.readouterr()
    assert stop.value.code and not printed.out
    assert message in printed.err and printed.err.count("\n") == 1


def test_progress_shows_on_a_terminal():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "relaxkit", "compile", "encoder.onnx"]
    subprocess.run(command, stderr=theirs, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    os.write(theirs, b".")
    assert b"opening 'encoder.onnx'" in os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
