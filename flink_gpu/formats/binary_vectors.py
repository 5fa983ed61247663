"""Vectors in .npy files and in the .fvecs family."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from flink_gpu.errors import DataError
from flink_gpu.formats.files import File
from flink_gpu.formats.scan import BATCH_BYTES, MAX_VECTOR_LENGTH, Split

_VECS = {".fvecs": "<f4", ".ivecs": "<i4", ".bvecs": "u1"}
SUFFIXES = (".npy", *_VECS)


@dataclass(frozen=True)
class BinaryVectors:
    """A matrix in a file. Its splits are ranges of rows."""

    file: File
    dtype: np.dtype
    rows: int
    length: int
    offset: int = 0
    prefix: int = 0  # bytes before each vector, which hold its length
    by_column: bool = False

    @property
    def stride(self) -> int:
        return self.prefix + self.length * self.dtype.itemsize

    def splits(self, split_bytes: int) -> list[Split]:
        step = max(1, self.rows if self.file.compression else split_bytes // self.stride)
        ranges = [(start, min(start + step, self.rows)) for start in range(0, self.rows, step)]
        return [Split(self.file, start, stop, (stop - start) * self.stride) for start, stop in ranges]

    def read(self, split: Split, dtype: np.dtype) -> Iterator[np.ndarray]:
        """The split's rows as matrices of `dtype`."""
        step = max(1, BATCH_BYTES // (self.length * dtype.itemsize))
        with self.file.open() as stream:
            if self.file.compression:
                stream.read(self.offset)
            else:
                stream.seek(self.offset + split.start * self.stride)
            for start in range(split.start, split.stop, step):
                count = min(step, split.stop - start)
                if self.by_column:
                    shape = (self.rows, self.length)
                    matrix = np.memmap(self.file.path, self.dtype, "r", self.offset, shape, "F")
                    yield self._converted(np.array(matrix[start : start + count]), dtype, start)
                else:
                    yield self._converted(self._next_rows(stream, start, count), dtype, start)
            if self.file.compression:
                stream.read(1)  # reaching the end verifies the checksum

    def _next_rows(self, stream: pa.NativeFile, start: int, count: int) -> np.ndarray:
        data = np.frombuffer(stream.read_buffer(count * self.stride), np.uint8)
        if len(data) < count * self.stride:
            raise DataError(f"{self.file.path} is cut short at vector {start + len(data) // self.stride:,}.")
        data = data.reshape(count, self.stride)
        if self.prefix:
            lengths = data[:, : self.prefix].view("<i4")[:, 0]
            if (bad := lengths != self.length).any():
                row = int(bad.argmax())
                raise DataError(
                    f"{self.file.path}: vector {start + row:,} has {lengths[row]} values after vectors of "
                    f"{self.length}."
                )
        return data[:, self.prefix :].view(self.dtype)

    def _converted(self, matrix: np.ndarray, dtype: np.dtype, start: int) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            result = np.ascontiguousarray(matrix, dtype)
            if self.dtype.itemsize < dtype.itemsize or self.dtype == dtype:
                return result
            if self.dtype.kind == "f":
                lost = np.isinf(result) & np.isfinite(matrix)
            else:
                lost = result.astype(self.dtype) != matrix
        if lost.any():
            row, column = np.argwhere(lost)[0]
            fix = " Pass dtype='float64'." if dtype.itemsize < 8 else ""
            raise DataError(
                f"{self.file.path}: {matrix[row, column]} in vector {start + row:,} does not fit "
                f"{dtype}.{fix}"
            )
        return result


def open_binary(file: File) -> BinaryVectors | None:
    """The file's matrix, or None for an empty .fvecs file."""
    with file.reading(), file.open() as stream:
        return _open_npy(file, stream) if file.suffix == ".npy" else _open_vecs(file, stream)


def _check_length(file: File, length: int) -> None:
    if not 1 <= length <= MAX_VECTOR_LENGTH:
        raise DataError(
            f"{file.path} declares vectors of {length:,} values; the limit is 1 to {MAX_VECTOR_LENGTH:,}."
        )


def _open_npy(file: File, stream: pa.NativeFile) -> BinaryVectors:
    npy = np.lib.format
    head = pa.BufferReader(stream.read(1 << 16))
    try:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
        )
        shape, by_column, dtype = read_header(head)
    except Exception as error:  # The header is Python source, whose parser fails in many ways.
        raise DataError(f"{file.path} is not a readable .npy file: {error}") from None
    if dtype.kind not in "fiub" or len(shape) != 2 or shape[0] < 0:
        raise DataError(
            f"{file.path} holds {dtype} of shape {shape}. Save a real matrix of shape (vectors, length)."
        )
    if by_column and file.compression:
        raise DataError(
            f"{file.path} is compressed and in Fortran order. Decompress it, or save it in C order."
        )
    _check_length(file, shape[1])
    matrix = BinaryVectors(file, dtype, shape[0], shape[1], head.tell(), by_column=by_column)
    expected = matrix.offset + matrix.rows * matrix.stride
    if not file.compression and file.size != expected:
        raise DataError(
            f"{file.path} has {file.size:,} bytes, but an array of shape {shape} takes {expected:,}. "
            "It is cut short, or holds several arrays."
        )
    return matrix


def _open_vecs(file: File, stream: pa.NativeFile) -> BinaryVectors | None:
    head = stream.read(4)
    if not head:
        return None
    length, dtype = int.from_bytes(head, "little", signed=True), np.dtype(_VECS[file.suffix])
    _check_length(file, length)
    size = file.size
    if file.compression:
        size = len(head) + sum(map(len, iter(lambda: stream.read(BATCH_BYTES), b"")))
    rows, rest = divmod(size, 4 + length * dtype.itemsize)
    if rest:
        raise DataError(
            f"{file.path} ends inside vector {rows:,}. It is cut short, or not all vectors have "
            f"{length} values."
        )
    return BinaryVectors(file, dtype, rows, length, prefix=4)
