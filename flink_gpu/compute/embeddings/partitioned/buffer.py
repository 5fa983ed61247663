"""The partition buffer: the rows of a few partitions on the device, swapped while training goes on."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from flink_gpu.compute.embeddings.partitioned.swapping import PartitionStore, Tables
from flink_gpu.runtime import streams

Fill = Callable[[int, Tables], None]


@dataclass
class SwapCounts:
    """What has moved. The caller may replace it by a fresh one between epochs."""

    swaps: int = 0
    """Partitions loaded after a schedule's first visit."""
    waited_seconds: float = 0.0
    """How long training stood still for them."""


def buffer_rows(sizes: Sequence[int], capacity: int, ranks: int = 1) -> int:
    """How many rows the buffer's tables need. One more slot takes the partition that is in transit."""
    if capacity >= len(sizes) and ranks == 1:
        return sum(sizes)
    return (capacity + 1) * max(sizes)


class PartitionBuffer:
    """Keeps partitions in slots of the caller's tables, which never move, so a CUDA graph can use them.

    Args:
        sizes: The entities in each partition.
        tables: Tensors of `buffer_rows` rows: vectors, an optimizer's state, features.
        store: Takes the tables that are not `read_only`, when their partition is evicted.
        fill: Called with a partition and views of its rows, for all that `store` does not have: the
            `read_only` tables at every load, and the others at the first. It may run on another thread.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        capacity: int,
        tables: Tables,
        store: PartitionStore,
        fill: Fill,
        *,
        read_only: Collection[str] = (),
        ranks: int = 1,
    ) -> None:
        assert all(len(table) == buffer_rows(sizes, capacity, ranks) for table in tables.values())
        self.sizes, self.tables, self.store, self.traffic = sizes, tables, store, SwapCounts()
        self.device = next(iter(tables.values())).device
        self._fill = fill
        self._learned = [name for name in tables if name not in read_only]
        self._holds_all = capacity >= len(sizes) and ranks == 1
        self._free = [] if self._holds_all else [slot * max(sizes) for slot in range(capacity + 1)]
        self._starts: dict[int, int] = {}
        self._changed: set[int] = set()
        self._io = ThreadPoolExecutor(1, "partition-io", streams.copy_for, (self.device, "up"))
        self._stream = streams.copy_stream(self.device, "up") if self.device.type == "cuda" else None

    def __enter__(self) -> PartitionBuffer:
        return self

    def __exit__(self, *exception: object) -> None:
        self._io.shutdown(cancel_futures=True)
        if self._stream is not None:
            torch.cuda.synchronize(self.device)
        self.store.close()

    @property
    def held(self) -> frozenset[int]:
        return frozenset(self._starts)

    def start(self, partition: int) -> int:
        """The tables' row at which a held partition begins."""
        return self._starts[partition]

    def row_numbers(self, partitions: Sequence[int]) -> Tensor:
        """The tables' rows of the held `partitions`' entities, one partition after another."""
        spans = [(self._starts[p], self._starts[p] + self.sizes[p]) for p in partitions]
        return torch.cat([torch.arange(*span, device=self.device) for span in spans or [(0, 0)]])

    def rows(self, partition: int) -> Tables:
        """Views of a held partition's rows."""
        return self._views(self._starts[partition], partition)

    def visit(self, states: Sequence[Collection[int]]) -> Iterator[int]:
        """Yield the index of each set of partitions once it is held.

        While the caller works, a partition that is no longer needed is written back, and one of the next
        set is read. What is held at the end stays.
        """
        ahead: Future[None] | None = None
        for at, state in enumerate(states):
            with self.waiting():
                if ahead is not None:
                    ahead.result()
                while missing := sorted(set(state) - self.held):
                    self._swap(missing[0], state, is_counted=at > 0).result()
            coming = sorted(set(states[at + 1]) - self.held) if at + 1 < len(states) else []
            ahead = self._swap(coming[0], state, is_counted=True) if coming else None
            self._changed.update(state)
            yield at

    def latest(self, partition: int) -> Tables:
        """A partition's current rows, held or not. Only read them, and before the buffer's next call."""
        if partition not in self._starts:
            self._swap(partition, (), is_counted=False).result()
        return self.rows(partition)

    def claim(self, partition: int) -> Tables:
        """Take a free slot for a partition, whose rows the caller fills in."""
        self._starts[partition] = sum(self.sizes[:partition]) if self._holds_all else self._free.pop()
        return self.rows(partition)

    def release(self, partition: int) -> None:
        """Give up a partition's slot without writing it back."""
        self._free.append(self._starts.pop(partition))

    def load(self, partition: int, into: Tables) -> None:
        stored = self._learned if partition in self.store else []
        if stored:
            self.store.read(partition, {name: into[name] for name in stored})
        if len(stored) < len(into):
            self._fill(partition, {name: rows for name, rows in into.items() if name not in stored})

    def write_back(self, partition: int, rows: Tables) -> None:
        if self._learned:
            self.store.write(partition, {name: rows[name] for name in self._learned})

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count the block's time as lost, from when the device has run out of work."""
        if self._stream is not None:
            torch.cuda.current_stream(self.device).synchronize()
        started = time.perf_counter()
        yield
        self.traffic.waited_seconds += time.perf_counter() - started

    def _swap(self, partition: int, keep: Collection[int], *, is_counted: bool) -> Future[None]:
        evicted = None
        if not self._free and not self._holds_all:
            victim = next(held for held in self._starts if held not in keep)
            evicted = (victim, self.rows(victim)) if victim in self._changed else None
            self._changed.discard(victim)
            self.release(victim)
        into = self.claim(partition)
        self.traffic.swaps += is_counted
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))

        def move() -> None:
            if evicted is not None:
                self.write_back(*evicted)
            self.load(partition, into)
            if self._stream is not None:
                self._stream.synchronize()

        return self._io.submit(move)

    def _views(self, start: int, partition: int) -> Tables:
        return {name: table[start : start + self.sizes[partition]] for name, table in self.tables.items()}
