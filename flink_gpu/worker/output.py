"""Where a function's `print` and `logging` go. The Java side is `session/WorkerLog.java`."""

from __future__ import annotations

import json
import logging
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TextIO

import wrapt

_MOST_LINE = 16_000

_current: ContextVar[SessionLog | None] = ContextVar("log", default=None)


class SessionLog:
    """A pipe to the subtask, which writes each line to Flink's log. `echoes` adds the terminal."""

    def __init__(self, echoes: bool) -> None:
        self.echoes = echoes
        self._reading, writing = os.pipe()
        self._pipe = os.fdopen(writing, "w", buffering=1)
        self._lock = threading.RLock()
        self._unfinished: dict[str, str] = {}
        self.path = f"/proc/{os.getpid()}/fd/{self._reading}"

    def hand_over(self) -> None:
        """The subtask has opened the pipe. Without a reader here, writing fails once it has gone."""
        if self._reading >= 0:
            os.close(self._reading)
            self._reading = -1

    def add_text(self, stream: str, text: str) -> None:
        with self._lock:
            *lines, rest = (self._unfinished.pop(stream, "") + text).split("\n")
            if len(rest) > _MOST_LINE:
                lines.append(rest)
            elif rest:
                self._unfinished[stream] = rest
            for line in lines:
                self.add_line("info", line)

    def add_line(self, level: str, text: str) -> None:
        with self._lock, suppress(OSError, ValueError):
            self._pipe.write(json.dumps({"level": level, "text": text}) + "\n")

    def close(self) -> None:
        self.hand_over()
        for stream in list(self._unfinished):
            self.add_text(stream, "\n")
        with suppress(OSError):
            self._pipe.close()


class _LogStream(wrapt.ObjectProxy):
    """Standard output or error, which many sessions share."""

    def write(self, text: str) -> int:
        log = _current.get()
        if log is not None:
            log.add_text(self.name, text)
        return self.__wrapped__.write(text) if log is None or log.echoes else len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))


class _Handler(logging.Handler):
    def __init__(self, terminal: TextIO) -> None:
        super().__init__()
        self._terminal = terminal

    def emit(self, record: logging.LogRecord) -> None:
        try:
            log, text = _current.get(), self.format(record)
            is_problem = record.levelno >= logging.WARNING
            if log is not None:
                level = "error" if record.levelno >= logging.ERROR else "warning" if is_problem else "info"
                log.add_line(level, f"{record.name}: {text}")
            # What installed libraries say in passing stays out of the user's way.
            if (log is None or log.echoes) and (is_problem or "-packages/" not in record.pathname):
                self._terminal.write(text + "\n")
        except Exception:
            self.handleError(record)


def install() -> None:
    """As the handler of last resort, this leaves a function free to set up logging of its own."""
    logging.lastResort = _Handler(sys.stderr)
    logging.root.setLevel(logging.INFO)
    sys.stdout, sys.stderr = _LogStream(sys.stdout), _LogStream(sys.stderr)


@contextmanager
def writing_to(log: SessionLog | None) -> Iterator[None]:
    token = _current.set(log)
    try:
        yield
    finally:
        _current.reset(token)
