"""The benchmark models: their cached ONNX files, and inputs for them."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "relaxkit-benchmarks"
_PUBLISHED = {"minilm": "onnx/model.onnx", "minilm_int8": "onnx/model_quantized.onnx"}


@dataclass(frozen=True)
class Case:
    title: str
    model: str
    # Of the token ids if it has two axes, and otherwise of the float input.
    shape: tuple[int, ...]

    def inputs(self) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(0)
        if len(self.shape) > 2:
            return {"x": rng.standard_normal(self.shape, np.float32)}
        ids = rng.integers(1000, 20000, self.shape)
        if self.model == "distilgpt2":
            return {"x": ids}
        types = {"token_type_ids": np.zeros_like(ids)} if self.model in _PUBLISHED else {}
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), **types}


_IMAGE = (1, 3, 224, 224)
SUITE = [
    Case("MiniLM 1×16", "minilm", (1, 16)),
    Case("MiniLM 1×128", "minilm", (1, 128)),
    Case("MiniLM 8×128", "minilm", (8, 128)),
    Case("DistilGPT-2 1×64", "distilgpt2", (1, 64)),
    Case("ViT-base", "vit", _IMAGE),
    Case("ResNet-50", "resnet50", _IMAGE),
]
QUANTIZED = [Case(f"Quantized MiniLM {n}×128", "minilm_int8", (n, 128)) for n in (1, 8)]
OTHERS = [
    Case("DistilBERT 1×128", "distilbert", (1, 128)),
    Case("Flan-T5-small encoder 1×128", "t5", (1, 128)),
    Case("Whisper-tiny encoder", "whisper", (1, 80, 3000)),
    Case("Swin-T", "swin", _IMAGE),
    Case("ConvNeXt-T", "convnext", _IMAGE),
    Case("MobileNetV2", "mobilenet", _IMAGE),
    Case("EfficientNet-B0", "efficientnet", _IMAGE),
    Case("RegNetY", "regnet", _IMAGE),
]
OCR = [
    Case("RapidOCR's detector", "ch_PP-OCRv4_det_infer", (1, 3, 640, 480)),
    Case("RapidOCR's recognizer", "ch_PP-OCRv4_rec_infer", (1, 3, 48, 320)),
]


def model_path(name: str) -> Path:
    """The model's ONNX file, downloaded or exported the first time."""
    if name in [case.model for case in OCR]:
        package = importlib.metadata.distribution("rapidocr-onnxruntime")
        return Path(package.locate_file(f"rapidocr_onnxruntime/models/{name}.onnx"))
    path, partial = FOLDER / f"{name}.onnx", FOLDER / f"{name}.partial.onnx"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        if name in _PUBLISHED:
            from huggingface_hub import hf_hub_download

            shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", _PUBLISHED[name]), partial)
        else:  # In another process: PyTorch's threads would stay in this one.
            command = [sys.executable, "-m", "benchmarks.exports", name, str(partial)]
            subprocess.run(command, check=True, cwd=Path(__file__).parents[1])
        partial.replace(path)
    return path


def genai_model(repository: str, precision: str, accuracy_level: int = 4) -> Path:
    """As the builder of onnxruntime-genai writes it for a CPU, with its tokenizer and settings beside it."""
    if not (folder := FOLDER / "genai" / f"{repository}-{precision}-{accuracy_level}").exists():
        partial = folder.with_name(f"{folder.name}.partial")
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", repository, "-e", "cpu"]
        command += ["-p", precision, "-o", str(partial), "-c", str(FOLDER / "genai" / "downloads")]
        command += ["--extra_options", "hf_token=false", f"accuracy_level={accuracy_level}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        partial.rename(folder)
    return folder / "model.onnx"
