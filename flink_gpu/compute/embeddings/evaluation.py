"""Filtered link-prediction metrics, in both directions, one tile of the score matrix at a time.

Entities pass by one shard at a time. An entity is any int64 key, and keys ascend within a shard. Edges are
[T, 3] arrays of head key, relation id and tail key.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flink_gpu.checks import check_count, check_seed
from flink_gpu.compute.embeddings import keys
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.decoders import Decoder
from flink_gpu.compute.embeddings.known_answers import KnownAnswers
from flink_gpu.compute.embeddings.module_decoders import ScoreModule
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import DataError, UsageError
from flink_gpu.kernels.precision import float32_products
from flink_gpu.runtime import memory

# Queries by candidates. A CPU tile stays in cache; a GPU tile is large enough to hide its launches.
TILES = {"cpu": (1024, 2048), "cuda": (8192, 16384)}
VALIDATION_CANDIDATES = 100_000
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


class RankingRules(NamedTuple):
    """What a model's edges are ranked by, beside its vectors."""

    relations: int
    inverse_offset: int
    hides_source: bool = False
    """Whether a node is left out of its own candidates."""

    @staticmethod
    def of(config: TrainingConfig, relations: int, *, has_loops: bool) -> RankingRules:
        # Published figures for knowledge graphs count the source among the candidates.
        is_knowledge_graph = config.directed and relations > 1 and config.traits.has_relations
        hides_source = not is_knowledge_graph and not may_answer_itself(config, has_loops=has_loops)
        return RankingRules(relations, config.inverse_offset(relations), hides_source)


def may_answer_itself(config: TrainingConfig, *, has_loops: bool) -> bool:
    """Without a relation, a node's score with itself is high whether it has a loop or not."""
    return has_loops and config.traits.has_relations


class Ranker:
    """Ranks the ends of `test`, but for the answers that `known` gives, which must include `test`.

    It is built once, and can then judge changing vectors. `home` maps keys to their shard, or to -1 for
    those that will not be candidates here.
    """

    def __init__(
        self,
        test: np.ndarray,
        known: Iterable[np.ndarray],
        rules: RankingRules,
        home: Callable[[np.ndarray], np.ndarray] = np.zeros_like,
    ) -> None:
        self.ends = np.unique(test[:, ::2])
        """The keys of the entities whose vectors `ranks` needs."""
        relations = rules.relations
        sources, relations_Q, targets = both_directions(test, rules.inverse_offset)
        sources_Q, targets_Q = keys.find(self.ends, sources), keys.find(self.ends, targets)
        asked_U, questions_Q = np.unique(sources_Q * 2 * relations + relations_Q, return_inverse=True)
        self._queries_4Q = torch.from_numpy(np.stack([sources_Q, relations_Q, targets_Q, questions_Q]))
        self._answers = KnownAnswers()
        if rules.hides_source:
            self._answers.add(home(sources), np.stack([questions_Q, sources], axis=1))
        for edges in known:
            sources, relation_ids, answers = both_directions(edges, rules.inverse_offset)
            (rows,) = np.nonzero(np.isin(sources, self.ends))
            asked = keys.find(self.ends, sources[rows]) * 2 * relations + relation_ids[rows]
            questions = keys.find(asked_U, asked)
            pairs = np.stack([questions, answers[rows]], axis=1)[questions >= 0]
            self._answers.add(home(pairs[:, 1]), pairs)

    @torch.no_grad()
    def ranks(
        self,
        decoder: Decoder,
        relations_RD: Tensor,
        ends_UD: Tensor,
        shards: Iterable[tuple[int, np.ndarray, Tensor]],
        tile: tuple[int, int],
        group: Group | None = None,
    ) -> Tensor:
        """Each query's rank and its corruptions, as two rows, among all ranks' (shard, keys, vectors).

        The queries for the edges' tails come first, and then those for their heads.
        """
        device, (height, width) = relations_RD.device, tile
        queries_4Q = self._queries_4Q.to(device)
        counts_2Q = torch.zeros((2, queries_4Q.shape[1]), dtype=torch.float64, device=device)
        tiles = list(zip(queries_4Q.split(height, 1), counts_2Q.split(height, 1), strict=True))
        with float32_products(device, "fp32"):
            for shard, shard_keys, vectors in shards:
                answers = torch.from_numpy(self._answers.of(shard, shard_keys)).to(device)
                # Vectors that must be uploaded come a few tiles at a time.
                stride = max(len(vectors), 1) if vectors.device == device else 4 * width
                for first in range(0, len(vectors), stride):
                    block = vectors[first : first + stride].to(device)
                    for (sources_Q, relations_Q, targets_Q, questions_Q), (above_Q, corruptions_Q) in tiles:
                        score, own_Q, slack_Q = _scorer(
                            decoder, ends_UD[sources_Q], relations_RD[relations_Q], ends_UD[targets_Q]
                        )
                        for start in range(0, len(block), width):
                            scores_QN = score(block[start : start + width])
                            # Zero times a NaN or an infinity is NaN, which carries the fault into the rank.
                            above_Q += 0 * (scores_QN.sum(1) + own_Q)
                            bases_Q = questions_Q * len(shard_keys) + first + start
                            corruptions_Q += scores_QN.shape[1] - _hide(scores_QN, answers, bases_Q)
                            above_Q += _count_above(scores_QN, own_Q, slack_Q)
        (group or Group()).all_reduce(counts_2Q)[0] += 1
        return counts_2Q.cpu()

    def close(self) -> None:
        self._answers.close()


