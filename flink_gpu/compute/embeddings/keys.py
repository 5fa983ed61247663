"""Keys: 63-bit hashes of names. A name's key fixes its partition and its row, without any table.

Stored graphs and models depend on these functions, so they must never change.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from flink_gpu.compute.embeddings.edges import as_names, pack_names

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)
_NAMES_AT_ONCE = 1 << 16


def name_keys(names: Any, salt: int = 0) -> np.ndarray:
    """Each name's key, as a non-negative int64. An integer has the key of its decimal name."""
    names = as_names(names)
    starts = range(0, max(len(names), 1), _NAMES_AT_ONCE)
    return np.concatenate([_hash(*pack_names(names[at : at + _NAMES_AT_ONCE]), salt) for at in starts])


def keys_or_nulls(names: Any, salt: int) -> np.ndarray:
    """`name_keys`, with -1 for NULL."""
    names = as_names(names)
    return np.where(names.is_valid().to_numpy(zero_copy_only=False), name_keys(names.fill_null(""), salt), -1)


def combine(*columns: np.ndarray, seed: int = 0) -> np.ndarray:
    """One key for each row of some 64-bit columns."""
    state = _mix(np.array([seed % 2**64], np.uint64) + _GOLDEN)
    for column in columns:
        state = _mix(state * _GOLDEN + column.view(np.uint64))
    return (state >> np.uint64(1)).view(np.int64)


def partition_of(keys: np.ndarray, partitions: int) -> np.ndarray:
    """Partitions are equal ranges of keys."""
    return (keys >> 31) * partitions >> 32


def range_of(partition: int, partitions: int) -> tuple[int, int]:
    """A partition's least and greatest key."""
    start, stop = (-(-(at << 32) // partitions) << 31 for at in (partition, partition + 1))
    return start, stop - 1


def find(sorted_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each key's place in `sorted_keys`, or -1."""
    if not len(sorted_keys):
        return np.full(keys.shape, -1)
    places = np.minimum(np.searchsorted(sorted_keys, keys), len(sorted_keys) - 1)
    return np.where(sorted_keys[places] == keys, places, -1)


def by_home(homes: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct shard or partition, with the places at which it stands in `homes`."""
    order = np.argsort(homes, kind="stable")
    distinct, firsts = np.unique(homes[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, firsts[1:]), strict=False)


def _hash(offsets: np.ndarray, text: np.ndarray, salt: int) -> np.ndarray:
    """Sum a name's eight-byte words, each mixed with its position."""
    lengths = np.diff(offsets)
    counts = (lengths + 7) >> 3
    ends = np.cumsum(counts)
    positions = np.arange(counts.sum()) - np.repeat(ends - counts, counts)
    starts = np.repeat(offsets[:-1], counts) + 8 * positions
    padded = np.concatenate([text, np.zeros(8, np.uint8)])
    words = np.ndarray(len(text) + 1, "<u8", padded, strides=(1,))[starts]
    words &= _MASKS[np.minimum(np.repeat(offsets[1:], counts) - starts, 8)]
    tweaks = _mix(
        (np.arange(counts.max(initial=0), dtype=np.uint64) + np.uint64((salt % 2**32 << 32) + 1)) * _GOLDEN
    )
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(_mix(words ^ tweaks[positions]))])
    return combine(sums[ends] - sums[ends - counts], lengths, seed=salt)


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser, in place."""
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values
