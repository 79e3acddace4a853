"""A generation_config.json gives the defaults, with the meanings that Transformers gives them."""

import json
import pickle

import numpy as np
import onnx
import pytest

import relaxkit
from relaxkit.generation.request import Request
from tests.generation import decoders

PROMPTS = [[3, 41, 7, 3, 41], [9]]


def settings_that_matter(plain):
    """For a model that continues the first prompt with `plain`."""
    a, b, c, d = plain[:4]
    return [
        {"repetition_penalty": 3.0},
        {"eos_token_id": [c, 49]},
        {"eos_token_id": c, "min_new_tokens": 3, "min_length": 30},
        {"eos_token_id": c, "min_length": 8},
        {"eos_token_id": c, "min_length": 7},
        {"max_new_tokens": 5, "max_length": 7},
        {"max_new_tokens": None, "max_length": 9},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2, "sequence_bias": [[[7], 30.0], [[3], 29.0]]},
        {"bad_words_ids": [[b, c], [d], [1, 2, 3, 4, 5, 6, 7]]},
        {"bad_words_ids": [[a], [b]], "eos_token_id": a},
        {"sequence_bias": [[[41, 2], 9.0], [[5], 4.0]], "repetition_penalty": 2.0},
        {"suppress_tokens": [b, 999]},
        {"begin_suppress_tokens": [a]},
        {"forced_bos_token_id": 4, "begin_suppress_tokens": list(range(45))},
        {"forced_eos_token_id": 4},
        {"do_sample": True, "top_k": 1, "temperature": 5.0, "repetition_penalty": 3.0},
        {"do_sample": True, "min_p": 1.0, "max_new_tokens": 4},
        {"temperature": 5.0, "top_k": 20, "typical_p": 0.5, "num_beams": 1, "max_new_tokens": 4},
    ]


def test_settings_give_the_tokens_of_transformers(summing):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    model, reference = summing

    class Theirs(transformers.PreTrainedModel, transformers.GenerationMixin):
        def __init__(self):
            super().__init__(transformers.PretrainedConfig(vocab_size=decoders.VOCABULARY))
            self.unused = torch.nn.Linear(1, 1)

        def forward(self, input_ids, **_):
            logits = torch.tensor(reference.logits(input_ids[0].tolist()))
            return transformers.modeling_outputs.CausalLMOutputWithPast(logits=logits[None])

    theirs, plain = Theirs(), [reference.greedy(prompt, 14) for prompt in PROMPTS]
    for settings in settings_that_matter(plain[0]):
        settings = {"max_new_tokens": 14, **settings}
        theirs.generation_config.update(**dict.fromkeys(vars(transformers.GenerationConfig())))
        vars(theirs.generation_config).update(settings, use_cache=False)
        wanted = [theirs.generate(torch.tensor([p]))[0, len(p) :].tolist() for p in PROMPTS]
        assert wanted != plain, settings
        found = [list(relaxkit.generate(model, p, generation_config=settings)) for p in PROMPTS]
        assert found == wanted == relaxkit.generate_batch(model, PROMPTS, generation_config=settings), (
            settings
        )


def test_a_model_keeps_the_file_that_lay_beside_it(summing, tmp_path):
    (tmp_path / "onnx").mkdir()
    onnx.save(decoders.summing(past=False), tmp_path / "onnx/model.onnx")
    plain = summing[1].greedy(prompt := PROMPTS[0], 9)
    (file := tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": plain[2]}))
    model, wanted = relaxkit.compile(tmp_path / "onnx/model.onnx"), plain[: plain.index(plain[2]) + 1]
    file.unlink()
    pickle.loads(pickle.dumps(model)).save(tmp_path / "saved.rkx")
    for each in (model, relaxkit.load(tmp_path / "saved.rkx")):
        assert [list(relaxkit.generate(each, prompt))] == relaxkit.generate_batch(each, [prompt]) == [wanted]
    for options in ({"eos_token_id": []}, {"generation_config": {}}):
        assert list(relaxkit.generate(model, prompt, 9, **options)) == plain


@pytest.mark.parametrize(
    ("settings", "options", "kinds"),
    [
        ({"do_sample": True}, {}, 50),
        ({"do_sample": True, "top_k": 0}, {}, 60),
        ({"do_sample": True, "top_k": 9}, {"top_k": 3}, 3),
        ({"do_sample": True, "top_k": 9, "typical_p": 0.5}, {"temperature": 0}, 1),
        ({"top_k": 9, "temperature": 0.5}, {}, 1),
        ({"top_k": 9}, {"temperature": 1}, 9),
        ({}, {"temperature": 1}, 60),
    ],
)
def test_arguments_override_the_sampling(settings, options, kinds):
    sampler = Request(seed=0, generation_config=settings, **options).sampler()
    assert len({sampler.choose(np.zeros(60, np.float32)) for _ in range(900)}) == kinds


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 4},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"typical_p": 0.5, "do_sample": True},
        {"watermarking_config": {}},
        {"do_sample": "false"},
        {"repetition_penalty": "1,1"},
        {"min_p": 2, "do_sample": True},
        {"bad_words_ids": [[]]},
        {"sequence_bias": [1]},
        {"suppress_tokens": ["a"]},
        {"max_length": 0},
    ],
)
def test_other_settings_are_refused_by_name(settings, tmp_path):
    (file := tmp_path / "mine.json").write_text(json.dumps(settings))
    with pytest.raises(relaxkit.RelaxkitError, match=f"mine.json: {next(iter(settings))}"):
        Request(generation_config=file)
