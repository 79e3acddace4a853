"""Ends a call between two kernels, once a condition holds. One thread looks at the conditions of all."""

import contextlib
import numbers
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from relaxkit.base.errors import RelaxkitError
from relaxkit.runtime import native

_SECONDS_BETWEEN_LOOKS = 0.01
_LOOKS_BEFORE_LEAVING = 100

# By thread. While it is empty, a run spends nothing on them.
conditions: dict[int, tuple[Callable[[], bool], ...]] = {}


class _Watcher:
    def __init__(self) -> None:
        self._start_afresh()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._lock, self._is_running = threading.Lock(), False
        self._calls: dict[object, tuple[Callable[[], bool], Any]] = {}

    def _watch(self) -> None:
        idle_looks = 0
        while True:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            with self._lock:
                for condition, flag in self._calls.values():
                    if condition():
                        flag[0] = 1
                idle_looks = 0 if self._calls else idle_looks + 1
                if idle_looks == _LOOKS_BEFORE_LEAVING:
                    self._is_running = False
                    return

    @contextlib.contextmanager
    def watching(self, can_stop: bool) -> Iterator[None]:
        """Around a run, which ends once a condition of this thread holds; or else only does not start."""
        own, support, call = conditions.get(threading.get_ident(), ()), native.Support.loaded(), object()

        def holds() -> bool:
            return any(condition() for condition in own)

        if holds():
            raise RelaxkitError("the run was stopped")
        if not (own and can_stop and support):
            yield
            return
        flag = support.stop_flag()
        try:
            with self._lock:
                self._calls[call] = holds, flag
                if not self._is_running:
                    threading.Thread(target=self._watch, name="relaxkit-watch", daemon=True).start()
                    self._is_running = True
            yield
        finally:
            with self._lock:
                self._calls.pop(call, None)
                flag[0] = 0


watching = _Watcher().watching


@contextlib.contextmanager
def when(condition: Callable[[], bool]) -> Iterator[None]:
    """Once `condition()` is true, this thread's runs inside the block raise."""
    outer = conditions.get(thread := threading.get_ident(), ())
    try:
        conditions[thread] = (*outer, condition)
        yield
    finally:
        conditions[thread] = outer
        if not outer:
            del conditions[thread]


class Timeout(RelaxkitError, TimeoutError):
    """A run took longer than its `timeout`."""


@contextlib.contextmanager
def after(seconds: Any) -> Iterator[None]:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise RelaxkitError(f"timeout must be a number of seconds above 0, got {seconds!r}")
    deadline, passed = time.monotonic() + float(seconds), threading.Event()

    def is_late() -> bool:
        if time.monotonic() > deadline:
            passed.set()
        return passed.is_set()

    try:
        with when(is_late):
            yield
    except RelaxkitError as error:
        if passed.is_set():
            raise Timeout(f"the run was stopped: its timeout of {seconds} seconds has passed") from error
        raise
