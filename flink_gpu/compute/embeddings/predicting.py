"""A model's best heads, relations or tails, for one question or for a batch."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from flink_gpu.checks import check_count, suggestion
from flink_gpu.compute.embeddings.answers import HEAD, RELATION, TAIL, KnownEdges, best_candidates
from flink_gpu.compute.embeddings.decoders import score_grid
from flink_gpu.compute.embeddings.edges import EdgeSource, as_names
from flink_gpu.compute.embeddings.evaluation import (
    may_answer_itself,
    tile_for,
)
from flink_gpu.compute.embeddings.model import ELEMENTS_AT_ONCE, Trained
from flink_gpu.errors import DataError, UsageError
from flink_gpu.kernels.precision import float32_products

_MOST_NAMES_FOR_A_HINT = 100_000
# Rounding in the products may swap answers at the end of a list, so a few more are scored exactly.
_SPARE_ANSWERS = 4


class Prediction(NamedTuple):
    id: str
    score: float


class Answers(NamedTuple):
    """A row for each answer: its question's place, in ascending order, and its rank from 1."""

    parents: np.ndarray
    names: pa.Array
    scores: np.ndarray
    ranks: np.ndarray


def predict(
    model: Trained, head: Any, relation: Any, tail: Any, k: int, known: Iterable[EdgeSource] = ()
) -> list[Prediction]:
    """The `k` best names for the part that is None, leaving out those that complete a known edge."""
    k = check_count(k, "k")
    if relation is None and len(model.relation_names) == 1 and (head is None or tail is None):
        relation = model.only_relation()
    if sum(part is None for part in (head, relation, tail)) != 1:
        raise UsageError("Give two of head, relation and tail; the third is predicted.")
    names = [None if part is None else str(part) for part in (head, relation, tail)]
    asked, edge = names.index(None), model.keys_of(names)
    _, is_found = model.gather(edge[::2])
    edge[1] = model.relation_names.look_up(names[1:2])[0]
    for place, exists in enumerate((is_found[0], edge[1] >= 0, is_found[1])):
        if place != asked and not exists:
            raise _unknown(model, str(names[place]), is_relation=place == 1)
    best = best_answers(model, edge[None], known_edges(model, known, asked, only=edge[None]), k)
    return list(map(Prediction, best.names.to_pylist(), best.scores.tolist()))


def known_edges(
    model: Trained, known: Iterable[EdgeSource], asked: int, only: np.ndarray | None = None
) -> KnownEdges:
    pieces = itertools.chain.from_iterable(map(model.keyed, known))
    return KnownEdges.of(pieces, asked, directed=model.config.directed, only=only)


def questions(model: Trained, parts: Mapping[int, pa.Array], rows: int) -> np.ndarray:
    """Names by column, as keys. Where the relation is neither given nor asked, it is the only one."""
    questions_Q3 = np.zeros((rows, 3), np.int64)
    for column, names in parts.items():
        is_relation = column == RELATION
        questions_Q3[:, column] = (
            model.relation_names.encode(names).numpy() if is_relation else model.keys_of(names)
        )
    return questions_Q3


@torch.no_grad()
def best_answers(model: Trained, questions_Q3: np.ndarray, known: KnownEdges, k: int) -> Answers:
    """A question with a name that training never saw has none."""
    if not len(questions_Q3):
        return Answers(np.zeros(0, np.int64), as_names([]), np.zeros(0, np.float32), np.zeros(0, np.int64))
    asked, is_answerable = known.asked, np.ones(len(questions_Q3), bool)
    given: dict[int, Tensor] = {}
    for column in {HEAD, TAIL} - {asked}:
        given[column], is_found = model.gather(questions_Q3[:, column])
        is_answerable &= is_found
    rows, hidden_keys = known.hidden(questions_Q3)
    shards: Iterable[tuple[np.ndarray, Tensor]] = map(model.shard, range(len(model.shard_sizes)))
    if asked == RELATION:
        relations = len(model.relation_names)
        shards = [(np.arange(relations), model.relations_RD[:relations])]
    else:
        is_answerable &= questions_Q3[:, RELATION] >= 0
        relation_rows = questions_Q3[:, RELATION].clip(0) + (asked == HEAD) * model.inverse_offset
        given = {HEAD: given[TAIL - asked], RELATION: model.relations_RD[relation_rows]}
        if not may_answer_itself(model.config, has_loops=model.has_loops):
            rows = np.concatenate([rows, np.arange(len(questions_Q3))])
            hidden_keys = np.concatenate([hidden_keys, questions_Q3[:, TAIL - asked]])

    def score(span: slice, candidates_ND: Tensor) -> Tensor:
        decoder, heads_QD, candidates_ND = model.decoder, given[HEAD][span], candidates_ND.to(model.device)
        if asked != RELATION:
            return decoder.score_targets(heads_QD, given[RELATION][span], candidates_ND)
        grid = partial(score_grid, decoder)
        scores = model.either_way(grid, heads_QD[:, None], candidates_ND[None], given[TAIL][span, None])
        return scores.expand(-1, len(candidates_ND)).contiguous()  # `dot` has one score for all relations.

    with float32_products(model.device, "fp32"):
        most, tile = k + _SPARE_ANSWERS, tile_for(model.device)
        found_QK = best_candidates(score, len(questions_Q3), shards, (rows, hidden_keys), most, tile)
    parents, columns = np.nonzero((found_QK >= 0) & is_answerable[:, None])
    return _ordered(model, parents, found_QK[parents, columns], given, k)


def _ordered(
    model: Trained, parents: np.ndarray, found: np.ndarray, given: Mapping[int, Tensor], k: int
) -> Answers:
    """Scored one by one, since a product's rounding would depend on the other questions of a batch."""
    scores, stride = np.empty(len(found), np.float32), max(1, ELEMENTS_AT_ONCE // 8 // model.config.dim)
    for span in (slice(start, start + stride) for start in range(0, len(found), stride)):
        own = {column: vectors[parents[span]] for column, vectors in given.items()}
        if TAIL in own:
            exact = model.score_edges(own[HEAD], model.relations_RD[found[span]], own[TAIL])
        else:
            exact = model.score_vectors(own[HEAD], own[RELATION], model.gather(found[span])[0])
        scores[span] = exact.cpu().numpy()
    order = np.lexsort((found, -scores, parents))
    ranks = np.arange(len(order)) - parents.searchsorted(parents) + 1
    order, ranks = order[ranks <= k], ranks[ranks <= k]
    names = model.relation_names.names.take(found[order]) if TAIL in given else model.names_of(found[order])
    return Answers(parents[order], names, scores[order], ranks)


def _unknown(model: Trained, name: str, *, is_relation: bool) -> DataError:
    shards = map(model.shard_names, range(len(model.shard_sizes)))
    some = model.relation_names.names if is_relation else next(filter(len, shards))
    names = some[:_MOST_NAMES_FOR_A_HINT].to_pylist()
    hint = suggestion(name, names, f"Its names look like {names[0][:80]!r}.")
    return DataError(f"The model has no {'relation' if is_relation else 'entity'} {name!r}. {hint}")
