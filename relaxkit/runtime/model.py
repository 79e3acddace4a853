"""A compiled model."""

import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tvm
from tvm import relax

import relaxkit
from relaxkit.errors import RelaxkitError


class Model:
    """A compiled model; see `relaxkit.compile`."""

    def __init__(self, executable: Any, names: list[str], threads: int) -> None:
        self._main = relax.VirtualMachine(executable, tvm.cpu())["main"]
        self._names = names
        self._lock = threading.Lock()
        self.threads = threads

    def run(self, inputs: Mapping[str, Any]) -> list[np.ndarray]:
        """Return the outputs, in the graph's order."""
        if set(inputs) != set(self._names):
            raise RelaxkitError(f"expected inputs {self._names}, got {list(inputs)}")
        tensors = [tvm.runtime.tensor(np.asarray(inputs[name])) for name in self._names]
        with self._lock:
            cpus = sorted(os.sched_getaffinity(0))
            os.environ["TVM_NUM_THREADS"] = str(len(cpus))
            tvm.get_global_func("runtime.config_threadpool")(-3, self.threads, list(map(str, cpus)))
            try:
                return [tensor.numpy() for tensor in _flatten(self._main(*tensors))]
            except (RuntimeError, ValueError, AssertionError) as error:
                raise RelaxkitError(str(error)) from error


def _flatten(value: Any) -> Iterator[Any]:
    if isinstance(value, tvm.ir.Array):
        for item in value:
            yield from _flatten(item)
    else:
        yield value


def compile(
    source: Any, target: Any = None, precision: str = "float32", threads: int | None = None, **options: Any
) -> Model:
    """Compile an ONNX model or an IRModule; `options` go to `get_pipeline`."""
    module = source if isinstance(source, tvm.IRModule) else relaxkit.from_onnx(source)
    target = relaxkit.host_target() if target is None else tvm.target.Target(target)
    options.pop("cache", None)
    pipeline = relaxkit.get_pipeline(target, precision=precision, **options)
    executable = relax.build(module, target, relax_pipeline=pipeline)
    names = [param.name for param in module["main"].params]
    return Model(executable, names, threads or len(os.sched_getaffinity(0)))
