"""Batches in a ring slot: Arrow's buffers, depth first. The Java side is the package `arrow`."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from flink_gpu.errors import WorkerError
from flink_gpu.runtime.batches import ArrowColumn, Batch, Column, DenseColumn, offsets_of
from flink_gpu.runtime.devices import Array, copy_to_host, is_tensor, to_host
from flink_gpu.runtime.types import Schema

_ALIGNMENT = 64
_EMPTY = np.empty(0, np.uint8)


Loans = list[weakref.ref[np.ndarray]]


def decode(
    schema: Schema, layout: dict[str, Any], memory: Any, lending: tuple[np.ndarray, Loans] | None = None
) -> Batch:
    """A batch that views `memory`.

    With `lending`, functions may work in that slot, and its loans tell afterwards if one kept a part.
    """
    whole = pa.py_buffer(memory)
    try:
        nodes = zip(layout["nodes"][::2], layout["nodes"][1::2], strict=True)
        places = zip(layout["buffers"][::2], layout["buffers"][1::2], strict=True)
        buffers = (_part(whole, offset, size) for offset, size in places)
        arrays = {name: _decode_array(type_.arrow, nodes, buffers) for name, type_ in schema.items()}
        if not 0 <= layout["rows"] < 2**31 or any(len(array) != layout["rows"] for array in arrays.values()):
            raise ValueError("its columns differ in length")
        column = _LendableColumn if lending else ArrowColumn
        return Batch({n: column(schema[n], arrays[n], *lending or ()) for n in schema}, layout["rows"])
    except (pa.ArrowException, LookupError, OverflowError, StopIteration, TypeError, ValueError) as failure:
        raise WorkerError(f"A batch does not match its layout: {failure}") from None


def _part(whole: pa.Buffer, offset: int, size: int) -> pa.Buffer:
    if not 0 <= offset <= offset + size <= whole.size:
        raise ValueError("a buffer lies outside it")
    return whole.slice(offset, size)


@dataclass
class _LendableColumn(ArrowColumn):
    slot: np.ndarray
    loans: Loans

    def give_away(self, values: np.ndarray) -> np.ndarray | None:
        start = values.ctypes.data - self.slot.ctypes.data
        if not 0 <= start < len(self.slot):
            return None
        # Every view of the loan refers to this array, so it lives exactly as long as they do.
        loan = np.frombuffer(self.slot[start : start + values.nbytes].data, values.dtype)
        self.loans.append(weakref.ref(loan))
        return loan.reshape(values.shape)


def _decode_array(type_: pa.DataType, nodes: Iterator[Any], buffers: Iterator[pa.Buffer]) -> pa.Array:
    length, nulls = next(nodes)
    validity = next(buffers)
    if pa.types.is_null(type_):
        return pa.nulls(length)
    own = [validity if nulls else None, *(next(buffers) for _ in range(type_.num_buffers - 1))]
    children = [_decode_array(type_.field(index).type, nodes, buffers) for index in range(type_.num_fields)]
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
    def of(batch: Batch) -> Encoding:
        encoding = Encoding(batch.rows)
        for column in batch.columns.values():
            encoding._add_column(column)
        return encoding

    @property
    def size(self) -> int:
        return sum(_aligned(buffer.nbytes) for buffer in self.buffers)

    def write(self, memory: np.ndarray, offset: int = 0, settled: range | None = None) -> dict[str, Any]:
        """Copy the buffers into the bytes of `memory` from `offset` on, and return their layout.

        A buffer that already lies in the `settled` part of `memory` stays where it is.
        """
        places = []
        for buffer in self.buffers:
            size = buffer.nbytes
            if size and settled and (place := _place_in(memory, buffer)) in settled:
                places += [place, size]
                continue
            if size:
                copy_to_host(buffer, memory[offset : offset + size])
            places += [offset, size]
            offset += _aligned(size)
        return {"rows": self.rows, "nodes": self.nodes, "buffers": places}

    def _add_column(self, column: Column) -> None:
        if not isinstance(column, DenseColumn) or column.type.dtype == bool:
            self._add_array(column.arrow())
            return
        values = column.values
        self.nodes += [self.rows, 0]
        self.buffers.append(_EMPTY)
        if values.ndim == 2:
            self.nodes += [self.rows * values.shape[1], 0]
            self.buffers += [np.arange(self.rows + 1, dtype=np.int32) * values.shape[1], _EMPTY]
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


def _place_in(memory: np.ndarray, buffer: Array) -> int:
    """How far behind the start of `memory` the buffer begins; -1 unless it is one run on the host."""
    if is_tensor(buffer) and buffer.is_cuda:
        return -1
    values = to_host(buffer)
    return values.ctypes.data - memory.ctypes.data if values.flags.c_contiguous else -1


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _bytes(buffer: pa.Buffer | None, start: int, count: int) -> np.ndarray:
    return np.frombuffer(buffer, np.uint8, count, start) if buffer is not None and count else _EMPTY


def _bits(flags: pa.BooleanArray) -> np.ndarray:
    packed = _bytes(flags.buffers()[1], 0, (flags.offset + len(flags) + 7) // 8)
    return np.packbits(np.unpackbits(packed, bitorder="little")[flags.offset :], bitorder="little")
