"""A plan for reading files: made on the client, sent to the workers, read split by split."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from flink_gpu.errors import UsageError
from flink_gpu.formats.files import File

BATCH_BYTES = 4 << 20
SPLIT_BYTES = 32 << 20
MAX_VECTOR_LENGTH = 1 << 20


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

    def read(self, split: Split, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        """The split's rows in batches of a few megabytes, with `columns` in the order given."""
        names = list(self.schema.names if columns is None else columns)
        check_columns(names, self.schema.names, split.file.path)
        with split.file.reading():
            for batch in self._read(split, names):
                if batch.num_rows:
                    yield batch.select(names)

    def to_arrow(self) -> pa.Table:
        """Every row, read in this process."""
        batches = [batch for split in self.splits for batch in self.read(split)]
        return pa.Table.from_batches(batches, self.schema)

    @abstractmethod
    def _read(self, split: Split, columns: list[str]) -> Iterator[pa.RecordBatch]:
        """Batches that hold at least `columns`."""


def check_columns(wanted: Sequence[str], present: Sequence[str], path: str) -> None:
    if isinstance(wanted, str):
        raise UsageError(f"Columns are given as a list: write [{wanted!r}].")
    known = set(present)
    for name in wanted:
        if name not in known:
            shown = ", ".join(present[:30]) + (", ..." if len(present) > 30 else "")
            raise UsageError(f"{path} has no column {name!r}. Its columns are {shown}.")


def check_split_bytes(split_bytes: int) -> None:
    if not isinstance(split_bytes, int) or split_bytes < 1:
        raise UsageError(f"split_bytes must be a positive number of bytes, not {split_bytes!r}.")
