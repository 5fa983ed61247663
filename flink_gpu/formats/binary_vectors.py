"""Vectors in .npy files and in the .fvecs family."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from flink_gpu.errors import DataError
from flink_gpu.formats.files import File
from flink_gpu.formats.scan import BATCH_BYTES, Columns, Split, check_length
from flink_gpu.formats.values import first_failure
from flink_gpu.runtime.conforming import convert_numbers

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
    id_position = None

    @property
    def stride(self) -> int:
        return self.prefix + self.length * self.dtype.itemsize

    def splits(self, split_bytes: int) -> list[Split]:
        step = max(1, self.rows if self.file.compression else split_bytes // self.stride)
        ranges = [(start, min(start + step, self.rows)) for start in range(0, self.rows, step)]
        return [Split(self.file, start, stop, (stop - start) * self.stride) for start, stop in ranges]

    def read(self, split: Split, _: pa.DataType, value_type: pa.DataType) -> Iterator[Columns]:
        """The split's `values`, row after row."""
        dtype, size = np.dtype(f"f{value_type.byte_width}"), self.dtype.itemsize
        step = max(1, BATCH_BYTES // (self.length * dtype.itemsize))
        with self.file.open() as stream:
            skip = stream.read if self.file.compression else stream.seek
            skip(self.offset + split.start * self.stride)
            for start in range(split.start, split.stop, step):
                count = min(step, split.stop - start)
                if self.by_column:
                    starts = self.offset + size * (start + self.rows * np.arange(self.length))
                    columns = b"".join(stream.read_at(count * size, at) for at in starts.tolist())
                    matrix = np.frombuffer(columns, self.dtype).reshape(-1, count).T
                else:
                    matrix = self._next_rows(stream, start, count)
                yield {"values": pa.array(self._converted(matrix, dtype, start).ravel())}
            if self.file.compression:
                stream.read(1)  # reaching the end verifies the checksum

    def _next_rows(self, stream: pa.NativeFile, start: int, count: int) -> np.ndarray:
        data = np.frombuffer(stream.read_buffer(count * self.stride), np.uint8)
        if len(data) < count * self.stride:
            raise DataError(f"{self.file.path} is cut short at vector {start + len(data) // self.stride:,}.")
        data = data.reshape(count, self.stride)
        lengths = data[:, : self.prefix].view("<i4").ravel()
        for row in np.flatnonzero(lengths != self.length):
            problem = f"vector {start + row:,} has {lengths[row]} values after vectors of {self.length}."
            raise DataError(f"{self.file.path}: {problem}")
        return data[:, self.prefix :].view(self.dtype)

    def _converted(self, matrix: np.ndarray, dtype: np.dtype, start: int) -> np.ndarray:
        try:
            return convert_numbers(matrix, dtype)
        except ValueError as lost:
            row = start + first_failure(len(matrix), lambda a, b: convert_numbers(matrix[a:b], dtype))
            fix = "float32. Pass dtype='float64'." if dtype.itemsize < 8 else "float64."
            raise DataError(f"{self.file.path}: {lost} in vector {row:,} does not fit {fix}") from None


def open_binary(file: File) -> BinaryVectors | None:
    """The file's matrix, or None for an empty .fvecs file."""
    if file.suffix == ".npz":
        raise DataError(f"{file.path} is an archive of arrays. Save the one you want with numpy.save.")
    with file.open() as stream:
        return _open_npy(file, stream) if file.suffix == ".npy" else _open_vecs(file, stream)


def _open_npy(file: File, stream: pa.NativeFile) -> BinaryVectors:
    npy = np.lib.format
    head = pa.BufferReader(stream.read(1 << 16))
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
        shape, by_column, dtype = read(head)
    except Exception as error:  # The header is Python source, whose parser fails in many ways.
        raise DataError(f"{file.path} is not a readable .npy file: {error}") from None
    if dtype.kind not in "fiub" or len(shape) != 2 or shape[0] < 0:
        raise DataError(f"{file.path} holds {dtype} of shape {shape}. Save a real matrix, a row a vector.")
    if by_column and file.compression:
        raise DataError(f"{file.path} is compressed in Fortran order. Decompress it, or save it in C order.")
    check_length(file, shape[1])
    matrix = BinaryVectors(file, dtype, shape[0], shape[1], head.tell(), by_column=by_column)
    expected = matrix.offset + matrix.rows * matrix.stride
    if not file.compression and file.size != expected:
        problem = f"has {file.size:,} bytes, but an array of shape {shape} takes {expected:,}"
        raise DataError(f"{file.path} {problem}. It is cut short, or holds several arrays.")
    return matrix


def _open_vecs(file: File, stream: pa.NativeFile) -> BinaryVectors | None:
    if not (head := stream.read(4)):
        return None
    length, dtype = int.from_bytes(head, "little", signed=True), np.dtype(_VECS[file.suffix])
    check_length(file, length)
    size = file.size
    if file.compression:
        size = len(head) + sum(map(len, iter(lambda: stream.read(BATCH_BYTES), b"")))
    rows, rest = divmod(size, 4 + length * dtype.itemsize)
    if rest:
        raise DataError(f"{file.path} ends inside vector {rows:,}. It is cut short, or their lengths differ.")
    return BinaryVectors(file, dtype, rows, length, prefix=4)
