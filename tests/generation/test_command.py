import io
import json
import sys

import pytest

from relaxkit.cli import _common, main
from relaxkit.cli.generate import _for_terminal
from relaxkit.generation.text import Tokenizer
from tests.generation.decoders import VOCABULARY

pytest.importorskip("tokenizers")
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
# The last two are the bytes of "é".
LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUĠÃ©"


def write_tokenizer(folder, letters):
    assert len(letters) == VOCABULARY
    model = {"type": "BPE", "vocab": {letter: i for i, letter in enumerate(letters)}, "merges": []}
    cut = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    fields = {"version": "1.0", "added_tokens": [], "normalizer": None, "post_processor": None}
    fields |= {"model": model, "pre_tokenizer": _BYTE_LEVEL, "decoder": _BYTE_LEVEL, "truncation": cut}
    (folder / "tokenizer.json").write_text(json.dumps(fields))


@pytest.fixture
def repository(tmp_path, summing, monkeypatch):
    """A model in onnx/, below its tokenizer, and the 37 letters with which it continues "dog"."""
    letters = LETTERS[:-3] + "VWX"
    write_tokenizer(tmp_path, letters)
    (tmp_path / "onnx").mkdir()
    (tmp_path / "onnx/model.onnx").touch()
    monkeypatch.setattr(_common, "open_model", lambda _: summing[0])
    tokens = summing[1].greedy([letters.index(c) for c in "dog"], 37)
    return str(tmp_path / "onnx/model.onnx"), "".join(letters[token] for token in tokens), tokens


def test_continues_a_prompt(repository, capsys):
    model, text, _ = repository
    assert main(["generate", model, "dog", "-n", "9"]) == 0
    out, err = capsys.readouterr()
    assert out == text[:9] + "\n"
    assert "9 new tokens, stopped at --max-new-tokens; 3 prompt tokens" in err


def test_reads_standard_input_and_stops_at_the_table(repository, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"dog")))
    assert main(["generate", repository[0], "-"]) == 0
    out, err = capsys.readouterr()
    assert out == repository[1] + "\n"
    assert "the context limit" in err


def test_takes_the_end_and_the_context_from_the_settings(repository, tmp_path, capsys):
    model, text, tokens = repository
    (tmp_path / "config.json").write_text(json.dumps({"max_position_embeddings": 8}))
    main(["generate", model, "dog"])
    assert capsys.readouterr().out == text[:5] + "\n"
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [tokens[3]]}))
    main(["generate", model, "dog"])
    out, err = capsys.readouterr()
    assert out == text[: tokens.index(tokens[3])] + "\n"
    assert "the end token" in err


@pytest.mark.parametrize(
    ("file", "content", "words", "message"),
    [
        ("tokenizer.json", None, ["dog"], "--tokenizer"),
        ("tokenizer.json", "{}", ["dog"], "not a tokenizer"),
        ("config.json", "[", ["dog"], "not JSON"),
        ("onnx/model.onnx", None, ["dog"], "model.onnx"),
        ("config.json", "{}", [""], "empty"),
        ("config.json", "{}", ["\udcff"], "UTF-8"),
        ("config.json", "{}", ["dog", "--top-p", "2"], "top_p"),
        ("config.json", "{}", ["dog" * 20], "60 tokens"),
    ],
)
def test_errors_take_one_line(repository, tmp_path, capsys, file, content, words, message):
    (tmp_path / file).unlink() if content is None else (tmp_path / file).write_text(content)
    assert main(["generate", repository[0], *words]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_says_how_to_install_the_tokenizers(repository, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert main(["generate", repository[0], "dog"]) == 1
    assert "relaxkit[generate]" in capsys.readouterr().err


def test_a_character_of_two_tokens_comes_whole(tmp_path):
    write_tokenizer(tmp_path, LETTERS)
    tokenizer = Tokenizer(tmp_path)
    tokens = tokenizer.encode(" café é")
    assert list(tokenizer.stream([0], tokens)) == list(" café é")
    assert "".join(tokenizer.stream([0], tokens[:-1])) == " café \N{REPLACEMENT CHARACTER}"


def test_control_codes_do_not_reach_a_terminal():
    assert _for_terminal("a\n\té\x1b[2J\x9b") == "a\n\té\\x1b[2J\\x9b"


@pytest.mark.parametrize(
    ("text", "tokens"), [("ab", [50, 0, 1]), ("<s>ab", [50, 0, 1]), ("a<s>", [50, 0, 50]), ("", [50])]
)
def test_a_prompt_gets_one_start_token(tmp_path, text, tokens):
    write_tokenizer(tmp_path, LETTERS)
    fields = json.loads((tmp_path / "tokenizer.json").read_text())
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    fields["added_tokens"] = [{"id": 50, "content": "<s>", "special": True, **flags}]
    template = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    fields["post_processor"] = {"type": "TemplateProcessing", "single": template, "pair": template}
    fields["post_processor"]["special_tokens"] = {"<s>": {"id": "<s>", "ids": [50], "tokens": ["<s>"]}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(fields))
    assert Tokenizer(tmp_path).encode(text) == tokens
