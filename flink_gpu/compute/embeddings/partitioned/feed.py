"""An epoch's edges, read a piece ahead of training."""

from __future__ import annotations

import itertools
import math
import os
import tempfile
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.hubs import Hubs
from flink_gpu.compute.embeddings.partitioned.ordering import Bucket, PartitionShare, Visit
from flink_gpu.errors import StorageError
from flink_gpu.runtime import streams
from flink_gpu.runtime.shares import share_bounds

# An edge is four int32: head, relation, tail, and the bits of its float32 weight. Hub h is the end ~h.
_EDGE_BYTES = 16
_BETWEEN_HUBS = -1
_EDGES_SHUFFLED_AT_ONCE = 1 << 18


class EdgePiece(NamedTuple):
    """Entities count as in `Hubs.places`."""

    triples_T3: Tensor
    weights_T: Tensor


class EdgeFeed:
    """Cuts each visit's edges into pieces of about `edges_at_once`, each with a share of every bucket.

    With `keep`, buckets stay in memory once they are read.
    """

    def __init__(
        self, graph: PartitionedGraph, edges_at_once: int, *, keep: bool, device: torch.device
    ) -> None:
        self._graph, self._edges_at_once, self._device = graph, edges_at_once, device
        self._pin = device.type == "cuda"
        self._kept: dict[Bucket, np.ndarray] | None = {} if keep else None
        self._hubs = Hubs(graph, 0, {"vectors": torch.empty(0)})
        self._plain_sizes = graph.bucket_sizes["train"].copy()
        self._runs: dict[int, list[tuple[int, int]]] = {p: [] for p in range(_BETWEEN_HUBS, graph.partitions)}

    @contextmanager
    def with_hubs(self, hubs: Hubs, folder: Path) -> Iterator[None]:
        """Take the edges at hubs out of their buckets, into a file without a name in `folder`."""
        self._hubs = hubs
        with ExitStack() as stack:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                self._file = stack.enter_context(tempfile.TemporaryFile(dir=folder, buffering=0))
                for partition in range(self._graph.partitions if hubs.count else 0):
                    self._set_aside(partition)
            except OSError as error:
                raise StorageError(
                    f"Cannot keep the hubs' edges in {folder}: {error.strerror}. Free some space there, or "
                    "set swap_dir to a larger disk."
                ) from error
            yield

    def deal(self, rounds: Sequence[Sequence[Visit]]) -> list[list[Visit]]:
        """Spread each partition's edges with hubs evenly over the visits that hold it."""

        def held(visit: Visit) -> tuple[int, ...]:
            return (_BETWEEN_HUBS, *visit.partitions) if visit.partitions and self._hubs.count else ()

        counts = Counter(partition for visits in rounds for visit in visits for partition in held(visit))
        turns = {partition: itertools.count() for partition in counts}

        def with_shares(visit: Visit) -> Visit:
            return visit._replace(
                shares=tuple(PartitionShare(p, next(turns[p]), counts[p]) for p in held(visit))
            )

        return [list(map(with_shares, visits)) for visits in rounds]

    def edges(self, visit: Visit) -> int:
        spans = (
            share_bounds(size, turn, turns) for p, turn, turns in visit.shares for _, size in self._runs[p]
        )
        plain = sum(int(self._plain_sizes[bucket]) for bucket in visit.buckets)
        return plain + sum(stop - start for start, stop in spans)

    def count(self, visit: Visit) -> int:
        """How many pieces the visit has."""
        return math.ceil(self.edges(visit) / self._edges_at_once)

    def pieces(self, visits: Sequence[Visit], seed: int) -> Generator[EdgePiece, None, None]:
        random = np.random.default_rng(seed)
        with ThreadPoolExecutor(1, "edge-feed", streams.copy_for, (self._device,)) as reader:
            ahead = None
            for visit in visits:
                count = self.count(visit)
                for index in random.permutation(count).tolist():
                    ready = None if ahead is None else ahead.result()
                    ahead = reader.submit(self._read, visit, index, count)
                    if ready is not None:
                        yield ready
            if ahead is not None:
                yield ahead.result()

    def _read(self, visit: Visit, index: int, count: int) -> EdgePiece:
        """This uses NumPy, since torch would start a second team of threads."""
        partitions = visit.partitions
        sizes = (self._graph.sizes[partition] for partition in partitions)
        starts = dict(zip(partitions, itertools.accumulate(sizes, initial=0), strict=False))
        places = self._hubs.places(partitions)
        # Small buckets take turns, or the same piece would get the odd edge of each.
        parts = [(self._plain(b, (index + at) % count, count), b) for at, b in enumerate(visit.buckets)]
        for partition, turn, turns in visit.shares:
            for first, size in self._runs[partition]:
                start, stop = share_bounds(size, turn * count + index, turns * count)
                read = os.pread(
                    self._file.fileno(), (stop - start) * _EDGE_BYTES, first + start * _EDGE_BYTES
                )
                parts.append((np.frombuffer(read, np.int32).reshape(-1, 4), (partition, partition)))

        total, done = sum(len(edges) for edges, _ in parts), 0
        id_type = torch.int32 if self._graph.entities < 2**31 else torch.int64
        triples_T3 = torch.empty((total, 3), dtype=id_type, pin_memory=self._pin)
        weights_T = torch.empty(total, dtype=torch.float32, pin_memory=self._pin)
        for at, (edges, ends) in enumerate(parts):
            triples = triples_T3.numpy()[done : done + len(edges)]
            triples[:, 1] = edges[:, 1]
            for column, partition in zip((0, 2), ends, strict=True):
                triples[:, column] = edges[:, column]
                triples[:, column] += starts.get(partition, 0)
                if at >= len(visit.buckets):
                    (rows,) = np.nonzero(edges[:, column] < 0)
                    triples[rows, column] = places[~edges[rows, column]]
            weights_T.numpy()[done : done + len(edges)] = edges[:, 3].view(np.float32)
            done += len(edges)
        return EdgePiece(triples_T3, weights_T)

    def _plain(self, bucket: Bucket, index: int, count: int) -> np.ndarray:
        """A part of the bucket's edges that have no hub."""

        def read(start: int, stop: int) -> np.ndarray:
            edges = self._marked(bucket, start, stop)
            return edges[(edges[:, 0] | edges[:, 2]) >= 0] if self._hubs.count else edges

        size = int(self._graph.bucket_sizes["train"][bucket])
        if self._kept is None:
            return read(*share_bounds(size, index, count))
        if bucket not in self._kept:
            self._kept[bucket] = read(0, size)
        return self._kept[bucket][slice(*share_bounds(len(self._kept[bucket]), index, count))]

    def _marked(self, bucket: Bucket, start: int, stop: int) -> np.ndarray:
        edges = np.empty((stop - start, 4), np.int32)
        if len(edges):
            triples_T3, weights_T = self._graph.bucket(bucket, "train", start, stop)
            edges[:, :3] = triples_T3.numpy()
            edges[:, 3].view(np.float32)[:] = 1 if weights_T is None else weights_T.numpy()
            for column, partition in zip((0, 2), bucket if self._hubs.count else (), strict=False):
                numbers = self._hubs.numbers(partition, edges[:, column])
                np.copyto(edges[:, column], ~numbers, where=numbers >= 0)
        return edges

    def _set_aside(self, partition: int) -> None:
        """Write the edges between hubs and the partition, and those between hubs that start in it."""
        random = np.random.default_rng(partition)
        gathered: dict[int, list[np.ndarray]] = {partition: [], _BETWEEN_HUBS: []}

        def flush(least: int) -> None:
            for owner, parts in gathered.items():
                if (size := sum(map(len, parts))) >= least:
                    self._runs[owner].append((self._file.tell(), size))
                    rest = np.concatenate(parts).take(random.permutation(size), axis=0).data.cast("B")
                    while rest:
                        rest = rest[self._file.write(rest) :]
                    parts.clear()

        for other, own_end in itertools.product(range(self._graph.partitions), (0, 2)):
            bucket = (other, partition) if own_end else (partition, other)
            size = int(self._graph.bucket_sizes["train"][bucket])
            for start in range(0, size, _EDGES_SHUFFLED_AT_ONCE):
                edges = self._marked(bucket, start, min(start + _EDGES_SHUFFLED_AT_ONCE, size))
                edges = edges[edges[:, 2 - own_end] < 0]
                is_between = edges[:, own_end] < 0
                gathered[partition].append(edges[~is_between])
                gathered[_BETWEEN_HUBS].append(edges[is_between & (own_end == 0)])
                self._plain_sizes[bucket] -= len(gathered[partition][-1]) + len(gathered[_BETWEEN_HUBS][-1])
                flush(_EDGES_SHUFFLED_AT_ONCE)
        flush(1)
