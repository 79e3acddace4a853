"""The child process of `export`. Its arguments are the folder, and a file descriptor for the answer."""

import gc
import os
import sys
from pathlib import Path

from relaxkit.base.errors import RelaxkitError
from relaxkit.frontend.transformers import REFUSED


def _answer(folder: Path) -> tuple[int, bytes]:
    try:
        from relaxkit.frontend.transformers.exporting import to_onnx
    except ImportError as error:
        need = f"{folder} needs PyTorch and Transformers at its first start: pip install 'relaxkit[hub]'"
        return REFUSED, os.fsencode(f"{need} ({error})")
    try:
        return 0, to_onnx(folder).SerializeToString(deterministic=True)
    except RelaxkitError as error:
        return REFUSED, os.fsencode(str(error))


if __name__ == "__main__":
    gc.disable()  # The imports make many objects and little garbage.
    status, answer = _answer(Path(sys.argv[1]))
    with open(int(sys.argv[2]), "wb") as file:
        file.write(answer)
    os._exit(status)  # Unloading PyTorch takes most of a second.
