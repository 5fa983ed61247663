"""Matrix Market files as zero-based entries, with symmetries expanded."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flink_gpu.errors import DataError
from flink_gpu.formats.cells import CellRows, read_rows
from flink_gpu.formats.dialect import Dialect
from flink_gpu.formats.files import File
from flink_gpu.formats.heads import Head, TextOptions
from flink_gpu.formats.lines import TextSplit
from flink_gpu.formats.listing import Paths, find_files
from flink_gpu.formats.scan import SPLIT_BYTES, Columns, Scan, Split, mismatch
from flink_gpu.storage.paths import for_each

_VALUES_PER_ENTRY = {"pattern": 0, "integer": 1, "unsigned-integer": 1, "real": 1, "double": 1, "complex": 2}
# What the mirrored entry's real and imaginary parts are multiplied by.
_MIRROR = {"general": None, "symmetric": (1, 1), "skew-symmetric": (-1, -1), "hermitian": (1, -1)}


@dataclass(frozen=True)
class _MatrixFile:
    dialect: Dialect
    shape: tuple[int, int]
    dense: bool
    field: str
    symmetry: str

    @property
    def below(self) -> int:
        """How far below the diagonal a stored triangle starts."""
        return int(self.symmetry == "skew-symmetric")

    def dense_positions(self, first: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Rows and columns of stored values, which run down each column in turn."""
        index, height = np.arange(first, first + count), self.shape[0]
        if self.symmetry == "general":
            return index % height, index // height
        heights = np.arange(height - self.below, 0, -1)
        starts = np.cumsum(heights) - heights
        columns = np.searchsorted(starts, index, "right") - 1
        return index - starts[columns] + columns + self.below, columns


class MatrixMarketScan(Scan):
    def __init__(self, shape: tuple[int, int], imaginary: bool) -> None:
        fields = [("row_index", pa.int64()), ("column_index", pa.int64()), ("entry", pa.float64())]
        self.schema = pa.schema(fields + [("imaginary", pa.float64())] * imaginary)
        self.shape, self.findings = shape, [f"Matrix Market, {shape[0]:,} by {shape[1]:,}"]
        self.splits: list[TextSplit] = []
        self.sources: dict[Split, tuple[_MatrixFile, int]] = {}  # with the number of the split's first entry

    def _read(self, split: TextSplit, columns: list[str]) -> Iterator[Columns]:
        matrix, first = self.sources[split]
        for rows in read_rows(split):
            if matrix.dense:
                i, j = matrix.dense_positions(first, len(rows))
            else:
                i, j = _indices(rows, 0, self.shape[0]), _indices(rows, 1, self.shape[1])
            first += len(rows)
            positions = range(0 if matrix.dense else 2, matrix.dialect.width)
            parts = [_values(rows, position, matrix.field) for position in positions] or [np.ones(len(rows))]
            parts += [np.zeros(len(rows))] * (len(self.schema) - 2 - len(parts))
            arrays = [i, j, *parts]
            if signs := _MIRROR[matrix.symmetry]:
                for row in np.flatnonzero((i == j) & (parts[0] != 0)) if matrix.below else ():
                    raise rows.error(row, "a skew-symmetric matrix has only zeros on its diagonal.")
                mirrored = [j, i, *(sign * part for sign, part in zip(signs, parts, strict=False))]
                # Each mirror follows its entry, so that row order does not depend on the splits.
                keep = np.column_stack([np.ones(len(rows), bool), i != j])
                arrays = [np.column_stack(pair)[keep] for pair in zip(arrays, mirrored, strict=True)]
            yield dict(zip(self.schema.names, map(pa.array, arrays), strict=True))


def _indices(rows: CellRows, position: int, limit: int) -> np.ndarray:
    axis = ("row", "column")[position]
    indices = rows.converted(rows.column(position), pa.int64(), f"the {axis} {{value}}").to_numpy()
    for row in np.flatnonzero((indices < 1) | (indices > limit)):
        raise rows.error(row, f"the {axis} '{indices[row]}' is not a whole number from 1 to {limit}.")
    return indices - 1


def _values(rows: CellRows, position: int, field: str) -> np.ndarray:
    texts = pc.ascii_ltrim(pc.replace_substring(rows.column(position), "D", "E"), "+")  # Fortran's +1D+3
    return rows.converted(texts, pa.float64(), "the entry {value}", "", ".", "integer" in field).to_numpy()


def scan_matrix_market(
    path: Paths, *, imaginary: bool = False, encoding: str | None = None, split_bytes: int = SPLIT_BYTES
) -> MatrixMarketScan:
    """Plans the reading of a matrix as row_index, column_index and entry. All files must have one shape."""
    options = TextOptions(encoding=encoding, split_bytes=split_bytes, comments="%#")
    files = find_files(path)
    headers = for_each(files, lambda file: _read_header(file, options))
    scan = MatrixMarketScan(headers[0][1].shape, imaginary)
    for head, matrix, declared in headers:
        name = head.file.path
        if matrix.shape != scan.shape:
            raise mismatch(files[0].path, name, "the shape", scan.shape, matrix.shape)
        if matrix.field == "complex" and not imaginary:
            raise DataError(f"{name} holds a complex matrix. Pass imaginary=True to read both parts.")
        found = 0
        for split in head.from_line(len(head.above) + 1, matrix.dialect).cut(split_bytes):
            scan.splits.append(split)
            scan.sources[split] = matrix, found
            found += sum(map(len, read_rows(split)))
        if found != declared:
            problem = f"the size line promises {declared:,} entries, but {found:,} follow."
            raise head.block.error(len(head.above), f"{problem} The file is cut short, or that is wrong.")
    return scan


def _read_header(file: File, options: TextOptions) -> tuple[Head, _MatrixFile, int]:
    head = Head(file, options)
    line, banner = next(((n, t) for n, t in enumerate(head.above + head.lines) if t.strip()), (0, ""))
    kinds = f"(coordinate|array(?! pattern)) ({'|'.join(_VALUES_PER_ENTRY)}) ({'|'.join(_MIRROR)})"
    if not (found := re.fullmatch(f"[% ]*matrixmarket matrix {kinds}", " ".join(banner.lower().split()))):
        example = "%%MatrixMarket matrix coordinate real general"
        raise head.block.error(line, f"{{line}} is not a Matrix Market banner, such as {example!r}.")
    dense, field, symmetry = found[1] == "array", found[2], found[3]
    line, text = len(head.above), "".join(head.lines[:1])
    sizes = text.split()
    if len(sizes) != (2 if dense else 3) or not all(s.isdecimal() and len(s) < 19 for s in sizes):
        expected = "rows and columns" if dense else "rows, columns and entries"
        raise head.block.error(line, f"expected the numbers of {expected}, not {{line}}.")
    height, width = int(sizes[0]), int(sizes[1])
    if symmetry != "general" and height != width:
        raise head.block.error(line, f"a {symmetry} matrix must be square, not {height} by {width}.")
    cells = _VALUES_PER_ENTRY[field] + (0 if dense else 2)
    matrix = _MatrixFile(Dialect(comments=head.marks, width=cells), (height, width), dense, field, symmetry)
    if not dense:
        return head, matrix, int(sizes[2])
    side = height - matrix.below
    return head, matrix, height * width if symmetry == "general" else side * (side + 1) // 2
