"""The suite through `torch.compile`, beside the same models compiled from their ONNX files."""

import argparse
import functools
import itertools
from typing import Any

import torch

import relaxkit
from benchmarks.exports import EXPORTS
from benchmarks.suite import SUITE, Case, model_path
from benchmarks.timing import checked_error, interleaved, report
from relaxkit.runtime.threads import default_threads


def _measure(case: Case, module: torch.nn.Module, model: relaxkit.Model, args: Any) -> dict[str, Any]:
    arrays = case.inputs()
    tensors = list(map(torch.from_numpy, arrays.values()))
    torch.compiler.reset()
    calls = {"ONNX": lambda: model.run(arrays)[0]}
    # Dynamo keeps what it compiles on a function's code, so each setting gets a function of its own.
    for name, function in {"freeze": lambda *x: module(*x), "Default": lambda *x: module(*x)}.items():
        options = {"freeze": name == "freeze", "strict": True, "threads": args.threads}
        compiled = torch.compile(function, backend="relaxkit", fullgraph=True, options=options)
        calls[name] = functools.partial(compiled, *tensors)
    wanted = module(*tensors).numpy()
    error = max(checked_error(case.title, calls[name]().numpy(), wanted) for name in ("freeze", "Default"))
    seconds = interleaved(calls, args.rounds, args.seconds, settle=0.01)
    times = {f"{name} (ms)": time * 1e3 for name, time in seconds.items()}
    return {
        "Model": case.title,
        **times,
        "freeze / ONNX": seconds["freeze"] / seconds["ONNX"],
        "Error": error,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="only these, such as minilm or vit")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each way in each round")
    args = parser.parse_args()

    cases, rows = [case for case in SUITE if case.model in args.models or not args.models], []
    for name, group in itertools.groupby(cases, lambda case: case.model):
        module, model = EXPORTS[name].make().eval(), relaxkit.compile(model_path(name), threads=args.threads)
        with torch.no_grad():
            rows += [_measure(case, module, model, args) for case in group]
    report("pytorch", rows, threads=args.threads)


if __name__ == "__main__":
    main()
