"""Following the events that a gang's ranks leave in the run's folder, and taking their results."""

from __future__ import annotations

import base64
import json
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any

from flink_gpu.distributed.gang import Event
from flink_gpu.errors import GangError, StorageError
from flink_gpu.runtime import pickling
from flink_gpu.storage.folders import Folder, patiently

# A job whose input has ended stops by itself within this time, and then reports its counters.
_NATURAL_END_SECONDS = 1.0
# The folder is listed less often as the run grows long, and still less where each listing is a request.
_LOCAL_PAUSES, _REMOTE_PAUSES = (0.25, 1.0), (2.0, 5.0)
_PAUSE_IN_A_RUN = 1 / 20


class Watcher:
    """A storage error only delays what it reports: the ranks go on without the client."""

    def __init__(self, folder: Folder, ranks: int, on_event: Callable[[Event], None] | None) -> None:
        self._folder, self._ranks, self._on_event = folder, ranks, on_event
        self._finished: dict[int, set[int]] = defaultdict(set)
        self._delivered: set[str] = set()
        self._started, self._due, self._complete_since = time.monotonic(), 0.0, math.inf
        self._is_failing = False

    def watch(self) -> bool:
        """Whether every body has returned while upstream still runs."""
        if (now := time.monotonic()) >= self._due:
            shortest, longest = _LOCAL_PAUSES if self._folder.is_local else _REMOTE_PAUSES
            self._due = now + min(max(shortest, _PAUSE_IN_A_RUN * (now - self._started)), longest)
            try:
                self.look()
                self._is_failing = False
            except StorageError as failure:
                if not self._is_failing:
                    logging.getLogger("flink_gpu").warning("flink-gpu: progress is delayed: %s", failure)
                self._is_failing = True
        if self._complete_attempts():
            self._complete_since = min(self._complete_since, now)
        return now - self._complete_since > _NATURAL_END_SECONDS

    @property
    def has_results(self) -> bool:
        return bool(self._complete_attempts())

    def look(self) -> None:
        names = [name.split("-") for name in self._folder.names() if name.startswith(("events-", "result-"))]
        for kind, *numbers in sorted(names, key=lambda parts: [int(part) for part in parts[1:]]):
            attempt, rank = map(int, numbers[:2])
            if kind == "result":
                self._finished[attempt].add(rank)
            else:
                self._deliver("-".join([kind, *numbers]))

    def results(self, receipts: Sequence[Mapping[str, Any]], key: str) -> list[Any]:
        """Each rank's result. A small one is in its receipt, and a cancelled job has no receipts."""
        if len(receipts) < self._ranks:
            attempt = patiently(self._last_attempt)
            receipts = [{"rank": rank, "name": f"result-{attempt}-{rank}"} for rank in range(self._ranks)]
        return [
            pickling.load_signed(self._contents(receipt), key, receipt["name"])
            for receipt in sorted(receipts, key=itemgetter("rank"))
        ]

    def _contents(self, receipt: Mapping[str, Any]) -> Any:
        if "contents" in receipt:
            return base64.b64decode(receipt["contents"])
        return patiently(partial(self._folder.read, receipt["name"]))

    def _last_attempt(self) -> int:
        self.look()
        if not self._complete_attempts():
            if not self._folder.names():  # It always has the file `open`.
                raise StorageError(f"{self._folder.path} cannot be listed.")
            raise GangError("The job ended before every rank had left its result. Was it cancelled?")
        return max(self._complete_attempts())

    def _deliver(self, file: str) -> None:
        if file not in self._delivered:
            lines = self._folder.read(file).to_pybytes().splitlines()
            self._delivered.add(file)
            for line in lines if self._on_event else ():
                self._on_event(json.loads(line))  # type: ignore[misc]
        with suppress(StorageError):
            self._folder.delete_file(file)
            self._delivered.remove(file)

    def _complete_attempts(self) -> list[int]:
        return [attempt for attempt, ranks in self._finished.items() if len(ranks) == self._ranks]
