"""Adding its neighbours' vectors to a node's.

Training on edges alone teaches a sparse graph little about nodes that are two steps apart. With a share of
the neighbours' vectors in each, nodes that have a neighbour in common score high, the more so if it is rare.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph

_VALUES_AT_ONCE = 1 << 22
_EDGES_AT_ONCE = 1 << 18


def smoothed(entities_ED: Tensor, triples_T3: Tensor, weights_T: Tensor, share: float) -> Tensor:
    """Each edge counts as its weight over the root of its ends' weighted degrees."""
    ends_T2, device = triples_T3[:, ::2], entities_ED.device
    degrees_E = torch.bincount(ends_T2.flatten(), weights_T.repeat_interleave(2), len(entities_ED))
    factors_T = (share * weights_T * _inverse_roots(degrees_E)[ends_T2].prod(1)).to(device)
    result_ED = entities_ED.clone()
    for own, other in (ends_T2.to(device).T, ends_T2.to(device).T.flip(0)):
        _add_neighbours(result_ED, own, entities_ED, other, factors_T)
    return result_ED


class PartitionSmoother:
    """`smoothed` for a graph whose vectors come a partition at a time."""

    def __init__(self, graph: PartitionedGraph, share: float) -> None:
        self._graph, self._share = graph, share
        degrees_E = torch.zeros(graph.entities)
        for partition in range(graph.partitions):
            for _, own, _, weights in self._edges(partition):
                degrees_E.index_add_(0, own + graph.starts[partition], weights)
        self._scales = _inverse_roots(degrees_E).split(graph.sizes)

    def partition(self, number: int, vectors_of: Callable[[int], Tensor]) -> Tensor:
        result_ND = vectors_of(number).clone()
        for other, own_rows, other_rows, factors in self._weighted(number):
            _add_neighbours(result_ND, own_rows, vectors_of(other), other_rows, factors)
        return result_ND

    def spread(self, number: int, vectors_ND: Tensor, ids_U: Tensor, sums_UD: Tensor) -> None:
        """Add what one partition's vectors give to their neighbours among the ascending `ids_U`."""
        for other, own_rows, other_rows, factors in self._weighted(number):
            ids = other_rows + self._graph.starts[other]
            places = torch.searchsorted(ids_U, ids).clamp_max_(len(ids_U) - 1)
            is_wanted = ids_U[places] == ids
            _add_neighbours(sums_UD, places[is_wanted], vectors_ND, own_rows[is_wanted], factors[is_wanted])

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


def _inverse_roots(degrees: Tensor) -> Tensor:
    return degrees.float().rsqrt().where(degrees > 0, 0)


def _add_neighbours(sums: Tensor, rows: Tensor, vectors: Tensor, neighbours: Tensor, factors: Tensor) -> None:
    stride, device = max(1, _VALUES_AT_ONCE // vectors.shape[1]), sums.device
    for own, others, each in zip(*(part.split(stride) for part in (rows, neighbours, factors)), strict=True):
        terms = vectors.index_select(0, others.to(vectors.device)).to(device).mul_(each.to(device)[:, None])
        sums.index_add_(0, own.to(device), terms)
