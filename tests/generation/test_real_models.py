"""Published decoders give the greedy tokens that ONNX Runtime does."""

import subprocess
import sys
from pathlib import Path

import pytest

import relaxkit
from benchmarks.suite import model_path
from relaxkit.generation.decoders import InPlaceDecoder, open_decoder
from relaxkit.generation.text import Tokenizer
from tests.generation.decoders import Reference

pytestmark = pytest.mark.slow
_EXPORT = """
import sys, transformers
from benchmarks.exports import DecoderWithPast, export_decoder
export_decoder(sys.argv[1], DecoderWithPast(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[2])))
"""


def continued(path, repository, text):
    from huggingface_hub import hf_hub_download

    tokenizer, model = Tokenizer(Path(hf_hub_download(repository, "tokenizer.json"))), relaxkit.compile(path)
    assert isinstance(open_decoder(model), InPlaceDecoder)
    prompt = tokenizer.encode(text)
    tokens = list(relaxkit.generate(model, prompt, 24))
    assert tokens == Reference(path).greedy(prompt, 24)
    return model, "".join(tokenizer.stream(prompt, tokens))


def test_smollm2():
    _, text = continued(
        model_path("smollm2"), "HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is"
    )
    assert text.startswith(" Paris")


def test_gpt2(tmp_path):
    path, repository = tmp_path / "gpt2.onnx", "distilbert/distilgpt2"
    subprocess.run(
        [sys.executable, "-c", _EXPORT, path, repository], check=True, cwd=Path(__file__).parents[2]
    )
    model, _ = continued(path, repository, "My favourite thing about the sea is")
    assert len(list(relaxkit.generate(model, [13] * 1020))) == 4
