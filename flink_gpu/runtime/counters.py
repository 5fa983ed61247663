"""A session's counters, which Flink publishes under these names."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Counters = defaultdict[str, float]

_current: ContextVar[Counters | None] = ContextVar("counters", default=None)


@contextmanager
def counting(counters: Counters) -> Iterator[None]:
    """Direct this thread's counts to `counters`."""
    token = _current.set(counters)
    try:
        yield
    finally:
        _current.reset(token)


def count(name: str, amount: float = 1) -> None:
    counters = _current.get()
    if counters is not None:
        counters[name] += amount


def gauge(name: str, value: float) -> None:
    counters = _current.get()
    if counters is not None:
        counters[name] = value


@contextmanager
def timed(name: str) -> Iterator[None]:
    started = time.perf_counter()
    try:
        yield
    finally:
        count(name, 1e3 * (time.perf_counter() - started))
