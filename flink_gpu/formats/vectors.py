"""Files of vectors as the columns id and vector."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from flink_gpu.errors import UsageError
from flink_gpu.formats.binary_vectors import SUFFIXES, BinaryVectors, open_binary
from flink_gpu.formats.cells import read_rows
from flink_gpu.formats.files import File
from flink_gpu.formats.heads import TextOptions, first_heads
from flink_gpu.formats.json_lines import refuse_json
from flink_gpu.formats.lines import TextSplit
from flink_gpu.formats.listing import Paths, find_files
from flink_gpu.formats.scan import Columns, Scan, Split, mismatch
from flink_gpu.formats.text_vectors import Column, TextVectors
from flink_gpu.formats.values import parse_type
from flink_gpu.storage.paths import for_each

VectorFile = BinaryVectors | TextVectors


class VectorScan(Scan):
    def __init__(self, schema: pa.Schema, splits: list[Split], sources: dict[File, VectorFile]) -> None:
        self.schema, self.splits, self.sources = schema, splits, sources
        self.first_rows, row = dict[Split, int](), 0  # where rows are numbered
        for split in splits:
            self.first_rows[split] = row
            if not isinstance(split, TextSplit):
                row += split.stop - split.start
            elif sources[split.file].id_position is None and split is not splits[-1]:
                row += sum(map(len, read_rows(split, by_row=True)))

    def _read(self, split: Any, columns: list[str]) -> Iterator[Columns]:
        source, row, id_type = self.sources[split.file], self.first_rows[split], self.schema.types[0]
        for found in source.read(split, id_type, self.schema.types[1].value_type):
            offsets = np.arange(0, len(found["values"]) + 1, source.length, dtype=np.int32)
            vectors = pa.ListArray.from_arrays(offsets, found["values"])
            numbers = pa.array(np.arange(row, row := row + len(vectors))).cast(id_type)
            yield {"id": found.get("id", numbers), "vector": vectors}


def scan_vectors(
    path: Paths,
    *,
    id_column: Column | None = None,
    ignore_columns: Sequence[Column] = (),
    id_type: str | None = None,
    dtype: DTypeLike | None = None,
    **text_options: Any,
) -> VectorScan:
    """Plans the reading of .npy, .fvecs, word2vec or delimited vectors. docs/files.md has the options."""
    options, value_type = TextOptions(**text_options), _value_type(dtype)
    if id_type is not None and str(id_type).upper() not in ("BIGINT", "STRING"):
        raise UsageError(f"id_type must be 'BIGINT' or 'STRING', not {id_type!r}.")
    if isinstance(ignore_columns, str | int):
        raise UsageError(f"ignore_columns is a list: write [{ignore_columns!r}].")
    files = find_files(path)
    binary = [file for file in files if file.suffix in (*SUFFIXES, ".npz")]
    is_for_text = ignore_columns or not (id_column is None or id_column is False)
    if binary and (is_for_text or options != TextOptions(split_bytes=options.split_bytes)):
        raise UsageError(f"{binary[0].path} is binary: only dtype, id_type and split_bytes apply to it.")
    matrices = [matrix for matrix in for_each(binary, open_binary) if matrix]
    sources: dict[File, VectorFile] = {matrix.file: matrix for matrix in matrices}
    splits = [split for matrix in matrices for split in matrix.splits(options.split_bytes)]
    others = [file for file in files if file.suffix not in SUFFIXES]
    text = TextVectors(refuse_json(first_heads(others, options)), others, id_column, ignore_columns)
    if text.length:
        sources |= {split.file: text for split in text.layout.texts}
        order = {file: index for index, file in enumerate(files)}
        splits = sorted([*splits, *text.layout.splits(options.split_bytes)], key=lambda s: order[s.file])
    shapes = {f"{s.length}{'' if s.id_position is None else ' with ids'}": f for f, s in sources.items()}
    for one, other in pairwise(shapes):
        raise mismatch(shapes[one].path, shapes[other].path, "vectors of length", one, other)
    if value_type is None:
        value_type = pa.float32() if all(np.can_cast(m.dtype, "f4") for m in matrices) else pa.float64()
    schema = pa.schema([("id", parse_type(id_type or text.id_type)), ("vector", pa.list_(value_type))])
    scan = VectorScan(schema, splits, sources)
    if text.length:
        ids = "the row's number" if text.id_position is None else f"column {text.id_position}"
        scan.findings = [*text.layout.findings(), f"the id is {ids}"]
    scan.add_keys(files)
    return scan


def _value_type(dtype: DTypeLike | None) -> pa.DataType | None:
    with suppress(TypeError):
        if dtype is None or np.dtype(dtype) in (np.float32, np.float64):
            return None if dtype is None else pa.from_numpy_dtype(np.dtype(dtype))
    raise UsageError(f"dtype must be 'float32' or 'float64', not {dtype!r}.")
