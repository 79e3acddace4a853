"""Ends a call between two kernels, once a condition holds. One thread looks at the conditions of all."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from relaxkit.runtime import native

_SECONDS_BETWEEN_LOOKS = 0.01
_LOOKS_BEFORE_LEAVING = 100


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
    def when(self, condition: Callable[[], bool]) -> Iterator[None]:
        """Once `condition()` is true, this thread's runs inside the block raise."""
        support, call = native.Support.loaded(), object()
        flag = support.stop_flag() if support else [0]
        try:
            with self._lock:
                self._calls[call] = condition, flag
                if not self._is_running:
                    threading.Thread(target=self._watch, name="relaxkit-watch", daemon=True).start()
                    self._is_running = True
            yield
        finally:
            with self._lock:
                self._calls.pop(call, None)
                flag[0] = 0


when = _Watcher().when
