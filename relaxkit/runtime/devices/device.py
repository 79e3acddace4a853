"""What differs between the kinds of device, outside their kernels."""

import contextlib
from typing import Any


class Device:
    # As in a saved model, as TVM's kind of target, and as `compile`'s `target` for any such device.
    name: str
    target_kind: str
    default_target: str | None
    precisions: tuple[str, ...]
    # Whether its memory is the process's own, and its threads those of the pool.
    is_host: bool
    # The storage scope in which a small buffer becomes registers.
    register_scope: str

    def complete(self, target: Any) -> Any:
        """A TVM target of this kind, checked and ready to build for."""
        raise NotImplementedError

    def wrapping_type(self, signed: bool, bits: int, is_product: bool) -> str:
        """A type in which the code generator lets arithmetic on such integers wrap around."""
        raise NotImplementedError

    def open(self, index: int = 0) -> Any:
        """TVM's handle for one such device."""
        raise NotImplementedError

    def using(self, handle: Any) -> contextlib.AbstractContextManager[None]:
        """Makes it this thread's current device."""
        return contextlib.nullcontext()

    def generating(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds code generation."""
        return contextlib.nullcontext()

    def loading(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the loading of code."""
        return contextlib.nullcontext()
