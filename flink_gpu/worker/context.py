"""What the parts of one session share: its subtask, options, device, cache and counters."""

from __future__ import annotations

import logging
import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from flink_gpu.runtime import memory, metrics
from flink_gpu.runtime.cache import BlockCache
from flink_gpu.runtime.devices import Device
from flink_gpu.runtime.discovery import host_memory
from flink_gpu.runtime.options import Options
from flink_gpu.runtime.store import Manifest, Store
from flink_gpu.runtime.stored import StoredRows
from flink_gpu.worker.protocol import Header

logger = logging.getLogger("flink_gpu")


class CancelledError(BaseException):
    """The subtask has gone. Not an `Exception`, so that user code does not swallow it."""


class Context:
    def __init__(self, opening: Header, blobs: Sequence[bytes], cache: BlockCache) -> None:
        self.blobs, self.cache = blobs, cache
        self.options = Options(opening["options"])
        self.task: Mapping[str, Any] = opening["task"]
        self.subtask: int = self.task["index"]
        grant = opening["grant"]
        self.device = Device.parse(grant["device"])
        self.may_fall_back: bool = grant["request"] == "auto"
        self.faults = memory.MemoryFaults(self.options, self.subtask)
        self.cancelled = threading.Event()
        self.resources = ExitStack()
        self._counters: metrics.Counters = defaultdict(float, fallbacks=bool(grant["is_fallback"]))
        self._labels = {"device": grant["device"], "deviceReason": grant["reason"]}
        self._manifests: dict[str, Manifest] = {}

    @property
    def batch_bytes(self) -> int:
        return self.options["gpu.batch.size"]

    def apply_limits(self) -> None:
        """A worker's limits are those of its latest session."""
        options = self.options
        host_limit = options["gpu.cache.host-limit"]
        self.cache.host.set_budget(host_memory() // 8 if host_limit is None else host_limit)
        if self.device.is_accelerator:
            allowed = memory.apply_limit(self.device, options["gpu.memory.limit"])
            device_limit = options["gpu.cache.device-limit"]
            self.cache.device.set_budget(allowed // 2 if device_limit is None else min(device_limit, allowed))

    @contextmanager
    def in_thread(self) -> Iterator[None]:
        """Make this thread one of the session's: with a CUDA stream, and counted."""
        with metrics.counting(self._counters), self.device.own_stream():
            yield

    def check_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise CancelledError

    def open_table(self, reference: Mapping[str, str], device: Device | None = None) -> StoredRows:
        """A persisted table, which stays leased until the session ends."""
        generation = reference["generation"]
        if generation not in self._manifests:
            store = Store(reference["root"])
            self._manifests[generation] = store.manifest(generation)
            self.resources.enter_context(store.lease(generation))
        return StoredRows(self._manifests[generation], self.cache, device or self.device)

    def note_fallback(self, reason: str) -> None:
        metrics.count("fallbacks")
        self._labels = {"device": "cpu", "deviceReason": reason}
        logger.warning("flink-gpu: %s, and continues on the CPU.", reason)

    def metrics(self) -> dict[str, Any]:
        counts = {name: round(value) for name, value in list(self._counters.items())}
        gauges = {"deviceMemoryBytes": memory.allocated_bytes(self.device), "workerPid": os.getpid()}
        return counts | gauges | self._labels
