"""A worker's cache of persisted blocks: columns on the device, above whole blocks on the host.

The files are the truth, so dropping an entry loses nothing: the next read goes one level down.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import Any, NamedTuple


class Key(NamedTuple):
    root: str
    generation: str
    file: str
    column: str = ""


class Tier:
    """Values under a budget in bytes. The least recently used leave first."""

    def __init__(self, budget: int = 0) -> None:
        self.budget = budget
        self.used = 0
        self._entries: OrderedDict[Key, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Key) -> Any:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Key, value: Any, size: int) -> None:
        with self._lock:
            if size <= self.budget and key not in self._entries:
                self._shrink(self.budget - size)
                self._entries[key] = (value, size)
                self.used += size

    def keys(self) -> list[Key]:
        with self._lock:
            return list(self._entries)

    def set_budget(self, budget: int) -> None:
        with self._lock:
            self.budget = budget
            self._shrink(budget)

    def evict(self) -> bool:
        """Drop the older half, and say whether there was anything to drop."""
        with self._lock:
            before = self.used
            self._shrink(before // 2)
            return self.used < before

    def drop_generation(self, generation: str) -> None:
        with self._lock:
            for key in [key for key in self._entries if key.generation == generation]:
                self.used -= self._entries.pop(key)[1]

    def _shrink(self, target: int) -> None:
        while self.used > target:
            self.used -= self._entries.popitem(last=False)[1][1]


class BlockCache:
    def __init__(self, *, device_budget: int = 0, host_budget: int = 0) -> None:
        self.device = Tier(device_budget)
        self.host = Tier(host_budget)

    def keys(self) -> list[Key]:
        return self.device.keys() + self.host.keys()

    def drop_generation(self, generation: str) -> None:
        self.device.drop_generation(generation)
        self.host.drop_generation(generation)
