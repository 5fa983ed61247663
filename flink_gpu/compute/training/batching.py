"""Runs of rows on their way from Arrow to a batch of tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from flink_gpu.checks import require_columns
from flink_gpu.compute.lists import is_list, to_offsets
from flink_gpu.errors import DataError, UsageError
from flink_gpu.runtime import counters
from flink_gpu.storage.runs import Run

Transform = Callable[[pa.RecordBatch], Mapping[str, Any]]


class Ragged(NamedTuple):
    """Lists of different lengths: row `i` is `values[offsets[i] : offsets[i + 1]]`."""

    values: torch.Tensor
    offsets: torch.Tensor

    @property
    def lengths(self) -> torch.Tensor:
        return self.offsets.diff()

    def padded(self, fill: float = 0) -> torch.Tensor:
        """The rows as one tensor, each filled up to the length of the longest."""
        lengths = self.lengths
        longest = int(lengths.max()) if len(lengths) else 0
        result = self.values.new_full((len(lengths), longest, *self.values.shape[1:]), fill)
        result[torch.arange(longest, device=lengths.device) < lengths[:, None]] = self.values
        return result


class Batch(dict[str, Any]):
    """One rank's rows of one step, by column.

    `rows` is their number. `weight` is 1 unless the ranks hold different numbers of rows in this step:
    then the average over ranks of `weight * mean loss` is the mean loss over all the step's rows.
    """

    rows: int = 0
    weight: float = 1.0


@dataclass(frozen=True)
class _Lists:
    """A ragged column. Its offsets stay on the host, so that slicing never waits for the device."""

    values: Any
    offsets: np.ndarray

    def __getitem__(self, span: slice) -> _Lists:
        offsets = self.offsets[span.start : span.stop + 1]
        return _Lists(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])

    @property
    def nbytes(self) -> int:
        return int(self.values.nbytes + self.offsets.nbytes)

    def take(self, indices: np.ndarray, axis: int) -> _Lists:
        lengths = np.diff(self.offsets)[indices]
        offsets = to_offsets(lengths)
        positions = np.repeat(self.offsets[indices] - offsets[:-1], lengths) + np.arange(offsets[-1])
        return _Lists(self.values[positions], offsets)

    def split(self) -> np.ndarray:
        """One array for each row, which shares no memory with the others."""
        parts = (self.values[start:stop].copy() for start, stop in pairwise(self.offsets.tolist()))
        return np.fromiter(parts, object, len(self.offsets) - 1)


@dataclass(eq=False, slots=True)
class RowRun:
    """Rows by column: NumPy arrays on the host, tensors on a GPU. Values that are not numbers stay in
    NumPy arrays of objects.
    """

    columns: dict[str, Any]
    count: int

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())

    @property
    def device(self) -> torch.device | None:
        """The GPU that any of the columns is on."""
        return next((tensor.device for tensor in self._tensors()), None)

    def slice(self, start: int, stop: int) -> RowRun:
        stop = min(stop, self.count)
        return RowRun({name: column[start:stop] for name, column in self.columns.items()}, stop - start)

    def take(self, indices: np.ndarray) -> RowRun:
        places: Any = None if (device := self.device) is None else _upload(indices, device)
        columns = {
            name: column.index_select(0, places)
            if isinstance(column, torch.Tensor)
            else column.take(indices, axis=0)
            for name, column in self.columns.items()
        }
        return RowRun(columns, len(indices))

    @staticmethod
    def join(pieces: Sequence[RowRun]) -> RowRun:
        """A copy of the pieces, end to end."""
        columns = {name: _join(name, [piece.columns[name] for piece in pieces]) for name in pieces[0].columns}
        return RowRun(columns, sum(piece.count for piece in pieces))

    def to_device(self, device: torch.device) -> RowRun:
        """Start copying to a GPU, through pinned memory, on the current stream."""
        if device.type == "cpu":
            return self
        return self._map(
            lambda array: (
                array if isinstance(array, torch.Tensor) or array.dtype == object else _upload(array, device)
            )
        )

    def to_host(self) -> RowRun:
        return self._map(lambda array: array.cpu().numpy() if isinstance(array, torch.Tensor) else array)

    def use_on(self, stream: torch.cuda.Stream) -> None:
        """Keep the allocator from reusing this memory while `stream` still reads it."""
        for tensor in self._tensors():
            tensor.record_stream(stream)

    def to_batch(self, device: torch.device) -> Batch:
        """Hand over rows that nothing else refers to."""
        batch = Batch()
        for name, column in self.columns.items():
            if isinstance(column, _Lists):
                offsets = column.offsets
                offsets_tensor = (
                    torch.from_numpy(offsets) if device.type == "cpu" else _upload(offsets, device)
                )
                batch[name] = Ragged(torch.as_tensor(column.values), offsets_tensor)
            elif isinstance(column, torch.Tensor):
                batch[name] = column
            else:
                batch[name] = column.tolist() if column.dtype == object else torch.from_numpy(column)
        batch.rows = self.count
        return batch

    def _tensors(self) -> Iterator[torch.Tensor]:
        values = (column.values if isinstance(column, _Lists) else column for column in self.columns.values())
        return (each for each in values if isinstance(each, torch.Tensor))

    def _map(self, convert: Callable[[Any], Any]) -> RowRun:
        columns = {
            name: _Lists(convert(column.values), column.offsets)
            if isinstance(column, _Lists)
            else convert(column)
            for name, column in self.columns.items()
        }
        return RowRun(columns, self.count)


def _upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
    pinned = torch.empty(array.shape, dtype=dtype, pin_memory=True)
    np.copyto(pinned.numpy(), array)
    counters.count("bytesToDevice", array.nbytes)
    return pinned.to(device, non_blocking=True)


def _join(name: str, parts: list[Any]) -> Any:
    if isinstance(parts[0], _Lists):
        lengths = np.concatenate([np.diff(part.offsets) for part in parts])
        # Lists that are all empty say nothing about the shape of their elements.
        values = [part.values for part in parts if len(part.values)] or [parts[0].values]
        return _Lists(_join(name, values), to_offsets(lengths))
    if len(parts) > 1 and len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
        raise DataError(
            f"Column {name!r} holds arrays of different shapes: {sorted(shapes)}.\n"
            f"Pass ragged=[{name!r}] to ctx.batches to receive values and offsets."
        )
    return torch.cat(parts) if isinstance(parts[0], torch.Tensor) else np.concatenate(parts)


class ShuffleBuffer:
    """Holds `capacity` rows. Each new row pushes out a random one, so rows flow at an even pace."""

    def __init__(self, capacity: int, random: np.random.Generator) -> None:
        self._capacity = capacity
        self._random = random
        self._filling: list[RowRun] = []
        self._filled = 0
        self._slots: dict[str, np.ndarray] = {}
        self._ragged: set[str] = set()

    def push(self, rows: RowRun) -> list[RowRun]:
        """Add rows, and return those that they push out."""
        start = min(rows.count, self._capacity - self._filled)
        if start:
            self._filling.append(rows.slice(0, start))
            self._filled += start
            if self._filled == self._capacity:
                full = RowRun.join(self._filling)
                self._ragged = {name for name, column in full.columns.items() if isinstance(column, _Lists)}
                self._slots, self._filling = self._unpack(full), []
        # Replacing most of the slots at once would only shuffle within windows.
        stride = -(-self._capacity // 4)
        return [self._swap(rows.slice(first, first + stride)) for first in range(start, rows.count, stride)]

    def drain(self) -> list[RowRun]:
        """Return the rows held, in random order, and become empty."""
        order = self._random.permutation(self._filled)
        if self._slots:
            held = [self._read(order)]
        else:
            held = [RowRun.join(self._filling).take(order)] if self._filling else []
        self._filling, self._filled, self._slots = [], 0, {}
        return held

    def _swap(self, rows: RowRun) -> RowRun:
        chosen = self._random.choice(self._capacity, rows.count, replace=False)
        pushed_out = self._read(chosen)
        for name, column in self._unpack(rows).items():
            self._slots[name][chosen] = column
        return pushed_out

    def _unpack(self, rows: RowRun) -> dict[str, np.ndarray]:
        return {
            name: column.split() if name in self._ragged else column for name, column in rows.columns.items()
        }

    def _read(self, chosen: np.ndarray) -> RowRun:
        columns: dict[str, Any] = {name: slots.take(chosen, axis=0) for name, slots in self._slots.items()}
        for name in self._ragged:
            parts = columns[name]
            values = np.concatenate([part for part in parts if len(part)] or parts[:1])
            columns[name] = _Lists(values, to_offsets(np.fromiter(map(len, parts), np.int64, len(parts))))
        return RowRun(columns, len(chosen))


def _check_columns(schema: pa.Schema, columns: Sequence[str] | None, ragged: Sequence[str]) -> list[str]:
    """The names of the columns to read, once it is sure that `columns` and `ragged` make sense."""
    names = list(schema.names if columns is None else columns)
    require_columns(schema.names, [*names, *ragged])
    for name in ragged:
        kind = schema.field(name).type
        if not is_list(kind) or not _is_number(_innermost(kind)):
            raise UsageError(f"Column {name!r} is listed in ragged=, but it is not an array of numbers.")
    return names


class Converter:
    """Turns Arrow batches into `RowRun`, and holds each array column to the shape that it first had.

    Errors count the rows of `source`, from `first_row` where a call gives it.
    """

    def __init__(
        self, columns: Sequence[str] | None, ragged: Sequence[str], transform: Transform | None, source: str
    ) -> None:
        self._transform = transform
        self._wanted = columns
        self._ragged = ragged
        self._source = source
        self._names: list[str] | None = None
        self._lengths: dict[tuple[str, int], int] = {}
        self._seen = 0

    def __call__(self, batch: pa.RecordBatch, first_row: int | None = None) -> RowRun:
        if self._transform is not None:
            place = {"first_row": first_row} if getattr(self._transform, "takes_first_row", False) else {}
            return _transformed(self._transform(batch, **place), batch.num_rows)
        if first_row is not None:
            self._seen = first_row
        if self._names is None:
            self._names = _check_columns(batch.schema, self._wanted, self._ragged)
        rows = RowRun({name: self._column(name, batch.column(name)) for name in self._names}, batch.num_rows)
        self._seen += rows.count
        return rows

    def dense_columns(self, schema: pa.Schema) -> list[str]:
        """The columns that are delivered as they are stored: numbers, and vectors of one length."""
        self._names = _check_columns(schema, self._wanted, self._ragged)
        kinds = {name: schema.field(name).type for name in self._names if name not in self._ragged}
        elements = {name: kind.value_type if is_list(kind) else kind for name, kind in kinds.items()}
        return [name for name, kind in elements.items() if _is_number(kind) and not pa.types.is_decimal(kind)]

    def from_run(self, run: Run) -> RowRun:
        """After `dense_columns`: the rows, with those columns that lie on the device left there."""
        self._seen, columns = run.first_row, {}
        for name in self._names or ():
            values = run.columns[name].on_device()
            if values is None or (
                values.dim() == 2 and self._lengths.setdefault((name, 0), values.shape[1]) != values.shape[1]
            ):
                columns[name] = self._column(name, run.columns[name].arrow())
            else:
                columns[name] = values if values.is_cuda else values.numpy()
        return RowRun(columns, run.rows)

    def _column(self, name: str, array: pa.Array) -> Any:
        if not _is_number(_innermost(array.type)):
            return np.fromiter(array.to_pylist(), object, len(array))
        if name in self._ragged:
            self._refuse_nulls(name, array, 0)
            return _Lists(self._dense(name, array.flatten(), 1), to_offsets(_lengths(array)))
        return self._dense(name, array, 0)

    def _dense(self, name: str, array: pa.Array, depth: int) -> np.ndarray:
        self._refuse_nulls(name, array, depth)
        if not is_list(array.type):
            if pa.types.is_decimal(array.type):
                array = array.cast(pa.float64())
            return array.to_numpy(zero_copy_only=False)
        lengths = _lengths(array)
        length = self._lengths.setdefault((name, depth), int(lengths[0])) if len(array) else 0
        if len(odd := np.flatnonzero(lengths != length)):
            found = f"an array of {lengths[odd[0]]:,} values after arrays of {length:,}"
            if depth:
                raise DataError(
                    f"Column {name!r} holds {found} inside its arrays (in {self._source}).\n"
                    "Only the outermost length may vary. Pad or flatten the inner arrays upstream."
                )
            raise DataError(
                f"Column {name!r} holds {found} (row {self._seen + odd[0] + 1:,} of {self._source}).\n"
                f"Pass ragged=[{name!r}] to ctx.batches to receive values and offsets."
            )
        values = self._dense(name, array.flatten(), depth + 1)
        return values.reshape(len(array), length, *values.shape[1:])

    def _refuse_nulls(self, name: str, array: pa.Array, depth: int) -> None:
        if not array.null_count:
            return
        if depth:
            place = f"inside an array (in {self._source})"
        else:
            place = f"in row {self._seen + pc.index(array.is_null(), True).as_py() + 1:,} of {self._source}"
        raise DataError(
            f"Column {name!r} holds a NULL {place}, which a tensor cannot hold.\n"
            "Filter or COALESCE it upstream, or leave the column out with ctx.batches(columns=[...])."
        )


def _transformed(result: Any, count: int) -> RowRun:
    advice = "It must return a dict with a NumPy array, or a pair of values and offsets, for each name."
    if not isinstance(result, Mapping):
        raise DataError(f"The transform returned a {type(result).__name__}. {advice}")
    columns: dict[str, Any] = {}
    for name, column in result.items():
        if isinstance(column, tuple) and len(column) == 2:
            columns[name] = _Lists(np.asarray(column[0]), np.asarray(column[1], np.int64))
            shape = tuple(size - 1 for size in np.shape(column[1]))
        else:
            columns[name] = np.asarray(column)
            shape = columns[name].shape[:1]
        if shape != (count,):
            raise DataError(f"The transform's {name!r} does not have the batch's {count:,} rows. {advice}")
    return RowRun(columns, count)


def _innermost(kind: pa.DataType) -> pa.DataType:
    return _innermost(kind.value_type) if is_list(kind) else kind


def _is_number(kind: pa.DataType) -> bool:
    tests = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
    return any(test(kind) for test in tests)


def _lengths(array: pa.Array) -> np.ndarray:
    if pa.types.is_fixed_size_list(array.type):
        return np.full(len(array), array.type.list_size)
    return np.diff(array.offsets.to_numpy())
