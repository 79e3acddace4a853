"""From a lowered module to one library. On a CPU each kernel is compiled alone, on all cores, and cached."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from relaxkit.base import tvm_private
from relaxkit.base.cores import available_cores
from relaxkit.compiler import link, progress
from relaxkit.compiler.kernel_cache import KernelCache
from relaxkit.compiler.units import Units
from relaxkit.runtime.devices import device_of

# The sections that hold the code, given the module as the VM is to run it.
Finish = Callable[[tvm.IRModule], dict[str, bytes]]


@contextlib.contextmanager
def generating(module: tvm.IRModule, target: Target, use_cache: bool) -> Iterator[Finish]:
    """Start on a module's kernels. Meanwhile the caller may change its Relax functions, or do other work."""
    device = device_of(target)
    if not device.is_host:
        yield lambda final: {"code": link.link_executable(whole(final, target))}
        return
    context, known = tvm.transform.PassContext.current(), KernelCache(target, use_cache)
    workers = ThreadPoolExecutor(available_cores(), "relaxkit-compile")
    try:
        support, units = workers.submit(link.link_support, use_cache), Units(module)
        build = functools.partial(_object_file, target=target, context=context, known=known)
        # Instruments are not written for threads.
        objects = workers.map(build, units.modules) if not context.instruments else map(build, units.modules)

        def finish(final: tvm.IRModule) -> dict[str, bytes]:
            executable, files = tvm_private.without_kernels(final, target), []
            for number, code in enumerate(objects, 1):
                files.append(code)
                progress.show(f"kernel {number} of {len(units.modules)}")
            return {"code": link.link_kernels(executable, files, units.aliases), "support": support.result()}

        yield finish
    finally:
        workers.shutdown(cancel_futures=True)
        known.trim()


def whole(module: tvm.IRModule, target: Target) -> Any:
    """TVM's own executable, with the kernels in one module."""
    with device_of(target).generating():
        return relax.build(module, target, relax_pipeline=None)


def _object_file(unit: tvm.IRModule, target: Target, context: Any, known: KernelCache) -> bytes:
    if not context.instruments and (code := known.find(unit)) is not None:
        return code
    # A context is current for one thread.
    with contextlib.nullcontext() if context.instruments else context:
        built = tvm.tirx.build(unit, target)
    with tempfile.TemporaryDirectory(prefix="relaxkit-") as folder:
        built.write_to_file(str(path := Path(folder, "kernel.o")))
        code = path.read_bytes()
    known.keep(unit, code)
    return code
