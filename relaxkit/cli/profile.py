"""Show a model's time by kernel.

Inputs are made up from --dim unless files are given. Sizes that are left out are 1.
"""

import argparse

from relaxkit.cli import _common
from relaxkit.cli._timing import seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _common.add_model_arguments(parser)
    _common.add_input_arguments(parser)
    _common.add_dim_argument(parser)
    parser.add_argument("--seconds", type=seconds, default=1.0, help="spent on timing (default: 1)")
    parser.add_argument("--sites", action="store_true", help="a row for each call, in running order")
    parser.add_argument("--trace", metavar="FILE", help="also write one run as a Chrome trace")


def run(args: argparse.Namespace) -> None:
    inputs = _common.input_maker(args)
    _common.refuse_to_overwrite(args.trace, args)
    options = _common.options_of(args)
    with _common.progress("profiling"):
        from relaxkit.debug import profile

        report = profile(args.model, inputs, threads=args.threads, seconds=args.seconds, **options)
    print(report.table(by_site=args.sites))
    if args.trace:
        report.save_trace(args.trace)
