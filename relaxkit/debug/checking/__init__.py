"""Checks for those who write and schedule kernels."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, tirx

from relaxkit.base.errors import RelaxkitError
from relaxkit.base.signature import numpy_dtype
from relaxkit.debug.checking import kernel_rules, kernel_runs
from relaxkit.debug.checking.changes import changed_functions
from relaxkit.debug.checking.comparing import Difference, check_tolerance, compare
from relaxkit.debug.reading import ir
from relaxkit.debug.text import printable, table
from relaxkit.passes.core.modules import prim_funcs
from relaxkit.runtime.devices import resolve_target

_UNSCHEDULED = "before scheduling"


@dataclasses.dataclass(frozen=True)
class KernelCheck:
    """True if there are no `problems`. `broken_by` is the first step whose result is wrong.

    `errors` has the relative error after each step that was run; NaN for one that could not be built.
    """

    problems: tuple[str, ...]
    broken_by: str | None = None
    errors: tuple[tuple[str, float], ...] = ()

    def __bool__(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        rows = [("not built" if math.isnan(error) else f"{error:.1e}", step) for step, error in self.errors]
        lines = [table([("error", "step"), *rows], "><")] if rows else []
        return "\n".join([*lines, *map(printable, self.problems or ["No problem was found."])])


def check_calls(mod: tvm.IRModule) -> KernelCheck:
    """Report each `call_tir` whose arguments or declared outputs are not known to fit its kernel."""
    if not isinstance(mod, tvm.IRModule):
        raise RelaxkitError(f"expected an IRModule, got {type(mod).__name__}")
    return KernelCheck(tuple(kernel_rules.wrong_calls(mod)))


def _as_module(kernel: Any) -> tuple[tvm.IRModule, str]:
    if isinstance(kernel, tirx.PrimFunc):
        return tvm.IRModule({"main": kernel}), "main"
    if isinstance(kernel, tvm.IRModule):
        names = [var.name_hint for var in prim_funcs(kernel)]
        if "main" in names or len(names) == 1:
            functions = {var: func for var, func in kernel.functions_items() if var.name_hint in names}
            return tvm.IRModule(functions), "main" if "main" in names else names[0]
    raise RelaxkitError("expected a PrimFunc, or an IRModule whose only or `main` PrimFunc is the kernel")


def _steps(mod: tvm.IRModule, schedule: Any) -> Iterator[tuple[str, tvm.IRModule]]:
    """The module after each primitive that changes it, from replays of ever more of the trace."""
    if not isinstance(schedule, s_tir.Schedule):
        if not callable(schedule):
            raise RelaxkitError(f"schedule must be a Schedule or a function of one, not {schedule!r}")
        write, schedule = schedule, s_tir.Schedule(mod)
        write(schedule)
    trace, previous = schedule.trace, mod
    for count, text in enumerate(trace.as_python(), 1):
        if trace.insts[count - 1].kind.is_pure:
            continue
        replay = s_tir.Schedule(mod, enable_check=False)
        try:
            s_tir.Trace(trace.insts[:count], trace.decisions).apply_to_schedule(replay, remove_postproc=False)
        except (RuntimeError, ValueError) as error:
            raise RelaxkitError(
                f"the schedule was not made from this kernel: `{text}` fails on it"
            ) from error
        if changed_functions(previous, replay.mod):
            yield f"step {count}: {text}", (previous := replay.mod)
    if changed_functions(*(_anonymous(m) for m in (previous, schedule.mod))):
        raise RelaxkitError("the schedule was not made from this kernel: its steps give another result")


def _anonymous(mod: tvm.IRModule) -> tvm.IRModule:
    functions = sorted(mod.functions_items(), key=lambda item: item[0].name_hint)
    return tvm.IRModule(
        {f"f{n}": func.without_attr("global_symbol") for n, (_, func) in enumerate(functions)}
    )


def _misfits(
    buffers: Sequence[Any],
    arrays: Sequence[np.ndarray],
    dims: Mapping[str, Any],
    source: str,
    widest: int = 99,
) -> Iterator[str]:
    """NumPy widens freely, so float64 stands for any float type of at least `widest` bytes."""
    for buffer, array in zip(buffers, arrays, strict=True):
        shape, dtype = kernel_runs.shape_of(buffer, dims), numpy_dtype(ir.dtype_of(buffer.ty))
        if shape != array.shape:
            yield f"buffer {buffer.name} has the shape {shape}, but {source} has {array.shape}"
        widened = array.dtype == np.float64 and "float" in dtype.name and dtype.itemsize >= widest
        if dtype != array.dtype and not widened:
            yield f"buffer {buffer.name} is {dtype}, but {source} is {array.dtype}"


def _expected(reference: Callable[..., Any], inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    result = reference(*(array.copy() for array in inputs))
    return list(map(np.asarray, result if isinstance(result, tuple | list) else [result]))


def check_kernel(
    kernel: tirx.PrimFunc | tvm.IRModule,
    reference: Callable[..., Any],
    schedule: s_tir.Schedule | Callable[[s_tir.Schedule], object] | None = None,
    *,
    dims: Mapping[str, int | float] | None = None,
    inputs: Sequence[np.ndarray] | None = None,
    outputs: int = 1,
    target: Any = None,
    tolerance: float = 1e-4,
) -> KernelCheck:
    """Run a kernel against `reference` as it is written, and again after each step of its schedule.

    Args:
        kernel: Unscheduled. Its last `outputs` buffers are the results.
        reference: Takes the input arrays, and returns the result or a tuple of them.
        schedule: A Schedule that was made from `kernel`, or a function that applies steps to one.
        dims: Values for symbolic dimensions and scalar parameters; by default, small odd numbers.
        inputs: Arrays to use in place of random ones.
        target: An llvm target that this machine can run; by default this CPU.
    """
    check_tolerance(tolerance)
    (mod, name), target = _as_module(kernel), resolve_target(target)
    buffers = list(filter(kernel_rules.is_buffer, mod[name].params))
    if target.kind.name != "llvm":
        raise RelaxkitError(f"kernels are checked on the CPU, not on {target.kind.name}")
    if not 0 < outputs <= len(buffers) or (inputs is not None and len(inputs) + outputs != len(buffers)):
        raise RelaxkitError(
            f"the kernel has {len(buffers)} buffers: they must be its inputs, then its outputs"
        )
    given = [np.asarray(array) for array in inputs or ()]
    sizes, random = kernel_runs.choose_dims(mod[name], dims or {}, given), np.random.default_rng(0)
    given = given or [kernel_runs.random_input(buffer, sizes, random) for buffer in buffers[:-outputs]]

    problems = [*kernel_rules.wrong_axes(mod[name]), *kernel_rules.undeclared_accesses(mod[name], sizes)]
    fatal = list(_misfits(buffers[:-outputs], given, sizes, "the input"))
    if fatal := fatal or kernel_runs.first_overrun(mod, name, target, given, sizes):
        return KernelCheck(tuple(dict.fromkeys(problems + fatal)))
    expected = _expected(reference, given)
    if len(expected) != outputs:
        raise RelaxkitError(f"the reference returns {len(expected)} results, but outputs is {outputs}")
    widest = max((array.itemsize for array in given if "float" in array.dtype.name), default=4)
    problems += _misfits(buffers[-outputs:], expected, sizes, "the reference's result", widest)

    errors: list[tuple[str, float]] = []
    # A schedule may pass through forms that cannot be built, so only one that stays so is at fault.
    fault: tuple[str, str] | None = None
    for step, scheduled in [(_UNSCHEDULED, mod), *(() if schedule is None else _steps(mod, schedule))]:
        try:
            found = compare(kernel_runs.run(scheduled, name, target, given, sizes), expected)
        except kernel_runs.BUILD_ERRORS as error:
            found = Difference(math.nan, f"it cannot be built or run: {str(error).strip().splitlines()[-1]}")
        errors.append((step, found.error))
        if found.error > tolerance:
            fault = step, found.place
            break
        fault = (fault or (step, found.place)) if math.isnan(found.error) else None
    if fault:
        problems.append(f"wrong {'' if fault[0] == _UNSCHEDULED else 'after '}{fault[0]}: {fault[1]}")
    return KernelCheck(tuple(dict.fromkeys(problems)), fault and fault[0], tuple(errors))
