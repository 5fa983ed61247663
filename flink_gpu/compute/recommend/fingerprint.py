"""A hash of a table's rows that depends on neither their order nor the ranks. Checkpoints store it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from flink_gpu.compute.lists import is_list
from flink_gpu.compute.recommend import columns
from flink_gpu.compute.recommend.targets import Share
from flink_gpu.distributed.collectives import Group
from flink_gpu.kernels.category_keys import mix

_NULL = np.uint64(0x9E3779B97F4A7C15)


def fingerprint(share: Share, names: Sequence[str], group: Group) -> str:
    names, total = sorted(set(names)), 0
    for batch in share.arrow(names):
        hashes = np.zeros(batch.num_rows, np.uint64)
        for name in names:
            hashes = mix((hashes + _NULL) ^ _hashes(batch.column(name)))
        total += int(hashes.sum())
    return f"{share.total_rows}-{sum(group.all_gather_objects(total)) % 2**64:016x}"


def _hashes(array: pa.Array) -> np.ndarray:
    if is_list(array.type):
        values, offsets = columns.categories(array, None)
        assert offsets is not None
        places = np.arange(len(values)) - np.repeat(offsets[:-1], np.diff(offsets))
        sums = np.concatenate(
            [[np.uint64(0)], mix(_hashes(values) + mix(places.astype(np.uint64) + _NULL)).cumsum()]
        )
        return np.diff(sums[offsets])
    if pa.types.is_floating(array.type) or pa.types.is_decimal(array.type):
        numbers = columns.numbers(array)
        return np.where(np.isnan(numbers), _NULL, numbers.view(np.uint64))
    return columns.keys_of(array, _NULL)
