import io
import json
import sys

import pytest

import relaxkit
from relaxkit.cli import _common, main
from relaxkit.cli.generate import _for_terminal
from relaxkit.generation.chat import Chat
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


def test_stop_strings_are_left_out(repository, summing, tmp_path, capsys):
    model, text, tokens = repository
    stop, cut = text[6:9], text.index(text[6:9])
    assert main(["generate", model, "--stop", text[:3] + "!", "--stop", stop, "dog"]) == 0
    out, err = capsys.readouterr()
    assert out == text[:cut] + "\n" and "a stop string" in err
    found = relaxkit.generate(summing[0], [3, 14, 6], stop=stop, tokenizer=tmp_path)
    assert list(found) == tokens[: cut + 3]


@pytest.mark.parametrize(("file", "part"), [("config.json", "text_config"), ("genai_config.json", "model")])
def test_settings_inside_a_section(repository, tmp_path, capsys, file, part):
    (tmp_path / file).write_text(json.dumps({part: {"context_length": 8}}))
    main(["generate", repository[0], "dog"])
    assert capsys.readouterr().out == repository[1][:5] + "\n"


TEMPLATE = """{{ bos_token }}{% for m in messages %}
{% generation %}{{ m.role[0] | upper }}{{ m.content }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}A{% endif %}"""


@pytest.fixture
def chat(repository, tmp_path):
    fields = {"chat_template": TEMPLATE, "bos_token": {"content": "B"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(fields))
    return ["generate", repository[0], "-n", "4"]


def test_chat_applies_the_template_and_keeps_its_cache(chat, capsys, monkeypatch):
    def continued(text):
        main([*chat, text])
        out, err = capsys.readouterr()
        assert err.startswith("hint: ") == ("B" not in text)  # The start token shows that it is a chat's.
        return out.strip()

    continued("dog")
    first = continued("BSsysUdogA")
    second = continued(f"BSsysUdogA{first}UcatA")
    main([*chat, "--chat", "--system", "sys", "dog"])
    assert capsys.readouterr().out == first + "\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfdog\r\n\ncat")))
    assert main([*chat, "--system", "sys"]) == 0
    out, err = capsys.readouterr()
    assert out.split() == [first, second] and "; 10 prompt tokens" in err and "; 6 prompt tokens" in err


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("", "no chat template"),
        ("{% for %}", "cannot read"),
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_bad_template_is_named(chat, tmp_path, capsys, template, message):
    (tmp_path / "chat_template.jinja").write_text(template)
    assert main([*chat, "--chat", "dog"]) == 1 and message in capsys.readouterr().err


def test_a_message_cannot_spell_a_special_token(tmp_path):
    write_tokenizer(tmp_path, LETTERS)
    tokenizer = Tokenizer(tmp_path)
    tokenizer.special_tokens, tokenizer.encode = ["<end>"], lambda text, as_written: text
    chat = Chat("{{ messages[0].content }}<end>", tokenizer, "a<end>b")
    assert chat.prompt().count("<end>") == 1
