"""Runs of a persisted table's blocks, and keeping their columns on a device.

A GPU reads a block in less time than Python takes to start a kernel. So a column of neighbouring blocks is
one tensor there, and is handed over as one batch.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from flink_gpu.runtime import counters, memory
from flink_gpu.runtime.batches import Column, ColumnBatch, IrregularVectorError, check_width, dense_view
from flink_gpu.runtime.devices import Array, Device
from flink_gpu.runtime.types import Schema, SqlType, select_columns
from flink_gpu.storage.block_store import BlockStore
from flink_gpu.storage.blocks import HIDDEN
from flink_gpu.storage.cache import BlockCache, CacheKey, Tier
from flink_gpu.storage.manifests import Manifest

T = TypeVar("T")

_MOST_RUN_BYTES = 256 << 20
# A run is cached and evicted whole, so it must be a small part of the budget.
_RUNS_IN_A_BUDGET = 32


class OpenBlock:
    """One reader's use of a block, which reads each column at most once.

    Args:
        together: The columns that the reader will want too, and that one visit to the file should bring.
    """

    def __init__(
        self, manifest: Manifest, cache: BlockCache, index: int, together: Sequence[str] = ()
    ) -> None:
        self.manifest, self.cache, self.index, self.block = manifest, cache, index, manifest.blocks[index]
        self.first_row, self.stop_row = manifest.starts[index : index + 2]
        self._together = together
        self._written: dict[str, pa.Array] = {}
        self._live: dict[str, pa.Array] = {}

    def key(self, part: Hashable) -> CacheKey:
        return CacheKey(self.manifest.root, self.block.generation, self.block.file, part)

    def device_key(self, name: str) -> CacheKey:
        return self.key((name, "live") if self.block.deleted else name)

    def column(self, name: str) -> pa.Array:
        """The values of the rows that are not deleted."""
        if name not in self._live:
            written = self.written(name)
            self._live[name] = written.filter(pa.array(self.block.alive())) if self.block.deleted else written
        return self._live[name]

    def written(self, name: str) -> pa.Array:
        """The values of all rows in the file."""
        if name not in self._written:
            if (cached := self.cache.host.get(self.key(name))) is None:
                counters.count("cacheMisses")
                self._read(name)
            else:
                counters.count("cacheHits", not self._written)
                self._written[name] = cached
        return self._written[name]

    def is_cached(self, name: str) -> bool:
        return self.key(name) in self.cache.host or self.device_key(name) in self.cache.device

    def _read(self, name: str) -> None:
        # A file of format 1 is read whole in any case.
        wanted = self._together if self.block.pieces else list(self.manifest.schema)
        others = [other for other in wanted if other not in self._written and not self.is_cached(other)]
        types = HIDDEN | self.manifest.schema
        columns = BlockStore(self.manifest.root).read_columns(
            self.block, select_columns(types, [name, *others])
        )
        self._written |= columns
        for each, array in columns.items():
            counters.count("bytesRead", array.nbytes)
            if self.manifest.level != "disk":
                self.cache.host.put(self.key(each), array, array.nbytes)


class _Upload(NamedTuple):
    """A column of some blocks on the device, with the place of each. Every version that has them uses it."""

    values: Array
    starts: dict[Hashable, int]

    def from_block(self, first: OpenBlock) -> _Resident | None:
        """As far as it has the blocks that follow in `first`'s version."""
        start, rows = self.starts.get(first.block.stamp), 0
        if start is None:
            return None
        for block in islice(first.manifest.blocks, first.index, None):
            if self.starts.get(block.stamp) != start + rows:
                break
            rows += block.rows
        return _Resident(self.values[start : start + rows], first.first_row, first.first_row + rows)


class _Resident(NamedTuple):
    """A column of whole blocks on the device, from the table's row `first_row` on."""

    values: Array
    first_row: int
    stop_row: int


@dataclass
class Run(ColumnBatch):
    """Rows of one block, or of several where the columns that were asked for on the device are there."""

    blocks: Sequence[OpenBlock]
    first_row: int
    device: Device

    @property
    def stored_bytes(self) -> int:
        """The size of these rows' share of their files, which hold all columns."""
        size = sum(opened.block.live_bytes for opened in self.blocks)
        return size * self.rows // (self.blocks[-1].stop_row - self.blocks[0].first_row)

    def arrow(self, name: str) -> pa.Array:
        return self.columns[name].arrow()

    def by_block(self) -> Iterator[Run]:
        for block in self.blocks:
            start = max(block.first_row - self.first_row, 0)
            stop = min(block.stop_row - self.first_row, self.rows)
            columns = {name: column.slice(start, stop) for name, column in self.columns.items()}
            yield Run(columns, stop - start, [block], self.first_row + start, self.device)

    def kept(
        self, name: Hashable, build: Callable[[], T], size: Callable[[T], int], *, state: object = None
    ) -> T:
        """What `build` makes of these rows, cached under `name` where the table's level allows.

        It is built again where the blocks or the `state` differ from what it was built for.
        """
        first = self.blocks[0]
        tier = first.cache.device if self.device.is_accelerator else first.cache.host
        is_whole = self.rows == self.blocks[-1].stop_row - first.first_row
        key = first.key((name, None if is_whole else (self.first_row - first.first_row, self.rows)))
        state = state, [opened.block.stamp for opened in self.blocks]
        if (found := tier.get(key)) is not None and found[0] == state:
            return found[1]
        tier.drop(key)
        value = build()
        if first.manifest.level in (("device",) if self.device.is_accelerator else ("device", "host")):
            tier.put(key, (state, value), size(value))
        return value


