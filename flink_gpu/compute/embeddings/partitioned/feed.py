"""An epoch's edges, read a piece ahead of training."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flink_gpu.compute.embeddings.partitioned.graph import Edges, PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.ordering import Bucket, Visit


class Piece(NamedTuple):
    """Entities count through the visit's partitions, one after another."""

    triples_T3: Tensor
    weights_T: Tensor


class EdgeFeed:
    """Cuts each visit's edges into pieces of about `edges_at_once`, each with a share of every bucket."""

    def __init__(self, graph: PartitionedGraph, edges_at_once: int, *, keep: bool, pin: bool) -> None:
        self._graph, self._edges_at_once, self._pin = graph, edges_at_once, pin
        self._kept: dict[Bucket, Edges] | None = {} if keep else None
        self._sizes = graph.bucket_sizes["train"]

    def edges(self, visit: Visit) -> int:
        return sum(int(self._sizes[bucket]) for bucket in visit.buckets)

    def count(self, visit: Visit) -> int:
        """How many pieces the visit has."""
        return math.ceil(self.edges(visit) / self._edges_at_once)

    def pieces(self, visits: Sequence[Visit], seed: int) -> Iterator[Piece]:
        random = np.random.default_rng(seed)
        with ThreadPoolExecutor(1, "edge-feed") as reader:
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

    def _read(self, visit: Visit, index: int, count: int) -> Piece:
        sizes = (self._graph.sizes[partition] for partition in visit.partitions)
        starts = dict(zip(visit.partitions, itertools.accumulate(sizes, initial=0), strict=False))
        # Small buckets take turns, or the same piece would get the odd edge of each.
        shares = {bucket: (index + at) % count for at, bucket in enumerate(visit.buckets)}
        spans = {
            bucket: (
                int(self._sizes[bucket]) * share // count,
                int(self._sizes[bucket]) * (share + 1) // count,
            )
            for bucket, share in shares.items()
        }
        total = sum(stop - start for start, stop in spans.values())
        id_type = torch.int32 if self._graph.entities < 2**31 else torch.int64
        triples_T3 = torch.empty((total, 3), dtype=id_type, pin_memory=self._pin)
        weights_T = torch.empty(total, dtype=torch.float32, pin_memory=self._pin)
        # NumPy, since torch would start a second team of threads.
        triples, weights, done = triples_T3.numpy(), weights_T.numpy(), 0
        for bucket, (start, stop) in spans.items():
            if start < stop:
                edges, filled = self._range(bucket, start, stop), slice(done, done + stop - start)
                triples[filled] = edges.triples_T3.numpy()
                triples[filled, 0] += starts[bucket[0]]
                triples[filled, 2] += starts[bucket[1]]
                weights[filled] = 1 if edges.weights_T is None else edges.weights_T.numpy()
                done += stop - start
        return Piece(triples_T3, weights_T)

    def _range(self, bucket: Bucket, start: int, stop: int) -> Edges:
        if self._kept is None:
            return self._graph.bucket(bucket, "train", start, stop)
        if bucket not in self._kept:
            self._kept[bucket] = self._graph.bucket(bucket)
        triples_T3, weights_T = self._kept[bucket]
        return Edges(triples_T3[start:stop], None if weights_T is None else weights_T[start:stop])
