"""Filtered link-prediction metrics, in both directions, one tile of the score matrix at a time."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from flink_gpu.compute.embeddings.decoders import Decoder, ScoreModule
from flink_gpu.errors import DataError, NumericalError, UsageError
from flink_gpu.kernels.precision import float32_products
from flink_gpu.runtime import memory

# Queries by candidates. A CPU tile stays in cache; a GPU tile is large enough to hide its launches.
TILES = {"cpu": (1024, 2048), "cuda": (8192, 16384)}
_EPSILON = torch.finfo(torch.float32).eps


def tile_bytes(device_budget: int | None) -> int:
    """What ranking takes of a GPU's budget: two float32 matrices of a tile's size."""
    return min(8 * math.prod(TILES["cuda"]), (device_budget or 0) // 16)


def tile_for(device: torch.device, device_budget: int | None = None) -> tuple[int, int]:
    """The queries and candidates to score at once. Unset, the budget is all that the process may use."""
    rows, columns = TILES[device.type]
    if device.type == "cuda":
        room = tile_bytes(device_budget or memory.allowed_bytes(device))
        while 8 * rows * columns > room and min(rows, columns) > 16:
            rows, columns = rows // 2, columns // 2
    return rows, columns


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """Ranking quality, averaged over the head and the tail of every ranked edge."""

    mrr: float
    hits_at_1: float
    hits_at_3: float
    hits_at_10: float
    mean_rank: float
    auc: float
    """The chance that an edge outscores one of its filtered corruptions; a tie counts half."""
    edges: int
    """How many edges were ranked."""
    unseen: int
    """How many edges were left out, because training never saw one of their names."""
    candidates: int
    """How many entities each edge was ranked against, before filtering."""


class Ranker:
    """Ranks the ends of test edges. It is built once, and can then judge changing vectors.

    Other answers that `known_T3` or the test edges give to a query are left out of its ranking. With
    `candidates`, each edge is ranked against one uniform sample of that many entities.
    """

    def __init__(
        self,
        test_T3: Tensor,
        known_T3: Tensor,
        entities: int,
        relations: int,
        *,
        unseen: int = 0,
        candidates: int | None = None,
        seed: int = 0,
    ) -> None:
        check_candidates(candidates, seed)
        if not len(test_T3):
            raise nothing_to_rank(unseen)
        device = test_T3.device
        self._unseen = unseen
        self._sources_Q, self._relations_Q, self._targets_Q = _both_directions(test_T3, relations)
        self._candidates_N: Tensor | None = None
        self._columns = min(entities, candidates or entities)

        # Only answers to the test's own queries matter. Each becomes one sorted integer.
        keys_U, self._key_of_Q = (self._sources_Q * 2 * relations + self._relations_Q).unique(
            return_inverse=True
        )
        sources, relation_ids, answers = _both_directions(torch.cat([known_T3, test_T3]), relations)
        keys = sources * 2 * relations + relation_ids
        places = torch.searchsorted(keys_U, keys).clamp_max_(len(keys_U) - 1)
        is_relevant = keys_U[places] == keys
        if self._columns < entities:
            sample = torch.randperm(entities, generator=torch.Generator().manual_seed(int(seed)))[
                : self._columns
            ]
            self._candidates_N = sample.sort().values.to(device)
            columns = torch.searchsorted(self._candidates_N, answers).clamp_max_(self._columns - 1)
            is_relevant &= self._candidates_N[columns] == answers
            answers = columns
        self._answers = (places * self._columns + answers)[is_relevant].unique()

    @torch.no_grad()
    def metrics(
        self, decoder: Decoder, entities_ED: Tensor, relations_RD: Tensor, tile: tuple[int, int] | None = None
    ) -> Metrics:
        rows, columns = tile or tile_for(entities_ED.device)
        candidates_ND = entities_ED if self._candidates_N is None else entities_ED[self._candidates_N]
        with float32_products(entities_ED.device, tf32=False):
            ranks_Q = torch.cat(
                [
                    self._rank(
                        decoder, entities_ED, relations_RD, candidates_ND, slice(at, at + rows), columns
                    )
                    for at in range(0, len(self._sources_Q), rows)
                ]
            )
        first_Q, last_Q = self._answer_range(self._key_of_Q, 0, self._columns)
        corruptions_Q = self._columns - (last_Q - first_Q)
        return summarise(ranks_Q, corruptions_Q, unseen=self._unseen, candidates=self._columns)

    def _rank(
        self,
        decoder: Decoder,
        entities_ED: Tensor,
        relations_RD: Tensor,
        candidates_ND: Tensor,
        queries: slice,
        columns: int,
    ) -> Tensor:
        """Mean ranks of some queries, or NaN where a score is not finite."""
        score, own_Q, slack_Q = scorer(
            decoder,
            entities_ED[self._sources_Q[queries]],
            relations_RD[self._relations_Q[queries]],
            entities_ED[self._targets_Q[queries]],
        )
        # Zero times a NaN or an infinity is NaN, which carries the fault into the rank.
        ranks_Q = 1 + 0 * own_Q.double()
        for start in range(0, self._columns, columns):
            scores_QN = score(candidates_ND[start : start + columns])
            ranks_Q += 0 * scores_QN.sum(1)
            self._hide_answers(scores_QN, self._key_of_Q[queries], start)
            ranks_Q += count_above(scores_QN, own_Q, slack_Q)
        return ranks_Q

    def _answer_range(self, keys_Q: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
        base_Q = keys_Q * self._columns
        return torch.searchsorted(self._answers, base_Q + start), torch.searchsorted(
            self._answers, base_Q + stop
        )

    def _hide_answers(self, scores_QN: Tensor, keys_Q: Tensor, start: int) -> None:
        first_Q, last_Q = self._answer_range(keys_Q, start, start + scores_QN.shape[1])
        counts_Q = last_Q - first_Q
        rows = torch.repeat_interleave(counts_Q)
        places = torch.arange(len(rows), device=rows.device) + (last_Q - counts_Q.cumsum(0))[rows]
        scores_QN[rows, self._answers[places] % self._columns - start] = -math.inf


def count_above(scores_QN: Tensor, own_Q: Tensor, slack_Q: Tensor) -> Tensor:
    """How many of each row's scores beat its own, where a tie counts half. It overwrites the scores."""
    low_Q1, high_Q1 = (own_Q - slack_Q).float()[:, None], (own_Q + slack_Q).float()[:, None]
    # Comparing into floats is vectorised, and summing booleans is not.
    above_Q = torch.gt(scores_QN, high_Q1, out=torch.empty_like(scores_QN)).sum(1)
    return (above_Q + scores_QN.ge_(low_Q1).sum(1)) / 2


