"""A worker's cache of persisted blocks: columns on the device, above columns on the host.

The files are the truth, so dropping an entry loses nothing: the next read goes one level down.
"""

from __future__ import annotations

import itertools
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
File = tuple[str, str, str]
"""A block's root, generation and file."""


class CacheKey(NamedTuple):
    root: str
    generation: str
    file: str
    part: Hashable = ""
    """A column's name, or what else was made of the block."""


@dataclass(eq=False)
class _Cached:
    keys: Sequence[CacheKey]
    value: Any
    size: int
    used_at: int


class Tier:
    """Values under a budget in bytes. The least recently used leave first.

    That alone would give no hit at all when a scan is longer than the budget. So a value that was wanted
    before only displaces entries that nobody has read since the last time but one that it was wanted.
    """

    def __init__(self, budget: int = 0) -> None:
        self.budget = budget
        self.used = 0
        self.claim: Callable[[int], int] = lambda wanted: wanted
        """How many bytes the tier may hold in all, given how many it would like to."""
        self._entries: dict[CacheKey, _Cached] = {}
        self._by_age: OrderedDict[_Cached, None] = OrderedDict()
        self._wanted_at: defaultdict[CacheKey, deque[int]] = defaultdict(lambda: deque(maxlen=2))
        self._loading: set[CacheKey] = set()
        self._clock = itertools.count()
        self._changed = threading.Condition()
        self._claiming = threading.Lock()

    def __contains__(self, key: CacheKey) -> bool:
        return key in self._entries

    def get(self, key: CacheKey) -> Any:
        with self._changed:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._by_age.move_to_end(entry)
            entry.used_at = next(self._clock)
            self._wanted_at[entry.keys[0]].append(entry.used_at)
            return entry.value

    def put(self, key: CacheKey, value: Any, size: int) -> None:
        self.load([key], size, lambda: value)

    def load(self, keys: Sequence[CacheKey], size: int, build: Callable[[], T]) -> T | None:
        """Keep what `build` makes under all `keys`, and return it. Without room, nothing is built."""
        with self._changed:
            self._changed.wait_for(lambda: self._loading.isdisjoint(keys))
            if any(key in self._entries for key in keys):
                return self.get(keys[0])
            self._loading.update(keys)
        entry, has_room = None, False
        try:
            if has_room := self._reserve(keys[0], size):
                entry = _Cached(keys, build(), size, next(self._clock))
            return None if entry is None else entry.value
        finally:
            with self._changed:
                if entry is not None:
                    self._entries |= dict.fromkeys(keys, entry)
                    self._by_age[entry] = None
                elif has_room:
                    self.used -= size
                self._loading.difference_update(keys)
                self._changed.notify_all()

    def keys(self) -> list[CacheKey]:
        with self._changed:
            return list(self._entries)

    def files(self) -> set[File]:
        """The blocks that the tier holds or remembers."""
        with self._changed:
            return {key[:3] for key in (*self._entries, *self._wanted_at)}

    def set_budget(self, budget: int) -> None:
        self.budget = budget
        self.shrink(budget)

    def shrink(self, target: int, spared: Collection[str] = ()) -> bool:
        """Drop entries until at most `target` bytes are left, the `spared` generations' last of all."""
        with self._changed:
            before = self.used
            for entry in sorted(self._by_age, key=lambda entry: entry.keys[0].generation in spared):
                if self.used > target:
                    self._drop(entry)
            return self.used < before

    def bytes_of(self, generations: Collection[str]) -> int:
        with self._changed:
            return sum(entry.size for entry in self._by_age if entry.keys[0].generation in generations)

    def drop(self, key: CacheKey) -> None:
        with self._changed:
            if key in self._entries:
                self._drop(self._entries[key])

    def forget(self, gone: Collection[File]) -> bool:
        """Drop the entries that hold nothing but these blocks, and say whether there were any."""
        with self._changed:
            dead = [entry for entry in self._by_age if all(key[:3] in gone for key in entry.keys)]
            for entry in dead:
                self._drop(entry)
            for key in [key for key in self._wanted_at if key[:3] in gone]:
                del self._wanted_at[key]
            return bool(dead)

    def _reserve(self, key: CacheKey, size: int) -> bool:
        if size > self.budget:
            return False
        # A claim may wait for other workers, which may in turn ask this tier to shrink.
        with self._claiming:
            limit = min(self.budget, self.claim(min(self.used + size, self.budget)))
            with self._changed:
                now, history = next(self._clock), self._wanted_at[key]
                idle_since = history[0] if history else now
                history.append(now)
                victims, excess = [], self.used + size - limit
                for entry in self._by_age:
                    if excess <= 0 or entry.used_at > idle_since:
                        break
                    victims.append(entry)
                    excess -= entry.size
                if excess > 0:
                    return False
                for entry in victims:
                    self._drop(entry)
                self.used += size
                return True

    def _drop(self, entry: _Cached) -> None:
        del self._by_age[entry]
        for key in entry.keys:
            del self._entries[key]
        self.used -= entry.size


class BlockCache:
    def __init__(self, *, device_budget: int = 0, host_budget: int = 0) -> None:
        self.device = Tier(device_budget)
        self.host = Tier(host_budget)

    def held_files(self) -> set[str]:
        """The names of the blocks of which either tier holds something."""
        return {key.file for key in self.device.keys() + self.host.keys()}

    def files(self) -> set[File]:
        return self.device.files() | self.host.files()

    def forget(self, gone: Collection[File]) -> bool:
        return self.device.forget(gone) | self.host.forget(gone)
