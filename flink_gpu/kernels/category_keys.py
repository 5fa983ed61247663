"""64-bit keys of categorical values: hashing strings, finding keys in a vocabulary, and deduplicating ids.

native/keys.c does the work where there is a C compiler. The NumPy code here is its reference and fallback.
Stored models depend on `hash_strings`, `mix` and `bucket_places`, so their results must never change.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from flink_gpu.kernels import host

BUCKET_PLACES = 8
_FNV_OFFSET, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)


def _native() -> host.HostModule | None:
    return host.load("keys.c")[0]


def _address(array: np.ndarray) -> int:
    assert array.flags.c_contiguous
    return array.ctypes.data


def _int32(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array, np.int32)


def mix(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: a one-to-one scramble of uint64 keys."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))


def hash_strings(strings: pa.StringArray) -> np.ndarray:
    """The 64-bit FNV-1a hash of each string's UTF-8 bytes. That of a NULL means nothing."""
    assert pa.types.is_string(strings.type)
    count = len(strings)
    keys = np.full(count, _FNV_OFFSET)
    _, offsets, text = strings.buffers()
    if not count or text is None:
        return keys
    if (kernels := _native()) is not None:
        kernels.call(
            "hash_strings", offsets.address + 4 * strings.offset, text.address, count, _address(keys)
        )
        return keys
    bounds = np.frombuffer(offsets, np.int32, count + 1, 4 * strings.offset)
    unfinished, position = np.arange(count), 0
    while len(unfinished := unfinished[bounds[unfinished] + position < bounds[unfinished + 1]]):
        characters = np.frombuffer(text, np.uint8)[bounds[unfinished] + position]
        keys[unfinished] = (keys[unfinished] ^ characters) * _FNV_PRIME
        position += 1
    return keys


def hash_to_rows(keys: np.ndarray, buckets: int, first_row: int) -> np.ndarray:
    """Spread uint64 keys evenly over `buckets` rows from `first_row`, as int32."""
    if (kernels := _native()) is None:
        return (mix(keys) % np.uint64(buckets)).astype(np.int32) + first_row
    rows = np.empty(len(keys), np.int32)
    kernels.call("hash_to_rows", _address(keys), len(keys), buckets, first_row, _address(rows))
    return rows


class KeyIndex:
    """Finds uint64 keys. `keys[i]` has the row `first_row + i`, and any other key the row `absent`."""

    def __init__(self, keys: np.ndarray, first_row: int, absent: int) -> None:
        assert keys.dtype == np.uint64 and first_row > 0
        self._absent = absent
        self._kernels = _native()
        if self._kernels is None:
            order = np.argsort(keys, kind="stable")
            self._sorted = np.append(keys[order], np.iinfo(np.uint64).max).astype(np.uint64)
            self._rows = np.append(order + first_row, absent).astype(np.int32)
            return
        self._bits = (2 * len(keys) + 1).bit_length()
        self._slots = np.zeros((1 << self._bits, 2), np.uint64)
        self._kernels.call(
            "index_keys", _address(keys), len(keys), first_row, _address(self._slots), self._bits
        )

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's row, as int32."""
        assert keys.dtype == np.uint64
        if self._kernels is None:
            places = np.searchsorted(self._sorted, keys)
            return np.where(self._sorted[places] == keys, self._rows[places], np.int32(self._absent))
        rows = np.empty(len(keys), np.int32)
        index = (_address(self._slots), self._bits, self._absent)
        self._kernels.call("find_keys", _address(keys), len(keys), *index, _address(rows))
        return rows


class Coded(NamedTuple):
    """A column: `values`, or with `entries`, which are not empty, `entries[values]`."""

    values: np.ndarray
    entries: np.ndarray | None = None

    def decoded(self) -> np.ndarray:
        return self.values if self.entries is None else self.entries.take(self.values, mode="clip")


def interleave(columns: Sequence[Coded], rows: int) -> np.ndarray:
    """The columns as an int32 matrix of [rows, columns]."""
    matrix = np.empty((rows, len(columns)), np.int32)
    if (kernels := _native()) is None:
        for at, column in enumerate(columns):
            matrix[:, at] = column.decoded()
        return matrix
    assert all(len(column.values) == rows for column in columns)
    narrow = [
        Coded(_int32(values), None if entries is None else _int32(entries)) for values, entries in columns
    ]
    layout = [
        (_address(values), 0, 0) if entries is None else (_address(values), _address(entries), len(entries))
        for values, entries in narrow
    ]
    described = np.array(layout, np.uint64)
    kernels.call("interleave", _address(described), len(columns), rows, _address(matrix))
    return matrix


def deduplicate(ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The distinct int64 ids in ascending order, and each position's place among them, as `torch.unique`."""
    if not ids.is_cpu or not len(ids) or (kernels := _native()) is None:
        return torch.unique(ids, return_inverse=True)
    assert ids.dtype == torch.int64
    bits = (len(ids) + len(ids) // 2).bit_length()
    slots = torch.zeros(1 << bits, dtype=torch.int32)
    distinct, inverse = torch.empty_like(ids), torch.empty_like(ids)
    found = kernels.call("deduplicate", ids.contiguous(), len(ids), slots, bits, distinct, inverse)
    order = torch.from_numpy(distinct[:found].numpy().argsort())
    places = torch.empty_like(order).index_copy_(0, order, torch.arange(found))
    return distinct.index_select(0, order), places.index_select(0, inverse)


def bucket_places(keys: np.ndarray, first_bucket: int, buckets: int) -> np.ndarray:
    """The two buckets of `BUCKET_PLACES` places in which each uint64 key may lie, as [keys, 2, places]."""
    hashes = np.stack([keys, keys * np.uint64(0x9E3779B97F4A7C15)], axis=1) >> np.uint64(32)
    chosen = (hashes * np.uint64(buckets) >> np.uint64(32)).astype(np.int64) + first_bucket
    return BUCKET_PLACES * chosen[:, :, None] + np.arange(BUCKET_PLACES)


def find_in_buckets(keys: np.ndarray, held: np.ndarray, first_bucket: int, low_bits: int) -> np.ndarray:
    """Each key's place among the `held` ones, where 0 is no key. Any other gets its `low_bits`."""
    buckets = len(held) // BUCKET_PLACES - first_bucket
    if (kernels := _native()) is None:
        places = bucket_places(keys, first_bucket, buckets).reshape(len(keys), 2 * BUCKET_PLACES)
        found = np.where((held[places] == keys[:, None]) & (keys > 0)[:, None], places, 0).max(1)
        return np.where(found > 0, found, keys.view(np.int64) & low_bits)
    places = np.empty(len(keys), np.int64)
    table = _address(held), first_bucket, buckets, low_bits
    kernels.call("find_in_buckets", _address(keys), len(keys), *table, _address(places))
    return places
