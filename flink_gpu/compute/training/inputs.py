"""A rank's input, streamed or stored, as steps that all ranks take together."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from flink_gpu.compute.training.dealing import Schedule, moves, step_sizes
from flink_gpu.compute.training.feed import Feed
from flink_gpu.compute.training.lockstep import Lockstep
from flink_gpu.compute.training.rows import Converter, Rows, check_columns
from flink_gpu.errors import UsageError

_POLL_SECONDS = 0.02
# How long a rank with a full queue waits for a starving one before it shares its rows.
_PATIENCE_SECONDS = 1.0
# A shuffle buffer over stored rows holds about this many runs from different parts of the table.
_RUNS_IN_BUFFER = 32
_SHORTEST_RUN = 16


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    size: int
    shuffle_buffer: int
    columns: tuple[str, ...] | None
    ragged: tuple[str, ...]
    drop_last: bool
    prefetch: int
    synchronized: bool

    def __post_init__(self) -> None:
        for name, least in (("size", 1), ("shuffle_buffer", 0), ("prefetch", 1)):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
                raise UsageError(
                    f"ctx.batches needs a whole number of at least {least} as {name}, not {value!r}."
                )
        if self.columns == ():
            raise UsageError("ctx.batches needs at least one name in columns. Omit it to get every column.")

    @property
    def capacity(self) -> int:
        # One row more than a batch shows that the batch is not the last.
        return self.size * self.prefetch + 1


class Step(NamedTuple):
    """This rank's rows, and the number that each rank has in the same step."""

    rows: Rows
    sizes: Sequence[int]


class _Vote(NamedTuple):
    held: int
    finished: bool
    impatient: bool


class StreamedInput:
    """Rows that Flink deals out as it makes them. They pass once."""

    def __init__(self, stream: Any, rank: int, device: torch.device, lockstep: Lockstep) -> None:
        self._stream = stream
        self._rank = rank
        self._device = device
        self._lockstep = lockstep
        self._feed: Feed | None = None
        self._layout: tuple[Any, ...] = ()
        self._convert: Any = None
        self._backlog: list[Rows] = []
        self._ended = self._exhausted = self._sharing = False
        lockstep.peers.on("carry-on", self._forfeit)

    def steps(self, options: BatchOptions, seed: Sequence[int]) -> Generator[Step, None, None]:
        """Go on from where the last call stopped."""
        if self._exhausted:
            raise UsageError(
                "The streamed input has ended, and nothing was kept for another pass.\n"
                "For several epochs, train on gpu.persist(table), or call gpu.train once for each epoch, "
                "which runs the pipeline again."
            )
        feed = self._open(options, seed)
        while agreed := self._agree(feed, options):
            votes, sizes = agreed
            yield Step(self._deal(feed, votes, sizes), sizes)

    def close(self) -> None:
        if self._feed is not None:
            self._feed.stop()

    def _agree(self, feed: Feed, options: BatchOptions) -> tuple[dict[int, _Vote], list[int]] | None:
        """Vote until there is a step, and return the votes and its sizes; or None when the pass is over."""
        # With several ranks, a spare row each makes sure that the last step leaves none of them empty.
        need = options.size + (options.synchronized and self._lockstep.peers.size > 1)
        wanted, timeout, full_since = need, 0.0 if self._sharing else _POLL_SECONDS, None
        while True:
            held, finished = feed.wait(wanted, timeout)
            if full_since is None and feed.is_full():
                full_since = time.monotonic()
            impatient = full_since is not None and time.monotonic() - full_since > _PATIENCE_SECONDS
            mine = _Vote(held, finished, impatient)
            votes = self._lockstep.vote(mine) if options.synchronized else {self._rank: mine}
            if votes is None:
                return None
            ranks, total = len(votes), sum(vote.held for vote in votes.values())
            if all(vote.finished for vote in votes.values()):
                sizes = step_sizes(total, options.size, ranks, options.drop_last)
                self._exhausted = sizes is None
                return None if sizes is None else (votes, sizes)
            all_ready = all(vote.held >= need for vote in votes.values())
            if options.synchronized:
                # A rank that waits stops reading, which can block the producer of the rows that another
                # lacks. So in the end the ranks pool what they have, and any one may supply a whole step.
                stuck = any(vote.impatient or (vote.finished and vote.held < need) for vote in votes.values())
                self._sharing = (self._sharing or stuck) and not all_ready
            if all_ready or (self._sharing and total >= need * ranks):
                return votes, [options.size] * ranks
            wanted, timeout = need * ranks if self._sharing else need, _POLL_SECONDS

    def _deal(self, feed: Feed, votes: dict[int, _Vote], sizes: list[int]) -> Rows:
        ranks = list(votes)
        me = ranks.index(self._rank)
        pieces = feed.take(min(votes[self._rank].held, sizes[me]))
        for giver, taker, count in moves([vote.held for vote in votes.values()], sizes):
            if giver == me:
                self._lockstep.give(ranks[taker], Rows.join(feed.take(count)).to_host())
            elif taker == me:
                pieces.append(self._lockstep.accept(ranks[giver]).to_device(self._device))
        # An empty batch still has columns and shapes, which only a rank with rows knows.
        if me == 0:
            for rank, count in zip(ranks, sizes, strict=True):
                if count == 0:
                    self._lockstep.give(rank, Rows.join([pieces[0].slice(0, 0)]).to_host())
        elif sizes[me] == 0:
            pieces.append(self._lockstep.accept(ranks[0]).to_device(self._device))
        return Rows.join(pieces)

    def _open(self, options: BatchOptions, seed: Sequence[int]) -> Feed:
        layout = (options.columns, options.ragged)
        if self._feed is None:
            self._layout, self._convert = layout, Converter(*layout, f"rank {self._rank}")
        elif layout != self._layout:
            raise UsageError(
                "Every ctx.batches call on streamed input must name the same columns and ragged columns, "
                "since rows are read ahead."
            )
        elif options.shuffle_buffer == self._feed.shuffle_buffer:
            self._feed.reserve(options.capacity)
            return self._feed
        else:
            self._backlog[:0] = self._feed.leftovers()
        random = np.random.default_rng(seed)
        self._feed = Feed(self._read(), self._device, options.capacity, options.shuffle_buffer, random)
        return self._feed

    def _read(self) -> Iterator[Rows | None]:
        while self._backlog:
            yield self._backlog.pop(0)
        while not self._ended:
            try:
                batch = self._stream.poll(_POLL_SECONDS)
            except StopIteration:
                self._ended = True
            else:
                yield None if batch is None or batch.num_rows == 0 else self._convert(batch)

    def _forfeit(self) -> None:
        if self._feed is not None:
            self._feed.discard()


