"""Several sequences at once give what each gives alone."""

import numpy as np
import pytest

import relaxkit
from relaxkit.generation import batch
from relaxkit.generation.decoders import open_decoder
from tests.generation import decoders
from tests.support import close

PROMPTS = [np.random.default_rng(n).integers(0, 50, n).tolist() for n in (1, 17, 5, 30, 2, 9)]


@pytest.fixture(scope="module")
def llama():
    return relaxkit.compile(decoders.llama())


def alone(model, prompts, *arguments, **options):
    return [list(relaxkit.generate(model, prompt, *arguments, **options)) for prompt in prompts]


def test_a_finished_sequence_gives_its_place_to_a_waiting_one(llama, steps):
    reference = decoders.Reference(decoders.llama())
    wanted = [reference.greedy(prompt, 12) for prompt in PROMPTS]
    end = wanted[0][3]
    wanted = [tokens[: tokens.index(end) + 1] if end in tokens else tokens for tokens in wanted]
    assert relaxkit.generate_batch(llama, PROMPTS, 12, eos_token_id=end, batch_size=3) == wanted
    assert len(steps[0]) == len(steps[4]) == max(map(len, steps)) == 3
    assert sum(map(len, steps)) == sum(len(tokens) - 1 for tokens in wanted)


def test_the_cache_grows_and_the_position_table_ends(llama):
    prompts = [PROMPTS[3] * 3, PROMPTS[0]]
    found = relaxkit.generate_batch(llama, prompts, 380)
    assert found == alone(llama, prompts, 380) and [*map(len, found)] == [310, 380]


def test_sampling_is_that_of_each_prompt_alone(llama):
    options = {"seed": 3, "top_k": 20, "temperature": 2.0, "repetition_penalty": 1.3}
    *found, repeated = relaxkit.generate_batch(llama, [*PROMPTS, PROMPTS[1]], 10, **options)
    assert found == alone(llama, PROMPTS, 10, **options) and repeated != found[1]


@pytest.mark.slow
def test_grouped_query_attention_without_position_ids(steps):
    model = relaxkit.compile(decoders.microsoft())
    assert relaxkit.generate_batch(model, PROMPTS, 14) == alone(model, PROMPTS, 14) and len(steps[0]) == 6


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:this target has no bfloat16")
def test_a_narrow_cache_is_close(llama):
    # Of the precisions with such a cache, this one's own error hides the least.
    narrow = open_decoder(relaxkit.compile(decoders.llama(), precision="bfloat16"))
    together, tokens = batch.Batch(narrow, 2), PROMPTS[1]
    for length in (3, 16):
        close(narrow.step(narrow.rewind(tokens[:length])), open_decoder(llama).step(tokens[:length]), 0.03)
        together.add(narrow)
    assert narrow.cache.read(1)[0].dtype == np.float16
    for row, length in zip(together.step([tokens[3], tokens[16]]), (4, 17), strict=True):
        close(row, narrow.step(narrow.rewind(tokens[:length])), 0.02)


def test_a_sum_over_the_keys_is_left_alone(caplog, steps):
    model = relaxkit.compile(decoders.summing())
    assert relaxkit.generate_batch(model, PROMPTS, 5) == alone(model, PROMPTS, 5)
    assert not steps and "one at a time" in caplog.text and "no part of a plain attention" in caplog.text


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("text", {}, "several sequences"),
        ([1, 2], {}, r"prompts\[0\] must be one sequence"),
        ([[1], []], {}, r"prompts\[1\] is empty"),
        ([[1], [50]], {}, r"prompts\[1\]: .*knows only 50"),
        ([[1]], {"batch_size": 0}, "batch_size"),
        ([[1]], {"stop": "x"}, "stop needs a tokenizer"),
    ],
)
def test_bad_arguments(llama, prompts, options, message):
    with pytest.raises(relaxkit.RelaxkitError, match=message):
        relaxkit.generate_batch(llama, prompts, **options)


def test_nothing_to_do(llama):
    assert relaxkit.generate_batch(llama, []) == [] and relaxkit.generate_batch(llama, PROMPTS[:2], 0) == [
        [],
        [],
    ]
