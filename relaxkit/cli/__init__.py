"""The `relaxkit` command.

Each module here whose name has no leading underscore is a subcommand: its docstring is the help, and
it defines `add_arguments(parser)` and `run(args)`. All are imported, so slow imports belong in `run`.
"""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import NoReturn

import relaxkit
from relaxkit.cli._common import find_model, printable

_INTERRUPTED, _BROKEN_PIPE = 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="relaxkit", description=relaxkit.__doc__)
    parser.add_argument("--version", action="version", version=f"relaxkit {relaxkit.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in sorted(
        found.name for found in pkgutil.iter_modules(__path__) if not found.name.startswith("_")
    ):
        module = importlib.import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run_command=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    # argparse gives up on a list of positional arguments once an option has come between.
    if rest and (not hasattr(args, "inputs") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        args.inputs += rest
    if argv is None and not str(getattr(args, "model", "")).endswith(".pt2"):
        # TVM imports torch wherever it is installed, which takes seconds. Only a .pt2 file needs it.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        if hasattr(args, "model"):
            find_model(args)
        status = args.run_command(args) or 0
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit.
        return _BROKEN_PIPE
    except (relaxkit.RelaxkitError, OSError, MemoryError) as error:
        print(f"relaxkit: error: {printable(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status
