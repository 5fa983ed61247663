"""What the ranks of a gang share: partitions, which travel, and small tensors, of which each has a copy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from flink_gpu.compute.embeddings.partitioned.buffer import PartitionBuffer
from flink_gpu.compute.embeddings.partitioned.ordering import Visit
from flink_gpu.compute.embeddings.partitioned.swapping import Tables
from flink_gpu.distributed.collectives import Group

_MESSAGE_BYTES = 8 << 20


class _Transfer(NamedTuple):
    partition: int
    source: int
    target: int


class Handover:
    """Lends partitions to the ranks that train them. Partition p is stored by its home, rank p % size."""

    def __init__(self, buffer: PartitionBuffer, group: Group) -> None:
        self._buffer, self._group = buffer, group
        self.own = range(group.rank, len(buffer.sizes), group.size)

    def visit(self, rounds: Sequence[Sequence[Visit]]) -> Iterator[int]:
        """Yield each round's index once this rank holds its partitions. Afterwards all are at home."""
        buffer, rank = self._buffer, self._group.rank
        if self._group.size == 1:
            yield from buffer.visit([visit.partitions for (visit,) in rounds])
            return
        for partition in buffer.held:
            buffer.release(partition)
        nothing = [frozenset[int]()] * self._group.size
        states = [nothing, *([frozenset(visit.partitions) for visit in visits] for visits in rounds), nothing]
        for at in range(len(rounds)):
            with buffer.waiting():
                self._change(states[at], states[at + 1])
            buffer.traffic.swaps += len(states[at + 1][rank] - states[at][rank]) if at else 0
            for partition in frozenset().union(*states[at + 2]).difference(*states[at + 1]):
                buffer.store.expect(partition)
            yield at
        with buffer.waiting():
            self._change(states[-2], nothing)

    def _change(self, held: Sequence[frozenset[int]], wanted: Sequence[frozenset[int]]) -> None:
        buffer, size = self._buffer, self._group.size
        ranks = range(size)
        returned = [_Transfer(p, rank, p % size) for rank in ranks for p in sorted(held[rank] - wanted[rank])]
        lent = [_Transfer(p, p % size, rank) for rank in ranks for p in sorted(wanted[rank] - held[rank])]
        for sent, received, rows in self._waves(returned):
            if received is not None:
                arrived = (
                    buffer.rows(received.partition) if sent == received else buffer.claim(received.partition)
                )
            self._transfer(sent, received, rows)
            if received is not None:
                buffer.write_back(received.partition, arrived)
            for partition in {move.partition for move in (sent, received) if move is not None}:
                buffer.release(partition)
        for sent, received, rows in self._waves(lent):
            if sent is not None:
                buffer.load(sent.partition, buffer.claim(sent.partition))
            if received is not None and received != sent:
                buffer.claim(received.partition)
            self._transfer(sent, received, rows)
            if sent is not None and sent != received:
                buffer.release(sent.partition)

    def _waves(self, moves: list[_Transfer]) -> Iterator[tuple[_Transfer | None, _Transfer | None, int]]:
        """In a wave, a rank sends one partition at most and receives one, so a spare slot is enough.

        Yields this rank's two moves, and the most rows that any rank sends to another.
        """
        while moves:
            sources: dict[int, _Transfer] = {}
            targets: dict[int, _Transfer] = {}
            for move in moves:
                if move.source not in sources and move.target not in targets:
                    sources[move.source] = targets[move.target] = move
            moves = [move for move in moves if sources.get(move.source) != move]
            sizes = [self._buffer.sizes[p] for p, source, target in sources.values() if source != target]
            yield sources.get(self._group.rank), targets.get(self._group.rank), max(sizes, default=0)

    def _transfer(self, sent: _Transfer | None, received: _Transfer | None, rows: int) -> None:
        if sent == received:
            sent = received = None
        for name, table in self._buffer.tables.items():
            stride = max(1, _MESSAGE_BYTES // max(table[:1].nbytes, 1))
            for start in range(0, rows, stride):
                parts = [table[:0]] * self._group.size
                if sent is not None:
                    parts[sent.target] = self._buffer.rows(sent.partition)[name][start : start + stride]
                parts = self._group.all_to_all(parts)
                if received is not None:
                    target: Tables = self._buffer.rows(received.partition)
                    target[name][start : start + stride] = parts[received.source]


class Replicas:
    """Keeps the ranks' copies of some tensors equal, by merging what each has done since the last time.

    A row takes the sum of the ranks' changes, but at most `most[name]` times their mean; by default the
    mean. An integer tensor is a count of steps, and takes the largest.
    """

    def __init__(self, tensors: Mapping[str, Tensor], most: Mapping[str, int], group: Group) -> None:
        self._group, self._most = group, most
        self._tensors = {name: value for name, value in tensors.items() if value.numel() and group.size > 1}
        self._merged = {name: group.broadcast(value).clone() for name, value in self._tensors.items()}

    def merge(self) -> None:
        for name, value in self._tensors.items():
            if not value.is_floating_point():
                self._group.all_reduce(value, "max")
                continue
            change = (value - self._merged[name]).reshape(len(value) if value.dim() else 1, -1)
            if (most := self._most.get(name, 1)) < self._group.size:
                change /= (self._group.all_reduce(change.any(1, keepdim=True).float()) / most).clamp_min_(1)
            value.copy_(self._merged[name].add_(self._group.all_reduce(change).view_as(value)))
