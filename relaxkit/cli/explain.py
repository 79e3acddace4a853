"""Show what is fused, which kernels run, what nearly fused, and what the model costs.

Budgets are formulas in the symbolic dimensions, or numbers for those that --dim gives.
"""

import argparse
from pathlib import Path

from relaxkit.base.errors import RelaxkitError
from relaxkit.cli import _common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _common.add_model_arguments(parser)
    _common.add_dim_argument(parser)
    parser.add_argument("--html", metavar="FILE", help="also draw the graph before and after, as one page")
    parser.add_argument("--all", action="store_true", help="name every node, and draw every layer")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--diff", action="store_true", help="first print what each pass changed in the IR")
    instead.add_argument("--dump", metavar="FOLDER", help="write the IR and a diff after each pass")
    text = "instead, run the model after each pass, and name the first that changes the result"
    instead.add_argument("--verify", action="store_true", help=text)
    _common.add_input_arguments(parser)


def _verify(args: argparse.Namespace) -> int:
    from relaxkit.debug import verify

    if args.html:
        raise RelaxkitError("give --html or --verify, not both")
    tolerance, options = 1e-3 if args.tolerance is None else args.tolerance, _common.options_of(args)
    with _common.progress("verifying"):
        verdict = verify(args.model, _common.input_maker(args), tolerance=tolerance, **options)
    print(verdict)
    return 0 if verdict else 1


def run(args: argparse.Namespace) -> int:
    if args.verify:
        return _verify(args)
    if args.inputs or args.input:
        raise RelaxkitError("input files are read only by --verify")
    _common.refuse_to_overwrite(args.html, args)
    from relaxkit.debug import ShowChanges, explain

    import tvm  # isort: skip

    options = _common.options_of(args)
    instruments = [ShowChanges(args.dump)] if args.diff or args.dump else []
    with tvm.transform.PassContext(instruments=instruments):
        report = explain(args.model, dims=args.dim, **options)
    print(report.text(every_node=args.all))
    if args.html:
        report.save_html(args.html, Path(args.given).name, fold=not args.all)
    return 0
