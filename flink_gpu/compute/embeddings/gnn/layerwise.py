"""Every node's output from its whole neighbourhood, a layer at a time and a few partitions at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor

from flink_gpu.compute.embeddings.gnn.encoder import Encoder
from flink_gpu.compute.embeddings.gnn.layers import Layer, Pooled
from flink_gpu.compute.embeddings.gnn.neighborhoods import Hop
from flink_gpu.compute.embeddings.gnn.planning import MemoryPlan, OutputShelf
from flink_gpu.compute.embeddings.gnn.regions import Region
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph


class Layerwise:
    """Exact, whatever the partitions. It holds two regions at a time, and the edges between them."""

    def __init__(
        self, graph: PartitionedGraph, encoder: Encoder, layout: MemoryPlan, stack: ExitStack
    ) -> None:
        self._graph, self._encoder = graph, encoder
        every, group = range(graph.partitions), layout.group
        self._regions = [Region(graph, every[at : at + group], layout.device) for at in every[::group]]
        self._whole = self._regions[0].neighbors_in(self._regions[0]) if len(self._regions) == 1 else None
        self._shelves = [
            (layout.shelf(layer.message_dim, stack), layout.shelf(len(layer.bias), stack))
            for layer in encoder.layers
        ]
        self._degrees = layout.shelf(1, stack)
        for region in self._regions:
            counts = (self._block(region, other).counts() for other in self._regions)
            _shelve(self._degrees, region, functools.reduce(torch.add, counts).float().unsqueeze(1))

    def degrees(self, *partitions: int) -> Tensor:
        """How many distinct neighbours each node has in the whole graph."""
        return self._degrees.get(*partitions).squeeze(1)

    @torch.no_grad()
    def run(self, inputs_of: Callable[[int], Tensor]) -> Callable[[int], Tensor]:
        """Return a function that gives a partition's outputs, until the next run."""
        for layer, (messages, outputs) in zip(self._encoder.layers, self._shelves, strict=True):
            for partition in range(self._graph.partitions):
                inputs_ND = inputs_of(partition)
                messages.put(partition, layer.messages(inputs_ND, self.degrees(partition)))
                outputs.put(partition, layer.from_self(inputs_ND))
            for region in self._regions:
                outputs_ND = self._from_neighbors(layer, region, messages).add_(
                    outputs.get(*region.partitions)
                )
                _shelve(outputs, region, self._encoder.activated(layer, outputs_ND))
            inputs_of = outputs.get
        return inputs_of

    def _from_neighbors(self, layer: Layer, region: Region, messages: OutputShelf) -> Tensor:
        own_UD = messages.get(*region.partitions)
        parts = (
            layer.pool(
                self._block(region, other),
                own_UD if other is region else messages.get(*other.partitions),
                own_UD,
            )
            for other in self._regions
        )
        pooled = functools.reduce(Pooled.merged, parts)
        return layer.from_neighbors(pooled, own_UD, self.degrees(*region.partitions))

    def _block(self, region: Region, other: Region) -> Hop:
        return region.neighbors_in(other) if self._whole is None else self._whole


def _shelve(shelf: OutputShelf, region: Region, rows_ND: Tensor) -> None:
    for partition, part in zip(region.partitions, rows_ND.split(region.sizes), strict=True):
        shelf.put(partition, part)
