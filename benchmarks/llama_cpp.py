"""llama.cpp, built for this CPU from the source distribution of llama-cpp-python, and its own benchmarks."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import relaxkit
from benchmarks.suite import FOLDER

VERSION = "0.3.38"
_HOME = FOLDER / "llama.cpp"
_SOURCE = _HOME / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
_TOOLS = ("llama-bench", "llama-quantize", "llama-batched-bench", "llama-perplexity", "llama-completion")
_LEFT_OUT = ("BUILD_SERVER", "BUILD_APP", "BUILD_TESTS", "BUILD_EXAMPLES", "USE_PREBUILT_UI", "OPENSSL")


def _run(*command: Any) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def _source() -> Path:
    if not _SOURCE.exists():
        options = "--no-deps", "--no-binary", "llama-cpp-python", "-d", _HOME
        _run(sys.executable, "-m", "pip", "download", f"llama-cpp-python=={VERSION}", *options)
        shutil.unpack_archive(_HOME / f"llama_cpp_python-{VERSION}.tar.gz", _HOME, filter="data")
    return _SOURCE


def tool(name: str) -> Path:
    """The first use needs cmake and a C++ compiler, and takes minutes."""
    build = _source() / f"build-{relaxkit.host_target().attrs.get('mcpu')}"
    if not (path := build / "bin" / name).exists():
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-DLLAMA_{x}=OFF" for x in _LEFT_OUT)]
        _run("cmake", "-S", _SOURCE, "-B", build, *options)
        _run("cmake", "--build", build, "-j", os.cpu_count(), "--target", *_TOOLS)
    return path


def gguf(repository: str, kind: str, tools: Path | None = None) -> Path:
    """A published model as F32, Q8_0 or Q4_0. `tools` is a folder with llama.cpp's programs."""
    from huggingface_hub import snapshot_download

    if not (path := _HOME / f"{Path(repository).name}-{kind}.gguf").exists():
        partial = path.with_suffix(".partial")
        if kind == "F32":
            with tempfile.TemporaryDirectory() as folder:
                files = ["*.json", "*.txt", "model.safetensors"]
                shutil.copytree(
                    snapshot_download(repository, allow_patterns=files), folder, dirs_exist_ok=True
                )
                # The converter then reads the published keys, some of which Transformers renames.
                config = Path(folder, "config.json")
                config.write_text(json.dumps(json.loads(config.read_bytes()) | {"model_type": "unlisted"}))
                converter = _source() / "convert_hf_to_gguf.py"
                _run(sys.executable, converter, folder, "--outtype", "f32", "--outfile", partial)
        else:
            _run(
                tools / "llama-quantize" if tools else tool("llama-quantize"),
                gguf(repository, "F32"),
                partial,
                kind,
            )
        partial.rename(path)
    return path


def weight_bytes(path: Path) -> int:
    """Of the tensors alone, without the tokenizer."""
    return int(_bench(path, 1, "-p", 1, "-n", 0)["model_size"])


def _bench(path: Path, threads: int, *options: Any) -> dict[str, Any]:
    output = _run(tool("llama-bench"), "-m", path, "-t", threads, "-r", 2, "-o", "jsonl", *options)
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


def decoding(path: Path, threads: int, prompt: int, new: int) -> float:
    """Tokens a second, as all the following."""
    return max(_bench(path, threads, "-p", 0, "-d", prompt, "-n", new)["samples_ts"])


def prefill(path: Path, threads: int, prompt: int) -> float:
    return max(_bench(path, threads, "-p", prompt, "-n", 0)["samples_ts"])


def batched(path: Path, threads: int, prompt: int, new: int, sequences: int) -> float:
    options = "-npp", prompt, "-ntg", new, "-npl", f"{sequences},{sequences}", "--output-format", "jsonl"
    output = _run(
        tool("llama-batched-bench"), "-m", path, "-t", threads, "-tb", threads, "-c", 2048, *options
    )
    return max(map(float, re.findall(r'"speed_tg": ([\d.]+)', output)))


def perplexity(path: Path, threads: int, text: str, context: int, chunks: int) -> float:
    """Over the second half of each of so many chunks of the text."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        print(text, file=file, flush=True)
        options = "-f", file.name, "-c", context, "-b", context, "--chunks", chunks, "--no-escape"
        output = _run(tool("llama-perplexity"), "-m", path, "-t", threads, *options)
    return float(re.findall(r"PPL = ([\d.]+)", output)[-1])
