"""Object files of single kernels, on disk for every model and process."""

import contextlib
import json

import tvm
import tvm_ffi
from tvm.target import Target
from tvm_ffi.serialization import from_json_graph_str

from relaxkit.base.errors import RelaxkitError
from relaxkit.storage import cache
from relaxkit.storage.recipes import digest


class KernelCache:
    """For one target and the current PassContext.

    TVM's structural hash has 64 bits, and mixes them weakly. So an entry also holds its IR, to be compared.
    """

    def __init__(self, target: Target, enabled: bool) -> None:
        context = tvm.transform.PassContext.current()
        settings = [
            context.opt_level,
            *map(str, (context.disabled_pass, context.required_pass, context.config)),
        ]
        described = {key: str(value) for key, value in target.export().items() if key != "num-cores"}
        self._scope = json.dumps([cache.VERSIONS, described, settings], sort_keys=True)
        self._enabled = enabled and cache.size_limit() > 0
        self._has_grown = False

    def _key(self, unit: tvm.IRModule) -> str:
        return digest(f"{self._scope}{tvm_ffi.structural_hash(unit)}".encode())

    def find(self, unit: tvm.IRModule) -> bytes | None:
        if self._enabled and (entry := cache.find(self._key(unit), cache.KERNELS)):
            with contextlib.suppress(RelaxkitError, RuntimeError, ValueError):
                if tvm_ffi.structural_equal(from_json_graph_str(entry.read("ir").decode()), unit):
                    return entry.read("object")
        return None

    def keep(self, unit: tvm.IRModule, code: bytes) -> None:
        if self._enabled:
            cache.keep_small(self._key(unit), {"ir": tvm.ir.save_json(unit).encode(), "object": code})
            self._has_grown = True

    def trim(self) -> None:
        if self._has_grown:
            cache.make_room()
