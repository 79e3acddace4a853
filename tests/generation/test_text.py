"""Prompts and the places where a text ends are those of Transformers."""

import io
import json
import sys
from types import SimpleNamespace

import pytest

import relaxkit
from relaxkit.cli import _common, main
from relaxkit.generation.chat import Chat, find_template
from relaxkit.generation.text import Stops, Tokenizer
from tests.generation.test_command import LETTERS, write_tokenizer
from tests.support import onnx_model

tokenizers = pytest.importorskip("tokenizers")
WORDS = ["?", "hi", "one", "two", "</s>", "three", "<|end|>", "four", "<|return|>", "<a>", "<b>"]
TURNS = "{% for m in messages %}{{ m.content }} {% endfor %}"
FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)


def write(folder, **files):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<|end|>", "<|return|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, fields in files.items():
        (folder / f"{name}.json").write_text(json.dumps(fields))


@pytest.mark.parametrize(
    ("template", "config", "tokens_map"),
    [
        ("{{ 'one' if tools is none and documents is none else 'two' }}", {}, {}),
        ("{{ bos_token }}one{{ unk_token }}", {}, {"bos_token": {"content": "<a>"}, "unk_token": "<b>"}),
        ("{{ bos_token }}", {"bos_token": None}, {"bos_token": "<a>"}),
        ("{{ bos_token }}", {"bos_token": "<b>"}, {"bos_token": "<a>"}),
        ("{{ bos_token }}", {"bos_token": "<b>", "added_tokens_decoder": {}}, {"bos_token": "<a>"}),
        ("{{ turn }}{{ eot_token }}", {"extra_special_tokens": {"turn": "<a>"}, "eot_token": "<b>"}, {}),
        ("{{ add_bos_token }} one<a>", {"add_bos_token": True, "additional_special_tokens": ["<a>"]}, {}),
        ("one<new>", {"added_tokens_decoder": {"11": {"content": "<new>", "special": True, **FLAGS}}}, {}),
        ("{% set x = 'one' %}{% generation %}{% set x = 'two' %}{% endgeneration %}{{ x }}", {}, {}),
        ("{{ ['é'] | tojson(true) | replace('u00e9', ' one ') }}", {}, {}),
    ],
)
def test_a_template_gives_the_prompt_of_transformers(tmp_path, template, config, tokens_map):
    transformers = pytest.importorskip("transformers")
    write(
        tmp_path, tokenizer_config=config | {"chat_template": TURNS + template}, special_tokens_map=tokens_map
    )
    (chat := Chat(find_template([tmp_path]), Tokenizer(tmp_path), None)).add("user", "hi")
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    wanted = theirs.apply_chat_template([{"role": "user", "content": "hi"}], return_dict=True)["input_ids"]
    assert chat.prompt() == wanted and len(wanted) > 1


@pytest.fixture(scope="module")
def counting():
    """Says each word after the one before it."""
    table = [[float(j == (i + 1) % len(WORDS)) for j in range(len(WORDS))] for i in range(len(WORDS))]
    graph = "(int64[b, s] input_ids) => (float[b, s, 11] logits) { logits = Gather(t, input_ids) }"
    return relaxkit.compile(onnx_model(graph, t=table))


@pytest.fixture
def says(counting, tmp_path, monkeypatch, capsys):
    def run(*arguments, **files):
        write(tmp_path, **{"tokenizer_config": {"chat_template": TURNS}} | files)
        status = main(["generate", str(tmp_path / "model.onnx"), *arguments])
        return capsys.readouterr()[status].strip()

    (tmp_path / "model.onnx").touch()
    monkeypatch.setattr(_common, "open_model", lambda _: counting)
    return run


@pytest.mark.parametrize(
    ("files", "text"),
    [
        (
            {"generation_config": {"eos_token_id": 8}, "config": {"eos_token_id": 3}},
            "one two </s> three four",
        ),
        ({"config": {"eos_token_id": 6}}, "one two </s> three"),
        ({"special_tokens_map": {"eos_token": "</s>"}}, "one two"),
        ({"generation_config": {"max_new_tokens": 8}}, "one two </s> three four <a>"),
        ({"generation_config": {"max_length": 3}}, "one two"),
        ({"generation_config": {"stop_strings": ["<|end|>"]}}, "one two </s> three"),
        ({"config": {"max_length": 2}}, "one"),
        ({"genai_config": {"model": {"eos_token_id": 3}, "search": {"max_length": 2}}}, "one"),
    ],
)
def test_the_models_own_files_end_the_text(says, files, text):
    assert says("hi", **files) == says("--chat", "hi", **files) == text


def test_a_refused_setting_can_be_replaced(says, tmp_path):
    assert "generation_config.json: num_beams = 2" in says("hi", generation_config={"num_beams": 2})
    assert says("hi", "--generation-config", str(tmp_path / "mine.json"), mine={"max_new_tokens": 1}) == "one"


@pytest.mark.parametrize(
    ("stop", "text", "count"),
    [
        ("<|end|>", "one two </s> three", 5),
        ("ee <|e", "one two </s> thr", 5),
        ("end|> fo", "one two </s> three", 6),
        ("three four", "one two </s> three four", 7),
        ("hi o", "", 1),
        ("hi", "one two </s> three four", 7),
    ],
)
def test_stop_texts_see_special_tokens_and_the_prompts_end(says, counting, tmp_path, stop, text, count):
    assert says("hi", "-n", "7", "--stop", stop) == text
    for tokenizer in (tmp_path, tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))):
        found = relaxkit.generate_batch(counting, [[1]], 7, stop=stop, tokenizer=tokenizer)
        assert found == [list(range(2, 2 + count))]


def test_a_stop_text_before_half_a_character():
    spelt = [b"a", b"b!\xc3"]
    tokenizer = SimpleNamespace(decode=lambda ids: b"".join(spelt[i] for i in ids).decode(errors="replace"))
    (stops := Stops(tokenizer, [0], ["!"])).add(1)
    assert stops.is_met


def test_text_that_only_begins_a_stop_text_comes_out(tmp_path):
    write_tokenizer(tmp_path, LETTERS)
    tokenizer = Tokenizer(tmp_path)
    for text, wanted in [("aaé aéb c", "aaé "), ("caé", "caé")]:
        assert "".join(tokenizer.stream([5], tokenizer.encode(text), ["aéb"])) == wanted


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_a_template_must_be_utf8(says, tmp_path, encoding):
    (tmp_path / "chat_template.jinja").write_text("{# é #}" * (encoding == "cp1252") + TURNS, encoding)
    assert "chat_template.jinja: it is not UTF-8" in says("--chat", "hi")
    assert says("hi", "-n", "1") == "one"


def test_a_prompt_file_from_windows(says, monkeypatch):
    seen, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text: seen.append(text) or encode(self, text))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfhi\r\none"), newline="\n"))
    assert says("-", "-n", "1") == "two" and seen == ["hi\none"]
