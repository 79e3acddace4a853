"""Import TVM without changing the process."""

import sys


def import_tvm() -> None:
    """Import TVM and take off the `sys.excepthook` it installs, which kills the process's children."""
    hook = sys.excepthook
    try:
        import tvm  # noqa: F401
    finally:
        sys.excepthook = hook
