"""Compile a model and save it as a .rkx file."""

import argparse
import re
from pathlib import Path

from relaxkit.base.errors import RelaxkitError
from relaxkit.cli._common import add_model_arguments, open_model, printable, progress, refuse_to_overwrite


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="default: MODEL with the suffix .rkx")


def run(args: argparse.Namespace) -> None:
    output = Path(args.output or re.sub(r"\.(onnx|pt2|rkx)$", "", args.model) + ".rkx")
    refuse_to_overwrite(output, args)
    if not output.parent.is_dir():  # Found out before the compiling, not after.
        raise RelaxkitError(f"cannot write {output}: the folder {output.parent} does not exist")
    model = open_model(args)
    with progress("saving"):
        model.save(output)
    print(f"wrote {output} ({output.stat().st_size / 1e6:.1f} MB)")
    for role, specs in (("input ", model.inputs), ("output", model.outputs)):
        for spec in specs:
            print(f"  {role} {printable(spec)}")
