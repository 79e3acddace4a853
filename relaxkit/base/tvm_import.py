"""Import TVM without changing the process."""

import contextlib
import functools
import importlib.util
import os
import sys
import threading
from pathlib import Path


def import_tvm() -> None:
    """Import TVM and take off the `sys.excepthook` it installs, which kills the process's children."""
    hook = sys.excepthook
    try:
        with contextlib.ExitStack() as after:
            if "tvm" not in sys.modules and os.environ.get("TVM_USE_RUNTIME_LIB") != "1":
                after.callback(_start_on_backtraces().join)
            import tvm  # noqa: F401
    finally:
        sys.excepthook = hook


def _start_on_backtraces() -> threading.Thread:
    """The first C++ exception reads every library's symbols, and importing TVM throws some.

    That is a third of the import, and needs no GIL. The libraries come first: it holds the loader's lock.
    """
    import tvm_ffi

    def throw() -> None:
        with contextlib.suppress(TypeError):
            tvm_ffi.get_global_func("runtime.TVMTensorCreateView")()

    load_runtime()
    with contextlib.suppress(OSError, RuntimeError):
        _load("tvm_compiler", "RTLD_LOCAL")
        _load("tvm_runtime_extra", "RTLD_LOCAL")
    (thread := threading.Thread(target=throw)).start()
    return thread


@functools.cache
def load_runtime() -> None:
    """`import tvm` takes longer than loading a model, and the VM needs only this one library."""
    if "tvm" not in sys.modules:
        _load("tvm_runtime", "RTLD_GLOBAL")


def _load(library: str, mode: str) -> None:
    import tvm_ffi

    spec = importlib.util.find_spec("tvm")
    folders = [Path(folder, "lib") for folder in (spec and spec.submodule_search_locations) or ()]
    tvm_ffi.libinfo.load_lib_ctypes("tvm", library, mode, extra_lib_paths=folders)
