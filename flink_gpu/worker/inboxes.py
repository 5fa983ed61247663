"""What a session's subtask sends, sorted by kind."""

from __future__ import annotations

import os
import select
import threading
import weakref
from collections import deque
from collections.abc import Callable

from flink_gpu.errors import WorkerError
from flink_gpu.worker.protocol import Channel, Frame
from flink_gpu.worker.session import CancelledError


class Inboxes:
    """Whichever thread needs a message reads the socket, since waking another costs more than a small batch.

    `cancelled` is set as soon as the subtask hangs up, even while nobody reads.
    """

    def __init__(self, channel: Channel, cancelled: threading.Event) -> None:
        self._channel, self._cancelled = channel, cancelled
        self._frames: dict[str, deque[Frame]] = {
            name: deque() for name in ("work", "free", "mapped", "peers")
        }
        self.batches_received = 0
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._is_reading = False
        self._followers = 0
        self._alarm = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        weakref.finalize(self, os.close, self._alarm)
        self._readable = select.poll()
        for source in (channel, self._alarm):
            self._readable.register(source, select.POLLIN)
        self._unread = select.poll()
        self._unread.register(channel, select.POLLIN)
        threading.Thread(target=self._await_hang_up, daemon=True).start()

    def put(self, inbox: str, frame: Frame) -> None:
        self._frames[inbox].append(frame)
        self.wake()

    def wake(self) -> None:
        """Have the waiting threads look again."""
        with self._lock:
            self._changed.notify_all()
        os.eventfd_write(self._alarm, 1)

    def has(self, inbox: str) -> bool:
        return bool(self._frames[inbox])

    def read_arrived(self) -> None:
        self.read_until(lambda: not self._unread.poll(0))

    def get(self, inbox: str) -> Frame:
        frames = self._frames[inbox]
        if not frames or self._cancelled.is_set():
            self.read_until(frames.__len__)
        return frames.popleft()

    def read_until(self, is_done: Callable[[], object]) -> None:
        while True:
            with self._lock:
                while self._is_reading and not (is_done() or self._cancelled.is_set()):
                    self._followers += 1
                    self._changed.wait()
                    self._followers -= 1
                if self._cancelled.is_set():
                    raise CancelledError
                if is_done():
                    return
                self._is_reading = True
            try:
                self._read()
            except (EOFError, WorkerError):
                self._cancelled.set()
            finally:
                with self._lock:
                    self._is_reading = False
                    if self._followers:
                        self._changed.notify_all()

    def _read(self) -> None:
        if (frame := self._channel.take()) is None:
            for source, _ in self._readable.poll():
                if source == self._alarm:
                    os.eventfd_read(source)
                else:
                    self._channel.read()
            frame = self._channel.take()
        while frame is not None:
            kind = frame[0]["type"]
            self.batches_received += kind == "batch"
            self._frames.get(kind, self._frames["work"]).append(frame)
            frame = self._channel.take()

    def _await_hang_up(self) -> None:
        hang_up = select.poll()
        hang_up.register(self._channel, select.POLLRDHUP)
        hang_up.poll()
        self._cancelled.set()
        self.wake()
