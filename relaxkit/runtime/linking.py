"""Turn compiled code into shared libraries, with the system's C compiler."""

import functools
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm.support import cc

from relaxkit.errors import RelaxkitError


class LinkError(RelaxkitError):
    """There is no linker, or it failed."""


def _compiler() -> str:
    name = cc.get_cc()
    if not name or not shutil.which(name):
        raise LinkError(
            f"no linker was found ({f'{name!r} does not exist' if name else 'no gcc, clang or cc on PATH'}): "
            "install a C compiler, such as Debian's gcc and libc6-dev, or name one in CC"
        )
    return name


def _link(write: Callable[[str], object]) -> bytes:
    try:
        with tempfile.TemporaryDirectory(prefix="relaxkit-") as folder:
            library = Path(folder, "library.so")
            write(str(library))
            return library.read_bytes()
    except (OSError, RuntimeError) as error:
        causes = [line for line in str(error).splitlines()[1:] if line.strip() and "warning" not in line] or [
            str(error)
        ]
        raise LinkError(f"the linker failed: {causes[0]}") from error


def link_executable(executable: Any) -> bytes:
    """The kernels and the VM's bytecode as one library."""
    compiler = _compiler()
    return _link(
        lambda path: executable.export_library(
            path, workspace_dir=str(Path(path).parent), cc=compiler, options=["-s", "-lm"]
        )
    )


def link_support() -> bytes:
    """pool.c and heap.c as one library."""
    return _support_by(_compiler())


@functools.cache
def _support_by(compiler: str) -> bytes:
    headers = [tvm.libinfo.find_include_path(), *tvm_ffi.libinfo.include_paths()]
    options = ["-O2", "-pthread", *(f"-I{folder}" for folder in headers)]
    # g++ takes each file for C++ unless told otherwise just before it.
    sources = [
        word for name in ("pool.c", "heap.c") for word in ("-x", "c", str(Path(__file__).with_name(name)))
    ]
    return _link(lambda path: cc.create_shared(path, [*sources, "-ldl"], options, cc=compiler))
