"""Other people's programs on ONNX Runtime, used as their manuals say, and the files that they need."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.suite import FOLDER, model_path
from benchmarks.timing import relative_error

# Opens the program, and returns what uses it once.
Program = Callable[[], Callable[[], Any]]

_SENTENCES = [
    "The lighthouse keeper climbed the stairs every evening before the sun went down.",
    "Ships passed.",
    "A compiler turns a model into machine code once, and then runs it for inputs of any length.",
    "Rain is expected on Tuesday.",
]
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def _download(repository: str, *files: str) -> Path:
    from huggingface_hub import hf_hub_download

    return [Path(hf_hub_download(repository, name)) for name in files][0]  # noqa: RUF015


def _voice() -> Path:
    return _download("rhasspy/piper-voices", _VOICE, f"{_VOICE}.json")


def _exported(repository: str) -> Path:
    if not (folder := FOLDER / "optimum" / repository).exists():
        partial = folder.with_suffix(".partial")
        command = [sys.executable, "-m", "optimum.exporters.onnx", "-m", repository, str(partial)]
        subprocess.run(command, check=True, capture_output=True)
        partial.rename(folder)
    return folder


def _speech() -> np.ndarray:
    """Two sentences with a pause, at 16 kHz. Piper says them once, on whichever runtime is there."""
    if not (path := FOLDER / "speech.npy").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        said = piper()()
        times = np.arange(0, len(said), 22050 / 16000)
        np.save(path, np.pad(np.interp(times, np.arange(len(said)), said), 16000).astype(np.float32))
    return np.load(path)


def fastembed() -> Callable[[], Any]:
    from fastembed import TextEmbedding

    if not (folder := FOLDER / "fastembed").exists():
        names = [
            "onnx/model.onnx",
            "config.json",
            "tokenizer.json",
            "tokenizer_config.json",
            "special_tokens_map.json",
        ]
        (partial := folder.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
        for name in names:
            shutil.copy(_download("Xenova/all-MiniLM-L6-v2", name), partial)
        partial.rename(folder)
    model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=str(folder))
    return lambda: np.stack(list(model.embed(_SENTENCES * 2)))


def piper() -> Callable[[], Any]:
    """Without noise, so that two runtimes can be compared; it is still drawn."""
    from piper import PiperVoice, SynthesisConfig

    voice, config = PiperVoice.load(_voice()), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    text = " ".join(_SENTENCES[::3])
    return lambda: np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text, config)])


def rapidocr() -> Callable[[], Any]:
    import cv2
    from rapidocr_onnxruntime import RapidOCR

    page, reader = np.full((480, 800, 3), 255, np.uint8), RapidOCR()
    for row, text in enumerate(["Compile once", "run 1024 times", "on any processor", "without tuning"]):
        cv2.putText(page, text, (20, 70 + 100 * row), cv2.FONT_HERSHEY_SIMPLEX, 1.6, (0, 0, 0), 3)
    return lambda: [[np.array(box), text, np.array(score)] for box, text, score in reader(page)[0]]


def magika() -> Callable[[], Any]:
    from magika import Magika

    model, files = Magika(), [Path(json.__file__), Path(np._core._multiarray_umath.__file__)]
    return lambda: [[r.output.label, np.array(r.score)] for r in map(model.identify_path, files)]


def silero_vad() -> Callable[[], Any]:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, sound = load_silero_vad(onnx=True), torch.from_numpy(_speech())
    return lambda: str(get_speech_timestamps(sound, model))


def kokoro_model() -> Path:
    return _download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")


def kokoro() -> Callable[[], Any]:
    """The hub's copy has no voices, so the style is a seeded random one.

    Only the sound's length is compared. The model adds up phases and takes angles near their cut, so its
    samples differ by a third even between ONNX Runtime's own levels of optimization.
    """
    from kokoro_onnx import Kokoro

    style = np.random.default_rng(0).normal(0, 0.1, (1, 1, 256)).astype(np.float32)
    np.savez(voices := FOLDER / "voices.npz", seeded=np.repeat(style, 510, axis=0))
    model = Kokoro(str(kokoro_model()), str(voices))
    return lambda: model.create(_SENTENCES[3], "seeded", trim=False)[0].size


def attention_gru() -> Callable[[], Any]:
    """A small tagger with seeded weights, as a user would export it."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model_path("tagger"))
    return lambda: session.run(None, {"x": np.arange(24).reshape(1, 24)})[0]


def _generating(model: Any, inputs: Any, tokenizer: Any) -> Callable[[], Any]:
    def generate() -> list[str]:
        found = (model.generate(**inputs, num_beams=beams, max_new_tokens=40) for beams in (1, 4))
        return [tokenizer.decode(tokens[0], skip_special_tokens=True) for tokens in found]

    return generate


def whisper() -> Callable[[], Any]:
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(folder := _exported("openai/whisper-tiny"))
    inputs = processor(_speech(), sampling_rate=16000, return_tensors="pt")
    return _generating(ORTModelForSpeechSeq2Seq.from_pretrained(folder), inputs, processor)


def t5() -> Callable[[], Any]:
    from optimum.onnxruntime import ORTModelForSeq2SeqLM
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder := _exported("google-t5/t5-small"))
    inputs = tokenizer(f"translate English to German: {_SENTENCES[0]}", return_tensors="pt")
    return _generating(ORTModelForSeq2SeqLM.from_pretrained(folder), inputs, tokenizer)


PROGRAMS: dict[str, Program] = {
    program.__name__: program
    for program in (fastembed, piper, rapidocr, magika, silero_vad, kokoro, whisper, t5, attention_gru)
}


def difference(found: Any, wanted: Any) -> float:
    """The largest relative error among the arrays of a result; infinite if anything else differs."""
    if isinstance(wanted, list) and len(found) == len(wanted):
        return max(difference(*pair) for pair in zip(found, wanted, strict=True))
    if isinstance(wanted, np.ndarray):
        return relative_error(found, wanted)
    return 0.0 if found == wanted else np.inf
