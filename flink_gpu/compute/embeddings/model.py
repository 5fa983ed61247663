"""Trained embeddings, and the questions that they answer."""

from __future__ import annotations

import copy
import dataclasses
import difflib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.decoders import Decoder, make_decoder
from flink_gpu.compute.embeddings.edges import EdgeSource, Vocabulary, encode_edges, pieces_of
from flink_gpu.compute.embeddings.evaluation import Metrics, Ranker, sharing_a_query
from flink_gpu.errors import DataError, NumericalError, UsageError
from flink_gpu.kernels.precision import float32_products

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
    swaps: int | None = None
    """How many partitions were loaded after the buffer's first filling, on all workers together."""
    waited_seconds: float | None = None
    """The part of `seconds` in which training waited for partitions or edges; the mean of the workers."""


class Extras(NamedTuple):
    """What else a model's folder holds, such as an encoder. Saving the model writes it again."""

    description: dict[str, Any]
    parts: dict[str, dict[str, Tensor]]


@dataclass(frozen=True, kw_only=True)
class Trained(ABC):
    """A model, wherever its entities are.

    Row r of `relations_RD` is a relation, and row R + r is its inverse, which predicts heads.
    """

    config: TrainingConfig
    relation_names: Vocabulary
    relations_RD: Tensor
    module: torch.nn.Module | None = None
    history: tuple[Epoch, ...] = ()
    run: dict[str, Any] = field(default_factory=dict)
    """Facts about training, such as `edges`, `device`, `step_path` and `kept_epoch`."""
    extras: Extras = field(default_factory=lambda: Extras({}, {}))

    @property
    def decoder(self) -> Decoder:
        return make_decoder(self.config.model, self.module)

    @property
    def device(self) -> torch.device:
        return self.relations_RD.device

    @property
    @abstractmethod
    def entity_count(self) -> int: ...

    @abstractmethod
    def shards(self) -> Iterator[tuple[pa.Array, Tensor]]:
        """All entities' names and vectors, some at a time."""

    @abstractmethod
    def vectors(self, names: Sequence[Any]) -> Tensor:
        """Each name's vector, or NaN where training never saw the name."""

    @abstractmethod
    def sample(self, count: int) -> tuple[list[str], Tensor]:
        """The names and vectors of up to `count` entities, the same each time."""

    @abstractmethod
    def score(self, heads: Sequence[str], relations: Sequence[str], tails: Sequence[str]) -> Tensor:
        """Each triple's score, or NaN where training never saw one of its names."""

    @abstractmethod
    def predict(
        self,
        head: str | None,
        relation: str | None,
        tail: str | None,
        k: int,
        known: Iterable[EdgeSource] = (),
    ) -> list[Prediction]:
        """The `k` best names for the part that is None, leaving out those that complete a known edge."""

    @abstractmethod
    def evaluate(
        self,
        test: EdgeSource,
        known: Iterable[EdgeSource] = (),
        *,
        candidates: int | None = None,
        seed: int = 0,
    ) -> Metrics: ...

    def to(self, device: torch.device) -> Self:
        if self.device == device:
            return self
        moved: dict[str, Any] = {
            name: value.to(device) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        module = None if self.module is None else copy.deepcopy(self.module).to(device)
        return dataclasses.replace(self, module=module, **moved)

    def only_relation(self) -> str:
        if len(self.relation_names) > 1:
            raise UsageError("This model has several relations, so each edge must name its relation.")
        return self.relation_names.names[0].as_py()

    def _question(self, head: Any, relation: Any, tail: Any, k: int) -> list[str | None]:
        if isinstance(k, bool) or not isinstance(k, int) or k < 1:
            raise UsageError(f"k must be a positive integer, not {k!r}.")
        if relation is None and len(self.relation_names) == 1 and (head is None or tail is None):
            relation = self.only_relation()
        parts = [None if name is None else str(name) for name in (head, relation, tail)]
        if parts.count(None) != 1:
            raise UsageError("Give two of head, relation and tail; the third is predicted.")
        return parts

    @torch.no_grad()
    def _score_vectors(self, *vectors: Tensor) -> Tensor:
        """Score sources, relations and targets. A single row stands for all."""
        rows = min(map(len, vectors)) and max(map(len, vectors))
        with float32_products(self.device, tf32=False):
            return self.decoder.score(*(part.expand(rows, -1) for part in vectors))


@dataclass(frozen=True, kw_only=True)
class Embeddings(Trained):
    """A model in memory."""

    entity_names: Vocabulary
    entities_ED: Tensor

    @property
    def entity_count(self) -> int:
        return len(self.entity_names)

    def shards(self) -> Iterator[tuple[pa.Array, Tensor]]:
        yield self.entity_names.names, self.entities_ED

    def vectors(self, names: Sequence[Any]) -> Tensor:
        rows = self.entity_names.look_up(names).to(self.device)
        return self.entities_ED[rows.clamp_min(0)].masked_fill_((rows < 0)[:, None], math.nan)

    def sample(self, count: int) -> tuple[list[str], Tensor]:
        total = self.entity_count
        rows = np.sort(np.random.default_rng(0).choice(total, min(total, count), replace=False))
        return self.entity_names.decode(torch.from_numpy(rows)), self.entities_ED[rows]

    def evaluate(
        self,
        test: EdgeSource,
        known: Iterable[EdgeSource] = (),
        *,
        candidates: int | None = None,
        seed: int = 0,
    ) -> Metrics:
        sizes = len(self.entity_names), len(self.relation_names)
        nothing_T3 = torch.zeros((0, 3), dtype=torch.int64, device=self.device)
        encoded = [(nothing_T3, 0), *map(self._encode, pieces_of(test))]
        test_T3, unseen = torch.cat([triples for triples, _ in encoded]), sum(count for _, count in encoded)
        others = [
            sharing_a_query(self._encode(edges)[0], test_T3, sizes[1])
            for source in known
            for edges in pieces_of(source)
        ]
        known_T3 = torch.cat([nothing_T3, *others])
        ranker = Ranker(test_T3, known_T3, *sizes, unseen=unseen, candidates=candidates, seed=seed)
        return ranker.metrics(self.decoder, self.entities_ED, self.relations_RD)

    def score(self, heads: Sequence[str], relations: Sequence[str], tails: Sequence[str]) -> Tensor:
        if not len(heads) == len(relations) == len(tails):
            raise UsageError(
                f"There are {len(heads)} heads, {len(relations)} relations and {len(tails)} tails. "
                "Pass one of each for every triple."
            )
        entities = self.entity_names
        ids = [entities.look_up(heads), self.relation_names.look_up(relations), entities.look_up(tails)]
        triples_T3 = torch.stack(ids, dim=1).to(self.device)
        if not len(triples_T3) or not len(entities):
            return self.entities_ED.new_full((len(triples_T3),), math.nan)
        return self._score_ids(triples_T3.clamp_min(0)).masked_fill_((triples_T3 < 0).any(1), math.nan)

    def predict(
        self,
        head: str | None,
        relation: str | None,
        tail: str | None,
        k: int,
        known: Iterable[EdgeSource] = (),
    ) -> list[Prediction]:
        parts = self._question(head, relation, tail, k)
        asked = parts.index(None)
        vocabularies = (self.entity_names, self.relation_names, self.entity_names)
        ids = [
            0 if name is None else row_of(name, vocabulary, kind)
            for name, vocabulary, kind in zip(
                parts, vocabularies, ("entity", "relation", "entity"), strict=True
            )
        ]
        if asked == 0:
            query, varied = [ids[2], ids[1] + len(self.relation_names), 0], 2
        else:
            query, varied = ids, asked
        device, count = self.device, len(vocabularies[asked])
        triples_T3 = torch.tensor(query, device=device).repeat(count, 1)
        triples_T3[:, varied] = torch.arange(count, device=device)
        given = [part for part in range(3) if part != asked]
        hidden = [triples_T3[:0, 0]]
        for edges in (edges for source in known for edges in pieces_of(source)):
            known_T3 = self._encode(edges)[0]
            matches_T = (known_T3[:, given] == torch.tensor(ids, device=device)[given]).all(1)
            hidden.append(known_T3[matches_T, asked])
        return best_answers(self._score_ids(triples_T3), torch.cat(hidden), vocabularies[asked], k)

    def _score_ids(self, triples_T3: Tensor) -> Tensor:
        entities_ED = self.entities_ED
        tiles = (tile.T for tile in triples_T3.split(max(1, _SCORED_ELEMENTS // self.config.dim)))
        return torch.cat(
            [self._score_vectors(entities_ED[h], self.relations_RD[r], entities_ED[t]) for h, r, t in tiles]
        )

    def _encode(self, edges: pa.Table) -> tuple[Tensor, int]:
        triples_T3, unseen = encode_edges(edges, self.entity_names, self.relation_names)
        return triples_T3.to(self.device), unseen


def best_answers(scores_N: Tensor, hidden: Tensor, names: Vocabulary, k: int) -> list[Prediction]:
    """The `k` best of `names`, apart from the rows `hidden`."""
    if not scores_N.isfinite().all():
        raise NumericalError("Some scores are NaN or infinite. Train again with a lower learning_rate.")
    scores_N[hidden.to(scores_N.device)] = -math.inf
    best = scores_N.topk(min(k, int(scores_N.isfinite().sum())))
    return list(map(Prediction, names.decode(best.indices), best.values.tolist()))


def row_of(name: str, vocabulary: Vocabulary, kind: str) -> int:
    row = int(vocabulary.encode(pa.array([str(name)])))
    if row < 0:
        names = vocabulary.names[:_MOST_NAMES_FOR_A_HINT].to_pylist()
        close = difflib.get_close_matches(str(name), names, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"Its names look like {names[0][:80]!r}."
        raise DataError(f"The model has no {kind} {name!r}. {hint}")
    return row
