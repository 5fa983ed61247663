"""Rows that the ranks of a gang hand to one another through files, where memory could not hold them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import GangError
from flink_gpu.storage.replacing import partial_for

PIECE_BYTES = 32 << 20
"""About how much a rank sorts at once."""
LEAST_KEY, MOST_KEY = -(2**63), 2**63 - 1
_SAMPLE_EVERY = 1024


class SpilledPiece(NamedTuple):
    tag: Any
    rows: int
    file: str
    number: int


class Spill:
    """Every rank's tagged tables. Making one and leaving its block are collectives."""

    def __init__(self, group: Group, folder: Path, tagged: Iterable[tuple[Any, pa.Table]]) -> None:
        self._group, self._folder = group, folder
        with ExitStack() as stack:
            own = list(_write(stack.enter_context(partial_for(folder)), tagged))
            self.pieces = list(itertools.chain.from_iterable(group.all_gather_objects(own)))
            self._removing = stack.pop_all()

    def __enter__(self) -> Spill:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        with self._removing:
            if error is None:
                self._group.barrier()

    def read(self, pieces: Iterable[SpilledPiece]) -> Iterator[pa.RecordBatch]:
        """They are mapped, and only take memory where they are looked at and while they are held."""
        for file, own in itertools.groupby(pieces, lambda piece: piece.file):
            try:
                reader = pa.ipc.open_file(pa.memory_map(str(self._folder / file)))
            except FileNotFoundError:
                # A GangError lets the failed rank's own error go first.
                raise GangError(
                    f"A rank's file in {self._folder} is gone. Either that rank has failed, or the "
                    "TaskManagers do not share the folder."
                ) from None
            yield from (reader.get_batch(piece.number) for piece in own)


class SortedSpill(Spill):
    """Rows that can be read by ranges of their first column, a key of 64 bits."""

    def __init__(self, group: Group, folder: Path, tables: Iterable[pa.Table]) -> None:
        runs = (by_key(table) for table in joined(tables))
        super().__init__(group, folder, (((_sample(run), run.nbytes), run) for run in runs))
        self.rows = sum(piece.rows for piece in self.pieces)

    def __enter__(self) -> SortedSpill:
        return self

    def between(self, least: int, most: int) -> pa.Table | None:
        """The rows with such keys, in no order."""
        parts = []
        for run in self.read(self.pieces):
            keys = run.column(0).to_numpy()
            start, stop = keys.searchsorted(least), keys.searchsorted(most, "right")
            parts += [run[start:stop]] if start < stop else []
        return pa.Table.from_batches(parts) if parts else None

    def own_ranges(self) -> Iterator[tuple[int, pa.Table]]:
        """This rank's share of all rows, in numbered ranges of keys that each fit its memory."""
        if not self.pieces:
            return
        samples, sizes = zip(*(piece.tag for piece in self.pieces), strict=True)
        count = self._group.size * -(-sum(sizes) // (PIECE_BYTES * self._group.size))
        keys = np.sort(np.concatenate(samples))
        starts = sorted({LEAST_KEY, *keys[np.arange(1, count) * len(keys) // count].tolist()})
        ends = [start - 1 for start in starts[1:]] + [MOST_KEY]
        for number in range(self._group.rank, len(starts), self._group.size):
            if (table := self.between(starts[number], ends[number])) is not None:
                yield number, table


def by_key(table: pa.Table) -> pa.Table:
    return table.take(np.argsort(table.column(0).to_numpy()))


def joined(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The same rows in tables of about `PIECE_BYTES`."""
    waiting: list[pa.Table] = []
    size = 0
    for table in filter(len, tables):
        waiting.append(table)
        if (size := size + table.nbytes) >= PIECE_BYTES:
            yield pa.concat_tables(waiting)
            waiting, size = [], 0
    if waiting:
        yield pa.concat_tables(waiting)


def _sample(run: pa.Table) -> np.ndarray:
    return run.column(0).to_numpy()[::_SAMPLE_EVERY].copy()


def _write(file: Path, tagged: Iterable[tuple[Any, pa.Table]]) -> Iterator[SpilledPiece]:
    with ExitStack() as stack:
        writer, numbers = None, itertools.count()
        for tag, table in tagged:
            writer = writer or stack.enter_context(pa.ipc.new_file(str(file), table.schema))
            for batch in table.combine_chunks().to_batches():
                writer.write_batch(batch)
                yield SpilledPiece(tag, len(batch), file.name, next(numbers))
