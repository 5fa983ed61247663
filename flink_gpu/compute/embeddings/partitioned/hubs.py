"""Hubs: the entities of highest degree, which stay on the device whichever partitions are there.

Hubs are the likeliest answers to any query, right or wrong. If each were there only with its partition,
most edges would never be ranked against them. So they are negatives in every visit, and an edge at a hub
is trained in a visit of its other end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from flink_gpu.compute.embeddings.partitioned.buffer import PartitionBuffer
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.swapping import Tables
from flink_gpu.compute.embeddings.sampling import Candidates

_MOST_HUBS = 2048


def hub_count(sizes: Sequence[int]) -> int:
    """Where partitions are small, the hubs take no more room than two and a half of them."""
    return min(_MOST_HUBS, 5 * sum(sizes) // (2 * len(sizes)), sum(sizes) // 4)


class Hubs:
    """Their rows are the last of `tables`. The rows that their partitions have for them are not trained."""

    def __init__(self, graph: PartitionedGraph, count: int, tables: Tables) -> None:
        ids, degrees = np.zeros((2, 0), np.int64)
        for partition in range(graph.partitions if count else 0):
            ids = np.concatenate([ids, graph.starts[partition] + np.arange(graph.sizes[partition])])
            degrees = np.concatenate([degrees, graph.entity_part(partition)["degrees"].numpy()])
            kept = np.sort(np.argsort(-degrees, kind="stable")[:count])
            ids, degrees = ids[kept], degrees[kept]
        self._graph, self.count = graph, count
        self._first_row, self._device = len(tables["vectors"]) - count, tables["vectors"].device
        self.tables = {name: table[self._first_row :] for name, table in tables.items()}
        bounds = np.searchsorted(ids, graph.starts).tolist()
        self._spans = list(map(slice, bounds, bounds[1:]))
        self._rows_H = ids - np.repeat(graph.starts[:-1], np.diff(bounds))

    def of(self, partition: int) -> tuple[Tensor, Tables]:
        """Which of a partition's rows are hubs, and views of their trained rows."""
        span = self._spans[partition]
        return torch.from_numpy(self._rows_H[span]), {
            name: table[span] for name, table in self.tables.items()
        }

    def patched(self, partition: int, rows: Tables) -> Tables:
        """Bring a partition's rows up to date, in place."""
        places, trained = self.of(partition)
        for name, table in rows.items():
            table[places.to(self._device)] = trained[name]
        return rows

    def numbers(self, partition: int, rows: np.ndarray) -> np.ndarray:
        """The hub's number for each of a partition's `rows`, or -1."""
        span = self._spans[partition]
        numbers = np.full(self._graph.sizes[partition], -1, np.int16)
        numbers[self._rows_H[span]] = np.arange(span.start, span.stop)
        return numbers[rows]

    def places(self, partitions: Sequence[int]) -> np.ndarray:
        """Each hub's place among a visit's entities: those of its partitions, and then the other hubs."""
        places, start = np.full(self.count, -1), 0
        for partition in partitions:
            places[self._spans[partition]] = start + self._rows_H[self._spans[partition]]
            start += self._graph.sizes[partition]
        places[places < 0] = start + np.arange((places < 0).sum())
        return places

    def candidates(self, buffer: PartitionBuffer, partitions: Sequence[int]) -> Candidates:
        rows_E = buffer.row_numbers(partitions)
        if not self.count:
            return Candidates(rows_E)
        places = self.places(partitions)
        rows_E = torch.cat([rows_E, rows_E.new_empty(int((places >= len(rows_E)).sum()))])
        places_H = torch.from_numpy(places).to(self._device)
        rows_E[places_H] = self._first_row + torch.arange(self.count, device=self._device)
        # Any other entity stands for those like it in the partitions that are absent.
        stands_for = max(self._graph.entities - self.count, 1) / max(len(rows_E) - self.count, 1)
        # The logarithm of a sampled sum is too small on average, and a little more weight makes up for it.
        log_count = min(1.3 * math.log(stands_for), math.log(1.6 * stands_for))
        log_counts_E = torch.full((len(rows_E),), log_count, device=self._device)
        return Candidates(rows_E, log_counts_E.index_fill_(0, places_H, 0))
