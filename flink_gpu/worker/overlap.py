"""A GPU session's three threads: one reads and uploads, one computes, and one downloads and sends."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from flink_gpu.worker.session import Session

T = TypeVar("T")
Job = Callable[[], None]

# Batches that may wait on each side of the one being computed.
_DEPTH = 2


class Overlap(Generic[T]):
    """Iterating gives `items`, which another thread makes ahead of time. `deliver` runs jobs behind.

    A failure on any thread is raised on the computing one. `interrupt` wakes `items` where it waits.
    """

    def __init__(self, items: Iterable[T], context: Session, interrupt: Job) -> None:
        self._context, self._interrupt = context, interrupt
        self._arrivals: queue.SimpleQueue[tuple[T] | None] = queue.SimpleQueue()
        self._room = threading.Semaphore(_DEPTH)
        self._jobs: queue.Queue[tuple[Job, Job] | None] = queue.Queue(2 * _DEPTH)
        self._failure: BaseException | None = None
        self._is_stopping = self._is_exhausted = False
        self._threads = [
            threading.Thread(target=self._read, args=(items,), name="upload", daemon=True),
            threading.Thread(target=self._send, name="download", daemon=True),
        ]

    def __enter__(self) -> Overlap[T]:
        for thread in self._threads:
            thread.start()
        return self

    def __iter__(self) -> Iterator[T]:
        while (arrival := self._arrivals.get()) is not None and self._failure is None:
            self._room.release()
            yield arrival[0]
        self._raise_failure()

    def deliver(self, job: Job) -> None:
        """Run `job` after the earlier ones, once the device has finished what this thread has started."""
        self._raise_failure()
        self._jobs.put((self._context.device.mark(), job))

    def __exit__(self, error: object, *_: object) -> None:
        """Both threads end first, since the ring may be unmapped next."""
        self._is_stopping = True
        self._room.release()
        if not self._is_exhausted:
            self._interrupt()
        self._jobs.put(None)
        for thread in self._threads:
            thread.join()
        if error is None:
            self._raise_failure()

    def _read(self, items: Iterable[T]) -> None:
        try:
            with self._context.in_thread("upload"):
                for item in items:
                    self._arrivals.put((item,))
                    self._room.acquire()
                    if self._is_stopping:
                        return
            self._is_exhausted = True
        except BaseException as failure:
            self._failure = self._failure or failure
        finally:
            self._arrivals.put(None)

    def _send(self) -> None:
        jobs = iter(self._jobs.get, None)
        try:
            with self._context.in_thread("download"):
                for wait, job in jobs:
                    wait()
                    job()
                    del job  # It holds a result on the device.
        except BaseException as failure:
            self._failure = self._failure or failure
            self._arrivals.put(None)
            for _ in jobs:
                pass

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure
