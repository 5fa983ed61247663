"""A session's connection to its subtask: what arrives, and batches going back through the ring."""

from __future__ import annotations

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from flink_gpu.runtime import counters
from flink_gpu.runtime.batches import ColumnBatch
from flink_gpu.worker.codec import Encoding
from flink_gpu.worker.inboxes import Inboxes
from flink_gpu.worker.protocol import Channel, Frame, Header, encode
from flink_gpu.worker.ring import Ring
from flink_gpu.worker.session import CancelledError, Session

_METRICS_SECONDS = 0.1


class Link:
    """One thread at a time sends."""

    def __init__(self, channel: Channel, context: Session) -> None:
        self._channel, self._context = channel, context
        self._inboxes = Inboxes(channel, context.cancelled)
        self.ring: Ring | None = None
        self.settled: range | None = None
        """Bytes of the ring that will not change until the subtask has read the next batch."""
        self._metrics_due = 0.0
        self._slots_answered = 0
        self._unsent = b""

    def offer(self, ring: Ring, description: Header) -> None:
        """Say that the session is ready, and wait until the subtask has mapped the ring."""
        self.ring = ring
        for slot in range(ring.slots):
            self._inboxes.put("free", ({"slot": slot}, b""))
        geometry = {"slots": ring.slots, "slot_bytes": ring.slot_bytes, "batch_bytes": ring.batch_bytes}
        log = self._context.log
        self.send({"type": "ready", "ring": ring.path, "log": log and log.path, **geometry, **description})
        self.receive("mapped")
        if log is not None:
            log.hand_over()

    def release_ring(self) -> None:
        """Give the ring's memory back now, since an idle worker may never collect its garbage."""
        if self.ring is not None:
            memory, self.ring = weakref.ref(self.ring.memory), None
            # A failure's traceback is often in a reference cycle, with the session's arrays.
            if memory() is not None:
                gc.collect()

    def receive(self, inbox: str = "work") -> Frame:
        return self._inboxes.get(inbox)

    def end_input(self) -> None:
        """Wake the thread that waits for work, as if the input had ended."""
        self._inboxes.put("work", ({"type": "end"}, b""))

    def send(self, header: Header, payload: Any = b"") -> None:
        kind = header["type"]
        self._slots_answered += kind == "consumed"
        # While more messages are sure to follow, the counts can wait for one of those.
        if kind == "consumed":
            if self._unsent and self._slots_answered == self._inboxes.batches_received:
                self._inboxes.read_arrived()
            is_last = self._slots_answered == self._inboxes.batches_received
        else:
            is_last = kind != "batch"
        if is_last or time.monotonic() > self._metrics_due:
            header = {**header, "metrics": self._context.metrics(is_final=kind in ("answered", "finished"))}
            self._metrics_due = time.monotonic() + _METRICS_SECONDS
        self._unsent += encode(header, len(payload))
        # The slot's `consumed` follows at once, and one write wakes the subtask once.
        if not (kind == "batch" and self.settled and not len(payload) and self._inboxes.has("free")):
            self._flush(payload)

    def _flush(self, payload: Any = b"") -> None:
        frames, self._unsent = self._unsent, b""
        try:
            (self._write_while_reading if len(payload) else self._channel.write)(frames, payload)
        except OSError:
            raise CancelledError from None

    def _write_while_reading(self, frames: bytes, payload: Any) -> None:
        """The subtask may be stuck in a long write of its own."""
        with ThreadPoolExecutor(1) as writer:
            sent = writer.submit(self._channel.write, frames, payload)
            sent.add_done_callback(lambda _: self._inboxes.wake())
            self._inboxes.read_until(sent.done)
        sent.result()

    def send_batch(self, batch: ColumnBatch) -> None:
        """Send rows in as many slots as they need. A row that no slot holds travels in the frame."""
        assert self.ring is not None
        encoding = Encoding.of(batch)
        size, room = encoding.size, self.ring.slot_bytes
        if size > room and batch.rows > 1:
            for piece in batch.pieces(max(1, batch.rows * self.ring.batch_bytes // size)):
                self.send_batch(piece)
            return
        slot = self.receive("free")[0]["slot"]
        ring, started = self.ring, time.perf_counter()
        payload: Any = b""
        if size > room:
            payload = np.empty(size, np.uint8)
            layout = encoding.write(payload)
        else:
            layout = encoding.write(ring.memory, ring.output_start(slot), self.settled, ring.address)
        counters.count("transferMillis", 1e3 * (time.perf_counter() - started))
        counters.count("bytesOut", size)
        self.send({"type": "batch", "slot": slot, **layout}, payload)

    def await_delivery(self) -> None:
        """Wait until the subtask has read every batch."""
        assert self.ring is not None
        self._flush()
        for free in [self.receive("free") for _ in range(self.ring.slots)]:
            self._inboxes.put("free", free)
