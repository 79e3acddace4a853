"""Writes a benchmark model as an ONNX file with symbolic shapes: `python -m benchmarks.exports NAME PATH`."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, **options: Any) -> None:
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x, **self.options)[0]


class WithFullMask(FirstOutput):
    """Without a mask, Transformers uses an operator that the older exporter lacks."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x, attention_mask=torch.ones_like(x), use_cache=False)[0]


class Encoder(FirstOutput):
    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, types: Any = None
    ) -> torch.Tensor:
        extra = {} if types is None else {"token_type_ids": types}
        return self.model(input_ids=input_ids, attention_mask=attention_mask, **extra)[0]


class DecoderWithPast(FirstOutput):
    def forward(self, input_ids: Any, attention_mask: Any, position_ids: Any, past: list[Any]) -> Any:
        cache = hf.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        named = {"attention_mask": attention_mask, "position_ids": position_ids, "past_key_values": cache}
        out = self.model(input_ids, **named, use_cache=True)
        return out.logits, *(t for layer in out.past_key_values.layers for t in (layer.keys, layer.values))


class Tagger(torch.nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.tags = torch.nn.Embedding(1000, width), torch.nn.Linear(2 * width, 10)
        self.qkv = torch.nn.Linear(width, 3 * width)
        self.gru = torch.nn.GRU(width, width, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x := self.embed(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return self.tags(self.gru(x)[0])


@dataclass(frozen=True)
class Export:
    make: Callable[[], torch.nn.Module]
    # "tokens", "text" (tokens and a mask), "decoder", or the shape of one float input.
    inputs: str | tuple[int, ...]
    dynamo: bool = True


def _untrained(config: hf.PretrainedConfig) -> torch.nn.Module:
    """Random weights. BatchNorm gets real statistics, or the activations would fade to subnormals."""
    torch.manual_seed(0)
    model = hf.AutoModelForImageClassification.from_config(config)
    for module in list(model.modules()):
        if isinstance(getattr(module, "pooler", None), torch.nn.AvgPool2d):
            module.pooler = torch.nn.AdaptiveAvgPool2d(1)  # OpenVINO refuses a window larger than the image.
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.uniform_(module.weight, 0.5, 1.5)
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return FirstOutput(model)


def _classifier(name: str) -> torch.nn.Module:
    return FirstOutput(hf.AutoModelForImageClassification.from_pretrained(name))


def _causal(name: str) -> torch.nn.Module:
    return hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


_IMAGE = (3, 224, 224)
_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 224}
EXPORTS = {
    "minilm": Export(
        lambda: Encoder(hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")), "text"
    ),
    "distilgpt2": Export(lambda: FirstOutput(_causal("distilbert/distilgpt2"), use_cache=False), "tokens"),
    "vit": Export(lambda: _classifier("google/vit-base-patch16-224"), _IMAGE),
    "resnet50": Export(lambda: _classifier("microsoft/resnet-50"), _IMAGE),
    "smollm2": Export(lambda: DecoderWithPast(_causal("HuggingFaceTB/SmolLM2-135M-Instruct")), "decoder"),
    "pythia": Export(lambda: DecoderWithPast(_causal("EleutherAI/pythia-160m")), "decoder"),
    "tagger": Export(Tagger, "tokens", dynamo=False),
    "distilbert": Export(
        lambda: Encoder(hf.AutoModel.from_pretrained("distilbert/distilbert-base-uncased")),
        "text",
        dynamo=False,
    ),
    "t5": Export(
        lambda: Encoder(hf.T5EncoderModel.from_pretrained("google/flan-t5-small")), "text", dynamo=False
    ),
    "whisper": Export(
        lambda: FirstOutput(hf.AutoModel.from_pretrained("openai/whisper-tiny").encoder), (80, 3000)
    ),
    "swin": Export(lambda: _untrained(hf.SwinConfig()), _IMAGE, dynamo=False),
    "convnext": Export(lambda: _untrained(hf.ConvNextConfig(layer_scale_init_value=0.5)), _IMAGE),
    "mobilenet": Export(lambda: _untrained(hf.MobileNetV2Config()), _IMAGE, dynamo=False),
    "efficientnet": Export(lambda: _untrained(hf.EfficientNetConfig(**_B0)), _IMAGE),
    "regnet": Export(
        lambda: _untrained(
            hf.RegNetConfig(groups_width=8, depths=[1, 2, 4, 2], hidden_sizes=[48, 104, 208, 440])
        ),
        _IMAGE,
        dynamo=False,
    ),
}

_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
# The suite's architectures, for a machine that can neither download nor, perhaps, use the newer exporter.
UNTRAINED = {
    "minilm": Export(lambda: Encoder(hf.BertModel(hf.BertConfig(**_MINILM))), "text", dynamo=False),
    "distilgpt2": Export(
        lambda: WithFullMask(hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6))),
        "tokens",
        dynamo=False,
    ),
    "vit": Export(lambda: _untrained(hf.ViTConfig(num_labels=1000)), _IMAGE, dynamo=False),
    "resnet50": Export(lambda: _untrained(hf.ResNetConfig(num_labels=1000)), _IMAGE, dynamo=False),
}


def export_decoder(path: str, module: DecoderWithPast) -> None:
    config = module.model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    names = [f"{i}.{part}" for i in range(config.num_hidden_layers) for part in ("key", "value")]
    past = [torch.randn(2, heads, 5, width) for _ in names]
    ids, mask, new = torch.randint(0, 999, (2, 4)), torch.ones(2, 9, dtype=torch.long), {0: "batch", 1: "seq"}
    torch.onnx.export(
        module.eval(),
        (ids, mask, torch.arange(5, 9).repeat(2, 1), past),
        path,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{n}" for n in names)],
        output_names=["logits", *(f"present.{n}" for n in names)],
        dynamic_shapes=(new, {0: "batch", 1: "total"}, new, [{0: "batch", 2: "past"}] * len(names)),
        external_data=False,
    )


def export(path: str, recipe: Export) -> None:
    module = recipe.make().eval()
    if recipe.inputs == "decoder":
        return export_decoder(path, module)
    ids, dims = torch.randint(0, 999, (2, 16)), {0: "batch", 1: "seq"}
    if recipe.inputs == "text":
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids).tril(12)}
    elif recipe.inputs == "tokens":
        inputs = {"x": ids}
    else:
        inputs, dims = {"x": torch.randn(2, *recipe.inputs)}, {0: "batch"}
    shapes = (
        {"dynamic_shapes": (dims,) * len(inputs)}
        if recipe.dynamo
        else {"dynamic_axes": dict.fromkeys(inputs, dims)}
    )
    options = {"input_names": list(inputs), "dynamo": recipe.dynamo, "external_data": False, **shapes}
    torch.onnx.export(module, tuple(inputs.values()), path, **options)


if __name__ == "__main__":
    export(sys.argv[2], EXPORTS[sys.argv[1]])