class StoredInput:
    """A persisted table. Every pass reads it anew, in an order that the seed fixes."""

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
            order |= {"workers": self._ranks, "seed": seed}
            order |= {name: int(getattr(options, name)) for name in ("size", "shuffle_buffer", "drop_last")}
        return order

    def steps(self, options: BatchOptions, seed: Sequence[int], done: int) -> Generator[Step, None, None]:
        """The steps of one pass, after those that held the first `done` rows of all ranks together."""
        if self.total_rows == 0:
            return
        sample = next(iter(self._share.slice(0, 1).arrow(None)))
        columns = check_columns(sample.schema, options.columns, options.ragged)
        convert = Converter(columns, [name for name in options.ragged if name in columns], "the table")
        no_rows = convert(sample).slice(0, 0).to_device(self._device)
        random = np.random.default_rng(seed)
        source: Iterator[Rows]
        if options.shuffle_buffer > 1:
            schedule = Schedule.of(self.total_rows, options.size, self._ranks, options.drop_last)
            first = -(-done // (options.size * self._ranks)) if done < self.total_rows else schedule.steps
            source = self._scattered(columns, convert, schedule, options, random)
        else:
            schedule = Schedule.of(self.total_rows - done, options.size, self._ranks, options.drop_last)
            first = 0
            source = self._in_order(columns, convert, schedule, done)
        skip = schedule.rows_of(self._rank, first)
        feed = Feed(source, self._device, options.capacity, options.shuffle_buffer, random, skip)
        try:
            for step in range(first, schedule.steps):
                sizes = schedule.sizes(step)
                feed.wait(sizes[self._rank], None)
                if options.synchronized and self._lockstep.vote(None) is None:
                    return
                yield Step(Rows.join(feed.take(sizes[self._rank]) or [no_rows]), sizes)
        finally:
            feed.stop()

    def _read(self, columns: list[str], convert: Converter, start: int, stop: int) -> Iterator[Rows]:
        for block in self._share.slice(start, stop).arrow(columns):
            yield convert(block, start)
            start += block.num_rows

    def _in_order(
        self, columns: list[str], convert: Converter, schedule: Schedule, done: int
    ) -> Iterator[Rows]:
        """Each step takes the next rows of the table, so its rows do not depend on the number of ranks."""
        position = 0
        for rows in self._read(columns, convert, done, self.total_rows):
            if self._ranks > 1:
                owners = schedule.owners(position, position + rows.count)
                position += rows.count
                rows = rows.take(np.flatnonzero(owners == self._rank))
            yield rows

    def _scattered(
        self,
        columns: list[str],
        convert: Converter,
        schedule: Schedule,
        options: BatchOptions,
        random: np.random.Generator,
    ) -> Iterator[Rows]:
        """This rank's own part of the table, as short runs in random order. A buffer alone would not mix a
        table that is sorted by label.
        """
        # Rows that drop_last will cut are shared out too, so that it cuts different ones in each pass.
        bounds = np.cumsum([0, *(schedule.rows_of(rank) for rank in range(self._ranks))])
        bounds += (self.total_rows - bounds[-1]) * np.arange(self._ranks + 1) // self._ranks
        start, stop = int(bounds[self._rank]), int(bounds[self._rank + 1])
        length = max(options.shuffle_buffer // _RUNS_IN_BUFFER, _SHORTEST_RUN)
        for run in random.permutation(-(-(stop - start) // length)):
            first = start + int(run) * length
            yield from self._read(columns, convert, first, min(first + length, stop))
