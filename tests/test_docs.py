"""The manual's code runs, its commands parse, and its links lead somewhere.

A page's Python blocks run in order as one script, in a folder that holds "model.onnx". A block whose
fence follows the line `<!-- not run: REASON -->` is only parsed.
"""

import ast
import itertools
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import onnx
import pytest

from relaxkit import cli
from tests.debug.models import mlp
from tests.isolation import environment_for

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("CONTRIBUTING.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r"(?ms)^(?P<skip> *<!-- not run\b[^\n]*-->\s*)?^ *```(?P<language>\w*)\n(?P<code>.*?)^ *```$"
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def script_of(text):
    """The runnable code, on the lines where the page has it, so that a traceback points into the page."""
    script = ""
    for block in BLOCK.finditer(text):
        if block["language"] == "python":
            ast.parse(code := textwrap.dedent(block["code"]))
            if not block["skip"]:
                script += "\n" * (text.count("\n", 0, block.start("code")) - script.count("\n")) + code
    return script


def test_blocks_are_found_and_skipped():
    page = "```python\na = 1\n```\n<!-- not run: why -->\n```python\nb = 2\n```\n"
    page += "```sh\nc\n```\n```python\nd = 4\n```\n"
    assert script_of(page).split("\n") == ["", "a = 1", *[""] * 9, "d = 4", ""]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text("utf-8")], ids=lambda page: page.name
)
def test_code_runs(page, tmp_path):
    if page.name != "README.md":  # Its example needs nothing.
        onnx.save(mlp(), tmp_path / "model.onnx")
    # A file, because TVMScript reads a function's source; a process, because pages register kernels.
    (tmp_path / "page.py").write_text(script := script_of(page.read_text("utf-8")), "utf-8")
    environment = environment_for(script)
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_excerpts_are_current():
    blocks = [block for page in PAGES for block in BLOCK.finditer(page.read_text("utf-8"))]
    excerpts = [(m[1], b["code"]) for b in blocks if (m := re.search(r": from (\S+)", b["skip"] or ""))]
    assert excerpts
    for path, code in excerpts:
        assert "".join(code.split()) in "".join((ROOT / path).read_text("utf-8").split()), path


@each_page
def test_commands_parse(page):
    shell = (b["code"] for b in BLOCK.finditer(page.read_text("utf-8")) if b["language"] in ("sh", "bash"))
    for line in "".join(shell).replace("\\\n", "").splitlines():
        if line.startswith("relaxkit ") and "--help" not in line:
            words = itertools.takewhile(
                lambda word: word not in ("|", ">", "&&"), shlex.split(line, comments=True)[1:]
            )
            _, rest = cli._parser().parse_known_args(list(words))
            assert not [word for word in rest if word.startswith("-")], line


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text("utf-8")))
    links = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
