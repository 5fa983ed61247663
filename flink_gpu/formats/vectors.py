"""Files of vectors as the columns id and vector."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from flink_gpu.errors import DataError, UsageError
from flink_gpu.formats.binary_vectors import SUFFIXES, BinaryVectors, open_binary
from flink_gpu.formats.files import Paths, find_files
from flink_gpu.formats.layout import TextOptions, mismatch
from flink_gpu.formats.lines import TextSplit
from flink_gpu.formats.records import count_rows
from flink_gpu.formats.scan import SPLIT_BYTES, Scan, Split
from flink_gpu.formats.text_vectors import Column, TextVectors, open_text
from flink_gpu.formats.values import parse_type

Source = BinaryVectors | TextVectors


class VectorScan(Scan):
    def __init__(self, schema: pa.Schema, splits: list[Split], sources: dict[str, Source]) -> None:
        self.schema, self.splits, self.sources = schema, splits, sources
        self.first_rows: dict[Split, int] = {}  # where rows are numbered
        row = 0
        for split in splits:
            source = sources[split.file.path]
            self.first_rows[split] = row
            if isinstance(source, BinaryVectors):
                row += split.stop - split.start
            elif source.id_position is None and split is not splits[-1]:
                assert isinstance(split, TextSplit)
                row += count_rows(split, source.dialect)

    def _read(self, split: Split, columns: list[str]) -> Iterator[pa.RecordBatch]:
        source, row = self.sources[split.file.path], self.first_rows[split]
        id_type, value_type = self.schema.types[0], self.schema.types[1].value_type
        if isinstance(source, BinaryVectors):
            matrices = source.read(split, np.dtype(f"f{value_type.byte_width}"))
            chunks: Iterator[tuple[pa.Array | None, pa.Array]] = (
                (None, pa.array(m.ravel())) for m in matrices
            )
        else:
            assert isinstance(split, TextSplit)
            chunks = source.read(split, id_type, value_type)
        for ids, values in chunks:
            offsets = np.arange(0, len(values) + 1, source.length, dtype=np.int32)
            vectors = pa.ListArray.from_arrays(offsets, values)
            if ids is None:
                ids = pa.array(np.arange(row, row + len(vectors))).cast(id_type)
            row += len(vectors)
            yield pa.RecordBatch.from_arrays([ids, vectors], schema=self.schema)


def scan_vectors(
    path: Paths,
    *,
    id_column: Column | None = None,
    ignore_columns: Sequence[Column] = (),
    id_type: str | None = None,
    dtype: DTypeLike | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    skip_rows: int = 0,
    comments: str | None = None,
    quote: str = '"',
    decimal: str | None = None,
    encoding: str | None = None,
    split_bytes: int = SPLIT_BYTES,
) -> VectorScan:
    """Plans the reading of .npy, .fvecs, .ivecs, .bvecs, word2vec or delimited vectors.

    `id_column` is a name or position, or False to number the rows from 0 across all files. `dtype` is
    float32 or float64. docs/files.md describes the other options.
    """
    options = TextOptions(
        delimiter=delimiter,
        header=header,
        skip_rows=skip_rows,
        comments=comments,
        quote=quote,
        decimal=decimal,
        encoding=encoding,
        split_bytes=split_bytes,
    )
    if id_type is not None and str(id_type).upper() not in ("BIGINT", "STRING"):
        raise UsageError(f"id_type must be 'BIGINT' or 'STRING', not {id_type!r}.")
    if isinstance(ignore_columns, str | int):
        raise UsageError(f"ignore_columns is a list: write [{ignore_columns!r}].")
    value_type = _value_type(dtype)
    for_text = options != TextOptions(split_bytes=split_bytes) or bool(ignore_columns)
    for_text = for_text or not (id_column is None or id_column is False)

    sources: dict[str, Source] = {}
    splits: list[Split] = []
    for file in find_files(path):
        if file.suffix == ".npz":
            raise DataError(f"{file.path} is an archive of arrays. Save the one you want with numpy.save.")
        if file.suffix in SUFFIXES:
            if for_text:
                raise UsageError(f"{file.path} is binary: only dtype, id_type and split_bytes apply to it.")
            if matrix := open_binary(file):
                sources[file.path] = matrix
                splits += matrix.splits(split_bytes)
        elif opened := open_text(file, options, id_column, ignore_columns, id_type is not None):
            layout, sources[file.path] = opened
            splits += layout.splits(split_bytes)
    _check_alike(sources)

    texts = [source for source in sources.values() if isinstance(source, TextVectors)]
    has_names = any(source.id_type == pa.string() for source in texts)
    is_wide = any(isinstance(s, BinaryVectors) and not np.can_cast(s.dtype, "f4") for s in sources.values())
    schema = pa.schema(
        [
            ("id", parse_type(id_type or ("STRING" if has_names else "BIGINT"))),
            ("vector", pa.list_(value_type or (pa.float64() if is_wide else pa.float32()))),
        ]
    )
    return VectorScan(schema, splits, sources)


def _value_type(dtype: DTypeLike | None) -> pa.DataType | None:
    if dtype is None:
        return None
    for name, type_ in (("float32", pa.float32()), ("float64", pa.float64())):
        if dtype in (name, np.dtype(name).type) or (isinstance(dtype, np.dtype) and dtype == name):
            return type_
    raise UsageError(f"dtype must be 'float32' or 'float64', not {dtype!r}.")


def _check_alike(sources: dict[str, Source]) -> None:
    def ids(source: Source) -> str:
        return "no ids" if isinstance(source, BinaryVectors) or source.id_position is None else "ids"

    for path, source in list(sources.items())[1:]:
        first_path, first = next(iter(sources.items()))
        if source.length != first.length:
            raise mismatch(first_path, path, "vectors of length", first.length, source.length)
        if ids(source) != ids(first):
            raise mismatch(first_path, path, "rows with", ids(first), ids(source))
