"""Import TVM without changing the process."""

import functools
import importlib.util
import sys
from pathlib import Path


def import_tvm() -> None:
    """Import TVM and take off the `sys.excepthook` it installs, which kills the process's children."""
    hook = sys.excepthook
    try:
        import tvm  # noqa: F401
    finally:
        sys.excepthook = hook


@functools.cache
def load_runtime() -> None:
    """`import tvm` takes longer than loading a model, and the VM needs only this one library."""
    import tvm_ffi

    if "tvm" not in sys.modules:
        spec = importlib.util.find_spec("tvm")
        folders = [Path(folder, "lib") for folder in (spec and spec.submodule_search_locations) or ()]
        tvm_ffi.libinfo.load_lib_ctypes("tvm", "tvm_runtime", "RTLD_GLOBAL", extra_lib_paths=folders)
