"""Batches of columns, held in Arrow's form or as dense arrays on a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from flink_gpu.errors import DataError
from flink_gpu.runtime.devices import Array, Device, copy_of, is_tensor, to_host
from flink_gpu.runtime.shares import share_bounds
from flink_gpu.runtime.types import Schema, SqlType


class IrregularVectorError(Exception):
    """A vector that cannot be a row of a matrix: of another length, or with a NULL inside."""

    def __init__(self, row: int, length: int | None = None, expected: int | None = None) -> None:
        self.row, self.length, self.expected = row, length, expected

    def explain(self, column: str, place: str) -> DataError:
        if self.length is None:
            return DataError(
                f"Column {column!r} holds a vector with a NULL inside ({place}).\n"
                'Filter such rows out, or pass library="arrow" to receive NULLs.'
            )
        return DataError(
            f"Column {column!r} holds a vector of {self.length} values after vectors of {self.expected} "
            f'({place}).\nFilter on CARDINALITY({column}), or pass library="arrow" to receive ragged lists.'
        )


class Column(ABC):
    type: SqlType

    @abstractmethod
    def arrow(self) -> pa.Array:
        """The values on the host. They may view memory that the batch only borrows."""

    @abstractmethod
    def slice(self, start: int, stop: int) -> Column: ...

    def __len__(self) -> int:
        return len(self.arrow())

    @property
    def nbytes(self) -> int:
        return self.arrow().nbytes

    def valid(self) -> np.ndarray | None:
        """Which rows are not NULL; None where none is NULL."""
        array = self.arrow()
        return array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else None

    def take(self, rows: np.ndarray) -> Column:
        return ArrowColumn(self.type, self.arrow().take(rows))

    def dense(self, device: Device, width: int | None = None) -> Array:
        """A column without NULLs as a 1-D array, or its vectors, all of `width`, as a 2-D one."""
        return device.put(dense_view(self.arrow(), width))

    def on_device(self) -> Array | None:
        """The values on the session's accelerator, where they are there already."""
        return None

    def give_away(self, values: Array) -> Array | None:
        """What `dense` gave, for a function to change or keep; None where it needs a copy."""
        return None

    def copy(self) -> Column:
        """The same values in memory of their own."""
        return ArrowColumn(self.type, pa.concat_arrays([self.arrow()]))


@dataclass
class ArrowColumn(Column):
    type: SqlType
    array: pa.Array

    def arrow(self) -> pa.Array:
        return self.array

    def slice(self, start: int, stop: int) -> Column:
        return ArrowColumn(self.type, self.array.slice(start, stop - start))


@dataclass
class DenseColumn(Column):
    """Numbers or equally long vectors, without NULLs, wherever they were computed."""

    type: SqlType
    values: Array
    unshared: bool = False
    """Whether nothing else refers to the values."""

    def arrow(self) -> pa.Array:
        return arrow_from_dense(to_host(self.values))

    def slice(self, start: int, stop: int) -> Column:
        return DenseColumn(self.type, self.values[start:stop])

    def __len__(self) -> int:
        return len(self.values)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def valid(self) -> None:
        return None

    def take(self, rows: np.ndarray) -> Column:
        return DenseColumn(self.type, self.values[rows])

    def dense(self, device: Device, width: int | None = None) -> Array:
        return device.put(check_width(self.values, width))

    def give_away(self, values: Array) -> Array | None:
        return values if self.unshared and values.flags.writeable else None

    def copy(self) -> Column:
        return DenseColumn(self.type, copy_of(self.values))


@dataclass
class UploadedColumn(Column):
    """A column of the host whose values have gone ahead to the device."""

    type: SqlType
    host: Column
    device: Device
    values: Array | None

    def arrow(self) -> pa.Array:
        return self.host.arrow()

    def slice(self, start: int, stop: int) -> Column:
        return self.host.slice(start, stop)

    def dense(self, device: Device, width: int | None = None) -> Array:
        if self.values is None or device != self.device:
            return self.host.dense(device, width)
        device.will_read(self.values)
        return check_width(self.values, width)

    def give_away(self, values: Array) -> Array | None:
        """Whoever reads the column next uploads it again."""
        self.values = None
        return values if is_tensor(values) else None