def summarise(ranks_Q: Tensor, corruptions_Q: Tensor, *, unseen: int, candidates: int) -> Metrics:
    if ranks_Q.isnan().any():
        raise NumericalError(
            "Some scores are NaN or infinite, so edges cannot be ranked. "
            "Train again with a lower learning_rate."
        )
    return Metrics(
        mrr=ranks_Q.reciprocal().mean().item(),
        hits_at_1=(ranks_Q <= 1).double().mean().item(),
        hits_at_3=(ranks_Q <= 3).double().mean().item(),
        hits_at_10=(ranks_Q <= 10).double().mean().item(),
        mean_rank=ranks_Q.mean().item(),
        auc=1 - ((ranks_Q - 1) / corruptions_Q.clamp_min(1)).mean().item(),
        edges=len(ranks_Q) // 2,
        unseen=unseen,
        candidates=candidates,
    )


def nothing_to_rank(unseen: int) -> DataError:
    return DataError(
        f"None of the {unseen:,} edges to rank has a head, relation and tail that training saw. "
        "Check that both tables spell names alike."
        if unseen
        else "There are no edges to rank."
    )


def sharing_a_query(known_T3: Tensor, test_T3: Tensor, relations: int) -> Tensor:
    """The known edges that can change a test edge's rank."""
    shared_T = torch.zeros(len(known_T3), dtype=torch.bool, device=known_T3.device)
    for end in (0, 2):
        shared_T |= torch.isin(*(edges[:, end] * relations + edges[:, 1] for edges in (known_T3, test_T3)))
    return known_T3[shared_T]


def check_candidates(candidates: int | None, seed: int) -> None:
    for name, value, least in (("candidates", 1 if candidates is None else candidates, 1), ("seed", seed, 0)):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
            raise UsageError(f"{name} must be an integer of at least {least}, not {value!r}.")


def _both_directions(triples_T3: Tensor, relations: int) -> tuple[Tensor, Tensor, Tensor]:
    heads, relation_ids, tails = triples_T3.unbind(1)
    inverse_ids = relation_ids + relations
    return torch.cat([heads, tails]), torch.cat([relation_ids, inverse_ids]), torch.cat([tails, heads])


def scorer(
    decoder: Decoder, source_QD: Tensor, relation_QD: Tensor, target_QD: Tensor
) -> tuple[Callable[[Tensor], Tensor], Tensor, Tensor]:
    """Return a function that scores candidates, the targets' scores, and the slack within which they tie.

    A product's rounding depends on the tile's shape, so equal vectors do not get equal scores. The slack
    covers the rounding of one float32 dot product.
    """
    rounding = max(target_QD.shape[1], 32) * _EPSILON / 4
    if isinstance(decoder, ScoreModule):
        own_Q = decoder.score(source_QD, relation_QD, target_QD)
        return lambda tile: decoder.score_targets(source_QD, relation_QD, tile), own_Q, rounding * own_Q.abs()
    query_QD = decoder.query(source_QD, relation_QD)
    terms_QD = query_QD.double() * target_QD
    own_Q, size_Q = terms_QD.sum(1), terms_QD.abs().sum(1)
    if not decoder.is_distance:
        return lambda tile: query_QD @ tile.T, own_Q, rounding * size_Q
    # For one query, 2 q.t - |t|^2 orders targets as minus the distance does.
    norms_Q = target_QD.double().square().sum(1)
    return (
        lambda tile: torch.addmm(tile.square().sum(1), query_QD, tile.T, beta=-1, alpha=2),
        2 * own_Q - norms_Q,
        rounding * (2 * size_Q + norms_Q),
    )
