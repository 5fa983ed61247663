"""What the parts of one session share: its subtask, options, device, cache and counters."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

from flink_gpu.runtime import counters, memory
from flink_gpu.runtime.blobs import Blob
from flink_gpu.runtime.devices import Device, Role
from flink_gpu.runtime.options import Options
from flink_gpu.storage.block_store import BlockStore
from flink_gpu.storage.cache import BlockCache
from flink_gpu.storage.following import Follower
from flink_gpu.storage.location import open_store
from flink_gpu.storage.table_rows import StoredRows
from flink_gpu.worker import output
from flink_gpu.worker.account import Account
from flink_gpu.worker.leftovers import Leftovers
from flink_gpu.worker.protocol import Header, shortened

_LEAST_HAND_OVER_SECONDS = 20
# Asking torch for the pool's size takes as long as a small batch.
_MEMORY_GAUGE_SECONDS = 0.25
_MOST_REASON = 2000
logger = logging.getLogger("flink_gpu")


class CancelledError(BaseException):
    """The subtask has gone. Not an `Exception`, so that user code does not swallow it."""


class Session:
    def __init__(
        self,
        opening: Header,
        blobs: Sequence[Blob],
        cache: BlockCache,
        account: Account,
        leftovers: Leftovers,
    ) -> None:
        self.blobs, self.cache, self.account, self.leftovers = blobs, cache, account, leftovers
        self.options = Options(opening["options"])
        self.task: Mapping[str, Any] = opening["task"]
        self.subtask: int = self.task["index"]
        grant = opening["grant"]
        self.device = Device.parse(grant["device"])
        self.may_fall_back: bool = grant["request"] == "auto"
        self.faults = memory.MemoryFaults(self.options, self.subtask)
        self.cancelled = threading.Event()
        self.resources = ExitStack()
        self.log: output.SessionLog | None = None
        if "log" in self.task and (
            opening["plan"].get("stages") or opening["plan"]["sink"]["kind"] == "gang"
        ):
            self.log = output.SessionLog(echoes=self.task["log"] == "both")
        self.own_metrics: list[Callable[[], Mapping[str, float]]] = []
        """What pandas UDFs and training loops count for themselves."""
        self._counters: counters.Counters = defaultdict(float, fallbacks=bool(grant["is_fallback"]))
        self._labels = {"device": grant["device"], "deviceReason": grant["reason"]}
        self._client_folder = opening["plan"].get("folder")
        self._tables: dict[str, Follower] = {}
        self._opening_table = threading.Lock()
        self._gauges = {"deviceMemoryBytes": 0, "workerPid": os.getpid()}
        self._gauges_due = 0.0

    @property
    def batch_bytes(self) -> int:
        return self.options["gpu.batch.size"]

    def rows_per_batch(self, rows: int, size: int) -> int:
        """How many rows fill a batch, where `rows` of them take `size` bytes."""
        return max(1, min(self.batch_bytes * rows // max(size, 1), self.options["gpu.batch.max-rows"]))

    @contextmanager
    def in_thread(self, role: Role = "compute") -> Iterator[None]:
        """Make this thread one of the session's: on its device, and counted."""
        self.device.adopt_thread(role)
        with counters.counting(self._counters), output.writing_to(self.log):
            yield

    def check_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise CancelledError

    @cached_property
    def store(self) -> BlockStore:
        """The folder of a job without a Python client, whose plans name none."""
        setting, client = self.options["gpu.persist.dir"], self._client_folder
        # A TaskManager's own setting may name another folder than the one that the client looked at.
        return open_store(setting, client["identity"] if client and client["setting"] == setting else None)

    @property
    def grace(self) -> float:
        """How long this session's tables must outlast its failure, since its job may come back."""
        return self.options["gpu.persist.grace"] if self.task.get("recovers") else 0

    @property
    def hand_over(self) -> float:
        """How long blocks wait for another task of the job. Even without a grace, that needs some time."""
        return float(max(self.options["gpu.persist.grace"], _LEAST_HAND_OVER_SECONDS))

    def follow(self, reference: Mapping[str, Any]) -> Follower:
        """A persisted table, of which a version stays leased until the session ends."""
        with self._opening_table:
            if (key := repr(reference)) not in self._tables:
                store = BlockStore(reference["root"]) if "root" in reference else self.store
                follower = Follower(store, reference, self.grace, self.check_cancelled)
                self._tables[key] = self.resources.enter_context(follower)
            return self._tables[key]

    def open_table(self, reference: Mapping[str, Any]) -> StoredRows:
        return StoredRows(self.follow(reference).manifest, self.cache, self.device)

    def note_fallback(self, reason: str) -> None:
        counters.count("fallbacks")
        reason = shortened(reason, _MOST_REASON)
        self._labels = {"device": "cpu", "deviceReason": reason}
        logger.warning("flink-gpu: %s, and continues on the CPU.", reason)

    def metrics(self, *, is_final: bool = False) -> dict[str, Any]:
        if is_final or time.monotonic() > self._gauges_due:
            self._gauges["deviceMemoryBytes"] = memory.reserved_bytes(self.device)
            self._gauges_due = time.monotonic() + _MEMORY_GAUGE_SECONDS
        if tables := list(self._tables.values()):
            self._gauges["tableVersion"] = tables[-1].manifest.version
        counts = {name: round(value) for name, value in list(self._counters.items())}
        own = {path: value for read in self.own_metrics for path, value in read().items()}
        return counts | self._gauges | self._labels | ({"own": own} if own else {})
