"""Trained embeddings in memory, and the questions that they answer."""

from __future__ import annotations

import copy
import dataclasses
import difflib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torch import Tensor

from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.decoders import Decoder, make_decoder
from flink_gpu.compute.embeddings.edges import Vocabulary, encode_edges
from flink_gpu.compute.embeddings.evaluation import Metrics, Ranker
from flink_gpu.compute.embeddings.precision import float32_products
from flink_gpu.errors import DataError, NumericalError, UsageError

_SCORED_ELEMENTS = 1 << 24
_MOST_NAMES_FOR_A_HINT = 100_000


class Prediction(NamedTuple):
    id: str
    score: float


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """One epoch of a run. `seconds` leaves out validation and checkpoints; `mrr` is the validation's."""

    epoch: int
    loss: float
    seconds: float
    mrr: float | None = None
    hits_at_10: float | None = None


@dataclass(frozen=True, kw_only=True)
class Embeddings:
    """Row r of `relations_RD` is a relation, and row R + r is its inverse, which predicts heads."""

    config: TrainingConfig
    entity_names: Vocabulary
    relation_names: Vocabulary
    entities_ED: Tensor
    relations_RD: Tensor
    module: torch.nn.Module | None = None
    history: tuple[Epoch, ...] = ()
    run: dict[str, Any] = field(default_factory=dict)
    """Facts about training: `edges`, `device`, `step_path`, `kept_epoch` and `unseen_validation_edges`."""

    @property
    def decoder(self) -> Decoder:
        return make_decoder(self.config.model, self.module)

    def to(self, device: torch.device) -> Embeddings:
        if self.entities_ED.device == device:
            return self
        return dataclasses.replace(
            self,
            entities_ED=self.entities_ED.to(device),
            relations_RD=self.relations_RD.to(device),
            module=None if self.module is None else copy.deepcopy(self.module).to(device),
        )

    def only_relation(self) -> str:
        if len(self.relation_names) > 1:
            raise UsageError("This model has several relations, so each edge must name its relation.")
        return self.relation_names.names[0].as_py()

    def evaluate(
        self, test: pa.Table, known: Iterable[pa.Table] = (), *, candidates: int | None = None, seed: int = 0
    ) -> Metrics:
        test_T3, unseen = self._encode(test)
        known_T3 = torch.cat([test_T3[:0], *(self._encode(edges)[0] for edges in known)])
        sizes = len(self.entity_names), len(self.relation_names)
        ranker = Ranker(test_T3, known_T3, *sizes, unseen=unseen, candidates=candidates, seed=seed)
        return ranker.metrics(self.decoder, self.entities_ED, self.relations_RD)

    @torch.no_grad()
    def score(self, heads: Sequence[str], relations: Sequence[str], tails: Sequence[str]) -> Tensor:
        """Each triple's score, or NaN where training never saw one of its names."""
        if not len(heads) == len(relations) == len(tails):
            raise UsageError(
                f"There are {len(heads)} heads, {len(relations)} relations and {len(tails)} tails. "
                "Pass one of each for every triple."
            )
        entities = self.entity_names
        ids = [entities.look_up(heads), self.relation_names.look_up(relations), entities.look_up(tails)]
        triples_T3 = torch.stack(ids, dim=1).to(self.entities_ED.device)
        if not len(triples_T3):
            return self.entities_ED.new_empty(0)
        return self._score_ids(triples_T3.clamp_min(0)).masked_fill_((triples_T3 < 0).any(1), math.nan)

    def predict(
        self, head: str | None, relation: str | None, tail: str | None, k: int, known: Iterable[pa.Table] = ()
    ) -> list[Prediction]:
        """The `k` best names for the part that is None, leaving out those that complete a known edge."""
        if isinstance(k, bool) or not isinstance(k, int) or k < 1:
            raise UsageError(f"k must be a positive integer, not {k!r}.")
        if relation is None and len(self.relation_names) == 1 and (head is None or tail is None):
            relation = self.only_relation()
        parts = (head, relation, tail)
        if parts.count(None) != 1:
            raise UsageError("Give two of head, relation and tail; the third is predicted.")
        asked = parts.index(None)
        vocabularies = (self.entity_names, self.relation_names, self.entity_names)
        ids = [
            0 if name is None else _row_of(name, vocabulary, kind)
            for name, vocabulary, kind in zip(
                parts, vocabularies, ("entity", "relation", "entity"), strict=True
            )
        ]
        if asked == 0:
            query, varied = [ids[2], ids[1] + len(self.relation_names), 0], 2
        else:
            query, varied = ids, asked
        device, count = self.entities_ED.device, len(vocabularies[asked])
        triples_T3 = torch.tensor(query, device=device).repeat(count, 1)
        triples_T3[:, varied] = torch.arange(count, device=device)
        scores_T = self._score_ids(triples_T3)
        if not scores_T.isfinite().all():
            raise NumericalError("Some scores are NaN or infinite. Train again with a lower learning_rate.")
        given = [part for part in range(3) if part != asked]
        for edges in known:
            known_T3 = self._encode(edges)[0]
            matches_T = (known_T3[:, given] == torch.tensor(ids, device=device)[given]).all(1)
            scores_T[known_T3[matches_T, asked]] = -math.inf
        best = scores_T.topk(min(k, int(scores_T.isfinite().sum())))
        return list(map(Prediction, vocabularies[asked].decode(best.indices), best.values.tolist()))

    @torch.no_grad()
    def _score_ids(self, triples_T3: Tensor) -> Tensor:
        decoder, entities_ED = self.decoder, self.entities_ED
        tiles = (tile.T for tile in triples_T3.split(max(1, _SCORED_ELEMENTS // self.config.dim)))
        with float32_products(entities_ED.device, tf32=False):
            return torch.cat(
                [decoder.score(entities_ED[h], self.relations_RD[r], entities_ED[t]) for h, r, t in tiles]
            )

    def _encode(self, edges: pa.Table) -> tuple[Tensor, int]:
        triples_T3, unseen = encode_edges(edges, self.entity_names, self.relation_names)
        return triples_T3.to(self.entities_ED.device), unseen


def _row_of(name: str, vocabulary: Vocabulary, kind: str) -> int:
    row = int(vocabulary.encode(pa.array([str(name)])))
    if row < 0:
        names = vocabulary.names[:_MOST_NAMES_FOR_A_HINT].to_pylist()
        close = difflib.get_close_matches(str(name), names, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"Its names look like {names[0][:80]!r}."
        raise DataError(f"The model has no {kind} {name!r}. {hint}")
    return row
