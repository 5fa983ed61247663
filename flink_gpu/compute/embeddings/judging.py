"""Ranking test edges with a trained model, wherever its entities are."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

import numpy as np
import torch

from flink_gpu.checks import LARGEST
from flink_gpu.compute.embeddings import keys
from flink_gpu.compute.embeddings.answers import HEAD, RELATION, TAIL, KnownEdges
from flink_gpu.compute.embeddings.edges import EdgeSource
from flink_gpu.compute.embeddings.evaluation import (
    Ranker,
    RankingRules,
    check_candidates,
    nothing_to_rank,
)
from flink_gpu.compute.embeddings.metrics import Metrics, SamplePrediction, by_relation, summarise
from flink_gpu.compute.embeddings.model import ELEMENTS_AT_ONCE, Trained
from flink_gpu.compute.embeddings.predicting import best_answers

_SAMPLES, _SAMPLE_ANSWERS = 12, 5


def evaluate(
    model: Trained,
    test: EdgeSource,
    known: Iterable[EdgeSource] = (),
    *,
    candidates: int | None = None,
    seed: int = 0,
    hits: Sequence[int] = (),
) -> Metrics:
    check_candidates(candidates, seed)
    sources, results, relations, unseen = [test, *known], [], [], 0
    rules = RankingRules.of(model.config, len(model.relation_names), has_loops=model.has_loops)
    samples: tuple[SamplePrediction, ...] = ()
    # The ends of a group of test edges are in memory together, as one shard can be.
    at_once = LARGEST if len(model.shard_sizes) == 1 else max(1, ELEMENTS_AT_ONCE // model.config.dim)
    for edges in _regrouped(model.keyed(test), at_once):
        ends = np.unique(edges[:, ::2])
        ends_UD, is_found = model.gather(ends)
        seen = edges[is_found[keys.find(ends, edges[:, ::2])].all(1) & (edges[:, 1] >= 0)]
        unseen += len(edges) - len(seen)
        if not len(seen):
            continue
        others = (piece[piece[:, 1] >= 0] for source in sources for piece in model.keyed(source))
        shown, near = np.argsort(keys.combine(*seen.T))[: 0 if samples else _SAMPLES], list[np.ndarray]()
        with closing(Ranker(seen, _noting(others, seen[shown, HEAD], near), rules, model.home)) as ranker:
            ends_UD = ends_UD[keys.find(ends, ranker.ends)]
            results.append(model.ranks(ranker, ends_UD, candidates, seed).view(2, 2, -1))
        relations.append(seen[:, RELATION])
        if not samples and results[-1].isfinite().all():
            samples = _samples(model, seen[shown], results[-1][0, 0].numpy()[shown], near)
    if not results:
        raise nothing_to_rank(unseen)
    counts_22T, count = torch.cat(results, 2), min(model.entity_count, candidates or model.entity_count)
    metrics = summarise(counts_22T.flatten(1), unseen=unseen, candidates=count, hits=hits)
    names = model.relation_names.names.to_pylist()
    parts = by_relation(counts_22T[0].numpy(), np.concatenate(relations), names, metrics.hits)
    return dataclasses.replace(metrics, by_relation=parts, samples=samples)


def _samples(
    model: Trained, edges: np.ndarray, ranks: np.ndarray, known: list[np.ndarray]
) -> tuple[SamplePrediction, ...]:
    """As in its rank, an edge's other true tails are left out."""
    others = KnownEdges.of(known, TAIL, directed=model.config.directed, only=edges)
    best = best_answers(model, edges, others, _SAMPLE_ANSWERS)
    heads, tails = (model.names_of(edges[:, column]).to_pylist() for column in (HEAD, TAIL))
    relations = model.relation_names.names.take(edges[:, RELATION]).to_pylist()
    own_scores = model.score_vectors(
        model.gather(edges[:, HEAD])[0],
        model.relations_RD[edges[:, RELATION]],
        model.gather(edges[:, TAIL])[0],
    ).tolist()
    samples = []
    for at in np.argsort(ranks, kind="stable").tolist():
        names = best.names.take(np.flatnonzero(best.parents == at)).to_pylist()
        names.insert(np.count_nonzero(best.scores[best.parents == at] > own_scores[at]), tails[at])
        samples.append(
            SamplePrediction(heads[at], relations[at], tails[at], float(ranks[at]), names[:_SAMPLE_ANSWERS])
        )
    return tuple(samples)


def _noting(pieces: Iterable[np.ndarray], ends: np.ndarray, near: list[np.ndarray]) -> Iterator[np.ndarray]:
    """The same pieces. Their edges at `ends` are added to `near`."""
    for piece in pieces:
        near.append(piece[np.isin(piece[:, ::2], ends).any(1)])
        yield piece


def _regrouped(pieces: Iterable[np.ndarray], rows: int) -> Iterator[np.ndarray]:
    """The same rows, in arrays of `rows`."""
    rest = np.zeros((0, 3), np.int64)
    for piece in pieces:
        rest = np.concatenate([rest, piece])
        while len(rest) >= rows:
            yield rest[:rows]
            rest = rest[rows:]
    if len(rest):
        yield rest
