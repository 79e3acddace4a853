"""Ctrl-C stays what it is, though TVM turns any exception in a callback into one of its own."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """What the handler of SIGINT raises inside the block leaves it too, though wrapped or swallowed."""
    handler, raised = signal.getsignal(signal.SIGINT), list[BaseException]()
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def noting(*arguments: Any) -> None:
        try:
            handler(*arguments)
        except BaseException as error:
            raised.append(error)
            raise

    try:
        signal.signal(signal.SIGINT, noting)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is noting:
            signal.signal(signal.SIGINT, handler)
        if raised:
            raise raised[0] from None
