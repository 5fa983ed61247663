"""Holding Ctrl-C back during work that could not be taken up again, such as the import of torch."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType


@contextmanager
def uninterrupted(*, is_brief: bool = False) -> Iterator[None]:
    """A first Ctrl-C takes effect when the block ends, and a second at once unless the block `is_brief`."""
    handler, pressed = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def hold(*_: object) -> None:
        pressed.append(True)
        if not is_brief:
            signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is hold:
            signal.signal(signal.SIGINT, handler)
    if pressed:
        signal.raise_signal(signal.SIGINT)


def import_whole(name: str) -> ModuleType:
    """torch refuses a second import after an interrupted one, and other libraries are left half made."""
    with uninterrupted():
        return import_module(name)