@dataclass
class ColumnBatch:
    columns: dict[str, Column]
    rows: int

    @staticmethod
    def from_arrow(schema: Schema, batch: pa.RecordBatch) -> ColumnBatch:
        columns = {name: ArrowColumn(type_, batch.column(name)) for name, type_ in schema.items()}
        return ColumnBatch(dict(columns), batch.num_rows)

    @staticmethod
    def joined(batches: Sequence[ColumnBatch]) -> ColumnBatch:
        """The rows of all, in memory of their own on the host."""
        columns = {name: _joined([each.columns[name] for each in batches]) for name in batches[0].columns}
        return ColumnBatch(columns, sum(each.rows for each in batches))

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())

    def select(self, names: Iterable[str]) -> ColumnBatch:
        return ColumnBatch({name: self.columns[name] for name in names}, self.rows)

    def pieces(self, most_rows: int) -> Iterator[ColumnBatch]:
        """The batch in order, in equal pieces of at most `most_rows`."""
        if self.rows <= most_rows:
            yield self
            return
        count = -(-self.rows // most_rows)
        for piece in range(count):
            yield self.slice(*share_bounds(self.rows, piece, count))

    def slice(self, start: int, stop: int) -> ColumnBatch:
        return ColumnBatch(
            {name: column.slice(start, stop) for name, column in self.columns.items()}, stop - start
        )

    def complete_rows(self, names: Iterable[str]) -> np.ndarray | None:
        """The positions of the rows without a NULL in these columns; None where that is all of them."""
        masks = [mask for name in names if (mask := self.columns[name].valid()) is not None]
        return np.flatnonzero(np.logical_and.reduce(masks)) if masks else None

    def copy_to_arrow(self) -> pa.RecordBatch:
        """A copy that outlives the ring slot or the function's buffer."""
        arrays = [pa.concat_arrays([column.arrow()]) for column in self.columns.values()]
        return pa.RecordBatch.from_arrays(arrays, list(self.columns))


def _joined(columns: Sequence[Column]) -> Column:
    dense = [to_host(column.values) for column in columns if isinstance(column, DenseColumn)]
    if len(dense) == len(columns) and len({values.shape[1:] for values in dense}) == 1:
        return DenseColumn(columns[0].type, np.concatenate(dense), unshared=True)
    return ArrowColumn(columns[0].type, pa.concat_arrays([column.arrow() for column in columns]))


def check_width(values: Array, width: int | None) -> Array:
    if width is not None and values.ndim == 2 and values.shape[1] != width:
        raise IrregularVectorError(0, values.shape[1], width)
    return values


def offsets_of(array: pa.Array) -> np.ndarray:
    """The offsets of a list, map, string or binary array."""
    if len(array) == 0:
        return np.zeros(1, np.int32)
    return np.frombuffer(array.buffers()[1], np.int32, len(array) + 1, 4 * array.offset)


def children_of(array: pa.Array) -> list[pa.Array]:
    """The elements, the keys and values, or the fields of the rows that are not NULL."""
    array = array.drop_null() if array.null_count else array
    if pa.types.is_struct(array.type):
        return array.flatten()
    offsets = offsets_of(array)
    elements = array.values.slice(offsets[0], offsets[-1] - offsets[0])
    return elements.flatten() if pa.types.is_map(array.type) else [elements]


def dense_view(array: pa.Array, width: int | None = None) -> np.ndarray:
    """Numbers, or arrays of one shape, without NULL rows as a NumPy array: a view where possible."""
    if not pa.types.is_list(array.type):
        if pa.types.is_decimal(array.type):
            # Arrow's direct cast is inexact: it gives 0.30000000000000004 for 0.3.
            array = array.cast(pa.string()).cast(pa.float64())
        return array.to_numpy(zero_copy_only=False)
    offsets = offsets_of(array)
    lengths = offsets[1:] - offsets[:-1]
    if width is None:
        width = int(lengths[0]) if len(lengths) else 0
    if (irregular := lengths != width).any():
        row = int(irregular.argmax())
        raise IrregularVectorError(row, int(lengths[row]), width)
    elements = array.values.slice(offsets[0], offsets[-1] - offsets[0])
    if elements.null_count:
        raise IrregularVectorError(elements.is_null().index(True).as_py() // width)
    inner = dense_view(elements)
    return inner.reshape(len(array), width, *inner.shape[1:])


def arrow_from_dense(values: np.ndarray) -> pa.Array:
    """An array of numbers, or of lists nested once for each further dimension."""
    if values.ndim == 1:
        if values.dtype.kind not in "if":
            return pa.array(values)
        # Unlike `pa.array`, this does not import pandas.
        memory = pa.py_buffer(np.ascontiguousarray(values))
        return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, memory])
    rows, width, *rest = values.shape
    if rows * width >= 2**31:
        raise DataError(f"A batch of {rows} vectors of {width} values is too large. Lower gpu.batch.size.")
    elements = arrow_from_dense(values.reshape(rows * width, *rest))
    offsets = pa.py_buffer(np.arange(rows + 1, dtype=np.int32) * width)
    return pa.Array.from_buffers(pa.list_(elements.type), rows, [None, offsets], children=[elements])
