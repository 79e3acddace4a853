"""A pass instrument that shows what each pass changed."""

import difflib
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import relax
from tvm.ir.instrument import pass_instrument

from relaxkit.base.errors import file_errors
from relaxkit.debug.text import write_text
from relaxkit.passes.backend import STAGES

# These only run other passes.
CONTAINERS = ("relaxkit", "sequential", *STAGES)
# TVM numbers constants as it prints them, so that one change would show on every later line.
_CONSTANT_NUMBER = re.compile(r'metadata\["[\w.]+"\]\[\d+\]')


class Steps:
    """Follows the nesting of passes. A step is a pass that only pipelines and Sequentials enclose."""

    def __init__(self) -> None:
        self._open: list[tuple[str, tvm.IRModule | None]] = []

    def is_step(self, name: str) -> bool:
        return name not in CONTAINERS and all(outer in CONTAINERS for outer, _ in self._open)

    def begin(self, mod: tvm.IRModule, name: str) -> None:
        self._open.append((name, mod.clone() if self.is_step(name) else None))

    def end(self, name: str) -> tvm.IRModule | None:
        """The module as it was before the pass, if that is a step."""
        while self._open:  # An inner pass that raised was never ended.
            opened, before = self._open.pop()
            if opened == name:
                return before
        return None


def changed_functions(before: tvm.IRModule, after: tvm.IRModule) -> dict[str, tuple[Any, Any]]:
    """Each function's old and new form, or None where it is absent."""
    old, new = ({var.name_hint: func for var, func in mod.functions_items()} for mod in (before, after))
    pairs = {
        name: (old.get(name), new.get(name)) for name in sorted({*old, *new}, key=lambda n: (n != "main", n))
    }
    return {
        name: (a, b)
        for name, (a, b) in pairs.items()
        if a is None or b is None or not (a.same_as(b) or tvm_ffi.structural_equal(a, b))
    }


def _lines(func: Any, name: str) -> list[str]:
    script = "" if func is None else _CONSTANT_NUMBER.sub("constant", func.script(name=name))
    return [line for line in script.splitlines() if line and not line.startswith("#")]


@pass_instrument
class ShowChanges:
    """An instrument for a PassContext: print a unified diff after each pass that changes the IR.

    With a `folder`, write NNN_Pass.diff there instead, and the whole module after the pass as NNN_Pass.py.
    `passes` names the ones to show. Printed diffs only name the PrimFuncs that changed, unless `kernels`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        passes: Iterable[str] = (),
        kernels: bool = False,
    ) -> None:
        self._folder = None if folder is None else Path(folder)
        self._only = {passes} if isinstance(passes, str) else set(passes)
        self._kernels = kernels or folder is not None
        self._steps, self._count = Steps(), 0
        with file_errors("write to", folder):
            if self._folder:
                self._folder.mkdir(parents=True, exist_ok=True)

    def enter_pass_ctx(self) -> None:
        self._steps = Steps()

    def run_before_pass(self, mod: tvm.IRModule, info: Any) -> None:
        self._steps.begin(mod, info.name)

    def run_after_pass(self, mod: tvm.IRModule, info: Any) -> None:
        before = self._steps.end(info.name)
        if before is None or (self._only and info.name not in self._only):
            return
        if not (diff := self._diff(before, mod)):
            return
        self._count += 1
        if self._folder is None:
            sys.stdout.write(f"=== {info.name} ===\n{diff}\n")
            return
        if self._count == 1:
            write_text(self._folder / "000_before.py", before.script())
        stem = f"{self._count:03}_" + re.sub(r"[^\w.]+", "_", info.name)[:100]
        write_text(self._folder / f"{stem}.diff", diff + "\n")
        write_text(self._folder / f"{stem}.py", mod.script())

    def _diff(self, before: tvm.IRModule, after: tvm.IRModule) -> str:
        lines: list[str] = []
        for name, (old, new) in changed_functions(before, after).items():
            if self._kernels or isinstance(new if old is None else old, relax.Function):
                sides = _lines(old, name), _lines(new, name)
                lines += difflib.unified_diff(*sides, f"before/{name}", f"after/{name}", n=2, lineterm="")
            else:
                lines.append(
                    f"kernel {name}: {'added' if old is None else 'removed' if new is None else 'changed'}"
                )
        return "\n".join(lines)
