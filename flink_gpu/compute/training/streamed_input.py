"""Streamed input, as steps that all ranks take together however unevenly the rows arrive."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from flink_gpu.compute.training.batching import Converter, RowRun, ShuffleBuffer
from flink_gpu.compute.training.dealing import moves, spare_rows, step_sizes
from flink_gpu.compute.training.lockstep import Lockstep
from flink_gpu.compute.training.prefetch import Feed
from flink_gpu.compute.training.steps import BatchOptions, StepRows
from flink_gpu.distributed.gang import BarrierError, BatchStream, Recovery
from flink_gpu.errors import UsageError

_POLL_SECONDS = 0.02
# How long a rank with a full queue waits for a starving one before it shares its rows.
_PATIENCE_SECONDS = 1.0


class _Vote(NamedTuple):
    held: int
    finished: bool
    impatient: bool
    barrier: int = 0
    """The checkpoint after whose last row it has finished for now, if any."""
    aborted: tuple[int, ...] = ()


class Checkpointing(NamedTuple):
    recovery: Recovery
    save: Callable[[], None]
    """Called on all ranks once they have trained on every row before a barrier, or before the end."""


class StreamedInput:
    """Rows that Flink deals out as it makes them. They pass once."""

    def __init__(
        self,
        stream: BatchStream,
        rank: int,
        device: torch.device,
        lockstep: Lockstep,
        checkpointing: Checkpointing | None = None,
    ) -> None:
        self._checkpointing, self._barrier = checkpointing, 0
        self._stream = stream
        self._rank = rank
        self._device = device
        self._lockstep = lockstep
        self._feed: Feed | None = None
        self._layout: tuple[Any, ...] = ()
        self._convert: Converter
        self._shuffle_buffer = 0
        self._backlog: list[RowRun] = []
        self._ended = self._exhausted = self._sharing = False
        lockstep.peers.on("carry-on", self._forfeit)

    def steps(self, options: BatchOptions, seed: Sequence[int]) -> Generator[StepRows, None, None]:
        """Go on from where the last call stopped."""
        if self._exhausted:
            raise UsageError(
                "The streamed input has ended, and nothing was kept for another pass.\n"
                "For several epochs, train on gpu.persist(table), or call gpu.train once for each epoch, "
                "which runs the pipeline again."
            )
        if self._checkpointing is not None and (options.drop_last or not options.synchronized):
            raise UsageError(
                "On a stream with checkpoints, all ranks must learn every row before each of them. Leave out "
                "drop_last and synchronized."
            )
        self._open(options, seed)
        while agreed := self._agree(options):
            votes, sizes = agreed
            yield StepRows(self._deal(votes, sizes), sizes)

    def close(self) -> None:
        if self._feed is not None:
            self._feed.stop()

    def _agree(self, options: BatchOptions) -> tuple[dict[int, _Vote], list[int]] | None:
        """Vote until there is a step, and return the votes and its sizes; or None when the pass is over."""
        is_shared = options.synchronized and self._lockstep.peers.size > 1
        need = options.size + (spare_rows(options.size) if is_shared else 0)
        wanted, timeout, full_since = need, 0.0 if self._sharing else _POLL_SECONDS, None
        while True:
            feed = self._feed
            assert feed is not None
            held, finished = feed.wait(wanted, timeout)
            if full_since is None and feed.is_full():
                full_since = time.monotonic()
            impatient = full_since is not None and time.monotonic() - full_since > _PATIENCE_SECONDS
            aborted = self._checkpointing.recovery.aborted if self._checkpointing else ()
            mine = _Vote(held, finished, impatient, self._barrier * finished, aborted)
            votes = self._lockstep.vote(mine) if options.synchronized else {self._rank: mine}
            if votes is None:
                return None
            if self._checkpointing is not None and self._passes_barrier(self._checkpointing, votes, options):
                full_since = None
                continue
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

    def _passes_barrier(
        self, checkpointing: Checkpointing, votes: dict[int, _Vote], options: BatchOptions
    ) -> bool:
        """Whether any rank has now moved past its barrier, so that the votes are out of date."""
        if len(votes) < self._lockstep.peers.size:
            raise UsageError("A rank left ctx.batches early. On a stream, all ranks must leave it together.")
        barriers = {vote.barrier for vote in votes.values() if vote.barrier}
        # A rank skips a barrier when Flink gives that checkpoint up, or when a later one overtakes it.
        has_ended = any(vote.finished and not vote.barrier for vote in votes.values())
        hopeless = {number for vote in votes.values() for number in vote.aborted}
        passed = {each for each in barriers if has_ended or each < max(barriers) or each in hopeless}
        mine = votes[self._rank].barrier
        if mine in passed:
            checkpointing.recovery.state.write_bytes(b"")
        if not passed and all(vote.finished and not vote.held for vote in votes.values()):
            checkpointing.save()
            passed = barriers
        if mine in passed:
            self._barrier = 0
            self._restart(options)
            checkpointing.recovery.release()
        return bool(passed)

    def _deal(self, votes: dict[int, _Vote], sizes: list[int]) -> RowRun:
        feed, ranks = self._feed, list(votes)
        assert feed is not None
        me = ranks.index(self._rank)
        pieces = feed.take(min(votes[self._rank].held, sizes[me]))
        for giver, taker, count in moves([vote.held for vote in votes.values()], sizes):
            if giver == me:
                self._lockstep.give(ranks[taker], RowRun.join(feed.take(count)).to_host())
            elif taker == me:
                pieces.append(self._lockstep.accept(ranks[giver]).to_device(self._device))
        # An empty batch still has columns and shapes, which only a rank with rows knows.
        if me == 0:
            for rank, count in zip(ranks, sizes, strict=True):
                if count == 0:
                    self._lockstep.give(rank, RowRun.join([pieces[0].slice(0, 0)]).to_host())
        elif sizes[me] == 0:
            pieces.append(self._lockstep.accept(ranks[0]).to_device(self._device))
        return RowRun.join(pieces)

    def _open(self, options: BatchOptions, seed: Sequence[int]) -> None:
        layout = (options.columns, options.ragged, options.transform)
        if self._feed is None:
            self._layout, self._convert = layout, Converter(*layout, f"rank {self._rank}")
        elif layout != self._layout:
            raise UsageError(
                "Every ctx.batches call on streamed input must name the same columns and ragged columns, "
                "and the same transform, since rows are read ahead."
            )
        elif options.shuffle_buffer == self._shuffle_buffer:
            return self._feed.reserve(options.capacity)
        self._shuffle_buffer, self._random = options.shuffle_buffer, np.random.default_rng(seed)
        self._restart(options)

    def _restart(self, options: BatchOptions) -> None:
        self._backlog[:0] = () if self._feed is None else self._feed.leftovers()
        buffer = ShuffleBuffer(options.shuffle_buffer, self._random) if options.shuffle_buffer > 1 else None
        self._feed = Feed(self._read(), self._device, options.capacity, buffer)

    def _read(self) -> Iterator[RowRun | None]:
        while self._backlog:
            yield self._backlog.pop(0)
        while not (self._ended or self._barrier):
            try:
                batch = self._stream.poll(_POLL_SECONDS)
            except StopIteration:
                self._ended = True
            except BarrierError as barrier:
                self._barrier = barrier.number
            else:
                yield None if batch is None or batch.num_rows == 0 else self._convert(batch)

    def _forfeit(self) -> None:
        if self._feed is not None:
            self._feed.discard()
