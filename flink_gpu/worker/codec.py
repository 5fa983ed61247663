"""Batches in a ring slot: Arrow's buffers, depth first. The Java side is the package `arrow`."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from flink_gpu.errors import WorkerError
from flink_gpu.runtime import counters
from flink_gpu.runtime.batches import ArrowColumn, Column, ColumnBatch, DenseColumn, offsets_of
from flink_gpu.runtime.devices import Array, is_tensor, to_tensor
from flink_gpu.runtime.types import Schema, SqlType

_ALIGNMENT = 64
# A smaller buffer is copied in less time than it takes to find its address.
_LEAST_LEFT_IN_PLACE = 4096
_EMPTY = np.empty(0, np.uint8)


Loans = list[weakref.ref[np.ndarray]]


def decode(schema: Schema, layout: dict[str, Any], memory: Any, loans: Loans | None = None) -> ColumnBatch:
    """A batch that views `memory`.

    With `loans`, functions may work in that memory, and the list tells afterwards if one kept a part.
    """
    try:
        rows, nodes, places = layout["rows"], list(layout["nodes"]), list(layout["buffers"])
        columns: dict[str, Column] = {}
        for name, type_ in schema.items():
            column = _decode_dense(type_, nodes, places, memory, loans)
            if column is None:
                array = _decode_array(type_.arrow, nodes, places, pa.py_buffer(memory))
                column = ArrowColumn(type_, array)
            columns[name] = column
            if len(column) != rows:
                raise ValueError("its columns differ in length")
        if not 0 <= rows < 2**31:
            raise ValueError("its number of rows is impossible")
        return ColumnBatch(columns, rows)
    except (pa.ArrowException, LookupError, OverflowError, TypeError, ValueError) as failure:
        raise WorkerError(f"A batch does not match its layout: {failure}") from None


@dataclass
class _LendableColumn(DenseColumn):
    loans: Loans = field(default_factory=list)

    def give_away(self, values: np.ndarray) -> np.ndarray | None:
        if not values.size or not values.flags.writeable:
            return None
        # Every view of the loan refers to this array, so it lives exactly as long as they do.
        loan = np.frombuffer(values.data, values.dtype)
        self.loans.append(weakref.ref(loan))
        return loan.reshape(values.shape)


def _decode_dense(
    type_: SqlType, nodes: list[int], places: list[int], memory: Any, loans: Loans | None
) -> Column | None:
    """Numbers or equally long vectors without NULLs, which need nothing of Arrow. None for anything else."""
    dtype, rows, is_vector = type_.dtype, nodes[0], type_.is_vector
    if dtype is None or dtype.kind == "b" or rows <= 0 or nodes[1] or (is_vector and nodes[3]):
        return None
    shape: tuple[int, ...] = (rows,)
    if is_vector:
        shape = (rows, nodes[2] // rows)
        start, size = places[2], places[3]
        if not 4 * rows < size <= len(memory) - start or not 0 <= nodes[2] < 2**31 or start < 0:
            return None
        if bytes(memory[start : start + 4 * rows + 4]) != _even_offsets(*shape).tobytes():
            return None
    start, size = places[2 + 4 * is_vector], places[3 + 4 * is_vector]
    if start < 0 or not dtype.itemsize * math.prod(shape) <= size <= len(memory) - start:
        return None
    del nodes[: 2 + 2 * is_vector], places[: 4 + 4 * is_vector]
    values: np.ndarray = np.ndarray(shape, dtype, memory, start)
    return DenseColumn(type_, values) if loans is None else _LendableColumn(type_, values, loans=loans)


@lru_cache(maxsize=16)
def _even_offsets(rows: int, width: int) -> np.ndarray:
    return np.arange(rows + 1, dtype=np.int32) * width


def _next_buffer(places: list[int], whole: pa.Buffer) -> pa.Buffer:
    offset, size = places.pop(0), places.pop(0)
    if not 0 <= offset <= offset + size <= whole.size:
        raise ValueError("a buffer lies outside it")
    return whole.slice(offset, size)


def _decode_array(type_: pa.DataType, nodes: list[int], places: list[int], whole: pa.Buffer) -> pa.Array:
    length, nulls = nodes.pop(0), nodes.pop(0)
    validity = _next_buffer(places, whole)
    if pa.types.is_null(type_):
        return pa.nulls(length)
    own = [validity if nulls else None, *(_next_buffer(places, whole) for _ in range(type_.num_buffers - 1))]
    children = [_decode_array(type_.field(at).type, nodes, places, whole) for at in range(type_.num_fields)]
    # Arrow counts the NULLs itself, and checks the sizes and the outermost offsets.
    array = pa.Array.from_buffers(type_, length, own, -1 if nulls else 0, children=children or None)
    if length and len(own) + len(children) == 3 and not pa.types.is_struct(type_):
        offsets = offsets_of(array)
        if (offsets[1:] < offsets[:-1]).any():
            raise ValueError("its offsets decrease")
    return array


@dataclass
class Encoding:
    """A batch's buffers, measured but not yet copied. They may still be on a GPU."""

    rows: int
    nodes: list[int] = field(default_factory=list)
    buffers: list[Array] = field(default_factory=list)

    @staticmethod
    def of(batch: ColumnBatch) -> Encoding:
        encoding = Encoding(batch.rows)
        for column in batch.columns.values():
            encoding._add_column(column)
        return encoding

    @property
    def size(self) -> int:
        return sum([_aligned(buffer.nbytes) for buffer in self.buffers if buffer is not _EMPTY])

    def write(
        self, memory: np.ndarray, offset: int = 0, settled: range | None = None, address: int = 0
    ) -> dict[str, Any]:
        """Copy the buffers into the bytes of `memory` from `offset` on, and return their layout.

        A large buffer that lies in the `settled` part of `memory`, which is at `address`, stays there.
        """
        places = []
        for buffer in self.buffers:
            size = buffer.nbytes
            may_stay = size >= _LEAST_LEFT_IN_PLACE
            if may_stay and settled and (place := _address_of(buffer) - address) in settled:
                places += [place, size]
                continue
            places += [offset, size]
            if size:
                _copy_to_host(buffer, memory, offset)
                offset += _aligned(size)
        return {"rows": self.rows, "nodes": self.nodes, "buffers": places}

    def _add_column(self, column: Column) -> None:
        if not isinstance(column, DenseColumn) or column.type.dtype is None or column.type.dtype.kind == "b":
            self._add_array(column.arrow())
            return
        values = column.values
        self.nodes += [self.rows, 0]
        self.buffers.append(_EMPTY)
        if values.ndim == 2:
            self.nodes += [self.rows * values.shape[1], 0]
            self.buffers += [_even_offsets(self.rows, values.shape[1]), _EMPTY]
        self.buffers.append(values)

    def _add_array(self, array: pa.Array) -> None:
        """Add an array that may be a slice, as if it began at its first row."""
        type_, kinds = array.type, pa.types
        self.nodes += [len(array), array.null_count]
        self.buffers.append(_bits(array.is_valid()) if array.null_count else _EMPTY)
        if kinds.is_struct(type_):
            for index in range(type_.num_fields):
                self._add_array(array.field(index))
        elif kinds.is_boolean(type_):
            self.buffers.append(_bits(array))
        elif type_.num_fields or type_.num_buffers == 3:
            offsets = offsets_of(array)
            first, count = int(offsets[0]), int(offsets[-1] - offsets[0])
            self.buffers.append(offsets - first)
            if type_.num_fields:
                self._add_array(array.values.slice(first, count))
            else:
                self.buffers.append(_bytes(array.buffers()[2], first, count))
        elif not kinds.is_null(type_):
            width = type_.bit_width // 8
            self.buffers.append(_bytes(array.buffers()[1], array.offset * width, len(array) * width))


