"""Ranking a partitioned graph's validation edges between epochs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from flink_gpu.compute.embeddings import keys
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.decoders import Decoder
from flink_gpu.compute.embeddings.evaluation import (
    VALIDATION_CANDIDATES,
    Ranker,
    RankingRules,
    nothing_to_rank,
    sample_rows,
    tile_bytes,
    tile_for,
)
from flink_gpu.compute.embeddings.history import Epoch
from flink_gpu.compute.embeddings.metrics import summarise
from flink_gpu.compute.embeddings.partitioned.graph import SPLITS, PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.placement import Budget
from flink_gpu.compute.embeddings.partitioned.smoothing import PartitionSmoother
from flink_gpu.distributed.collectives import Group


class Validator:
    """Ranks some edges among some entities, as many as the budget allows, filtered against every split.

    Rank r of a gang supplies partitions r, r + size, and so on.
    """

    def __init__(
        self,
        graph: PartitionedGraph,
        config: TrainingConfig,
        budget: Budget,
        group: Group,
        smoother: PartitionSmoother | None = None,
    ) -> None:
        self._graph, self._device_budget, self._group = graph, budget.device, group
        # The candidates, and both ends of the edges, take a sixteenth of the budget each.
        rows = max((budget.device or budget.host) // 16 // (4 * config.dim), 100)
        self._candidates = candidates = min(rows, VALIDATION_CANDIDATES, graph.entities)
        total = graph.edge_counts["validation"]
        count = min(rows // 2, config.validation_edges, total)
        self.bytes = 4 * config.dim * (candidates + 2 * count) + tile_bytes(budget.device)
        self._own = range(self._group.rank, graph.partitions, self._group.size)
        samples = {p: sample_rows(graph.sizes, candidates, p, seed=0) for p in self._own}
        self._ids = np.concatenate(
            [graph.starts[p] + (np.arange(graph.sizes[p]) if s is None else s) for p, s in samples.items()]
        )
        if not total:
            raise nothing_to_rank(graph.unseen["validation"])
        chosen = np.sort(np.random.default_rng(0).choice(total, count, replace=False))
        edges, done = [], 0
        for piece in self._edges("validation"):
            first, last = np.searchsorted(chosen, [done, done + len(piece)])
            edges.append(piece[chosen[first:last] - done])
            done += len(piece)
        self._ranker = Ranker(
            np.concatenate(edges),
            (piece for split in SPLITS for piece in self._edges(split)),
            RankingRules.of(config, len(graph.relations), has_loops=graph.has_loops),
            lambda ids: np.minimum(keys.find(self._ids, ids), 0),
        )
        self._smoother = smoother
        if smoother is not None:
            self._smoothed_ids = np.unique(
                np.concatenate([self._ranker.ends, *group.all_gather_objects(self._ids)])
            )
            self.bytes += 4 * config.dim * len(self._smoothed_ids)

    def judged(
        self, epoch: Epoch, decoder: Decoder, vectors_of: Callable[[int], Tensor], relations_RD: Tensor
    ) -> Epoch:
        """The epoch with its ranks. `vectors_of` is called once for each of this rank's partitions."""
        graph, ranker, device = self._graph, self._ranker, relations_RD.device
        tables: list[Tensor] = []
        wanted = [ranker.ends, self._ids, *([self._smoothed_ids] if self._smoother else [])]
        for partition in self._own:
            vectors = vectors_of(partition)
            tables = tables or [torch.zeros((len(ids), vectors.shape[1]), device=device) for ids in wanted]
            if self._smoother is not None:
                self._smoother.spread(partition, vectors, torch.from_numpy(wanted[2]), tables[2])
            for ids, table in zip(wanted[:2], tables, strict=False):
                first, last = np.searchsorted(ids, graph.starts[partition : partition + 2])
                rows = torch.from_numpy(ids[first:last] - graph.starts[partition])
                table[first:last] = vectors[rows.to(vectors.device)].to(device)
        ends_UD, candidates_ND = self._group.all_reduce(tables[0]), tables[1]
        if self._smoother is not None:
            neighbours_UD = self._group.all_reduce(tables[2])
            ends_UD += neighbours_UD[keys.find(wanted[2], ranker.ends)]
            candidates_ND += neighbours_UD[keys.find(wanted[2], self._ids)]
        shards, tile = [(0, self._ids, candidates_ND)], tile_for(device, self._device_budget)
        ranks = ranker.ranks(decoder, relations_RD, ends_UD, shards, tile, self._group)
        metrics = summarise(ranks, unseen=0, candidates=self._candidates)
        return replace(epoch, mrr=metrics.mrr, hits_at_10=metrics.hits_at_10)

    def _edges(self, split: str) -> Iterator[np.ndarray]:
        for (i, j), triples_T3 in self._graph.pieces(split):
            yield triples_T3.numpy() + np.array([self._graph.starts[i], 0, self._graph.starts[j]])
