"""Hubs: the entities of highest degree, which stay on the device whichever partitions are there.

Hubs are the likeliest wrong answers to any query. If they were negatives only while their partition is in
the buffer, most edges would never be ranked against them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from flink_gpu.compute.embeddings.partitioned.buffer import PartitionBuffer
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.stores import Rows
from flink_gpu.compute.embeddings.sampling import Candidates

_MOST_HUBS = 2048


def hub_count(sizes: Sequence[int]) -> int:
    """They take no more room than a partition."""
    return min(sum(sizes) // len(sizes), _MOST_HUBS)


class Hubs:
    """Their rows are the last of `tables`. The rows that their partitions have for them are not trained."""

    def __init__(self, graph: PartitionedGraph, count: int, tables: Rows) -> None:
        ids, degrees = np.zeros((2, 0), np.int64)
        for partition in range(graph.partitions if count else 0):
            ids = np.concatenate([ids, graph.starts[partition] + np.arange(graph.sizes[partition])])
            degrees = np.concatenate([degrees, graph.entity_part(partition)["degrees"].numpy()])
            kept = np.sort(np.argsort(-degrees, kind="stable")[:count])
            ids, degrees = ids[kept], degrees[kept]
        self._graph, self._count = graph, count
        self._first_row, device = len(tables["vectors"]) - count, tables["vectors"].device
        self.tables = {name: table[self._first_row :] for name, table in tables.items()}
        bounds = np.searchsorted(ids, graph.starts).tolist()
        self._spans = list(map(slice, bounds, bounds[1:]))
        self._rows_H = torch.from_numpy(ids - np.repeat(graph.starts[:-1], np.diff(bounds))).to(device)
        self._degrees_H = torch.from_numpy(degrees).to(device)

    def of(self, partition: int) -> tuple[Tensor, Rows]:
        """Which of a partition's rows are hubs, and views of their trained rows."""
        span = self._spans[partition]
        return self._rows_H[span], {name: table[span] for name, table in self.tables.items()}

    def patched(self, partition: int, rows: Rows) -> Rows:
        """Bring a partition's rows up to date, in place."""
        places, trained = self.of(partition)
        for name, table in rows.items():
            table[places] = trained[name]
        return rows

    def candidates(self, buffer: PartitionBuffer, partitions: Sequence[int], edges: int) -> Candidates:
        """The entities of some held partitions and then all other hubs, as negatives for about `edges`."""
        graph, rows_E = self._graph, buffer.row_numbers(partitions)
        if not self._count or not len(rows_E):
            return Candidates(rows_E)
        numbers_H = torch.arange(self._count, device=rows_E.device)
        is_absent_H, start, present = torch.ones_like(numbers_H, dtype=torch.bool), 0, []
        for partition in partitions:
            span = self._spans[partition]
            present.append(start + self._rows_H[span])
            rows_E[present[-1]] = self._first_row + numbers_H[span]
            is_absent_H[span] = False
            start += graph.sizes[partition]
        absent, places = numbers_H[is_absent_H], torch.cat(present)
        # Any other entity stands for those like it in the partitions that are absent.
        stands_for = max(graph.entities - self._count, 1) / max(start - len(places), 1)
        log_counts_E = torch.full((start + len(absent),), math.log(stands_for), device=rows_E.device)
        log_counts_E[places], log_counts_E[start:] = 0, 0
        ends = (self._degrees_H[absent] * (edges / graph.edge_counts["train"])).round().long()
        more_ends = start + torch.repeat_interleave(ends)
        return Candidates(torch.cat([rows_E, self._first_row + absent]), log_counts_E, more_ends)
