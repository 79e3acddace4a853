"""Ctrl-C stays what it is, though TVM turns any exception in a callback into one of its own."""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def _handled_by(stand_in: Callable[..., None]) -> Iterator[None]:
    """Where Python handles SIGINT, `stand_in` gets it meanwhile, with the handler before its arguments."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    own = functools.partial(stand_in, handler)
    try:
        signal.signal(signal.SIGINT, own)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is own:
            signal.signal(signal.SIGINT, handler)


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """What the handler of SIGINT raises inside the block leaves it too, though wrapped or swallowed."""
    raised: list[BaseException] = []

    def noting(handler: Any, *arguments: Any) -> None:
        try:
            handler(*arguments)
        except BaseException as error:
            raised.append(error)
            raise

    try:
        with _handled_by(noting):
            yield
    finally:
        if raised:
            raise raised[0] from None


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """SIGINT takes effect after the block. An import of TVM that is cut short cannot be tried again."""
    calls: list[Any] = []
    try:
        with _handled_by(lambda *call: calls.append(call)):
            yield
    finally:
        for handler, *arguments in calls[:1]:
            handler(*arguments)
