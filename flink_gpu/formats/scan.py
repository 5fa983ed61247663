"""A plan for reading files: made on the client, sent to the workers, read split by split."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from flink_gpu.checks import require_columns
from flink_gpu.errors import DataError, UsageError
from flink_gpu.formats.files import File

BATCH_BYTES = 4 << 20
SPLIT_BYTES = 32 << 20
INFER_BYTES = 16 << 20
MAX_VECTOR_LENGTH = 1 << 20

Columns = Mapping[str, pa.Array]
Types = dict[str, pa.DataType]


@dataclass(frozen=True)
class Split:
    """The part of a file that one subtask reads. The unit of `start` and `stop` is the format's."""

    file: File
    start: int
    stop: int
    size: int  # bytes


class Scan(ABC):
    """A fixed schema, and splits in row order that can be read anywhere in any order."""

    schema: pa.Schema
    splits: Sequence[Split]
    findings: Sequence[str] = ()  # how the files were understood
    keys: Mapping[str, str] = {}  # for each column that comes from `key=value` folders, its key

    def read(self, split: Split, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        """The split's rows in batches of a few megabytes, with `columns` in the order given."""
        names = list(self.schema.names if columns is None else columns)
        check_columns(names, self.schema.names, split.file.path)
        # The first column counts the rows where the files hold none of those asked for.
        wanted = names if set(names) - set(self.keys) else list(dict.fromkeys([*names, self.schema[0].name]))
        schema = pa.schema(map(self.schema.field, wanted))
        keys = {name: pa.scalar(split.file.keys.get(key), pa.string()) for name, key in self.keys.items()}
        split.file.check_unchanged()
        for found in self._read(split, wanted):
            if rows := len(next(iter(found.values()))):
                held = {f.name: pa.repeat(keys[f.name].cast(f.type), rows) for f in schema if f.name in keys}
                yield pa.RecordBatch.from_pydict({**held, **found}, schema).select(names)
        split.file.check_unchanged()

    def to_arrow(self) -> pa.Table:
        """Every row, read in this process."""
        batches = [batch for split in self.splits for batch in self.read(split)]
        return pa.Table.from_batches(batches, self.schema)

    def add_keys(self, files: Sequence[File], types: Types | None = None) -> None:
        """Appends a column for each key that is not one yet."""
        for key, type_ in key_types(files).items():
            if key not in [*self.schema.names, *self.keys.values()]:
                self.keys = {**self.keys, key: key}
                self.schema = self.schema.append(pa.field(key, (types or {}).get(key, type_)))

    @abstractmethod
    def _read(self, split: Any, columns: list[str]) -> Iterator[Columns]:
        """For one of `splits`, batches that hold at least those of `columns` that the file has."""


def key_types(files: Sequence[File]) -> Types:
    """A key is a number where each of its values is written as that number prints."""
    types = {}
    for key in dict.fromkeys(key for file in files for key in file.keys):
        texts = [text for file in files if (text := file.keys.get(key)) is not None]
        are_plain = [re.fullmatch("0|-?[1-9][0-9]*", text) and abs(int(text)) < 2**63 for text in texts]
        types[key] = pa.int64() if texts and all(are_plain) else pa.string()
    return types


def runs(sizes: Sequence[int], enough: int) -> Iterator[tuple[int, int, int]]:
    """The start, stop and size of each run of neighbours. A run ends once it has `enough` bytes."""
    start = total = 0
    for stop, size in enumerate(sizes, 1):
        if (total := total + size) >= enough or stop == len(sizes):
            yield start, stop, total
            start, total = stop, 0


def check_columns(wanted: Sequence[str], present: Sequence[str], path: str) -> None:
    if isinstance(wanted, str) or len({name for name in wanted if isinstance(name, str)}) < len(wanted):
        raise UsageError(f"Columns are given as a list of strings that names each once, not as {wanted!r}.")
    require_columns(present, wanted, path)


def check_length(file: File, length: int) -> None:
    if not 1 <= length <= MAX_VECTOR_LENGTH:
        raise DataError(f"{file.path} has vectors of length {length:,}; the limit is {MAX_VECTOR_LENGTH:,}.")


def mismatch(first: str, other: str, what: str, expected: object, found: object) -> DataError:
    return DataError(f"{other} has {what} {found}, but {first} has {expected}. Read them separately.")
