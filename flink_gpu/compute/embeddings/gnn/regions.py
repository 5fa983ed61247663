"""The part of a partitioned graph that lies among a few partitions."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, product

import torch
from torch import Tensor

from flink_gpu.compute.embeddings.gnn.neighborhoods import Hop
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.ordering import Bucket


class Region:
    """Some partitions, whose nodes are numbered from 0, one partition after another."""

    def __init__(self, graph: PartitionedGraph, partitions: Sequence[int], device: torch.device) -> None:
        self.partitions, self._graph, self._device = tuple(partitions), graph, device
        self.sizes = [graph.sizes[partition] for partition in partitions]
        self.starts = dict(zip(partitions, accumulate(self.sizes, initial=0), strict=False))
        self.nodes = sum(self.sizes)

    def edges(self, buckets: Sequence[Bucket]) -> tuple[Tensor, Tensor]:
        """The triples and weights of some of the region's buckets, of which there is at least one."""
        triples, weights = [], []
        for i, j in buckets:
            triples_T3, weights_T = self._graph.bucket((i, j))
            triples.append(triples_T3 + torch.tensor([self.starts[i], 0, self.starts[j]]))
            weights.append(torch.ones(len(triples_T3)) if weights_T is None else weights_T)
        return torch.cat(triples).to(self._device), torch.cat(weights).to(self._device)

    def neighbors_in(self, other: Region) -> Hop:
        """Each node's neighbours in `other`, which is this region or shares no partition with it."""
        outgoing_T2 = self._pairs(other)
        if other.partitions == self.partitions:
            return Hop.undirected(outgoing_T2[:, 0], outgoing_T2[:, 1], self.nodes)
        targets_M, sources_M = torch.cat([outgoing_T2, other._pairs(self).flip(1)]).T
        return Hop.of(targets_M, sources_M, self.nodes, other.nodes)

    def _pairs(self, other: Region) -> Tensor:
        sizes = self._graph.bucket_sizes["train"]
        buckets = [bucket for bucket in product(self.partitions, other.partitions) if sizes[bucket]]
        return self._graph.triples(buckets, self.starts | other.starts)[:, ::2].to(self._device)
