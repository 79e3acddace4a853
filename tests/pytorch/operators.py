"""PyTorch's operator samples (`op_db`), run through `torch.compile` and compared with eager PyTorch.

    python -m tests.pytorch.operators                 # all; goes on where an interrupted run stopped
    python -m tests.pytorch.operators add wrong       # again for these operators or outcomes
    python -m tests.pytorch.operators --fresh --docs  # all anew, then rewrite the table in the docs

A case is one operator in one type. Its samples are compiled together, as one function.
"""

import argparse
import collections
import functools
import json
import random
import re
import sys
import warnings
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

from tests.isolation import isolated
from tests.pytorch.support import Watch, assert_same

ROOT = Path(__file__).parents[2]
TABLE = re.compile(r"(<!-- operators -->\n).*(<!-- end -->)", re.DOTALL)
TYPES = ("float32", "int64", "bool")
SAMPLES = 16
OUTCOMES = {
    "compiled": "Right, and compiled whole",
    "partly": "Right, and partly run by PyTorch",
    "fallback": "Right, and run by PyTorch",
    "nothing": "Right, with nothing to compute, or not handed to the backend",
    "skipped": "No sample that PyTorch's own `aot_eager` backend gets right",
    "wrong": "**Wrong**",
    "refused": "**Refused**",
    "crashed": "**Crashed**",
}
_WORST_FIRST = ("wrong", "refused", "partly", "fallback", "compiled", "nothing")


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return {".".join(filter(None, (info.name, info.variant_test_name))): info for info in op_db}


def cases(types=TYPES):
    return [
        f"{name}:{dtype}"
        for name, info in operators().items()
        for dtype in types
        if getattr(torch, dtype) in info.supported_dtypes("cpu")
    ]


def _copied(sample):
    def copy(x):
        if x.layout != torch.strided:
            return x.clone()
        storage = x.untyped_storage().clone()  # With what lies around it, which `as_strided` reads.
        return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())

    return pytree.tree_map_only(torch.Tensor, copy, sample)


def _samples(info, dtype, count):
    torch.manual_seed(0)
    found = [((s.input, *s.args), s.kwargs) for s in info.sample_inputs("cpu", dtype)]
    return random.Random(0).sample(found, min(count, len(found)))


def _operator(info):
    """Some are wrapped in a function that seeds the generator, which Dynamo does not trace."""
    if "wrapper_set_seed" not in getattr(getattr(info.op, "__code__", None), "co_names", ()):
        return info.op
    scope = info.op.__globals__ | {"wrapper_set_seed": lambda op, *args, **kwargs: op(*args, **kwargs)}
    return type(info.op)(info.op.__code__, scope, closure=info.op.__closure__, argdefs=info.op.__defaults__)


def _call(function, samples):
    torch.manual_seed(0)
    return function(samples := _copied(samples)), samples


def _compare(info, samples, backend, dynamic=False):
    """Raises unless results and arguments end as in eager mode."""
    operator = _operator(info)

    def run(samples):
        return [operator(*arguments, **options) for arguments, options in samples]

    torch.compiler.reset()
    found = _call(torch.compile(run, backend=backend, dynamic=dynamic), samples)
    assert_same(found, _call(run, samples), values=not info.has_nondeterministic_output, strides=False)


def _passes(*arguments):
    try:
        _compare(*arguments)
    except Exception:
        return False
    return True


def _differ_only_together(info, samples, dynamic):
    together = _passes(info, samples, "aot_eager", dynamic)
    return not together and all(_passes(info, [sample], "aot_eager", dynamic) for sample in samples)


def _judge(info, samples, dynamic):
    with Watch() as watch:
        try:
            _compare(info, samples, "relaxkit", dynamic)
        except AssertionError as error:
            return "wrong", str(error)
        except Exception as error:
            return "refused", f"{type(error).__name__}: {error}"
    if watch.fallbacks:
        return "partly" if watch.models else "fallback", "\n".join(watch.fallbacks)
    return "compiled" if watch.models else "nothing", ""


def outcome(case, count=SAMPLES, dynamic=False):
    """One of OUTCOMES, and details."""
    name, dtype = case.split(":")
    info = operators()[name]
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        samples = _samples(info, getattr(torch, dtype), count)
        result = _judge(info, samples, dynamic) if samples else ("skipped", "")
        # Where one sample breaks the graph, Dynamo hands over none. And tracing changes how many random
        # numbers some samples draw, which moves those of the next.
        if result[0] == "nothing" or (result[0] == "wrong" and _differ_only_together(info, samples, dynamic)):
            singly = [_judge(info, [sample], dynamic) for sample in samples]
            result = min(singly, key=lambda found: _WORST_FIRST.index(found[0]))
        if result[0] in ("wrong", "refused"):  # Perhaps in PyTorch's tracing, which every backend depends on.
            fair = [sample for sample in samples if _passes(info, [sample], "aot_eager", dynamic)]
            if len(fair) < len(samples):
                result = _judge(info, fair, dynamic) if fair else ("skipped", result[1])
    return result


def table(results):
    counts = collections.Counter((kind, case.split(":")[1]) for case, (kind, _) in results.items())
    lines = [f"| PyTorch {torch.__version__.partition('+')[0]} | {' | '.join(TYPES)} | All |"]
    lines.append("| --- |" + " ---: |" * (len(TYPES) + 1))
    for kind, title in OUTCOMES.items():
        row = [counts[kind, dtype] for dtype in TYPES]
        lines.append(f"| {title} | {' | '.join(f'{count:,}' for count in (*row, sum(row)))} |")
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("only", nargs="*", help="operators, or outcomes such as 'wrong', to run again")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "operators.jsonl")
    parser.add_argument("--fresh", action="store_true", help="forget earlier results")
    parser.add_argument("--docs", action="store_true", help="rewrite the table in docs/pytorch.md")
    parser.add_argument("--samples", type=int, default=SAMPLES, help="the most to draw for a case")
    parser.add_argument("--types", nargs="+", default=TYPES)
    parser.add_argument("--dynamic", action="store_true", help="make every size symbolic")
    options = parser.parse_args()
    options.results.parent.mkdir(exist_ok=True)
    if options.fresh or not options.results.exists():
        options.results.write_text("")
    results = dict(map(json.loads, options.results.read_text().splitlines()))
    wanted = set(options.only or ["new"])
    if unknown := wanted - {*operators(), *OUTCOMES, "new"}:
        parser.error(f"no case matches {sorted(unknown)}")
    selected = [c for c in cases(options.types) if wanted & {c.split(":")[0], results.get(c, ["new"])[0]}]

    import relaxkit.integrations.torch.backend  # noqa: F401  (once here, not in every child)

    torch.set_num_threads(1)
    judge = functools.partial(outcome, count=options.samples, dynamic=options.dynamic)
    with options.results.open("a") as log:
        for case, result in isolated(judge, selected):
            results[case] = result
            print(json.dumps([case, result]), file=log, flush=True)
            if result[0] in ("wrong", "refused", "crashed"):
                print(f"{result[0]} {case}: {' '.join(result[1].split())[:300]}", flush=True)
    totals = collections.Counter(kind for kind, _ in results.values())
    print(dict(totals), f"of {len(cases(options.types))}")
    if options.docs:
        page = ROOT / "docs" / "pytorch.md"
        page.write_text(TABLE.sub(lambda match: match[1] + table(results) + match[2], page.read_text()))
    return 1 if totals["wrong"] or totals["refused"] or totals["crashed"] else 0


if __name__ == "__main__":
    sys.exit(main())