def next_runs(
    blocks: Iterator[OpenBlock], rows: range, schema: Schema, on_device: list[str], device: Device
) -> Iterator[Run]:
    """One or more runs from the start of `rows`. `blocks` begins with the block of that row."""
    first = next(blocks)
    opened, tier = [first], first.cache.device
    found = {name: _resident(first, name) for name in on_device}
    missing = [name for name, resident in found.items() if resident is None]
    stop = min([rows.stop, *(resident.stop_row for resident in found.values() if resident is not None)])
    room = min(_MOST_RUN_BYTES, tier.budget // _RUNS_IN_A_BUDGET) - first.block.bytes
    while on_device and opened[-1].stop_row < stop:
        following = next(blocks)
        room -= following.block.bytes
        if missing and (room < 0 or any(following.device_key(name) in tier for name in missing)):
            break
        opened.append(following)

    for name in missing:
        views = _dense_views(opened, name)
        # The run ends with a block that cannot be resident, so that the blocks behind it can.
        del opened[len(views) + 1 :]
        found[name] = _make_resident(opened[: len(views)], views, name, tier, device) if views else None
    counters.count("cacheHits", len(opened) * (len(found) - len(missing)))
    residents = {name: resident for name, resident in found.items() if resident is not None}
    for resident in residents.values():
        device.will_read(resident.values)
    if len(residents) == len(found):
        # What another reader cached meanwhile may end sooner. The next call takes up the rest.
        groups = [
            [block for block in opened if all(block.stop_row <= r.stop_row for r in residents.values())]
        ]
    else:
        groups = [[block] for block in opened]
    for group in groups:
        start, stop = max(rows.start, group[0].first_row), min(rows.stop, group[-1].stop_row)
        held = {name: resident for name, resident in residents.items() if resident.stop_row >= stop}
        columns: dict[str, Column] = {
            name: _RunColumn(type_, name, group, start, stop, held.get(name), device)
            for name, type_ in schema.items()
        }
        yield Run(columns, stop - start, group, start, device)


def _resident(first: OpenBlock, name: str) -> _Resident | None:
    if (upload := first.cache.device.get(first.device_key(name))) is None:
        return None
    if (resident := upload.from_block(first)) is None:  # Other rows of the block were deleted then.
        first.cache.device.drop(first.device_key(name))
    return resident


def _dense_views(opened: list[OpenBlock], name: str) -> list[np.ndarray]:
    """The column, as far as its blocks hold no NULL and vectors of one length."""
    views: list[np.ndarray] = []
    for block in opened:
        array = block.column(name)
        if array.null_count:
            break
        try:
            views.append(dense_view(array, views[0].shape[-1] if views else None))
        except IrregularVectorError:
            break
    return views


def _make_resident(
    taken: list[OpenBlock], views: list[np.ndarray], name: str, tier: Tier, device: Device
) -> _Resident | None:
    keys = [block.device_key(name) for block in taken]
    starts: dict[Hashable, int] = {each.block.stamp: each.first_row - taken[0].first_row for each in taken}
    try:
        size = sum(view.nbytes for view in views)
        upload = tier.load(keys, size, lambda: _Upload(device.put_together(views), starts))
    except Exception as failure:
        if memory.is_out_of_memory(failure):
            return None
        raise
    # The reader of the next share may have cached the block that both read, meanwhile.
    if upload is None and (free := next((at for at, key in enumerate(keys) if key in tier), 0)):
        return _make_resident(taken[:free], views[:free], name, tier, device)
    return None if upload is None else upload.from_block(taken[0])


@dataclass
class _RunColumn(Column):
    """The table's rows from `start` to `stop`. Their blocks are only read when they are used."""

    type: SqlType
    name: str
    blocks: Sequence[OpenBlock]
    start: int
    stop: int
    resident: _Resident | None
    device: Device

    def arrow(self) -> pa.Array:
        parts = [
            block.column(self.name)[max(self.start - block.first_row, 0) : self.stop - block.first_row]
            for block in self.blocks
            if block.first_row < self.stop and self.start < block.stop_row
        ]
        return parts[0] if len(parts) == 1 else pa.concat_arrays([pa.nulls(0, self.type.arrow), *parts])

    def slice(self, start: int, stop: int) -> Column:
        span = self.start + start, self.start + stop
        return _RunColumn(self.type, self.name, self.blocks, *span, self.resident, self.device)

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def nbytes(self) -> int:
        return super().nbytes if self.resident is None else self.on_device().nbytes

    def valid(self) -> np.ndarray | None:
        return super().valid() if self.resident is None else None

    def on_device(self) -> Any:
        if self.resident is None:
            return None
        return self.resident.values[
            self.start - self.resident.first_row : self.stop - self.resident.first_row
        ]

    def dense(self, device: Device, width: int | None = None) -> Array:
        if self.resident is None or device != self.device:
            return super().dense(device, width)
        return check_width(self.on_device(), width)
