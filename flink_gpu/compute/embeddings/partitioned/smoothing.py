"""Adding its neighbours' vectors to a node's, a partition at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.embeddings.smoothing import add_neighbours, inverse_roots

_EDGES_AT_ONCE = 1 << 18


class PartitionSmoother:
    """`smoothed` for a graph whose vectors come a partition at a time."""

    def __init__(self, graph: PartitionedGraph, share: float) -> None:
        self._graph, self._share = graph, share
        degrees_E = torch.zeros(graph.entities)
        for partition in range(graph.partitions):
            for _, own, _, weights in self._edges(partition):
                degrees_E.index_add_(0, own + graph.starts[partition], weights)
        self._scales = inverse_roots(degrees_E).split(graph.sizes)

    def partition(self, number: int, vectors_of: Callable[[int], Tensor]) -> Tensor:
        result_ND = vectors_of(number).clone()
        for other, own_rows, other_rows, factors in self._weighted(number):
            add_neighbours(result_ND, own_rows, vectors_of(other), other_rows, factors)
        return result_ND

    def spread(self, number: int, vectors_ND: Tensor, ids_U: Tensor, sums_UD: Tensor) -> None:
        """Add what one partition's vectors give to their neighbours among the ascending `ids_U`."""
        for other, own_rows, other_rows, factors in self._weighted(number):
            ids = other_rows + self._graph.starts[other]
            places = torch.searchsorted(ids_U, ids).clamp_max_(len(ids_U) - 1)
            is_wanted = ids_U[places] == ids
            add_neighbours(sums_UD, places[is_wanted], vectors_ND, own_rows[is_wanted], factors[is_wanted])

    def _weighted(self, number: int) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        for other, own_rows, other_rows, weights in self._edges(number):
            scales = self._scales[number][own_rows] * self._scales[other][other_rows]
            yield other, own_rows, other_rows, self._share * weights * scales

    def _edges(self, number: int) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """The edges at a partition, in pieces: the other partition, the rows in both, and the weights."""
        for other in range(self._graph.partitions):
            for bucket, own_end in (((number, other), 0), ((other, number), 2)):
                size = int(self._graph.bucket_sizes["train"][bucket])
                for start in range(0, size, _EDGES_AT_ONCE):
                    triples, weights = self._graph.bucket(
                        bucket, "train", start, min(start + _EDGES_AT_ONCE, size)
                    )
                    weights = torch.ones(len(triples)) if weights is None else weights
                    yield other, triples[:, own_end].long(), triples[:, 2 - own_end].long(), weights
