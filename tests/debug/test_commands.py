import json
import re

import onnx
import pytest

import relaxkit
from relaxkit.cli import main
from tests.debug import models


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(models.mlp(), "model.onnx")


def test_explain(tmp_path, capsys):
    assert main(["explain", "model.onnx", "--dim", "batch=10", "--html", "page.html", "--diff"]) == 0
    shown = capsys.readouterr().out
    assert "=== FuseLinear ===" in shown and re.search(r"operations +48 k", shown)
    assert "10×64" in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("tolerance", "status"), [("1e-3", 0), ("0", 1)])
def test_verify_fails_when_a_pass_changes_the_result(capsys, tolerance, status):
    # The kernel's exp is a polynomial, which rounds differently from the library's.
    onnx.save(models.model("g (float[4, 256] x) => (float[4, 256] y) { y = Softmax(x) }"), "model.onnx")
    assert main(["explain", "model.onnx", "--verify", "--tolerance", tolerance]) == status
    assert ("LowerToKernels changed the result" in capsys.readouterr().out) == bool(status)


def test_profile(tmp_path, capsys):
    assert (
        main(
            ["profile", "model.onnx", "--dim", "batch=3", "--seconds", ".01", "--sites", "--trace", "t.json"]
        )
        == 0
    )
    assert "3×64" in capsys.readouterr().out
    assert len(json.loads((tmp_path / "t.json").read_text())["traceEvents"]) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("explain missing.onnx", "cannot read missing.onnx"),
        ("explain model.onnx --dim rows=1", "no dimension 'rows'"),
        ("explain model.onnx --html model.onnx", "it is the model being read"),
        ("explain model.onnx --html missing/page.html", "cannot write"),
        ("explain model.onnx --dump model.onnx", "cannot write"),
        ("explain model.onnx --disable Nothing", "cannot disable"),
        ("explain model.onnx --verify --tolerance nan", "tolerance must be"),
        ("profile model.onnx --trace model.onnx", "it is the model being read"),
        ("profile model.onnx x.npy --dim batch=1", "not both"),
    ],
)
def test_errors(capsys, words, message):
    assert main(words.split()) == 1
    assert message in capsys.readouterr().err


def test_demo(capsys):
    assert main(["demo", "--save", "demo.onnx"]) == 0
    shown = capsys.readouterr().out
    assert "2× fused_attention" in shown and re.search(r"stock TVM +[\d.]+ ms", shown)
    onnx.checker.check_model("demo.onnx")


def test_demo_stops_at_a_wrong_result(capsys, monkeypatch):
    class Wrong:
        def run(self, inputs):
            return [inputs["x"]]

    monkeypatch.setattr(relaxkit, "compile", lambda *_, **__: Wrong())
    assert main(["demo"]) == 1
    assert "off by" in capsys.readouterr().err
