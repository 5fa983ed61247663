"""The part of a partitioned graph that lies among a few partitions."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, product

import torch
from torch import Tensor

from flink_gpu.compute.embeddings.gnn.neighbors import Block
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph


class Region:
    """Some partitions, whose nodes are numbered from 0, one partition after another."""

    def __init__(self, graph: PartitionedGraph, partitions: Sequence[int], device: torch.device) -> None:
        self.partitions, self._graph, self._device = tuple(partitions), graph, device
        self.sizes = [graph.sizes[partition] for partition in partitions]
        self.starts = dict(zip(partitions, accumulate(self.sizes, initial=0), strict=False))
        self.nodes = sum(self.sizes)

    def neighbors_in(self, other: Region) -> Block:
        """Each node's neighbours in `other`, which is this region or shares no partition with it."""
        outgoing_T2 = self._pairs(other)
        if other.partitions == self.partitions:
            return Block.undirected(*outgoing_T2.T, self.nodes)
        return Block.of(*torch.cat([outgoing_T2, other._pairs(self).flip(1)]).T, self.nodes, other.nodes)

    def _pairs(self, other: Region) -> Tensor:
        sizes = self._graph.bucket_sizes["train"]
        buckets = [bucket for bucket in product(self.partitions, other.partitions) if sizes[bucket]]
        return self._graph.triples(buckets, self.starts | other.starts)[:, ::2].to(self._device)
