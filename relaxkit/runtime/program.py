"""Compiled code and its weights, loaded and ready to call from any thread."""

import itertools
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import tvm_ffi

from relaxkit._tvm import interrupts
from relaxkit.base import tensors
from relaxkit.base.errors import BrokenAssumption, RelaxkitError
from relaxkit.base.machine import cpu
from relaxkit.base.signature import format_shape
from relaxkit.base.workers import side_by_side
from relaxkit.runtime import native, stopping, threads
from relaxkit.runtime.device import Device
from relaxkit.runtime.inputs import Binder
from relaxkit.storage import recipes
from relaxkit.storage.archive import Archive
from relaxkit.storage.manifest import Code

# A Relax function that returns nothing. A VM holds its last result, and so a call's memory, until then.
FORGET = "relaxkit_forget"


def obstacle(code: Code) -> str | None:
    """Why this machine's CPU cannot run a program, if it cannot."""
    if code.architecture != cpu.architecture():
        return f"it was compiled for {code.architecture}, and this CPU is {cpu.architecture()}"
    if missing := cpu.missing_features(code.features):
        return f"it was compiled for a CPU with {', '.join(missing)}, which this one lacks"
    return None


def load_weights(archive: Archive, code: Code, device: Any, loaded: Mapping[str, Any]) -> dict[str, Any]:
    """The program's weights as flat tensors by name; those in `loaded` are shared, not read again."""
    wanted = {weight["name"]: weight for weight in code.weights}
    weights = {name: loaded[name] for name in wanted if name in loaded}
    homes = {name: archive.home_of(recipes.section(name)) for name in wanted if name not in loaded}
    in_place = device == tensors.CPU
    spans = {
        name: wanted[name]["bytes"] + -wanted[name]["bytes"] % tensors.ALIGNMENT
        for name, home in homes.items()
        if not (in_place and home and home.can_map(recipes.section(name)))
    }
    # One block in order of use, so that a run walks through it. For a GPU it is only a stop on the way.
    block = tensors.aligned_bytes(sum(spans.values()) if in_place else max(spans.values(), default=0))
    starts = dict(zip(spans, itertools.accumulate(spans.values(), initial=0), strict=False))
    steps = {name: step for name, step in code.recipes.items() if recipes.section(name) not in archive}

    def load(name: str) -> None:
        home, section = homes[name], recipes.section(name)
        data = block[starts.get(name, 0) * in_place :][: wanted[name]["bytes"]]
        if home and name not in spans:
            data = home.mapped(section)
        elif home:
            home.read_into(section, data)
        else:
            (made,) = recipes.Replay(steps, [wanted[name]], lambda n: archive.array(recipes.section(n)))
            data[:] = recipes.as_bytes(made)
        tensor = tensors.borrow(data)
        weights[name] = tensor if in_place else tensors.copy_to(device, tensor)

    list((side_by_side if in_place else map)(load, list(homes)))
    if not all(homes.values()):
        native.release_freed_memory()  # The recipes' ingredients.
    return weights


def flatten(value: Any) -> list[Any]:
    if not isinstance(value, tvm_ffi.Array):
        return [value]
    return [leaf for item in value[:] for leaf in (flatten(item) if type(item) is tvm_ffi.Array else (item,))]


def _describe_failure(error: Exception, names: Iterable[str], arguments: Iterable[Any]) -> str:
    # A failed launch is followed by the source of every kernel.
    message = str(error).partition("// CUDA Source")[0].strip() or type(error).__name__
    # TVM's own shape checks put the compared values and a printed signature before the cause.
    message = re.sub(r"(?s)^.*?ErrorContext\(.*annotation=(.*)\) +", r"a value does not fit \1: ", message)
    shapes = [
        f"{name} {format_shape(argument.shape)}"
        for name, argument in zip(names, arguments, strict=True)
        if isinstance(argument, tvm_ffi.Tensor)
    ]
    listed = ", ".join(shapes[:8] + ["..."] * (len(shapes) > 8))
    return f"{message} (inputs: {listed})" if shapes else message


