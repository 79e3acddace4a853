"""What `relaxkit generate` costs at its first and at a later start, for models of real size, in int4.

The models are downloaded, exported or written first. Each then gets an empty cache.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks import llama_cpp
from benchmarks.suite import FOLDER, model_path
from benchmarks.timing import report
from relaxkit.compiler.sources.hub import resolve

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUESTION, THREADS, ROUNDS = "Why is the sky blue?", 2, 3


@dataclass(frozen=True)
class Cost:
    """`wait` is the seconds until the first text. The others count child processes too."""

    wait: float
    cpu: float
    megabytes: float
    text: str


def cost_of(*command: Any, environment: Mapping[str, str] | None = None) -> Cost:
    start, pipes = time.perf_counter(), {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process: Any = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, env=environment, **pipes)
    text = process.stdout.read(1)
    wait, text = time.perf_counter() - start, text + process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"this failed: {' '.join(map(str, command))}")
    return Cost(wait, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000, text.decode(errors="replace"))


def random_llama(layers: int, width: int, inner: int, words: int) -> Path:
    """A checkpoint in bfloat16. No two tensors are equal, or they would be packed once."""
    if (folder := FOLDER / f"llama-{layers}x{width}").exists():
        return folder
    shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (words, width)) | {"model.norm": (width,)}
    own = dict.fromkeys((f"self_attn.{name}_proj" for name in "qkvo"), (width, width))
    own |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    own |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,))
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(layers) for name, shape in own.items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    (partial := folder.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(0).standard_normal(max(map(math.prod, shapes.values())) + len(shapes), "f")
    values = (noise / 50).astype(ml_dtypes.bfloat16)
    with (partial / "model.safetensors").open("wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        for shift, shape in enumerate(shapes.values()):
            part = values[shift:][: math.prod(shape)]
            file.write((part + np.ones(1, part.dtype) if len(shape) == 1 else part).view("u1"))
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": layers}
    config |= {"hidden_size": width, "intermediate_size": inner, "vocab_size": words}
    (partial / "config.json").write_text(json.dumps(config | {"num_attention_heads": width // 128}))
    return partial.rename(folder)


MODELS: dict[str, Callable[[], Any]] = {
    "1.7B": lambda: resolve(f"hf://{LARGE}") and f"hf://{LARGE}",
    "135M-onnx": lambda: model_path("smollm2"),
    "7B-random": lambda: random_llama(32, 4096, 11008, 49152),
    "4-layers": lambda: random_llama(4, 256, 512, 49152),
    "32-layers": lambda: random_llama(32, 256, 512, 49152),
}


def _measure(name: str, tools: Path | None) -> dict[str, Any]:
    command = [sys.executable, "-m", "relaxkit", "generate", MODELS[name](), "--chat", QUESTION, "-n", 8]
    command += ["--precision", "int4", "--threads", THREADS, "--tokenizer", resolve(f"hf://{SMALL}")]
    peer = None
    if name == "1.7B":
        program = tools / "llama-completion" if tools else llama_cpp.tool("llama-completion")
        prompt = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
        peer = [program, "-m", llama_cpp.gguf(LARGE, "Q4_0", tools), "-p", prompt, "-n", 8, "-t", THREADS]
        peer += ["--temp", 0, "-c", 2048, "-no-cnv", "--no-display-prompt", "--no-warmup"]
    with tempfile.TemporaryDirectory(dir=FOLDER) as cache:
        limit = {"RELAXKIT_CACHE_MB": "600"} if name == "135M-onnx" else {}
        environment = os.environ | {"RELAXKIT_CACHE_DIR": cache} | limit
        first, later, theirs = cost_of(*command, environment=environment), [], []
        for _ in range(ROUNDS):
            later.append(cost_of(*command, environment=environment))
            theirs += [cost_of(*peer)] if peer else []
        size = sum(path.stat().st_size for path in Path(cache).rglob("*") if path.is_file())
    if any(cost.text != first.text for cost in later):
        raise SystemExit(f"{name} says something else at a later start")
    print(f"{name}: {first.text!r}", *(f"llama.cpp: {cost.text!r}" for cost in theirs[:1]), file=sys.stderr)
    return {
        "Model": name,
        "First start (CPU s)": first.cpu,
        "Wait (s)": first.wait,
        "Peak (MB)": first.megabytes,
        "Cache (MB)": size / 1e6,
        "Later start (CPU s)": statistics.median(cost.cpu for cost in later),
        "Its wait (s)": statistics.median(cost.wait for cost in later),
        "llama.cpp's (s)": statistics.median(cost.wait for cost in theirs) if theirs else "",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"only some of {', '.join(MODELS)}")
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR", help="its programs, in place of a build")
    args = parser.parse_args()
    report("starts", [_measure(name, args.llama_cpp) for name in args.models or MODELS])


if __name__ == "__main__":
    main()
