"""See what the compiler did, where the time goes, and which step broke a result."""

from relaxkit.tvm_import import import_tvm

import_tvm()

from relaxkit.debug.profiling import profile

__all__ = ["profile"]