def _hide(scores_QN: Tensor, answers: Tensor, bases_Q: Tensor) -> Tensor:
    """Hide the answers in a tile whose rows begin at `bases_Q`, and return how many each row has."""
    first_Q, last_Q = (torch.searchsorted(answers, bases_Q + column) for column in (0, scores_QN.shape[1]))
    counts_Q = last_Q - first_Q
    rows = torch.repeat_interleave(counts_Q)
    places = torch.arange(len(rows), device=rows.device) + (last_Q - counts_Q.cumsum(0))[rows]
    scores_QN[rows, answers[places] - bases_Q[rows]] = -math.inf
    return counts_Q


def _count_above(scores_QN: Tensor, own_Q: Tensor, slack_Q: Tensor) -> Tensor:
    """How many of each row's scores beat its own, where a tie counts half. It overwrites the scores."""
    low_Q1, high_Q1 = (own_Q - slack_Q).float()[:, None], (own_Q + slack_Q).float()[:, None]
    # Comparing into floats is vectorised, and summing booleans is not.
    above_Q = torch.gt(scores_QN, high_Q1, out=torch.empty_like(scores_QN)).sum(1)
    return (above_Q + scores_QN.ge_(low_Q1).sum(1)) / 2


def nothing_to_rank(unseen: int) -> DataError:
    return DataError(
        f"None of the {unseen:,} edges to rank has a head, relation and tail that training saw. "
        "Check that both tables spell names alike."
        if unseen
        else "There are no edges to rank."
    )


def check_candidates(candidates: int | None, seed: int) -> None:
    if check_seed(seed) and candidates is None:
        raise UsageError("seed only draws a sample of candidates. Pass candidates, or leave out seed.")
    check_count(1 if candidates is None else candidates, "candidates")


def _scorer(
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


def both_directions(edges: np.ndarray, inverse_offset: int) -> tuple[np.ndarray, ...]:
    heads, relation_ids, tails = edges.T
    pairs = (heads, tails), (relation_ids, relation_ids + inverse_offset), (tails, heads)
    return tuple(map(np.concatenate, pairs))


def sample_rows(sizes: Sequence[int], count: int | None, shard: int, seed: int) -> np.ndarray | None:
    """A shard's part of a sample of `count` entities, in ascending order; None where that is all of them."""
    total, before = sum(sizes), sum(sizes[:shard])
    if count is None or count >= total:
        return None
    quota = (before + sizes[shard]) * count // total - before * count // total
    return np.sort(np.random.default_rng([seed, shard]).choice(sizes[shard], quota, replace=False))
