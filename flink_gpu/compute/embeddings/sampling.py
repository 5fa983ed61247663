"""Batches of edges with their negatives, drawn on the edges' device, many steps at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from flink_gpu.compute.embeddings.config import TrainingConfig

_IDS_PER_DRAW = 1 << 21
# Under a memory budget, and with no launches to hide.
_IDS_PER_SMALL_DRAW = 1 << 17
# Tensor cores need the rows of the score matrix aligned.
_NEGATIVES_ALIGNMENT = 8


class EdgeBatch(NamedTuple):
    """One step's input. Every batch of an epoch has the same shapes.

    A chunk's queries are its edges from head to tail, then the same edges from tail to head. So a
    query's target is the source of the query half a chunk away.
    """

    entity_ids: Tensor
    """The C * Q sources, then the C * N negatives."""
    relation_ids_CQ: Tensor
    weights_CQ: Tensor
    log_weights_CN: Tensor
    """How much each negative counts; minus infinity for a repeat."""
    target_columns_CQ: Tensor
    """Where a query's own target is among the negatives, or -1."""


class Candidates(NamedTuple):
    """The entities that a sampler sees, where those are not simply the rows of the table."""

    rows_E: Tensor
    log_counts_E: Tensor | None = None
    """How many of the graph's entities each stands for in the softmax's sum."""


class Sampler:
    """Cuts edges into batches. Ids are rows of the tables in memory, whatever those hold.

    `full_batches` pads to `batch_size`, so that all samplers of a run give the same shapes.
    """

    def __init__(
        self,
        config: TrainingConfig,
        triples_T3: Tensor,
        weights_T: Tensor,
        entities: int,
        relations: int,
        *,
        candidates: Candidates | None = None,
        full_batches: bool = False,
    ) -> None:
        assert config.batch_size and config.chunks
        self._config = config
        self._triples_T3, self._weights_T = triples_T3, weights_T
        self._entities, self._inverse_offset = entities, config.inverse_offset(relations)
        edges = len(triples_T3)
        self.steps = math.ceil(edges / config.batch_size)
        self._chunks = min(config.chunks, edges)
        self._chunk_edges = math.ceil(edges / (self.steps * self._chunks))
        if full_batches:
            self._chunks, self._chunk_edges = config.chunks, math.ceil(config.batch_size / config.chunks)
        self._rows_E = None if candidates is None else candidates.rows_E
        self._negatives = config.negatives or entities
        share = 1.0 if config.uniform_fraction is None else config.uniform_fraction
        self._uniform_negatives = round(self._negatives * share)
        self._log_weights_E = self._importance() if config.loss == "softmax" else None
        if self._log_weights_E is not None and candidates is not None and candidates.log_counts_E is not None:
            self._log_weights_E += candidates.log_counts_E

    def epoch(self, generator: torch.Generator) -> Iterator[EdgeBatch]:
        """Yield every edge once. Batches are filled up with repeats of weight 0."""
        edges, device = len(self._triples_T3), self._triples_T3.device
        order_T = torch.randperm(edges, generator=generator, device=device)
        step_edges = self._chunks * self._chunk_edges
        ids = _IDS_PER_SMALL_DRAW if self._rows_E is not None and device.type == "cpu" else _IDS_PER_DRAW
        stride = max(1, ids // (2 * step_edges + self._chunks * self._negatives))
        for first in range(0, self.steps, stride):
            last = min(first + stride, self.steps)
            places = torch.arange(first * step_edges, last * step_edges, device=device)
            places = places.view(-1, self._chunks, self._chunk_edges)
            chosen = order_T[places % edges]
            weights = self._weights_T[chosen] * (places < edges)
            for parts in zip(*self._draw(self._triples_T3[chosen], weights, generator), strict=True):
                yield EdgeBatch(*parts)

    def _draw(self, triples: Tensor, weights: Tensor, generator: torch.Generator) -> tuple[Tensor, ...]:
        """The fields of S batches, each with a leading step axis."""
        heads, relations, tails = triples.unbind(-1)
        sources_SCQ, targets_SCQ = torch.cat([heads, tails], -1), torch.cat([tails, heads], -1)
        negatives_SCN, log_weights_SCN = self._weigh(self._candidates(sources_SCQ, generator))
        columns_SCQ = torch.searchsorted(negatives_SCN, targets_SCQ).clamp_max_(negatives_SCN.shape[-1] - 1)
        ids = torch.cat([sources_SCQ.flatten(1), negatives_SCN.flatten(1)], 1)
        return (
            ids if self._rows_E is None else self._rows_E[ids],
            torch.cat([relations, relations + self._inverse_offset], -1),
            torch.cat([weights, weights], -1),
            log_weights_SCN,
            columns_SCQ.where(negatives_SCN.gather(-1, columns_SCQ) == targets_SCQ, -1),
        )

    def _candidates(self, sources_SCQ: Tensor, generator: torch.Generator) -> Tensor:
        """Each chunk's negatives, sorted, with repeats."""
        leading, device = sources_SCQ.shape[:2], sources_SCQ.device
        if self._config.sampler == "all":
            return torch.arange(self._entities, device=device).repeat(*leading, 1)

        def below(limit: int, count: int) -> Tensor:
            return torch.randint(limit, (*leading, count), generator=generator, device=device)

        others = self._negatives - self._uniform_negatives
        if self._config.sampler == "batch":
            frequent = sources_SCQ.gather(-1, below(sources_SCQ.shape[-1], others))
        else:
            # An end of a random edge is an entity drawn in proportion to its degree.
            ends = below(2 * len(self._triples_T3), others)
            frequent = self._triples_T3[ends // 2, ends % 2 * 2]
        return torch.cat([below(self._entities, self._uniform_negatives), frequent], -1).sort().values

    def _weigh(self, negatives_SCN: Tensor) -> tuple[Tensor, Tensor]:
        """Move the weight of repeats to their first place, so that one column holds a query's target."""
        first_SCN = torch.searchsorted(negatives_SCN, negatives_SCN)
        if self._log_weights_E is None:
            counts_SCN = torch.searchsorted(negatives_SCN, negatives_SCN, right=True) - first_SCN
            log_weights_SCN = counts_SCN.float().log_()
        else:
            log_weights_SCN = self._log_weights_E[negatives_SCN]
        places_N = torch.arange(self._negatives, device=negatives_SCN.device)
        log_weights_SCN.masked_fill_(first_SCN != places_N, -math.inf)
        padding = -self._negatives % _NEGATIVES_ALIGNMENT
        return (
            torch.cat([negatives_SCN, negatives_SCN[..., -1:].expand(-1, -1, padding)], -1),
            torch.nn.functional.pad(log_weights_SCN, (0, padding), value=-math.inf),
        )

    def _importance(self) -> Tensor:
        """Minus the log of each entity's chance to be among a chunk's negatives.

        With these weights, a sum over the negatives estimates the softmax's sum over all entities.
        """
        if self._config.sampler == "all":
            return torch.zeros(self._entities, device=self._triples_T3.device)
        degrees_E = torch.bincount(self._triples_T3[:, ::2].flatten(), minlength=self._entities)
        # There are far fewer degrees than entities.
        shares = torch.arange(int(degrees_E.max()) + 1, dtype=torch.float64, device=degrees_E.device)
        shares /= 2 * len(self._triples_T3)
        log_missed = torch.special.xlog1py(self._negatives - self._uniform_negatives, -shares)
        log_missed += self._uniform_negatives * math.log1p(-1 / max(self._entities, 2))
        return (-(-log_missed.expm1()).log().float())[degrees_E]
