"""Tiny models of the transformers library with random weights, and inputs of two sizes for each."""

import torch
import transformers as hf

_TEXT = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
_TEXT |= {"num_attention_heads": 2}
_DECODER = _TEXT | {"num_key_value_heads": 1, "use_cache": False}
_WHISPER = {
    "vocab_size": 99,
    "d_model": 32,
    "num_mel_bins": 8,
    "max_source_positions": 10,
    "use_cache": False,
}
_WHISPER |= {f"{token}_token_id": 1 for token in ("pad", "bos", "eos", "decoder_start")}
for _side in ("encoder", "decoder"):
    _WHISPER |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 48}
_DEBERTA = {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}
_SEGFORMER = {"num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [16, 32]}
_SEGFORMER |= {"patch_sizes": [7, 3], "strides": [4, 2], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2]}


def _text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, -2:] = 0
    return {"input_ids": torch.randint(99, (batch, length)), "attention_mask": mask}


def _translation(batch, length):
    return _text(batch, length) | {"decoder_input_ids": torch.randint(99, (batch, length - 2))}


def _speech(batch, length):
    return {
        "input_features": torch.randn(batch, 8, 20),
        "decoder_input_ids": torch.randint(99, (batch, length)),
    }


def _fixed_image(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 32, 32)}


def _image(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 8 * length, 8 * length + 5)}


MODELS = {
    "bert": (hf.AutoModel, lambda: hf.BertConfig(**_TEXT), _text),
    "gpt2": (hf.AutoModelForCausalLM, lambda: hf.GPT2Config(**_TEXT, use_cache=False), _text),
    "llama": (hf.AutoModelForCausalLM, lambda: hf.LlamaConfig(**_DECODER), _text),
    "qwen": (hf.AutoModelForCausalLM, lambda: hf.Qwen3Config(**_DECODER, head_dim=16), _text),
    "t5": (
        hf.AutoModelForSeq2SeqLM,
        lambda: hf.T5Config(vocab_size=99, d_model=32, d_kv=16, d_ff=48, num_layers=1, use_cache=False),
        _translation,
    ),
    "whisper": (hf.AutoModel, lambda: hf.WhisperConfig(**_WHISPER), _speech),
    "deberta": (hf.AutoModel, lambda: hf.DebertaV2Config(**_TEXT, **_DEBERTA), _text),
    "vit": (hf.AutoModel, lambda: hf.ViTConfig(**_TEXT, image_size=32, patch_size=8), _fixed_image),
    "segformer": (
        hf.AutoModelForSemanticSegmentation,
        lambda: hf.SegformerConfig(**_SEGFORMER, decoder_hidden_size=16),
        _image,
    ),
    "resnet": (
        hf.AutoModelForImageClassification,
        lambda: hf.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1]),
        _image,
    ),
}


class ByPosition(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def tiny(name):
    """The model, and the arguments of two calls."""
    kind, config, inputs = MODELS[name]
    torch.manual_seed(0)
    model = kind.from_config(config()).eval()
    with torch.no_grad():  # The library's own start is so near zero that attention would hardly matter.
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * (0.2 if weight.ndim == 1 else weight[0].numel() ** -0.5))
    calls = [inputs(2, 7), inputs(3, 12)]
    return ByPosition(model, list(calls[0])), [tuple(call.values()) for call in calls]
