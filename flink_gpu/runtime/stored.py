"""Reading and writing a persisted table's rows through a worker's cache."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from flink_gpu.errors import DataError, UsageError
from flink_gpu.runtime import memory, metrics
from flink_gpu.runtime.batches import Batch, Column, IrregularVectorError, check_width, dense_view
from flink_gpu.runtime.cache import BlockCache, Key
from flink_gpu.runtime.devices import CPU, Array, Device, to_tensor
from flink_gpu.runtime.store import Block, Manifest, Store
from flink_gpu.runtime.types import Schema, SqlType, arrow_schema, select_columns

if TYPE_CHECKING:
    import torch


def share_bounds(total: int, share: int, shares: int) -> tuple[int, int]:
    return total * share // shares, total * (share + 1) // shares


class StoredRows:
    """A range of a persisted table's rows. What it yields may be cached, so it is read-only."""

    def __init__(self, manifest: Manifest, cache: BlockCache | None = None, device: Device = CPU) -> None:
        self.manifest = manifest
        self.schema: Schema = manifest.schema
        self.generation = manifest.generation
        self.device = device
        self._cache = cache or BlockCache()
        self._starts = [0, *accumulate(block.rows for block in manifest.blocks)]
        self.total_rows = self._starts[-1]
        self.start, self.stop = 0, self.total_rows

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def slice(self, start: int, stop: int) -> StoredRows:
        """Another range, in the whole table's row numbers."""
        assert 0 <= start <= stop <= self.total_rows
        other = copy(self)
        other.start, other.stop = start, stop
        return other

    def share(self, share: int, shares: int) -> StoredRows:
        return self.slice(*share_bounds(self.total_rows, share, shares))

    def block_files(self) -> list[str]:
        return [block.file for block, _, _ in self._parts()]

    def cached_fraction(self) -> float:
        """How much of this range's blocks the cache holds."""
        held = {key.file for key in self._cache.keys() if key.generation == self.generation}  # noqa: SIM118
        rows = sum(stop - start for block, start, stop in self._parts() if block.file in held)
        return rows / max(self.rows, 1)

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[tuple[Batch, Block]]:
        """A batch for each block. A column is only loaded when it is used."""
        schema = self._selected(columns)
        for block, start, stop in self._parts():
            opened = _OpenBlock(self.manifest, block, self._cache, self.device)
            parts = {name: _BlockColumn(type_, opened, name, start, stop) for name, type_ in schema.items()}
            yield Batch(dict(parts), stop - start), block

    def arrow(self, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        """A record batch for each block."""
        for batch, _ in self.batches(columns):
            arrays = [column.arrow() for column in batch.columns.values()]
            yield pa.RecordBatch.from_arrays(arrays, list(batch.columns))

    def to_arrow(self, columns: Sequence[str] | None = None) -> pa.Table:
        return pa.Table.from_batches(list(self.arrow(columns)), arrow_schema(self._selected(columns)))

    def arrays(self, columns: Sequence[str]) -> Iterator[tuple[Array, ...]]:
        """For each block, the columns as 1-D or 2-D arrays in the device's form. NULLs are errors."""
        return (arrays for _, arrays in self.batches_with_arrays(columns))

    def batches_with_arrays(
        self, columns: Sequence[str], also: Sequence[str] = ()
    ) -> Iterator[tuple[Batch, tuple[Array, ...]]]:
        """`arrays`, each with a batch of the same rows that has the columns `also` too."""
        for name, type_ in self._selected(columns).items():
            if not is_dense(type_):
                raise UsageError(f"Column {name!r} is {type_.text}, but numbers or vectors are needed.")
        widths: dict[str, int] = {}
        first_row = self.start
        for batch, _ in self.batches([*columns, *also]):
            yield batch, tuple(self._dense(batch.columns[name], name, first_row, widths) for name in columns)
            first_row += batch.rows

    def tensors(self, columns: Sequence[str]) -> Iterator[tuple[torch.Tensor, ...]]:
        """`arrays`, as tensors on the device."""
        return (tuple(map(to_tensor, arrays)) for arrays in self.arrays(columns))

    def _dense(self, column: Column, name: str, first_row: int, widths: dict[str, int]) -> Array:
        if (valid := column.valid()) is not None:
            raise DataError(
                f"Column {name!r} is NULL in row {first_row + int(valid.argmin()):,}, where a value is "
                f"needed.\nFilter on {name} IS NOT NULL first."
            )
        try:
            values = column.dense(self.device, widths.get(name))
        except IrregularVectorError as irregular:
            raise irregular.explain(name, f"row {first_row + irregular.row:,}") from None
        widths[name] = values.shape[-1]
        return values

    def _selected(self, columns: Sequence[str] | None) -> Schema:
        return self.schema if columns is None else select_columns(self.schema, columns)

    def _parts(self) -> Iterator[tuple[Block, int, int]]:
        row = self.start
        while row < self.stop:
            index = bisect_right(self._starts, row) - 1
            first, stop = self._starts[index], min(self._starts[index + 1], self.stop)
            yield self.manifest.blocks[index], row - first, stop - first
            row = stop


def is_dense(type_: SqlType) -> bool:
    """Whether the column can be a 1-D or 2-D array. Decimals become float64."""
    leaf = type_.arrow.value_type if pa.types.is_list(type_.arrow) else type_.arrow
    return type_.dtype is not None or pa.types.is_decimal(leaf)


class _OpenBlock:
    """One reader's use of a block, which reads its file at most once."""

    def __init__(self, manifest: Manifest, block: Block, cache: BlockCache, device: Device) -> None:
        self._manifest, self.block, self._cache, self._device = manifest, block, cache, device
        self._key = Key(manifest.root, manifest.generation, block.file)
        self._stays_on_device = device.is_accelerator and manifest.level == "device"
        self._counted: set[str] = set()

    @cached_property
    def host(self) -> pa.RecordBatch:
        batch = self._cache.host.get(self._key)
        metrics.count("cacheMisses" if batch is None else "cacheHits")
        if batch is None:
            batch = Store(self._manifest.root).read_block(self._manifest, self.block)
            if self._manifest.level != "disk":
                self._cache.host.put(self._key, batch, self.block.bytes)
        return batch

    def resident(self, column: str) -> Array | None:
        tensor = self._cache.device.get(self._key._replace(column=column))
        if tensor is not None and column not in self._counted:
            self._counted.add(column)
            metrics.count("cacheHits")
        if tensor is not None and tensor.is_cuda:
            import torch

            # Should it be evicted, its memory must outlast this stream's kernels.
            tensor.record_stream(torch.cuda.current_stream(tensor.device))
        return tensor

    def make_resident(self, column: str, device: Device) -> Array | None:
        """The whole column on the device, or None where it cannot be cached there."""
        if not self._stays_on_device or device != self._device:
            return None
        if (tensor := self.resident(column)) is not None:
            return tensor
        array = self.host.column(column)
        if array.null_count or array.nbytes > self._cache.device.budget:
            return None
        try:
            tensor = device.put(dense_view(array))
        except Exception as failure:
            if isinstance(failure, IrregularVectorError) or memory.is_out_of_memory(failure):
                return None
            raise
        device.synchronize()  # Other sessions read it from their own streams.
        self._counted.add(column)
        self._cache.device.put(self._key._replace(column=column), tensor, tensor.nbytes)
        return tensor


@dataclass
class _BlockColumn(Column):
    type: SqlType
    source: _OpenBlock
    name: str
    start: int
    stop: int

    def arrow(self) -> pa.Array:
        return self.source.host.column(self.name).slice(self.start, self.stop - self.start)

    def slice(self, start: int, stop: int) -> Column:
        return _BlockColumn(self.type, self.source, self.name, self.start + start, self.start + stop)

    def __len__(self) -> int:
        return self.stop - self.start

    def valid(self) -> np.ndarray | None:
        return None if self.source.resident(self.name) is not None else super().valid()

    def dense(self, device: Device, width: int | None = None) -> Array:
        whole = self.source.make_resident(self.name, device)
        if whole is None:
            return super().dense(device, width)
        return check_width(whole[self.start : self.stop], width)


class BlockWriter:
    """Gathers rows into blocks of about `block_bytes`, and keeps what it writes in the host cache."""

    def __init__(
        self,
        store: Store,
        generation: str,
        block_bytes: int,
        cache: BlockCache | None = None,
        *,
        durable: bool = False,
    ) -> None:
        self._store, self._generation, self._block_bytes = store, generation, block_bytes
        self._cache, self._durable = cache, durable
        self._gathered: list[pa.RecordBatch] = []
        self._gathered_bytes = 0
        self._written: list[Block] = []

    def write(self, batch: pa.RecordBatch) -> None:
        """Add rows. The batch must not change afterwards."""
        row_bytes = max(batch.nbytes / max(batch.num_rows, 1), 1)
        while batch.num_rows:
            part = batch.slice(0, int((self._block_bytes - self._gathered_bytes) / row_bytes) + 1)
            batch = batch.slice(part.num_rows)
            self._gathered.append(part)
            self._gathered_bytes += int(part.num_rows * row_bytes)
            if self._gathered_bytes >= self._block_bytes:
                self._write_block()

    def flush(self) -> list[Block]:
        """Write what is gathered, and return the blocks written since the last flush."""
        if self._gathered:
            self._write_block()
        written, self._written = self._written, []
        return written

    def _write_block(self) -> None:
        names = self._gathered[0].schema.names
        arrays = [pa.concat_arrays([part.column(name) for part in self._gathered]) for name in names]
        batch = pa.RecordBatch.from_arrays(arrays, names)
        self._gathered, self._gathered_bytes = [], 0
        block = self._store.write_block(self._generation, batch, durable=self._durable)
        self._written.append(block)
        if self._cache is not None:
            self._cache.host.put(Key(self._store.root, self._generation, block.file), batch, block.bytes)
