"""Matrix Market files as zero-based entries, with symmetries expanded."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flink_gpu.errors import DataError
from flink_gpu.formats.files import File, Paths, find_files
from flink_gpu.formats.layout import first_records, mismatch
from flink_gpu.formats.lines import TextSplit, cut, whole_file
from flink_gpu.formats.records import WHITESPACE, Dialect, Rows, count_rows, read_rows, shorten
from flink_gpu.formats.scan import SPLIT_BYTES, Scan, Split, check_split_bytes
from flink_gpu.formats.values import Misfit, convert, floats

_VALUES_PER_ENTRY = {"pattern": 0, "integer": 1, "unsigned-integer": 1, "real": 1, "double": 1, "complex": 2}
# What the mirrored entry's real and imaginary parts are multiplied by.
_MIRROR = {"general": None, "symmetric": (1, 1), "skew-symmetric": (-1, -1), "hermitian": (1, -1)}


@dataclass(frozen=True)
class _Matrix:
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
        self.shape = shape
        self.splits: list[TextSplit] = []
        self.sources: dict[Split, tuple[_Matrix, int]] = {}  # with the number of the split's first entry

    def _read(self, split: Split, columns: list[str]) -> Iterator[pa.RecordBatch]:
        assert isinstance(split, TextSplit)
        matrix, first = self.sources[split]
        for rows in read_rows(split, matrix.dialect):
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
                if matrix.below and (bad := (i == j) & (parts[0] != 0)).any():
                    raise rows.error(
                        int(bad.argmax()), "a skew-symmetric matrix has only zeros on its diagonal."
                    )
                mirrored = [j, i, *(sign * part for sign, part in zip(signs, parts, strict=False))]
                # Each mirror follows its entry, so that row order does not depend on the splits.
                keep = np.column_stack([np.ones(len(rows), bool), i != j])
                arrays = [np.column_stack(pair)[keep] for pair in zip(arrays, mirrored, strict=True)]
            yield pa.RecordBatch.from_arrays(arrays, schema=self.schema)


def _indices(rows: Rows, position: int, limit: int) -> np.ndarray:
    texts, axis = rows.column(position), ("row", "column")[position]
    try:
        indices = convert(texts, pa.int64(), ".", inferred=False).to_numpy()
        if (bad := (indices < 1) | (indices > limit)).any():
            raise Misfit(int(bad.argmax()))
    except Misfit as misfit:
        problem = (
            f"the {axis} {shorten(texts[misfit.index].as_py())} is not a whole number from 1 to {limit}."
        )
        raise rows.error(misfit.index, problem) from None
    return indices - 1


def _values(rows: Rows, position: int, field: str) -> np.ndarray:
    texts = rows.column(position)
    try:
        if (row := pc.index(pc.match_substring(texts, ","), True).as_py()) >= 0:
            raise Misfit(row)
        if field.endswith("integer"):
            return convert(texts, pa.float64(), ".", inferred=True).to_numpy()
        return floats(pc.replace_substring(texts, "D", "E"), pa.float64(), ".").to_numpy()  # Fortran's 1D+3
    except Misfit as misfit:
        problem = f"the entry {shorten(texts[misfit.index].as_py())} is not a number that a DOUBLE holds."
        raise rows.error(misfit.index, problem) from None


def scan_matrix_market(
    path: Paths, *, imaginary: bool = False, encoding: str | None = None, split_bytes: int = SPLIT_BYTES
) -> MatrixMarketScan:
    """Plans the reading of a matrix as row_index, column_index and entry; the scan has its `shape`.

    A complex matrix needs `imaginary=True`, which adds that column. Several files must have one shape.
    """
    check_split_bytes(split_bytes)
    files = find_files(path)
    headers = [_read_header(file, encoding) for file in files]
    scan = MatrixMarketScan(headers[0][1].shape, imaginary)
    for whole, matrix, declared in headers:
        name = whole.file.path
        if matrix.shape != scan.shape:
            raise mismatch(files[0].path, name, "the shape", scan.shape, matrix.shape)
        if matrix.field == "complex" and not imaginary:
            raise DataError(
                f"{name} holds a complex matrix, and the linear algebra here is real. Pass imaginary=True to "
                "read the real parts as `entry` and the imaginary parts as `imaginary`."
            )
        found = 0
        for split in cut(whole, split_bytes, matrix.dialect.first_line):
            scan.splits.append(split)
            scan.sources[split] = matrix, found
            found += count_rows(split, matrix.dialect)
        if found != declared:
            raise whole.error(
                matrix.dialect.first_line - 1,
                f"the size line promises {declared:,} entries, but {found:,} follow. The file is cut short, "
                "or that line is wrong.",
            )
    return scan


def _read_header(file: File, encoding: str | None) -> tuple[TextSplit, _Matrix, int]:
    whole = whole_file(file, encoding)
    lines = first_records(whole, Dialect("", comments=""))
    line, banner = lines[0] if lines else (0, "")
    match banner.lower().lstrip("% \t").split():
        case ["matrixmarket", "matrix", "coordinate" | "array" as layout, field, symmetry] if (
            field in _VALUES_PER_ENTRY and symmetry in _MIRROR and (layout, field) != ("array", "pattern")
        ):
            dense = layout == "array"
        case _:
            raise whole.error(
                line,
                f"{shorten(banner)} is not a Matrix Market banner, such as "
                "'%%MatrixMarket matrix coordinate real general'.",
            )
    lines = first_records(whole, Dialect("", comments="%#", first_line=line + 1))
    line, text = lines[0] if lines else (line + 1, "")
    sizes = text.split()
    if len(sizes) != (2 if dense else 3) or not all(s.isdecimal() and len(s) < 19 for s in sizes):
        expected = "rows and columns" if dense else "rows, columns and entries"
        raise whole.error(line, f"expected the numbers of {expected}, not {shorten(text)}.")
    height, width = int(sizes[0]), int(sizes[1])
    if symmetry != "general" and height != width:
        raise whole.error(line, f"a {symmetry} matrix must be square, not {height} by {width}.")
    cells = _VALUES_PER_ENTRY[field] + (0 if dense else 2)
    matrix = _Matrix(Dialect(WHITESPACE, "", "%#", cells, line + 1), (height, width), dense, field, symmetry)
    if not dense:
        return whole, matrix, int(sizes[2])
    side = height - matrix.below
    return whole, matrix, height * width if symmetry == "general" else side * (side + 1) // 2
