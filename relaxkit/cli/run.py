"""Run a model on .npy or .npz files."""

import argparse
import zipfile
from pathlib import Path
from typing import Any

from relaxkit.base.errors import RelaxkitError, file_errors
from relaxkit.cli import _common

_VALUES_SHOWN = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _common.add_model_arguments(parser)
    _common.add_input_arguments(parser)
    text = "a .npz file for the outputs by name, or a .npy file for the only one (default: print a summary)"
    parser.add_argument("-o", "--output", metavar="FILE", help=text)
    parser.add_argument("--seed", type=int, help="for random operators (default: another each time)")


def _write(path: Path, outputs: dict[str, Any]) -> None:
    import numpy as np

    from relaxkit.storage.archive import replacing

    # The format has no name for bfloat16 and its kin, all of which float32 holds exactly.
    arrays = {name: a if a.dtype.isbuiltin == 1 else a.astype(np.float32) for name, a in outputs.items()}
    with replacing(path) as file:
        if path.suffix == ".npy":
            np.save(file, *arrays.values())
            return
        with zipfile.ZipFile(file, "w") as bundle:  # np.savez would take an output named "file" for its own.
            for name, array in arrays.items():
                with bundle.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def run(args: argparse.Namespace) -> None:
    import numpy as np

    path = Path(args.output) if args.output else None
    if path and path.suffix not in (".npy", ".npz"):
        raise RelaxkitError(f"cannot write {path}: expected a name that ends in .npy or .npz")
    _common.refuse_to_overwrite(path, args)
    model = _common.open_model(args, args.seed)
    if path and path.suffix == ".npy" and [spec.kind == "sequence" for spec in model.outputs] != [False]:
        what = f"{len(model.outputs)} outputs" if len(model.outputs) != 1 else "a list of tensors"
        raise RelaxkitError(f"the model gives {what}: write them to a .npz file")
    with _common.progress("running"):
        results = model.run(_common.read_inputs(args, model.inputs))
    outputs: dict[str, Any] = {}
    for spec, result in zip(model.outputs, results, strict=True):
        is_list = spec.kind == "sequence"
        outputs |= (
            {f"{spec.name}[{i}]": part for i, part in enumerate(result)} if is_list else {spec.name: result}
        )
    if path:
        with file_errors("write", path):
            _write(path, outputs)
    for name, array in outputs.items():
        values = "" if path else " " + np.array2string(array.reshape(-1), 200, 6, threshold=_VALUES_SHOWN)
        print(f"{_common.printable(name)}: {array.dtype} {list(array.shape)}{values}")
