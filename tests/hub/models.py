"""Small Transformers models with random weights, saved as they are published."""

import numpy as np
import torch
import transformers

VOCABULARY = 50
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3}
_SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 64}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}


def random_model(kind, factory="AutoModelForCausalLM", **settings):
    """Every weight is random, and large enough that attention's pattern and each bias show."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | _TOKENS | settings)
    model = getattr(transformers, factory).from_config(config, attn_implementation="eager")
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.15
    return model.eval()


def saved(model, folder, dtype=torch.float32, **options):
    """The folder's model, as Transformers reads it in float32."""
    model.to(dtype).save_pretrained(folder, **options)
    return type(model).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def greedy(model, prompt, count):
    tokens = torch.tensor([prompt])
    options = {"attention_mask": torch.ones_like(tokens), "max_new_tokens": count, "do_sample": False}
    return model.generate(tokens, **options)[0, len(prompt) :].tolist()


def padded_batch(side="right"):
    tokens = np.random.default_rng(0).integers(2, VOCABULARY, (3, 11))
    mask = (np.arange(11) < np.array([[11], [4], [1]])).astype(np.int64)
    mask = mask if side == "right" else mask[:, ::-1].copy()
    return {"input_ids": tokens * mask, "attention_mask": mask}


def run(model, inputs):
    with torch.no_grad():
        return model(**{name: torch.from_numpy(array) for name, array in inputs.items()})
