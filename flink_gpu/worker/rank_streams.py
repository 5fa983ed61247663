"""The rows that Flink streams to a gang's rank, with the barriers of its checkpoints between them."""

from __future__ import annotations

import json
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa

from flink_gpu.distributed.gang import BarrierError
from flink_gpu.runtime.batches import ColumnBatch
from flink_gpu.worker.link import Link
from flink_gpu.worker.session import Session
from flink_gpu.worker.sinks import Sink, Spec

_WAIT_SECONDS = 0.05
_REMEMBERED_ABORTS = 16


class _StreamClosedError(BaseException):
    """The body has returned, so there is no point in reading on."""


class RankStream(Sink):
    """A rank's streamed input. While nobody polls, Flink is back-pressured."""

    def __init__(self, spec: Spec, context: Session, link: Link) -> None:
        super().__init__(spec, context, link)
        self._batches: queue.Queue[pa.RecordBatch | BarrierError] = queue.Queue(maxsize=2)
        self._ended = threading.Event()
        self._closed = False
        self._failure: BaseException | None = None

    def poll(self, timeout: float) -> pa.RecordBatch | None:
        """The next batch, or None for "not yet". Raises StopIteration after the last."""
        deadline = time.monotonic() + timeout
        while True:
            self.context.check_cancelled()
            ended = self._ended.is_set()
            with suppress(queue.Empty):
                wait = 0 if ended else min(max(deadline - time.monotonic(), 0), _WAIT_SECONDS)
                if isinstance(batch := self._batches.get(timeout=wait), BarrierError):
                    raise batch
                return batch
            if ended:
                raise self._failure or StopIteration
            if time.monotonic() >= deadline:
                return None

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        with suppress(StopIteration):
            while True:
                if (batch := self.poll(1)) is not None:
                    yield batch

    def write(self, batch: ColumnBatch) -> None:
        self._put(batch.copy_to_arrow())

    def _put(self, item: pa.RecordBatch | BarrierError) -> None:
        while True:
            self._check_open()
            with suppress(queue.Full):
                return self._batches.put(item, timeout=_WAIT_SECONDS)

    def _check_open(self) -> None:
        if self._closed:
            raise _StreamClosedError
        self.context.check_cancelled()

    @contextmanager
    def filled_by(self, feed: Callable[[], None]) -> Iterator[None]:
        def run() -> None:
            try:
                with self.context.in_thread():
                    feed()
            except BaseException as failure:
                self._failure = failure
            self._ended.set()

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._closed = True
            self.link.end_input()
            thread.join()
            self._failure = None  # Its traceback holds the ring.


class CheckpointedStream(RankStream):
    """It is also the rank's `Recovery`."""

    def __init__(self, spec: Spec, context: Session, link: Link) -> None:
        super().__init__(spec, context, link)
        self.state = Path(spec["state"])
        self.aborted: tuple[int, ...] = ()
        self.gauges: dict[str, float] = {}
        self._released = threading.Event()
        context.own_metrics.append(self._metrics)

    def checkpoint(self, number: int) -> None:
        self._released.clear()
        self._put(BarrierError(number))
        while not self._released.wait(_WAIT_SECONDS):
            self._check_open()

    def abort(self, number: int) -> None:
        self.aborted = (*self.aborted, number)[-_REMEMBERED_ABORTS:]

    def release(self) -> None:
        self._released.set()

    def _metrics(self) -> dict[str, float]:
        """JSON has no NaN."""
        return {
            json.dumps(["gpu", name]): value
            for name, value in self.gauges.copy().items()
            if math.isfinite(value)
        }
