"""Time a model, by itself or beside ONNX Runtime.

Inputs are made up from --dim unless files are given. Sizes that are left out are 1.
"""

import argparse
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from relaxkit.base.errors import RelaxkitError
from relaxkit.cli import _common, _timing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _common.add_model_arguments(parser)
    _common.add_input_arguments(parser)
    _common.add_dim_argument(parser)
    parser.add_argument("--compare", action="store_true", help="also check against and time ONNX Runtime")
    parser.add_argument(
        "--seconds", type=_timing.seconds, default=2.0, help="spent on each runtime (default: 2)"
    )
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="print JSON, or write it to FILE"
    )


def _onnxruntime(path: str, threads: int, inputs: Mapping[str, Any]) -> Callable[[], Any]:
    try:
        import onnxruntime
    except ImportError as error:
        raise RelaxkitError("--compare needs ONNX Runtime: pip install onnxruntime") from error
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        session.run(None, inputs)
    except Exception as error:  # Its errors share no base class.
        raise RelaxkitError(f"ONNX Runtime cannot run {path}: {error}") from error
    return lambda: session.run(None, inputs)


def _print(report: Mapping[str, Any]) -> None:
    shapes = ", ".join(f"{_common.printable(name)} {shape}" for name, shape in report["inputs"].items())
    print(f"{report['model']}: {shapes}; threads: {report['threads']}")
    for name in filter(report.__contains__, ("relaxkit", "onnxruntime")):
        times = report[name]
        print("{:<12} median {median_ms:.4g} ms, p90 {p90_ms:.4g} ms, {runs} runs".format(name, **times))
    if "speedup" in report:
        print(f"{report['speedup']:.2f}× ONNX Runtime's speed; relative error {report['relative_error']:.1e}")


def run(args: argparse.Namespace) -> None:
    from relaxkit.base.tensors import relative_error
    from relaxkit.storage.archive import is_archive

    if args.compare and (is_archive(args.model) or args.model.endswith(".pt2") or os.path.isdir(args.model)):
        raise RelaxkitError(
            "--compare needs the ONNX file: ONNX Runtime cannot read a .rkx, a .pt2 or safetensors"
        )
    make_inputs = _common.input_maker(args)
    _common.refuse_to_overwrite(args.json, args)
    model = _common.open_model(args)
    inputs = make_inputs(model)
    shapes = {name: list(array.shape) for name, array in inputs.items()}
    report: dict[str, Any] = {"model": args.given, "inputs": shapes, "threads": model.threads}
    with _common.progress("timing"):
        calls: dict[str, Callable[[], Any]] = {"relaxkit": lambda: model.run(inputs)}
        outputs = model.run(inputs)
        if args.compare:
            calls["onnxruntime"] = _onnxruntime(args.model, model.threads, inputs)
            report["relative_error"] = max(map(relative_error, outputs, calls["onnxruntime"]()))
        report |= _timing.interleaved(calls, args.seconds)
    if args.compare:
        report["speedup"] = report["onnxruntime"]["median_ms"] / report["relaxkit"]["median_ms"]
    if args.json == "-":
        print(json.dumps(report, indent=2))
        return
    _print(report)
    if args.json:
        Path(args.json).write_text(json.dumps(report, indent=2) + "\n")
