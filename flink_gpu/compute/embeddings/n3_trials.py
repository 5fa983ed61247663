"""Choosing the N3 weight from a graph's own edges, in less than half the time of its training.

Short trials cannot simply be compared, because a large weight slows the start and pays off late. What they
do show is how much the weight shrinks the scores. A well-regularised model is too cautious by a steady
factor, its *caution*: held-out edges are likeliest when all scores are multiplied by that. So a trial of
the first guess leads to a second, nearer to that caution. The second is then believed, unless it is clearly
on its way to rank the held-out edges worse. Where no weight would reach that caution, as in a graph whose
directions are arbitrary, caution is no guide and the first guess stays.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flink_gpu.compute.embeddings.answers import TAIL, KnownEdges
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.decoders import BUILT_IN
from flink_gpu.compute.embeddings.epochs import epoch_seed
from flink_gpu.compute.embeddings.evaluation import (
    VALIDATION_CANDIDATES,
    Ranker,
    RankingRules,
    both_directions,
    tile_for,
)
from flink_gpu.compute.embeddings.sampling import Sampler
from flink_gpu.compute.embeddings.splitting import draws_of
from flink_gpu.compute.embeddings.stepping import Stepper, choose_path
from flink_gpu.kernels.precision import float32_products

# The best weights of graphs from 1,000 to 80,000 edges, dense and sparse, give a caution of about this.
_CAUTION = 1.7
# Where more weight has already lowered the mean log rank, each unit of that is worth this much more.
_CAUTION_OF_GAIN = 0.35
# Caution grows about linearly with the weight. This slope leads to the second trial, which measures it.
_FIRST_SLOPE = 15.0
# Above the second, the vectors of a sparse graph stay at zero.
_WEIGHTS = 0.001, 0.18
_TRIAL_SHARE = 0.18
# A shorter trial shows nothing. One that has seen each edge six times shows no more by going on.
_LEAST_STEPS, _ENOUGH_STEPS, _ENOUGH_EPOCHS = 80, 250, 6
_HELD_OUT_EDGES = 50, 1000
_MOST_EDGES = 5_000_000
_MOST_SCORES = 1 << 22
SCRATCH_BYTES = 4 * 4 * _MOST_SCORES
"""What the trials need beside a model."""


class _TrialResult(NamedTuple):
    n3: float
    caution: float
    log_ranks: Tensor
    """Where each held-out query's log rank is heading."""


def trial_steps(config: TrainingConfig, entities: int, edges: int) -> int:
    """How long each trial is, or 0 where they do not apply. `config` has been filled in for the graph."""
    assert config.batch_size and config.epochs
    steps = math.ceil(edges / config.batch_size)
    length = min(round(_TRIAL_SHARE * config.epochs * steps), max(_ENOUGH_STEPS, _ENOUGH_EPOCHS * steps))
    is_softmax_of_products = (
        config.model in BUILT_IN and config.loss == "softmax" and not config.traits.is_distance
    )
    is_in_reach = entities <= VALIDATION_CANDIDATES and edges <= _MOST_EDGES and length >= _LEAST_STEPS
    return length if is_softmax_of_products and is_in_reach and not config.smoothing else 0


def with_chosen_n3(
    config: TrainingConfig,
    edges: Callable[[], tuple[Tensor, Tensor]],
    sizes: tuple[int, int, int],
    device: torch.device,
) -> TrainingConfig:
    """`config`, with a better `n3` than its first guess. `sizes` count the entities, relations and edges."""
    if not (steps := trial_steps(config, sizes[0], sizes[2])):
        return config
    assert config.n3 is not None
    with closing(_Trials(config, *edges(), *sizes[:2], steps, device)) as trials:
        if not trials.can_judge:
            return config
        first = trials.run(config.n3)
        guess = _towards(_CAUTION, first, _FIRST_SLOPE)
        if not math.isfinite(first.caution) or 0.95 < guess / first.n3 < 1.05:
            return config
        second = trials.run(guess)
    gains = first.log_ranks - second.log_ranks
    if not gains.mean() >= -3 * gains.std() / math.sqrt(len(gains)):
        return config
    slope = (second.caution - first.caution) / (second.n3 - first.n3)
    if slope > 0 and second.caution + slope * (_WEIGHTS[1] - second.n3) < _CAUTION:
        return config
    wanted = _CAUTION + _CAUTION_OF_GAIN * max(float(gains.mean()), 0) * (second.n3 > first.n3)
    chosen = np.clip(_towards(wanted, second, slope), guess / 2, guess * 2) if slope > 0 else guess
    return dataclasses.replace(config, n3=float(f"{chosen:.2g}"))


