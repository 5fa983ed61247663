"""Spreads tiles over the CPU's cores.

BLAS threads share a tall, thin product badly, SciPy's sparse products use one core, and the idle threads
of NumPy and torch spin against each other. Whole tiles on single-threaded libraries avoid all three.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from flink_gpu.runtime.thread_pools import thread_pools

T = TypeVar("T")
R = TypeVar("R")

_this_thread = threading.local()


def thread_count(device: torch.device) -> int:
    """How many tiles `map_tiles` works on at once."""
    return torch.get_num_threads() if device.type == "cpu" and not hasattr(_this_thread, "pooled") else 1


def map_tiles(function: Callable[[T], R], tiles: Iterable[T], device: torch.device) -> Iterator[R]:
    """Like `map`, in order, with a few tiles in flight. `function` must not call a collective."""
    threads = thread_count(device)
    tiles = iter(tiles)
    first = list(itertools.islice(tiles, 2 if threads > 1 else 0))
    if len(first) < 2:
        yield from map(function, itertools.chain(first, tiles))
        return
    with _BLAS.single_threaded():
        futures = (_pool(threads).submit(function, tile) for tile in itertools.chain(first, tiles))
        yield from results_in_order(futures, ahead=2 * threads)


def results_in_order(futures: Iterable[Future[R]], ahead: int) -> Iterator[R]:
    """Draw only so far `ahead` of the one that is awaited. `Executor.map` would start them all at once."""
    running: deque[Future[R]] = deque()
    for future in futures:
        running.append(future)
        if len(running) > ahead:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    def prepare() -> None:
        _this_thread.pooled = True
        torch.get_num_threads()  # torch sets a thread's OpenMP limit on first use; get in after it.
        thread_pools("openmp").limit(limits=1)

    return ThreadPoolExecutor(threads, "flink-gpu-tile", prepare)


class _BlasLimit:
    """BLAS has one thread count for the process, so the last caller to leave restores it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._callers = 0
        self._limit: Any = None

    @contextmanager
    def single_threaded(self) -> Iterator[None]:
        with self._lock:
            if self._callers == 0:
                self._limit = thread_pools("blas").limit(limits=1)
            self._callers += 1
        try:
            yield
        finally:
            with self._lock:
                self._callers -= 1
                if self._callers == 0:
                    self._limit.restore_original_limits()


_BLAS = _BlasLimit()
