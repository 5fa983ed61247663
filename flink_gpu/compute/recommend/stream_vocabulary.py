"""A vocabulary of fixed size for ids that come and go. All features share it, and every rank has a copy.

A key is a hash of a value, with the number of its feature in the low bits. Its place here is its row in the
embedding tables. A key without a place gets the row of that number, which its feature's rare values share.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flink_gpu.kernels.category_keys import BUCKET_PLACES, bucket_places, find_in_buckets, mix

MOST_FEATURES = (1 << 10) - 1
"""Also the mask of a key's low bits."""
MOST_COUNT = 255
ROW_BYTES = 8 + 8 + 4
"""What a row takes here: its key, its last use, and the count of one candidate."""


def keys_for(feature: int, hashes: np.ndarray) -> np.ndarray:
    """The keys of uint64 values of a feature, whose numbers count from 1. Stored models depend on them."""
    keys = hashes + np.uint64(feature * 0x9E3779B97F4A7C15 % 2**64)
    keys *= np.uint64(0xBF58476D1CE4E5B9)
    keys &= ~np.uint64(MOST_FEATURES)
    keys |= np.uint64(feature)
    return keys


class Places:
    """Which key has which row. This is all that scoring needs."""

    def __init__(self, rows: int, features: int) -> None:
        self._first_bucket = features // BUCKET_PLACES + 1
        self.shared_rows = BUCKET_PLACES * self._first_bucket
        self.keys = np.zeros(rows, np.uint64)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The rows of keys in an array of any shape."""
        flat = np.ascontiguousarray(keys).reshape(-1).view(np.uint64)
        return find_in_buckets(flat, self.keys, self._first_bucket, MOST_FEATURES).reshape(keys.shape)


class StreamVocabulary(Places):
    """A key gets a row when it has come `min_counts` times. An idle one loses it to a new one."""

    def __init__(self, rows: int, min_counts: Sequence[int]) -> None:
        super().__init__(rows, len(min_counts))
        self._min_counts = np.array([0, *min_counts])
        # A free row counts as idler the earlier it lies in its bucket, so that two buckets fill evenly.
        self._used = _never_used(np.arange(rows))
        # 24 bits of a waiting key, and its count. Another key takes its slot, so counts fade.
        self._candidates = np.zeros(rows, np.uint32)
        self._expired = np.zeros(0, np.int64)

    @property
    def size(self) -> int:
        return int(np.count_nonzero(self.keys))

    def take_in(self, keys: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Note a step's keys. Returns their rows, and those rows that have only now been given out."""
        rows = self.find(keys)
        self._used[rows] = step
        (strangers,) = np.nonzero(rows < self.shared_rows)
        strangers = strangers[rows[strangers] > 0]
        if not len(strangers):
            return rows, strangers
        waiting, counts = np.unique(keys[strangers], return_counts=True)
        hashes = mix(waiting)
        slots = ((hashes >> np.uint64(32)) * np.uint64(len(self._candidates)) >> np.uint64(32)).view(np.int64)
        marks, earlier = hashes.astype(np.uint32) & ~np.uint32(MOST_COUNT), self._candidates[slots]
        counts += np.where(earlier ^ marks <= MOST_COUNT, earlier & MOST_COUNT, 0)
        is_frequent = counts >= self._min_counts[waiting.view(np.int64) & MOST_FEATURES]
        self._candidates[slots] = np.where(is_frequent, 0, marks | counts)
        placed = self.place(waiting[is_frequent], step)
        rows[strangers] = self.find(keys[strangers])
        return rows, placed[placed > 0]

    def place(self, keys: np.ndarray, step: int) -> np.ndarray:
        """Give new, distinct keys rows, or 0 where every row that they could have is in use at this step."""
        rows, pending = np.zeros(len(keys), np.int64), np.arange(len(keys))
        buckets = len(self.keys) // BUCKET_PLACES - self._first_bucket
        while len(pending):
            places = bucket_places(keys[pending], self._first_bucket, buckets).reshape(len(pending), -1)
            chosen = places[np.arange(len(pending)), self._used[places].argmin(1)]
            pending, chosen = pending[self._used[chosen] < step], chosen[self._used[chosen] < step]
            won, winners = np.unique(chosen, return_index=True)
            self.keys[won], self._used[won], rows[pending[winners]] = keys[pending[winners]], step, won
            pending = np.delete(pending, winners)
        return rows

    def expire(self, last_step: int) -> None:
        """Forget the keys that no step after `last_step` has used."""
        (rows,) = np.nonzero((self._used <= last_step) & (self.keys > 0))
        self.keys[rows], self._used[rows], self._expired = (
            0,
            _never_used(rows),
            np.union1d(self._expired, rows),
        )

    def used_rows(self, after: int = -1) -> np.ndarray:
        """The shared rows, and those that were used after that step."""
        is_used = self._used > after
        is_used[: self.shared_rows] = True
        return np.flatnonzero(is_used)

    def take_expired(self) -> np.ndarray:
        """The rows whose keys have expired since the last call."""
        rows, self._expired = self._expired, self._expired[:0]
        return rows

    def state_dict(self) -> dict[str, Any]:
        rows, slots = np.flatnonzero(self.keys), np.flatnonzero(self._candidates)
        counted = {"slots": slots.astype(np.int32), "candidates": self._candidates[slots].view(np.int32)}
        return {
            "rows": rows.astype(np.int32),
            "keys": self.keys[rows].view(np.int64),
            "used": self._used[rows],
        } | counted

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.keys[state["rows"]], self._used[state["rows"]] = state["keys"].view(np.uint64), state["used"]
        self._candidates[state["slots"]] = state["candidates"].view(np.uint32)


def _never_used(rows: np.ndarray) -> np.ndarray:
    return rows % BUCKET_PLACES - BUCKET_PLACES
