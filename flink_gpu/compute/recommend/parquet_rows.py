"""Parquet files read in place, pass after pass, with strings left in their dictionaries.

It offers what training asks of a persisted table, with a row group for a block.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from flink_gpu.compute.recommend.specs import kind_of
from flink_gpu.runtime.shares import RowRange

# Each batch carries a copy of its dictionaries, so small batches are slow.
_BATCH_VALUES = 1 << 23
# A larger row group is read through buffers, which cost time, and not whole.
_UNBUFFERED_BYTES = 128 << 20
# Writers give up on a dictionary at about this size, and store the remaining values in full.
_DICTIONARY_BYTES = 1 << 20


class RowGroup(NamedTuple):
    file: int
    number: int
    rows: int
    bytes: int
    """About how much its rows take once they are encoded."""
    dictionaries: tuple[str, ...]
    """The paths of the string columns that are read as dictionaries."""


class RowGroups(NamedTuple):
    blocks: list[RowGroup]


class ParquetRows(RowRange):
    """A range of the rows of `files`, which are `formats.files.File`s that all hold `columns`."""

    def __init__(self, files: Sequence[Any], columns: Sequence[str]) -> None:
        self._files, self._columns = list(files), list(columns)
        self._kinds: set[tuple[str, str]] = set()
        self.manifest = RowGroups([])
        identity = hashlib.sha256()
        for index, file in enumerate(files):
            file.check_unchanged()
            with file.open(as_stored=True) as stream:
                self._add(index, pq.read_metadata(stream))
            identity.update(repr((file.path, file.size, file.modified)).encode())
        self.generation = identity.hexdigest()
        super().__init__([0, *accumulate(block.rows for block in self.manifest.blocks)])

    def holds(self, schema: pa.Schema) -> bool:
        """Whether every file stores each column as the kind of values that `schema` says."""
        return self._kinds == {(name, kind_of(schema.field(name).type)) for name in self._columns}

    def arrow(self, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        for index, start, stop in self._spans():
            yield from self._read(self.manifest.blocks[index], start, stop, columns)

    def _add(self, index: int, metadata: pq.FileMetaData) -> None:
        fields = metadata.schema.to_arrow_schema()
        self._kinds |= {(name, kind_of(fields.field(name).type)) for name in self._columns}
        leaves = [metadata.schema.column(at) for at in range(metadata.num_columns)]
        prefixes = tuple(f"{name}." for name in self._columns)
        read = [at for at, leaf in enumerate(leaves) if f"{leaf.path}.".startswith(prefixes)]
        strings = [at for at in read if leaves[at].logical_type.type == "STRING"]
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            values = sum(group.column(at).num_values for at in read)
            coded = tuple(leaves[at].path for at in strings if _is_dictionary(group.column(at)))
            self.manifest.blocks.append(RowGroup(index, number, group.num_rows, 4 * values, coded))

    def _read(
        self, block: RowGroup, start: int, stop: int, columns: Sequence[str] | None
    ) -> Iterator[pa.RecordBatch]:
        file, names = self._files[block.file], list(columns or self._columns)
        batches = -(-block.bytes // (4 * _BATCH_VALUES)) or 1
        buffer_size = 1 << 18 if block.bytes > _UNBUFFERED_BYTES else 0
        options = {"buffer_size": buffer_size, "pre_buffer": False, "page_checksum_verification": True}
        file.check_unchanged()
        with (
            file.open(as_stored=True) as stream,
            pq.ParquetFile(stream, read_dictionary=list(block.dictionaries), **options) as reader,
        ):
            row = 0
            for batch in reader.iter_batches(-(-block.rows // batches), [block.number], names):
                if row + batch.num_rows > start:
                    yield batch.slice(max(start - row, 0), stop - max(start, row))
                row += batch.num_rows
                if row >= stop:
                    return


def _is_dictionary(chunk: pq.ColumnChunkMetaData) -> bool:
    """Whether nearly all values are stored as codes. For others, a dictionary costs more than it saves."""
    return (
        chunk.has_dictionary_page and chunk.total_uncompressed_size < _DICTIONARY_BYTES + 3 * chunk.num_values
    )
