"""A persisted table as input: any number of passes, each in an order that can be found again."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextvars import copy_context
from typing import Any

import numpy as np
import torch

from flink_gpu.compute.lists import to_offsets
from flink_gpu.compute.training.batching import RowRun
from flink_gpu.compute.training.dealing import Schedule, needs_evening
from flink_gpu.compute.training.lockstep import Lockstep
from flink_gpu.compute.training.prefetch import Feed
from flink_gpu.compute.training.reading import Reader, Span, gather, helpers
from flink_gpu.compute.training.steps import BatchOptions, StepRows
from flink_gpu.runtime.shares import even_bounds

# A shuffled pass mixes the rows of randomly chosen blocks that add up to at least this much. A window of
# only a few thousand rows would hardly mix a table that is sorted by label.
_WINDOW_BYTES = 256 << 20


class StoredInput:
    """The steps of one rank. Each rank works out all ranks' sizes, so no rows move between them."""

    def __init__(self, share: Any, rank: int, ranks: int, device: torch.device, lockstep: Lockstep) -> None:
        self.total_rows: int = share.total_rows
        self._share = share
        self._rank = rank
        self._ranks = ranks
        self._device = device
        self._lockstep = lockstep

    def order(self, options: BatchOptions, seed: int) -> dict[str, Any]:
        """All that decides which rows come first. A position means something only where this is equal."""
        order: dict[str, Any] = {"table": str(self._share.generation)}
        if options.shuffle_buffer > 1:
            order["seed"] = seed
        if self._shuffles_in_windows(options):
            order |= {"workers": self._ranks, "window": _WINDOW_BYTES}
            order |= {name: int(getattr(options, name)) for name in ("size", "shuffle_buffer", "drop_last")}
            if not options.drop_last and needs_evening(self.total_rows, options.size, self._ranks):
                order["evened"] = True
        return order

    def ends_at(self, options: BatchOptions, done: int) -> bool:
        """Whether a pass has no step after its first `done` rows."""
        return self._schedule(options, done).steps == 0

    def count_steps(self, options: BatchOptions) -> int:
        schedule = self._schedule(options)
        return schedule.full + sum(options.synchronized or sizes[self._rank] > 0 for sizes in schedule.tail)

    def steps(self, options: BatchOptions, seed: Sequence[int], done: int) -> Generator[StepRows, None, None]:
        """The steps of one pass, after those that held the first `done` rows of all ranks together.

        `seed` is the same on all ranks.
        """
        if self.total_rows == 0:
            return
        reader = Reader(self._share, options, self._device)
        if self._shuffles_in_windows(options):
            schedule = self._schedule(options)
            first = -(-done // (options.size * self._ranks))
            skip = schedule.rows_of(self._rank, first)
            source = self._in_windows(reader, schedule, options.shuffle_buffer, seed, skip)
        else:
            schedule, first = self._schedule(options, done), 0
            if options.shuffle_buffer > 1:
                source = self._permuted(reader, schedule, seed, done)
            else:
                source = self._in_order(reader, schedule, done)
        feed = Feed(source, self._device, options.capacity)
        try:
            for step in range(first, schedule.steps):
                sizes = schedule.sizes(step)
                feed.wait(sizes[self._rank], None)
                if options.synchronized and self._lockstep.vote(None) is None:
                    return
                yield StepRows(RowRun.join(feed.take(sizes[self._rank]) or [self._no_rows(options)]), sizes)
        finally:
            feed.stop()

    def _schedule(self, options: BatchOptions, done: int = 0) -> Schedule:
        return Schedule.of(self.total_rows - done, options.size, self._ranks, options.drop_last)

    def _shuffles_in_windows(self, options: BatchOptions) -> bool:
        blocks = self._share.manifest.blocks
        return options.shuffle_buffer > 1 and sum(block.bytes for block in blocks) > _WINDOW_BYTES

    def _no_rows(self, options: BatchOptions) -> RowRun:
        [first] = Reader(self._share, options, self._device).read((0, 1))
        return first.slice(0, 0).to_device(self._device)

    def _in_order(self, reader: Reader, schedule: Schedule, done: int) -> Iterator[RowRun]:
        """Each step takes the next rows of the table, so its rows do not depend on the number of ranks."""
        position = 0
        for rows in reader.read((done, self.total_rows)):
            if self._ranks == 1:
                yield rows
                continue
            own = np.flatnonzero(schedule.owners(position, position + rows.count) == self._rank)
            position += rows.count
            yield from gather([rows], own)

    def _permuted(
        self, reader: Reader, schedule: Schedule, seed: Sequence[int], done: int
    ) -> Iterator[RowRun]:
        """Like `_in_order`, over one random order of a table that is small enough for each rank to hold."""
        order = np.random.default_rng(seed).permutation(self.total_rows)[done:]
        own = order[schedule.owners(0, len(order)) == self._rank]
        yield from gather(list(reader.read((0, self.total_rows))), own)

    def _in_windows(
        self, reader: Reader, schedule: Schedule, least_rows: int, seed: Sequence[int], skip: int
    ) -> Iterator[RowRun]:
        """This rank's part of a large table in random order, without its first `skip` rows."""

        def load(window: list[Span]) -> list[RowRun]:
            return list(reader.read(*window))

        windows = self._windows(schedule, least_rows, np.random.default_rng(seed))
        ends = np.cumsum([sum(stop - start for start, stop in window) for window in windows])
        first = int(np.searchsorted(ends, skip, side="right"))
        if first == len(windows):
            return
        with helpers(1, self._device) as loader:
            loading = loader.submit(copy_context().run, load, windows[first])
            for index in range(first, len(windows)):
                parts = loading.result()
                if index + 1 < len(windows):
                    loading = loader.submit(copy_context().run, load, windows[index + 1])
                order = np.random.default_rng([*seed, self._rank, index + 1]).permutation(
                    sum(part.count for part in parts)
                )
                yield from gather(parts, order[max(0, skip - (ends[index] - len(order))) :])

    def _windows(self, schedule: Schedule, least_rows: int, random: np.random.Generator) -> list[list[Span]]:
        # Rows that drop_last will cut are shared out too, so that it cuts different ones in each pass.
        bounds = to_offsets([schedule.rows_of(rank) for rank in range(self._ranks)])
        bounds += even_bounds(self.total_rows - bounds[-1], self._ranks)
        blocks = self._share.manifest.blocks
        counts = np.array([block.rows for block in blocks])
        starts = to_offsets(counts)
        # The ranks divide one random order of the blocks, so none is tied to one end of the table.
        order = random.permutation(len(blocks))
        places = to_offsets(counts[order])
        edges = places.clip(bounds[self._rank], bounds[self._rank + 1])
        windows: list[list[Span]] = []
        rows = size = 0
        for at in np.flatnonzero(np.diff(edges)):
            if not windows or (rows >= least_rows and size >= _WINDOW_BYTES):
                windows.append([])
                rows = size = 0
            shift = starts[order[at]] - places[at]
            windows[-1].append((int(edges[at] + shift), int(edges[at + 1] + shift)))
            rows += edges[at + 1] - edges[at]
            size += blocks[order[at]].bytes
        return windows
