"""Reading a persisted table's rows through a worker's cache."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from flink_gpu.errors import DataError, UsageError
from flink_gpu.runtime.batches import IrregularVectorError
from flink_gpu.runtime.devices import CPU, Array, Device, to_tensor
from flink_gpu.runtime.shares import RowRange
from flink_gpu.runtime.types import Schema, SqlType, arrow_schema, select_columns
from flink_gpu.storage.blocks import HIDDEN, ROW_ID
from flink_gpu.storage.cache import BlockCache
from flink_gpu.storage.manifests import Manifest
from flink_gpu.storage.runs import OpenBlock, Run, next_runs

if TYPE_CHECKING:
    import torch


class StoredRows(RowRange):
    """A range of a persisted table's rows. What it yields may be cached, so it is read-only."""

    def __init__(self, manifest: Manifest, cache: BlockCache | None = None, device: Device = CPU) -> None:
        self.manifest = manifest
        self.schema: Schema = manifest.schema
        self.generation = manifest.generation
        self.device = device
        self._cache = cache or BlockCache()
        super().__init__(manifest.starts)

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def may_stay_on_device(self) -> bool:
        return self.device.is_accelerator and self.manifest.level == "device"

    def with_deleted_rows(self) -> StoredRows:
        """All rows of the table's files. What is cached of them stays valid while rows are deleted."""
        blocks = [replace(b, rows=b.written, deleted="") if b.deleted else b for b in self.manifest.blocks]
        return StoredRows(replace(self.manifest, blocks=blocks), self._cache, self.device)

    def block_files(self) -> list[str]:
        return [self.manifest.blocks[index].file for index, _, _ in self._spans()]

    def cached_fraction(self) -> float:
        """How much of this range's blocks the cache holds."""
        held, blocks = self._cache.held_files(), self.manifest.blocks
        rows = sum(stop - start for index, start, stop in self._spans() if blocks[index].file in held)
        return rows / max(self.rows, 1)

    def batches(
        self,
        columns: Sequence[str] | None = None,
        on_device: Callable[[], Iterable[str]] = tuple,
        *,
        one_by_one: bool = False,
    ) -> Iterator[Run]:
        """The rows in order. A block is only read when it is used, and with `one_by_one` each column is.

        `on_device()` names the columns that the reader will next want on its device. Where the table's level
        allows, they are cached there, and a batch may then span several blocks.
        """
        schema = self._selected(columns)
        row = self.start
        while row < self.stop:
            wanted = [name for name in on_device() if self.may_stay_on_device and is_dense(schema[name])]
            blocks = self._blocks_from(row, () if one_by_one else list(schema))
            for run in next_runs(blocks, range(row, self.stop), schema, wanted, self.device):
                yield run
                row += run.rows

    def arrow(self, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        """A record batch for each block."""
        for batch in self.batches(columns):
            arrays = [column.arrow() for column in batch.columns.values()]
            yield pa.RecordBatch.from_arrays(arrays, list(batch.columns))

    def to_arrow(self, columns: Sequence[str] | None = None) -> pa.Table:
        return pa.Table.from_batches(list(self.arrow(columns)), arrow_schema(self._selected(columns)))

    def take(self, column: str, positions: np.ndarray) -> pa.Array:
        """A column's values in the whole table's rows `positions`, NULL for -1. Few blocks may be read."""
        wanted, places = np.unique(positions, return_inverse=True)
        cuts = np.searchsorted(wanted, self._starts)
        parts = [pa.nulls(int(cuts[0]), self.schema[column].arrow)]
        for index in np.flatnonzero(np.diff(cuts)):
            block = OpenBlock(self.manifest, self._cache, index)
            parts.append(block.column(column).take(wanted[cuts[index] : cuts[index + 1]] - block.first_row))
        return pa.concat_arrays(parts).take(places)

    def tensors(
        self, columns: Sequence[str], *, whole_runs: bool = False
    ) -> Iterator[tuple[torch.Tensor, ...]]:
        """For each block, the columns as 1-D or 2-D tensors on the device. NULLs are errors.

        With `whole_runs`, blocks that lie together on the device come as one. Cuts then depend on the cache.
        """
        for _, arrays in self.batches_with_arrays(columns, whole_runs=whole_runs):
            yield tuple(map(to_tensor, arrays))

    def batches_with_arrays(
        self, columns: Sequence[str], also: Sequence[str] = (), *, whole_runs: bool = False
    ) -> Iterator[tuple[Run, tuple[Array, ...]]]:
        """The columns in the device's form, each time with a batch of the same rows that has `also` too."""
        self.require_dense(columns)
        widths: dict[str, int] = {}
        runs = self.batches([*columns, *also], lambda: columns)
        for run in runs if whole_runs else chain.from_iterable(map(Run.by_block, runs)):
            arrays = {name: self.dense(run, name, widths.get(name)) for name in columns}
            widths = {name: values.shape[-1] for name, values in arrays.items()}
            yield run, tuple(arrays[name] for name in columns)

    def require_dense(self, columns: Sequence[str]) -> None:
        for name, type_ in self._selected(columns).items():
            if not is_dense(type_):
                raise UsageError(f"Column {name!r} is {type_.text}, but numbers or vectors are needed.")

    def dense(self, run: Run, name: str, width: int | None) -> Array:
        """A batch's column in the device's form. A NULL, or a vector that is not of `width`, is an error."""
        column = run.columns[name]
        if (valid := column.valid()) is not None:
            raise DataError(
                f"Column {name!r} is NULL in row {run.first_row + int(valid.argmin()):,}, where a value is "
                f"needed.\nFilter on {name} IS NOT NULL first."
            )
        try:
            return column.dense(self.device, width)
        except IrregularVectorError as irregular:
            raise irregular.explain(name, f"row {run.first_row + irregular.row:,}") from None

    def _selected(self, columns: Sequence[str] | None) -> Schema:
        if columns is None:
            return self.schema
        return select_columns(HIDDEN | self.schema if ROW_ID in columns else self.schema, columns)

    def _blocks_from(self, row: int, together: Sequence[str]) -> Iterator[OpenBlock]:
        for index in range(bisect_right(self._starts, row) - 1, len(self.manifest.blocks)):
            yield OpenBlock(self.manifest, self._cache, index, together)


def is_dense(type_: SqlType) -> bool:
    """Whether the column can be a 1-D or 2-D array. Decimals become float64."""
    return type_.dtype is not None or pa.types.is_decimal(
        type_.arrow.value_type if pa.types.is_list(type_.arrow) else type_.arrow
    )
