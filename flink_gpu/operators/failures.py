"""Turning Java's exceptions back into this package's errors, without the wall of frames."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from py4j import java_gateway
from py4j.protocol import Py4JJavaError
from pyflink.util.exceptions import JavaException

from flink_gpu.errors import FlinkGpuError, JobError
from flink_gpu.worker.protocol import error_header, error_of

_MARKED = re.compile(r"\[flink-gpu (\w+)\] (.*?) \[/flink-gpu\]", re.DOTALL)
_JAVA_ERRORS = (Py4JJavaError, JavaException)
_FRAME = re.compile(r"\s+(at \S+\(.*\).*|\.\.\. \d+ more)")


def mark(error: FlinkGpuError) -> str:
    """The error as text that survives Flink's wrapping, in the form of Java's `GpuException`."""
    return "[flink-gpu {kind}] {message} [/flink-gpu]".format_map(error_header(error))


def _marked_error(text: str) -> FlinkGpuError | None:
    found = _MARKED.search(text)
    return error_of(found[1], found[2]) if found else None


@cache
def translate_everywhere() -> None:
    """Raise this package's errors from PyFlink's own calls too, such as `execute_insert().wait()`.

    PyFlink converts Java's exceptions at the same point. Those of other origins pass unchanged.
    """
    original = java_gateway.get_return_value

    def get_return_value(*arguments: Any, **keywords: Any) -> Any:
        try:
            return original(*arguments, **keywords)
        except _JAVA_ERRORS as failure:
            error = _marked_error(str(failure))
            if error is None:
                raise
        raise error

    java_gateway.get_return_value = get_return_value


@contextmanager
def flink_failures(action: str) -> Iterator[None]:
    """Report any other failure of Flink's by its root cause."""
    try:
        yield
    except _JAVA_ERRORS as failure:
        lines = [line for line in str(failure).splitlines() if not _FRAME.fullmatch(line)]
        causes = "\n".join(lines).split("\nCaused by: ")
        root = causes[-1].removeprefix(lines[0] + "\n: ").strip()
        if ":" not in root:  # Without a message, only the place says anything.
            root += "".join(str(failure).rpartition(root)[2].splitlines()[1:3]).replace("\t", " ")
        details = "".join(f"\nwithin {cause.splitlines()[0]}" for cause in reversed(causes[1:-1]))
        raise JobError(f"{action} failed: {root}{details}") from None
