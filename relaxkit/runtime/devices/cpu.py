"""The CPU as a device."""

from typing import Any

from relaxkit.base import tensors
from relaxkit.base.errors import RelaxkitError
from relaxkit.runtime.devices.device import Device


class Cpu(Device):
    name, target_kind, default_target = "cpu", "llvm", None
    precisions = ("float32", "int16", "bfloat16", "int8", "int4")
    is_host = True
    register_scope = "global"  # Buffers of other scopes come from the heap.

    def complete(self, target: Any) -> Any:
        from tvm.target import codegen

        if (name := target.attrs.get("mcpu")) and name not in codegen.llvm_get_cpu_archlist(target):
            raise RelaxkitError(f"LLVM knows no CPU named {name!r}")  # TVM would only log this.
        return target

    def wrapping_type(self, signed: bool, bits: int, is_product: bool) -> str:
        """One that is too wide to overflow. LLVM narrows the operation again, without the promise."""
        return f"{'u' * (is_product and not signed)}int{2 * bits}"

    def open(self, index: int = 0) -> Any:
        return tensors.CPU