def _towards(caution: float, outcome: _TrialResult, slope: float) -> float:
    weight = outcome.n3 + (caution - outcome.caution) / slope
    return float(np.clip(max(weight, outcome.n3 / 5), *_WEIGHTS))


class _Trials:
    """Every trial starts from the same vectors and sees the same batches, so that only the weight differs."""

    def __init__(
        self,
        config: TrainingConfig,
        triples_T3: Tensor,
        weights_T: Tensor,
        entities: int,
        relations: int,
        steps: int,
        device: torch.device,
    ) -> None:
        self._config, self._steps, self._device, self._sizes = config, steps, device, (entities, relations)
        triples = triples_T3.numpy()
        draws = draws_of(*triples.T, seed=config.seed)
        count = min(len(triples) // 10, _HELD_OUT_EDGES[1])
        is_held = draws < np.partition(draws, count)[count]
        is_trained = np.bincount(triples[~is_held, ::2].ravel(), minlength=entities) > 0
        held = triples[is_held][np.argsort(draws[is_held], kind="stable")]
        held = held[is_trained[held[:, ::2]].all(1)]
        self.can_judge = len(held) >= _HELD_OUT_EDGES[0]
        self._training = triples_T3[~is_held].to(device), weights_T[~is_held].to(device)
        offset = config.inverse_offset(relations)
        self._ranker = Ranker(held, [triples] * self.can_judge, RankingRules(relations, offset))

        def both_ways(edges: np.ndarray) -> np.ndarray:
            return np.stack(both_directions(edges, offset), 1)

        queries = both_ways(held[: _MOST_SCORES // (2 * entities)])
        known = KnownEdges.of([both_ways(triples)], TAIL, directed=True, only=queries)
        self._queries_3Q = torch.from_numpy(queries).to(device).T
        self._hidden = tuple(torch.from_numpy(part).to(device) for part in known.hidden(queries))

    def run(self, n3: float) -> _TrialResult:
        config, device, (entities, relations) = self._config, self._device, self._sizes
        assert config.init_scale
        decoder, generator = config.traits, torch.Generator(device).manual_seed(epoch_seed(config, 0))
        shapes = (entities, config.dim), (config.relation_rows(relations), decoder.relation_dim(config.dim))
        entities_ED, relations_RD = (
            torch.empty(shape, dtype=torch.float32, device=device).normal_(
                0, config.init_scale, generator=generator
            )
            for shape in shapes
        )
        path = choose_path(config.for_steps(len(self._training[0])), entities, relations, device)
        stepper = Stepper(dataclasses.replace(config, n3=n3), decoder, entities_ED, relations_RD, path)
        sampler = Sampler(config, *self._training, entities, relations)
        batches = itertools.chain.from_iterable(sampler.epoch(generator) for _ in itertools.count())
        log_ranks, tile = [], tile_for(device, config.device_budget)
        for _ in range(2):
            with float32_products(device, config.gpu_precision):
                for batch in itertools.islice(batches, self._steps // 2):
                    stepper(batch)
            shards, ends_UD = [(0, np.arange(entities), entities_ED)], entities_ED[self._ranker.ends]
            log_ranks.append(self._ranker.ranks(decoder, relations_RD, ends_UD, shards, tile)[0].log())
        sources, relation_ids, targets = self._queries_3Q
        scores_QE = decoder.score_targets(entities_ED[sources], relations_RD[relation_ids], entities_ED)
        return _TrialResult(n3, _caution(scores_QE, targets, self._hidden), 2 * log_ranks[1] - log_ranks[0])

    def close(self) -> None:
        self._ranker.close()


def _caution(scores_QE: Tensor, targets_Q: Tensor, hidden: tuple[Tensor, ...]) -> float:
    """The factor for the scores that makes the targets likeliest among the candidates not `hidden`."""
    gaps_QE = scores_QE.sub_(scores_QE.gather(1, targets_Q[:, None]))
    gaps_QE[hidden] = -1e3
    gaps_QE.scatter_(1, targets_Q[:, None], 0.0)
    factor = _CAUTION
    for _ in range(4):  # Newton's method. Smaller shares would be subnormal numbers, which are slow.
        logits_QE = gaps_QE * factor
        shares_QE = logits_QE.sub_(logits_QE.amax(1, keepdim=True)).clamp_min_(-40).softmax(1)
        means_Q = shares_QE.mul_(gaps_QE).sum(1)
        variance = (shares_QE.mul_(gaps_QE).sum(1) - means_Q.square()).mean()
        factor = float((factor - means_Q.mean() / variance).clamp(factor / 2, factor * 2))
    return factor
