"""Prepares a rank's next rows on a background thread while its loop computes."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextvars import copy_context

import torch

from flink_gpu.compute.training.batching import RowRun, ShuffleBuffer
from flink_gpu.runtime import streams

# Rows go to a GPU in runs of about this size: large enough to use the bus, small beside its memory.
RUN_BYTES = 8 << 20


class Feed:
    """A bounded queue of rows that are converted, shuffled and on the device.

    `source` yields None while it has nothing yet. It is not asked for more while the queue holds
    `capacity` rows, which is how a slow loop back-pressures Flink.
    """

    def __init__(
        self,
        source: Iterator[RowRun | None],
        device: torch.device,
        capacity: int,
        buffer: ShuffleBuffer | None = None,
    ) -> None:
        self._source = source
        self._device = device
        self._capacity = capacity
        self._buffer = buffer
        self._changed = threading.Condition(threading.Lock())
        self._pending: deque[RowRun] = deque()
        self._ready: deque[RowRun] = deque()
        self._taken_of_first = 0
        self._held = 0
        self._finished = self._stopping = self._discarding = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(
            target=copy_context().run, args=(self._run,), name="batch-prefetch", daemon=True
        )
        self._thread.start()

    def wait(self, rows: int, timeout: float | None) -> tuple[int, bool]:
        """Wait until `rows` are ready. Return how many are, and whether they are the last."""
        with self._changed:
            if rows > self._capacity:
                self._capacity = rows
                self._changed.notify_all()
            if self._held < rows:
                self._changed.wait_for(lambda: self._held >= rows or self._finished, timeout)
            if self._error is not None:
                raise self._error
            return self._held, self._finished

    def is_full(self) -> bool:
        return self._held >= self._capacity

    def reserve(self, capacity: int) -> None:
        with self._changed:
            self._capacity = capacity
            self._changed.notify_all()

    def take(self, rows: int) -> list[RowRun]:
        """Remove the first rows, which must be ready. They come as views of the runs that held them."""
        pieces = []
        with self._changed:
            was_full = self.is_full()
            self._held -= rows
            while rows:
                first = self._ready[0]
                piece = first.slice(self._taken_of_first, self._taken_of_first + rows)
                pieces.append(piece)
                rows -= piece.count
                self._taken_of_first += piece.count
                if self._taken_of_first == first.count:
                    self._ready.popleft()
                    self._taken_of_first = 0
            if was_full and not self.is_full():
                self._changed.notify_all()
        if self._device.type == "cuda":
            for piece in pieces:
                piece.use_on(torch.cuda.current_stream(self._device))
        return pieces

    def discard(self) -> None:
        """Throw away what is still to come, so that this rank no longer holds back the producer."""
        with self._changed:
            self._discarding = True
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def leftovers(self) -> Sequence[RowRun]:
        """Stop, and return every row that was read but not taken."""
        self.stop()
        ready = [piece.to_host() for piece in self.take(self.wait(0, 0)[0])]
        return [*ready, *self._pending, *(self._buffer.drain() if self._buffer else [])]

    def _run(self) -> None:
        try:
            streams.copy_for(self._device, "up")
            for rows in self._source:
                if rows is not None and not self._discarding:
                    self._pending.extend(self._buffer.push(rows) if self._buffer else [rows])
                    self._publish()
                if self._stopping:
                    return
            self._pending.extend(self._buffer.drain() if self._buffer else [])
            self._publish()
        except BaseException as error:
            self._error = error
        finally:
            with self._changed:
                self._finished = True
                self._changed.notify_all()

    def _publish(self) -> None:
        while self._pending and not self._stopping:
            run = self._pending.popleft()
            if not run.count:
                continue
            if self._device.type == "cuda":
                limit = max(1, run.count * RUN_BYTES // max(run.nbytes, 1))
                if run.count > limit:
                    self._pending.appendleft(run.slice(limit, run.count))
                run = run.slice(0, limit).to_device(self._device)
                torch.cuda.current_stream(self._device).synchronize()
            with self._changed:
                self._changed.wait_for(lambda: not self.is_full() or self._stopping or self._discarding)
                self._ready.append(run)
                self._held += run.count
                self._changed.notify_all()
