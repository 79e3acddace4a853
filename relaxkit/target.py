"""The TVM target for the CPU that this process runs on."""

from tvm.target import Target, codegen


def host_target() -> Target:
    """Return an LLVM target with this CPU's instruction sets."""
    return Target({"kind": "llvm", "mcpu": codegen.llvm_get_system_cpu()})
