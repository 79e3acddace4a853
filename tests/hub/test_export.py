"""A folder of safetensors gives what Transformers computes from it."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.llama import modeling_llama

import relaxkit
from relaxkit.cli import main
from relaxkit.frontend import transformers as exporter
from relaxkit.frontend.transformers.exporting import to_onnx
from relaxkit.frontend.transformers.loading import load
from relaxkit.generation.batch import open_batch
from relaxkit.generation.decoders import InPlaceDecoder, open_decoder
from relaxkit.passes.core.record import recording
from tests.generation.test_command import LETTERS, write_tokenizer
from tests.hub.models import greedy, padded_batch, random_model, run, saved
from tests.isolation import environment_for
from tests.support import close

PROMPT = [3, 14, 15, 9, 26, 5, 35]
_GROUPED = {"num_key_value_heads": 2}
_GEMMA = _GROUPED | {"head_dim": 32, "sliding_window": 5, "query_pre_attn_scalar": 24}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONG = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
_MIXED = ["sliding_attention", "full_attention", "sliding_attention"]
DECODERS = {
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "llama/3": {"rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 16}, "mlp_bias": True},
    "mistral": _GROUPED | {"sliding_window": 4},
    "smollm3": _GROUPED | {"no_rope_layer_interval": 2},
    "qwen2": _GROUPED | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": _GROUPED | {"head_dim": 32},
    "gemma": {"num_key_value_heads": 1, "head_dim": 32},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3_text": _GEMMA | {"layer_types": _MIXED},
    "phi": {"qk_layernorm": True},
    "phi3": _GROUPED | {"sliding_window": 6},
    "phi3/long": {
        "rope_parameters": _LONG,
        "original_max_position_embeddings": 12,
        "partial_rotary_factor": 0.75,
    },
    "gpt_neox": {},
    "gpt_neox/serial": {"use_parallel_residual": False},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "granite": _GROUPED | {"residual_multiplier": 0.5},
    "olmo2": {},
}
_FILES = [{"dtype": torch.bfloat16, "max_shard_size": "100KB"}, {"dtype": torch.float16}, {}]


@pytest.fixture
def in_process(monkeypatch):
    """A child would import PyTorch and Transformers again."""
    monkeypatch.setattr(exporter, "export", to_onnx)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, saved(random_model("llama", **DECODERS["llama"]), folder)


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama[0], tmp_path / "model")


def with_empty_pasts(inputs, specs):
    """`specs` have a name and a shape."""
    inputs = inputs | {"position_ids": (inputs["attention_mask"].cumsum(1) - 1).clip(0)}
    pasts = {s.name: np.zeros((3, s.shape[1], 0, s.shape[3]), "float32") for s in specs if "past" in s.name}
    return inputs, inputs | pasts


def check_graph(folder, reference):
    """ONNX Runtime runs the export, which is quicker than compiling it."""
    proto = to_onnx(folder)
    proto.opset_import[0].version, proto.ir_version = 23, 10  # It does not know the latest.
    (folder / "graph.onnx").write_bytes(proto.SerializeToString())
    session = onnxruntime.InferenceSession(folder / "graph.onnx")
    inputs, feed = with_empty_pasts(padded_batch(), session.get_inputs())
    close(session.run(["logits"], feed)[0], run(reference, inputs).logits.numpy())
    return proto


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", DECODERS)
def test_decoders_give_the_greedy_tokens(name, tmp_path, in_process):
    files = _FILES[list(DECODERS).index(name) % len(_FILES)]
    reference = saved(random_model(name.partition("/")[0], **DECODERS[name]), tmp_path, **files)
    model = relaxkit.compile(tmp_path)
    assert isinstance(open_decoder(model), InPlaceDecoder)
    assert list(relaxkit.generate(model, PROMPT, 16)) == greedy(reference, PROMPT, 16)


@pytest.mark.slow
@pytest.mark.parametrize("name", DECODERS)
def test_decoders_are_fused_and_batched(name, tmp_path, in_process):
    reference = saved(random_model(name.partition("/")[0], **DECODERS[name]), tmp_path, torch.bfloat16)
    model, padded = relaxkit.compile(tmp_path), padded_batch("left")
    inputs, feed = with_empty_pasts(padded, model.inputs)
    seen = padded["attention_mask"] == 1
    close(model.run(feed)[0][seen], run(reference, inputs).logits.numpy()[seen])
    with recording() as decisions:
        decoder = open_decoder(model)
    fused = [decision.detail for decision in decisions if decision.outcome == "fused"]
    wanted = {"attention": 3, "rope": 0 if name == "gpt2" else 4 if name == "smollm3" else 6}
    if name.startswith(("llama", "qwen", "gemma", "mistral")):
        wanted |= {"qkv": 3, "gated": 3, "norm": 7}
    assert all(sum(kind in each for each in fused) >= count for kind, count in wanted.items()), fused
    assert open_batch(decoder, 2)
    prompts = [PROMPT, [7], PROMPT[:3]]
    assert relaxkit.generate_batch(model, prompts, 12) == [greedy(reference, p, 12) for p in prompts]


def test_alike_layers_are_traced_once_and_weights_stay_in_their_file(llama, folder, monkeypatch):
    traces, forward = [], modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda s, x: traces.append(x) or forward(s, x))
    proto = check_graph(folder, llama[1])
    assert sum(type(x) is not torch.Tensor for x in traces) == 1
    assert {t.name for t in proto.graph.initializer if t.data_location} == set(
        load_file(folder / "model.safetensors")
    )
    assert not any(tensor.raw_data for tensor in proto.graph.initializer)


_DIFFERENCES = {
    "sum": lambda index: index + 1,
    "lookup": lambda index: [1.0, 2.0, 3.0][index],
    "comparison": lambda index: 2.0 if index == 2 else 1.0,
    "truth": lambda index: 2.0 if index else 1.0,
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", _DIFFERENCES)
def test_a_layer_that_reads_its_index_is_not_repeated(name, llama, folder, monkeypatch):
    forward = modeling_llama.LlamaAttention.forward

    def scaled(self, *args, **kwargs):
        result, weights = forward(self, *args, **kwargs)
        return result * _DIFFERENCES[name](self.layer_idx), weights

    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", scaled)
    check_graph(folder, llama[1])


@pytest.mark.slow
def test_layers_that_pass_tensors_aside_are_not_repeated(llama, folder, monkeypatch):
    model, layer = modeling_llama.LlamaModel.forward, modeling_llama.LlamaDecoderLayer.forward

    def remembering(self, x, *args, aside, **kwargs):
        result = layer(self, x, *args, **kwargs) + aside.get("last", 0)
        aside["last"] = x
        return result

    monkeypatch.setattr(modeling_llama.LlamaModel, "forward", lambda *a, **k: model(*a, aside={}, **k))
    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "forward", remembering)
    check_graph(folder, llama[1])


@pytest.mark.slow
def test_code_that_treats_one_token_apart_is_refused(folder, monkeypatch):
    forward = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(
        modeling_llama.LlamaMLP, "forward", lambda s, x: forward(s, x) if x.shape[1] > 1 else x
    )
    with pytest.raises(relaxkit.RelaxkitError, match="another way unless sequence_length > 1"):
        to_onnx(folder)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1, 2])
def test_a_file_with_both_tied_weights(factor, llama, folder):
    tensors = load_file(path := folder / "model.safetensors")
    save_file(
        tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] * factor}, path, {"format": "pt"}
    )
    proto = check_graph(folder, type(llama[1]).from_pretrained(folder, attn_implementation="eager"))
    assert ("lm_head.weight" in {tensor.name for tensor in proto.graph.initializer}) == (factor != 1)


ENCODERS = {
    "bert": ("AutoModel", "last_hidden_state"),
    "bert/masked": ("AutoModelForMaskedLM", "last_hidden_state"),
    "bert/classes": ("AutoModelForSequenceClassification", "logits"),
    "roberta": ("AutoModel", "last_hidden_state"),
    "xlm-roberta": ("AutoModelForTokenClassification", "logits"),
    "distilbert": ("AutoModelForQuestionAnswering", "start_logits"),
    "mpnet": ("AutoModel", "last_hidden_state"),
    "modernbert": ("AutoModel", "last_hidden_state"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ENCODERS)
def test_encoders(name, tmp_path, in_process):
    factory, output = ENCODERS[name]
    settings = {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2} if name == "modernbert" else {}
    reference = saved(random_model(name.partition("/")[0], factory, **settings), tmp_path, torch.float16)
    reference = reference.base_model if output == "last_hidden_state" else reference
    session, inputs = relaxkit.InferenceSession(tmp_path), padded_batch()
    if "token_type_ids" in [each.name for each in session.get_inputs()]:
        inputs["token_type_ids"] = inputs["input_ids"] % 2
    seen = slice(None) if name == "bert/classes" else inputs["attention_mask"] == 1
    close(session.run([output], inputs)[0][seen], run(reference, inputs)[output].numpy()[seen])
    one = {name: array[:1, :1] for name, array in inputs.items()}
    close(session.run([output], one)[0], run(reference, one)[output].numpy())


def write_steps(folder, pooling, *later):
    kinds = {"": "Transformer", "1_Pooling": "Pooling"} | {f"2_{kind}": kind for kind in later}
    steps = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(steps))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "side", "mode", "pool"),
    [
        (
            "bert",
            "right",
            {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False},
            lambda x: x.mean(0),
        ),
        ("bert", "right", {"pooling_mode": "cls"}, lambda x: x[0]),
        ("qwen3", "left", {"pooling_mode_lasttoken": True}, lambda x: x[-1]),
        ("qwen3", "right", {"pooling_mode_lasttoken": True}, lambda x: x[-1]),
    ],
)
def test_sentence_embeddings(kind, side, mode, pool, tmp_path, in_process):
    model = (
        random_model(kind, "AutoModel", type_vocab_size=1)
        if kind == "bert"
        else random_model(kind, **_GROUPED)
    )
    reference, inputs = saved(model, tmp_path).base_model, padded_batch(side)
    write_steps(tmp_path, mode, "Normalize")
    rows = zip(run(reference, inputs)[0].numpy(), inputs["attention_mask"], strict=True)
    pooled = np.stack([pool(states[mask == 1]) for states, mask in rows])
    for skips in {False, kind == "bert"}:
        found = relaxkit.compile(tmp_path, skip_padding=skips).run(inputs)[1]
        close(found, pooled / np.linalg.norm(pooled, axis=1, keepdims=True))
    write_steps(tmp_path, mode, "Dense")
    assert [output.name for output in to_onnx(tmp_path).graph.output] == ["last_hidden_state"]


def configure(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


_OWN_CODE = {"architectures": ["Own"], "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Own"}}
_SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (_OWN_CODE | {"model_type": "own"}, "Own .* never run"),
        (_OWN_CODE, "Own .* never run"),
        ({"model_type": "unheard"}, "LlamaForCausalLM .* 'unheard'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized with awq"),
        pytest.param({"model_type": "mixtral"}, "a mixture of experts", marks=_SLOW),
        ({"is_encoder_decoder": True}, "an encoder and a decoder"),
        ({"layer_types": ["linear_attention"] * 3}, "'linear_attention'"),
        pytest.param(
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
            "LlamaForCausalLM .* values of tensors",
            marks=_SLOW,
        ),
        pytest.param(
            {"intermediate_size": 80}, r"is \[96, 64\], where config.json makes it \[80, 64\]", marks=_SLOW
        ),
        pytest.param({"num_hidden_layers": 4}, "no tensor for 'model.layers.3", marks=_SLOW),
        pytest.param(
            {"model_type": "vit", "architectures": ["ViTModel"]}, "ViTModel .* pixel_values", marks=_SLOW
        ),
        pytest.param(
            {"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM", marks=_SLOW
        ),
    ],
)
def test_refusals(fields, message, folder, in_process):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    configure(folder, **fields)
    with pytest.raises(relaxkit.RelaxkitError, match=message):
        relaxkit.compile(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-1], "cut short"),
        (lambda content: content[:100], "not a safetensors file"),
        (lambda content: b"", "not a safetensors file"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_damaged_weights(damage, message, folder):
    (path := folder / "model.safetensors").write_bytes(damage(path.read_bytes()))
    with pytest.raises(relaxkit.RelaxkitError, match=message):
        relaxkit.compile(folder)


@pytest.mark.slow
def test_command_exports_once_and_imports_nothing_from_the_folder(llama, folder, cache_folder):
    write_tokenizer(folder, letters := LETTERS[:-3] + "VWX")
    (folder / "transformers.py").write_text("raise SystemExit('the folder was imported')")
    wanted = "".join(letters[token] for token in greedy(llama[1], [letters.index(c) for c in "dog"], 8))
    script = "import sys, relaxkit.cli as c; c.main(); "
    script += "assert not any(map(sys.modules.get, ['torch', 'transformers']))"
    command = [sys.executable, "-P", "-c", script, "generate", ".", "dog", "-n8"]
    # The second start could not export.
    for environment in (environment_for("torch"), environment_for("")):
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (0, wanted + "\n"), done.stderr
    done = subprocess.run(
        [*command, "--no-cache"], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert "pip install 'relaxkit[hub]'" in done.stderr


@pytest.mark.slow
def test_session_options_apply(folder, in_process):
    options = onnxruntime.SessionOptions()
    options.add_free_dimension_override_by_name("batch_size", 2)
    assert relaxkit.InferenceSession(folder, options).get_inputs()[0].shape == [2, "sequence_length"]


@pytest.mark.slow
def test_a_saved_model_needs_no_folder(llama, folder, in_process, capsys):
    assert main(["compile", str(folder), "-o", str(folder / "config.json")]) == 1
    assert "it is the model being read" in capsys.readouterr().err
    assert main(["compile", f"{folder}/"]) == 0
    shutil.rmtree(folder)
    assert list(relaxkit.generate(relaxkit.load(f"{folder}.rkx"), PROMPT, 8)) == greedy(llama[1], PROMPT, 8)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(folder, encoding):
    wanted = load(folder)[0].config.to_dict()
    (config := folder / "config.json").write_text(config.read_text(), encoding, newline="\r\n")
    assert load(folder)[0].config.to_dict() | {"_name_or_path": ""} == wanted | {"_name_or_path": ""}