def _copy_to_host(array: Array, memory: np.ndarray, offset: int) -> None:
    """Copy into `memory` from its byte `offset` on. A GPU writes there directly where it is page-locked."""
    if type(array) is not np.ndarray:
        if array.is_cuda:
            counters.count("bytesFromDevice", array.nbytes)
            to_tensor(memory[offset : offset + array.nbytes]).view(array.dtype).view(array.shape).copy_(array)
            return
        array = array.numpy()
    np.ndarray(array.shape, array.dtype, memory, offset)[...] = array


def _address_of(buffer: Array) -> int:
    """Where the buffer begins; 0 unless it is one run on the host."""
    if is_tensor(buffer):
        return buffer.data_ptr() if buffer.is_cpu and buffer.is_contiguous() else 0
    return buffer.ctypes.data if buffer.flags.c_contiguous else 0


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _bytes(buffer: pa.Buffer | None, start: int, count: int) -> np.ndarray:
    return np.frombuffer(buffer, np.uint8, count, start) if buffer is not None and count else _EMPTY


def _bits(flags: pa.BooleanArray) -> np.ndarray:
    packed = _bytes(flags.buffers()[1], 0, (flags.offset + len(flags) + 7) // 8)
    return np.packbits(np.unpackbits(packed, bitorder="little")[flags.offset :], bitorder="little")