class Program:
    """One compilation of a model. Concurrent calls each get a VM; they share the code and weights."""

    # TVM's number for the kind of allocator that the VM uses.
    allocator: int
    # Gives the flag that ends this thread's run, if one can be ended.
    stop_flag: Callable[[], Any] | None = None

    @interrupts.kept()
    def __init__(
        self,
        kind: Device,
        archive: Archive,
        thread_count: int,
        siblings: Iterable["Program"] = (),
        gpu: int = 0,
    ) -> None:
        """`siblings` lend the weights they have."""
        code = archive.manifest.program
        assert code is not None
        if reason := obstacle(code):
            raise RelaxkitError(f"this model cannot run here: {reason}")
        self.inputs, self.outputs, self.notes = code.inputs, code.outputs, code.notes
        self.device, self._replayable = kind.open(gpu), code.replayable

        loaded = {
            name: x for other in siblings if other.device == self.device for name, x in other.weights.items()
        }
        with kind.using(self.device):
            self.weights: dict[str, Any] = load_weights(archive, code, self.device, loaded)
        self._weight_tuple = tvm_ffi.Array(
            [tensors.reinterpret(self.weights[w["name"]], w["shape"], w["dtype"]) for w in code.weights]
        )

        self._threads = thread_count
        # An output that the run allocated for it alone is handed over as it is.
        self._fresh, self._needs_alignment = code.fresh, code.needs_alignment
        with kind.using(self.device), kind.loading():
            self._executable = self._load(archive.read("code"))
        self._idle = [self._new_caller()]

    def _load(self, code: bytes) -> Any:
        """The executable, ready for its first VM."""
        raise NotImplementedError

    def _run(self, inputs: Mapping[str, Any], stays: bool, binder: Binder, *rest: Any) -> list[Any]:
        raise NotImplementedError

    def new_vm(self) -> Any:
        """A VM module for this code. Its `main` takes the inputs, then the tuple of weights."""
        vm = self._executable["vm_load_executable"]()
        devices = [self.device] if self.device == tensors.CPU else [self.device, tensors.CPU]
        vm["vm_initialization"](
            *(n for d in devices for n in (int(d.dlpack_device_type()), d.index, self.allocator))
        )
        return vm

    @interrupts.kept()
    def _new_caller(self) -> tuple[Any, ...]:
        try:
            with native.lock:
                vm = self.new_vm()
        except RuntimeError as error:
            raise RelaxkitError(f"the compiled model could not be started: {error}") from error
        return Binder(self.inputs, self.device, self._needs_alignment), vm[FORGET], vm["main"]

    def run(self, inputs: Mapping[str, Any], keep_on_device: bool = False) -> list[Any]:
        """Check the inputs and return the outputs, which share memory with nothing else."""
        try:
            caller = self._idle.pop()
        except IndexError as error:
            interrupts.let_through(error)
            caller = self._new_caller()
        call = object()
        try:
            threads.calls.running.add(call)
            if threads.calls.closed and threading.current_thread() is not threading.main_thread():
                raise SystemExit
            if stopping.conditions:
                outputs = stopping.watched(self.stop_flag, self._run, inputs, keep_on_device, *caller)
            else:
                outputs = self._run(inputs, keep_on_device, *caller)
        except RelaxkitError:
            self._idle.append(caller)
            raise
        else:  # After an interrupt the VM may still be running, so it is not put back.
            self._idle.append(caller)
            return outputs
        finally:
            threads.calls.running.discard(call)

    def _failure(self, error: Exception, arguments: list[Any]) -> RelaxkitError:
        interrupts.let_through(error)
        message = _describe_failure(error, (spec.name for spec in self.inputs), arguments)
        return (BrokenAssumption if BrokenAssumption.ENDING in message else RelaxkitError)(message)

    @staticmethod
    def _to_numpy(value: Any, fresh: bool) -> np.ndarray:
        if not isinstance(value, tvm_ffi.Tensor):
            return np.array(value, np.int64 if isinstance(value, tvm_ffi.Shape) else None)
        array = tensors.to_numpy(value)
        return array if fresh else array.copy()
