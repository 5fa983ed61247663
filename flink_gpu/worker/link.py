"""A session's connection to its subtask: what arrives, and batches going back through the ring."""

from __future__ import annotations

import gc
import queue
import threading
import time
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from flink_gpu.errors import WorkerError
from flink_gpu.runtime import metrics
from flink_gpu.runtime.batches import Batch
from flink_gpu.worker.codec import Encoding
from flink_gpu.worker.context import CancelledError, Context
from flink_gpu.worker.protocol import Channel, Frame, Header
from flink_gpu.worker.ring import Ring

_METRICS_SECONDS = 0.1


class Link:
    """A thread always drains the socket, so neither side can block the other's writes."""

    def __init__(self, channel: Channel, context: Context) -> None:
        self._channel, self._context = channel, context
        self._inboxes: dict[str, queue.SimpleQueue[Frame | None]] = {
            name: queue.SimpleQueue() for name in ("work", "free", "mapped", "peers")
        }
        self.ring: Ring | None = None
        self.settled: range | None = None
        """Bytes of the ring that will not change until the subtask has read the next batch."""
        self._metrics_due = 0.0
        self._slots_received = self._slots_answered = 0
        threading.Thread(target=self._listen, daemon=True).start()

    def offer(self, ring: Ring, description: Header) -> None:
        """Say that the session is ready, and wait until the subtask has mapped the ring."""
        self.ring = ring
        for slot in range(ring.slots):
            self._inboxes["free"].put(({"slot": slot}, b""))
        geometry = {"slots": ring.slots, "slot_bytes": ring.slot_bytes, "batch_bytes": ring.batch_bytes}
        self.send({"type": "ready", "ring": ring.path, **geometry, **description})
        self.receive("mapped")

    def release_ring(self) -> None:
        """Give the ring's memory back now, since an idle worker may never collect its garbage."""
        if self.ring is not None:
            memory, self.ring = weakref.ref(self.ring.memory), None
            # A failure's traceback is often in a reference cycle, with the session's arrays.
            if memory() is not None:
                gc.collect()

    def receive(self, inbox: str = "work") -> Frame:
        frame = None if self._context.cancelled.is_set() else self._inboxes[inbox].get()
        if frame is None:
            raise CancelledError
        return frame

    def end_input(self) -> None:
        """Wake the thread that waits for work, as if the input had ended."""
        self._inboxes["work"].put(({"type": "end"}, b""))

    def send(self, header: Header, payload: Any = b"") -> None:
        kind = header["type"]
        self._slots_answered += kind == "consumed"
        # While more messages are sure to follow, the counts can wait for one of those.
        is_last = kind != "batch" and (kind != "consumed" or self._slots_answered == self._slots_received)
        if is_last or time.monotonic() > self._metrics_due:
            header = {**header, "metrics": self._context.metrics(is_final=kind in ("answered", "finished"))}
            self._metrics_due = time.monotonic() + _METRICS_SECONDS
        try:
            self._channel.send(header, payload)
        except OSError:
            raise CancelledError from None

    def send_batch(self, batch: Batch) -> None:
        """Send rows in as many slots as they need. A row that no slot holds travels in the frame."""
        assert self.ring is not None
        encoding = Encoding.of(batch)
        size, room = encoding.size, self.ring.slot_bytes
        if size > room and batch.rows > 1:
            for piece in batch.pieces(max(1, batch.rows * self.ring.batch_bytes // size)):
                self.send_batch(piece)
            return
        slot = self.receive("free")[0]["slot"]
        payload = np.empty(size if size > room else 0, np.uint8)
        with metrics.timed("transferMillis"):
            if len(payload):
                layout = encoding.write(payload)
            else:
                layout = encoding.write(self.ring.memory, self.ring.output_start(slot), self.settled)
        metrics.count("bytesOut", size)
        self.send({"type": "batch", "slot": slot, **layout}, payload)

    def await_delivery(self) -> None:
        """Wait until the subtask has read every batch."""
        assert self.ring is not None
        for free in [self.receive("free") for _ in range(self.ring.slots)]:
            self._inboxes["free"].put(free)

    def _listen(self) -> None:
        with suppress(EOFError, WorkerError):
            while True:
                frame = self._channel.receive()
                self._slots_received += frame[0]["type"] == "batch"
                self._inboxes.get(frame[0]["type"], self._inboxes["work"]).put(frame)
        self._context.cancelled.set()
        for inbox in self._inboxes.values():
            inbox.put(None)
