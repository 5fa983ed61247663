"""Neighbour lists in CSR form, and sampling from them on their own device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_LARGE = 1 << 62


class Hop(NamedTuple):
    """The messages of one layer. Target u hears from `sources_M[starts_U[u] : starts_U[u + 1]]`."""

    starts_U: Tensor
    """One more entry than there are targets."""
    sources_M: Tensor

    @classmethod
    def of(cls, targets_M: Tensor, sources_M: Tensor, targets: int, sources: int) -> Hop:
        """Sort pairs by target, and keep one of each."""
        keys_M = (targets_M.long() * sources + sources_M).unique()
        bounds_U = torch.arange(targets + 1, device=keys_M.device) * sources
        return cls(torch.searchsorted(keys_M, bounds_U), keys_M % max(sources, 1))

    @classmethod
    def undirected(cls, heads_T: Tensor, tails_T: Tensor, nodes: int) -> Hop:
        """Every node's distinct neighbours in either direction, without itself."""
        is_link_T = heads_T != tails_T
        heads_T, tails_T = heads_T[is_link_T], tails_T[is_link_T]
        return cls.of(torch.cat([heads_T, tails_T]), torch.cat([tails_T, heads_T]), nodes, nodes)

    def counts(self) -> Tensor:
        return self.starts_U.diff()

    def targets(self) -> Tensor:
        """Each message's target."""
        return torch.repeat_interleave(self.counts(), output_size=len(self.sources_M))

    def to(self, device: torch.device) -> Hop:
        return Hop(self.starts_U.to(device), self.sources_M.to(device))


class Sample(NamedTuple):
    """What an encoder reads for some nodes. A layer's targets are the first of its sources."""

    nodes_S: Tensor
    blocks: list[Hop]
    """First layer first. Sources are positions in `nodes_S`."""


class NeighborSampler:
    """Draws neighbourhoods hop by hop. `fanouts[0]` bounds the seeds' own neighbours; -1 takes all."""

    def __init__(self, graph: Hop, fanouts: Sequence[int]) -> None:
        self._graph, self._fanouts = graph, fanouts
        self._degrees_N = graph.counts()
        self._places_N = torch.full_like(self._degrees_N, -1)

    def sample(self, seeds_U: Tensor, generator: torch.Generator, hidden_T2: Tensor | None = None) -> Sample:
        """`seeds_U` must be distinct. No message passes between the two nodes of a `hidden_T2` pair."""
        places_N, nodes_S, blocks = self._places_N, seeds_U, []
        places_N[seeds_U] = torch.arange(len(seeds_U), device=seeds_U.device)
        hidden = None if hidden_T2 is None or not len(hidden_T2) else self._key(*hidden_T2.T).sort().values
        for fanout in self._fanouts:
            targets_M, neighbors_M = self._draw(nodes_S, fanout, generator)
            if hidden is not None:
                keys_M = self._key(nodes_S[targets_M], neighbors_M)
                is_kept_M = hidden[torch.searchsorted(hidden, keys_M).clamp_max_(len(hidden) - 1)] != keys_M
                targets_M, neighbors_M = targets_M[is_kept_M], neighbors_M[is_kept_M]
            starts_U = torch.searchsorted(targets_M, torch.arange(len(nodes_S) + 1, device=nodes_S.device))
            new = neighbors_M[places_N[neighbors_M] < 0].unique()
            places_N[new] = torch.arange(len(nodes_S), len(nodes_S) + len(new), device=new.device)
            nodes_S = torch.cat([nodes_S, new])
            blocks.append(Hop(starts_U, places_N[neighbors_M]))
        places_N[nodes_S] = -1
        return Sample(nodes_S, blocks[::-1])

    def _draw(self, nodes_U: Tensor, fanout: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Sample without replacement, in time that does not grow with the degree.

        A node's list is turned by a random offset and cut into `fanout` runs, and each run gives one
        neighbour. So every neighbour has the same chance.
        """
        degrees_U = self._degrees_N[nodes_U]
        counts_U = degrees_U if fanout < 0 else degrees_U.clamp_max(fanout)
        targets_M = torch.repeat_interleave(counts_U)
        runs_M = torch.arange(len(targets_M), device=nodes_U.device)
        runs_M -= (counts_U.cumsum(0) - counts_U)[targets_M]
        if fanout >= 0:
            degrees_M, counts_M = degrees_U[targets_M], counts_U[targets_M]
            first_M = runs_M * degrees_M // counts_M
            lengths_M = (runs_M + 1) * degrees_M // counts_M - first_M
            turns_U, picks_M = (
                torch.randint(_LARGE, like.shape, generator=generator, device=like.device)
                for like in (nodes_U, targets_M)
            )
            runs_M = (first_M + picks_M % lengths_M + turns_U[targets_M]) % degrees_M
        return targets_M, self._graph.sources_M[self._graph.starts_U[nodes_U][targets_M] + runs_M]

    def _key(self, one: Tensor, other: Tensor) -> Tensor:
        return torch.minimum(one, other) * len(self._degrees_N) + torch.maximum(one, other)
