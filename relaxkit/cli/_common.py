"""What the subcommands share."""

import argparse
import contextlib
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from relaxkit.base import errors
from relaxkit.base.errors import RelaxkitError
from relaxkit.compiler.progress import on_terminal
from relaxkit.storage.checkpoints import files_of

if TYPE_CHECKING:
    import numpy as np

    from relaxkit.api.model import Model
    from relaxkit.base.signature import TensorSpec
    from relaxkit.generation.text import Tokenizer

_OUTPUT_SUFFIXES = (".npy", ".npz", ".json", ".html", ".rkx")
_QUIET_SECONDS = 0.25
_TOKENS_PER_SAMPLE = 512


def printable(text: object) -> str:
    """One line: names from a model's file must not reach the terminal as control codes."""
    return errors.printable(" ".join(str(text).split()))


def positive(text: str) -> int:
    """An argparse type."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above zero, got {text!r}")
    return int(text)


def _target(text: str) -> Any:
    try:
        return json.loads(text) if text.lstrip().startswith("{") else text
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not JSON: {error}") from error


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    text = "an ONNX, .pt2 or .rkx file, a Transformers model's folder, or hf://OWNER/NAME[@REVISION][/FILE]"
    parser.add_argument("model", metavar="MODEL", help=text)
    parser.add_argument("--target", type=_target, help="cuda, or a TVM target as JSON (default: this CPU)")
    text = "of the matrix products (default: float32); auto chooses for each layer, by --samples"
    parser.add_argument("--precision", default="float32", help=text)
    text = "one call's inputs as .npz, a decoder's text as .txt, or a folder of them; may be repeated"
    parser.add_argument("--samples", action="append", type=Path, metavar="PATH", help=text)
    text = "the relative error to accept: for --precision auto (default: 1e-2), and explain's --verify (1e-3)"
    parser.add_argument("--tolerance", type=float, help=text)
    text = "for text: a tokenizer.json, or its folder or hf:// repository (default: beside the model)"
    parser.add_argument("--tokenizer", type=Path, metavar="PATH", help=text)
    text = "do not compute the outputs at masked positions: they are zero"
    parser.add_argument("--skip-padding", action="store_true", help=text)
    parser.add_argument("--threads", type=positive, help="default: one for each available core")
    parser.add_argument("--disable", action="append", default=[], metavar="FUSION", help="leave a fusion out")
    parser.add_argument("--no-cache", action="store_true", help="neither read nor write the compile cache")


def find_model(args: argparse.Namespace) -> None:
    """`args.model` becomes a local file or folder, and `args.given` keeps what the user wrote."""
    from relaxkit.compiler.sources import hub

    args.given, found = args.model, hub.resolve(args.model)
    if found != Path(args.model):
        args.model = str(found)


def open_model(args: argparse.Namespace, seed: int | None = None) -> "Model":
    """Compile or load the model that `add_model_arguments` describes."""
    with progress(f"opening {Path(args.given).name!r}"):
        from relaxkit.api.model import compile_or_load
        from relaxkit.storage.archive import is_archive

        if is_archive(args.model) and (
            args.target or args.disable or args.skip_padding or args.samples or args.precision != "float32"
        ):
            raise RelaxkitError(
                f"{args.model} is already compiled: options such as --target and --precision do not apply"
            )
        options = {"target": args.target, "precision": args.precision, "disable": args.disable}
        options |= {"seed": seed, "skip_padding": args.skip_padding}
        options |= {"samples": args.samples and _read_samples(args), "tolerance": args.tolerance}
        return compile_or_load(args.model, args.threads, not args.no_cache, **options)


def options_of(args: argparse.Namespace) -> dict[str, Any]:
    """For the commands that compile by themselves."""
    precision = open_model(args).plan if args.samples or args.precision == "auto" else args.precision
    return {"precision": precision} | {
        name: vars(args)[name] for name in ("target", "disable", "skip_padding")
    }


def _read_samples(args: argparse.Namespace) -> list[Any]:
    samples: list[Any] = []
    for given in args.samples:
        for path in sorted([*given.glob("*.npz"), *given.glob("*.txt")]) if given.is_dir() else [given]:
            if path.suffix.lower() == ".txt":
                samples += _token_samples(path, args)
            elif isinstance(arrays := _read_arrays(str(path)), dict):
                samples.append(arrays)
            else:
                raise RelaxkitError(
                    f"{path} has no names: save a sample with numpy.savez, by the inputs' names"
                )
    return samples


def tokenizer_for(args: argparse.Namespace) -> "Tokenizer":
    from relaxkit.generation.text import Tokenizer, folders_beside

    folders = folders_beside(Path(args.model))
    place = args.tokenizer or next((f for f in folders if (f / "tokenizer.json").is_file()), None)
    if place is None:
        raise RelaxkitError(f"there is no tokenizer.json beside {args.given}: name one with --tokenizer")
    return Tokenizer(place, folders)


def _token_samples(path: Path, args: argparse.Namespace) -> list[list[int]]:
    try:
        tokens = tokenizer_for(args).encode(path.read_text("utf-8-sig"))
    except UnicodeError:
        raise RelaxkitError(f"cannot read {path}: it is not UTF-8 text") from None
    return [tokens[at : at + _TOKENS_PER_SAMPLE] for at in range(0, len(tokens), _TOKENS_PER_SAMPLE)]


class _Dim(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, text: Any, option: str | None = None) -> None:
        name, _, size = text.rpartition("=")
        if not name or not size.isdecimal():
            parser.error(f"expected --dim NAME=SIZE, got {text!r}")
        namespace.dim = namespace.dim | {name: int(size)}


def add_dim_argument(parser: argparse.ArgumentParser) -> None:
    """`args.dim` becomes a dict of sizes by name."""
    text = "a symbolic dimension's size, as batch=8, or INPUT:AXIS=SIZE for one without a name"
    parser.add_argument("--dim", action=_Dim, default={}, metavar="NAME=SIZE", help=text)


def sample_inputs(specs: Sequence["TensorSpec"], dims: Mapping[str, int]) -> dict[str, "np.ndarray"]:
    """Seeded normal floats, and ones for other types: a valid token, mask and divisor. Sizes default to 1."""
    import numpy as np

    from relaxkit.base.signature import numpy_dtype

    shapes = {}
    for spec in specs:
        if spec.shape is None:
            raise RelaxkitError(f"the rank of input {spec.name!r} is unknown, so it cannot be made up")
        shapes[spec.name] = [
            f"{spec.name}:{n}" if size is None else size for n, size in enumerate(spec.shape)
        ]
    names = sorted({size for shape in shapes.values() for size in shape if isinstance(size, str)})
    if unknown := [name for name in dims if name not in names]:
        raise RelaxkitError(f"the model has no dimension {unknown[0]!r}; its symbolic dimensions are {names}")
    random, inputs = np.random.default_rng(0), {}
    for spec in specs:
        shape = [dims.get(size, 1) if isinstance(size, str) else size for size in shapes[spec.name]]
        dtype = spec.dtype or "float32"
        try:
            values = random.standard_normal(shape, np.float32) if "float" in dtype else np.ones(shape, bool)
            inputs[spec.name] = values.astype(numpy_dtype(dtype))
        except (MemoryError, ValueError) as error:
            raise RelaxkitError(f"input {spec.name!r} is too large with the shape {shape}") from error
    return inputs


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    text = "NAME=FILE.npy, a .npy file named after its input (or the only one), or a .npz file of several"
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help=text)
    parser.add_argument("-i", "--input", action="append", default=[], help="the same, as an option")


def _read_arrays(path: str) -> Any:
    import numpy as np

    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return dict(loaded)
    except OSError as error:
        raise RelaxkitError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise RelaxkitError(f"cannot read {path}: it is not a .npy or .npz file of numbers") from error


def read_inputs(args: argparse.Namespace, specs: Sequence["TensorSpec"]) -> dict[str, "np.ndarray"]:
    """The arrays that `add_input_arguments` describes."""
    inputs: dict[str, Any] = {}
    for argument in (*args.inputs, *args.input):
        name, path = (
            argument.split("=", 1) if "=" in argument and not Path(argument).exists() else ("", argument)
        )
        arrays = _read_arrays(path)
        if not isinstance(arrays, dict):
            arrays = {name or (specs[0].name if len(specs) == 1 else Path(path).stem): arrays}
        elif name:
            raise RelaxkitError(f"{path} names its own arrays: give it without '{name}='")
        if twice := inputs.keys() & arrays.keys():
            raise RelaxkitError(f"input {min(twice)!r} is given twice")
        inputs |= arrays
    return inputs


def refuse_to_overwrite(output: str | Path | None, args: argparse.Namespace) -> None:
    """Refuse to write over the model, its external data, or a file of inputs."""
    if not output or not os.path.isfile(output):
        return
    given = [*getattr(args, "inputs", ()), *getattr(args, "input", ()), *map(str, args.samples or ())]
    sources = {path: "an input" for argument in given for path in (argument, argument.partition("=")[2])}
    # The model is only opened for an output of a kind that no command writes.
    weights = [] if Path(output).suffix in _OUTPUT_SUFFIXES else _external_data(Path(args.model))
    weights += files_of(Path(args.model)) if os.path.isdir(args.model) else []
    sources |= dict.fromkeys([args.model, *weights], "the model")
    for source, role in sources.items():
        with contextlib.suppress(OSError):
            if Path(output).samefile(source):
                raise RelaxkitError(f"cannot write {output}: it is {role} being read")


def _external_data(model: Path) -> list[Path]:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        tensors = onnx.load(model, "protobuf", load_external_data=False).graph.initializer
    except (OSError, DecodeError):  # Compiling says what is wrong.
        return []
    return [model.parent / item.value for t in tensors for item in t.external_data if item.key == "location"]


def progress(text: str) -> contextlib.AbstractContextManager[None]:
    """On a terminal, show that the block is at work."""
    return on_terminal(text, _QUIET_SECONDS)


def input_maker(args: argparse.Namespace) -> Callable[[Any], Any]:
    """A function from the compiled model to its inputs."""
    if args.dim and (args.inputs or args.input):
        raise RelaxkitError("give input files or --dim, not both")
    return lambda model: read_inputs(args, model.inputs) or sample_inputs(model.inputs, args.dim)
