"""A stage's input columns in the form that its function takes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from flink_gpu.errors import DataError
from flink_gpu.runtime.batches import (
    Column,
    ColumnBatch,
    IrregularVectorError,
    UploadedColumn,
    dense_view,
    offsets_of,
)
from flink_gpu.runtime.devices import CPU, Array, Device, copy_of
from flink_gpu.storage.table_rows import is_dense
from flink_gpu.worker.functions import in_library
from flink_gpu.worker.plan import Stage
from flink_gpu.worker.session import Session


class IrregularInputError(DataError):
    """Its message names the row already."""


class Inputs:
    """`keeps` are the columns that later stages or the sink read."""

    def __init__(self, stage: Stage, keeps: Sequence[str], context: Session) -> None:
        self._stage, self._keeps, self._context = stage, keeps, context
        self._widths: dict[str, int] = {}
        self._lengths_seen: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self.rows_done = 0
        self.gave_away = False
        """Whether the function got the only copy of a column, so that the call cannot be repeated."""

    def of(self, batch: ColumnBatch, shown: np.ndarray | None, device: Device) -> list[Any]:
        """The function's arguments for the rows at `shown`, or for all."""
        return [self._argument(name, batch.columns[name], shown, device) for name in self._stage.inputs]

    def place_of(self, row: int) -> str:
        return f"row {self.rows_done + row:,} of subtask {self._context.subtask}"

    def expect_usual_lengths(self, batch: ColumnBatch, shown: np.ndarray) -> None:
        """Take the most common length so far for the right one, since the first vector may be a bad one."""
        for name in self._stage.inputs:
            column = batch.columns[name]
            if pa.types.is_list(column.type.arrow):
                lengths, counts = np.unique(np.diff(offsets_of(column.arrow()))[shown], return_counts=True)
                here = dict(zip(lengths.tolist(), counts.tolist(), strict=True))
                seen = self._lengths_seen[name]
                seen.update(here)
                self._widths[name] = max((count, size in here, size) for size, count in seen.items())[2]

    def _argument(self, name: str, column: Column, shown: np.ndarray | None, device: Device) -> Any:
        stage = self._stage
        if shown is not None:
            column = column.take(shown)
        if stage.library == "arrow" or name in stage.exact:
            return column.arrow() if stage.trusted else pa.concat_arrays([column.arrow()])
        if stage.library == "pandas":
            return _as_series(name, self._values(name, column, shown, CPU), column)
        if name in stage.literals and is_dense(column.type):
            column = column.slice(0, 1)
        values = self._values(name, column, shown, device)
        return column.arrow().to_pylist() if values is None else in_library(values, stage.library, device)

    def _values(self, name: str, column: Column, shown: np.ndarray | None, device: Device) -> Array | None:
        """The column as one array of the function's own, where it can be one."""
        if column.type.is_nested_array:
            try:
                values = device.put(dense_view(column.arrow()))
            except IrregularVectorError:
                return None
            return values if self._stage.trusted else copy_of(values)
        if not is_dense(column.type):
            return None
        try:
            values = column.dense(device, self._widths.get(name))
        except IrregularVectorError as irregular:
            place = self.place_of(int(irregular.row if shown is None else shown[irregular.row]))
            raise IrregularInputError(*irregular.explain(name, place).args) from None
        self._widths[name] = values.shape[-1]
        return values if self._stage.trusted else self._own(name, column, values)

    def _own(self, name: str, column: Column, values: Array) -> Array:
        """Values that the function may change or keep: a copy, unless nothing will read them again."""
        stage = self._stage
        is_passed_on = name in self._keeps and name not in stage.outputs
        read_again = stage.inputs.count(name) > 1 or is_passed_on or stage.on_error == "null"
        # On a GPU, a retry must find the input unchanged. An upload has its original on the host.
        is_upload = type(column) is UploadedColumn and not stage.is_on_host
        if is_upload or not (read_again or self._context.device.is_accelerator):
            given = column.give_away(values)
            if given is not None:
                self.gave_away |= not is_upload
                return given
        return copy_of(values)


def _as_series(name: str, values: np.ndarray | None, column: Column) -> Any:
    import pandas as pd

    if values is not None:
        return pd.Series(values if values.ndim == 1 else list(values), name=name)
    # Within lists and rows, pandas would turn whole numbers beside a NULL into floats.
    if column.type.children:
        return pd.Series(column.arrow().to_pylist(), name=name, dtype=object)
    return column.copy().arrow().to_pandas().rename(name)
