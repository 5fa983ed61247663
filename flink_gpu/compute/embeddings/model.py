"""Trained embeddings, and the questions that they answer."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from flink_gpu.checks import LARGEST, check_count, suggestion
from flink_gpu.compute.embeddings import keys
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.decoders import Decoder
from flink_gpu.compute.embeddings.edges import EdgeSource, Vocabulary, name_columns, pieces_of
from flink_gpu.compute.embeddings.evaluation import (
    Metrics,
    Ranker,
    check_candidates,
    nothing_to_rank,
    sample_rows,
    summarise,
    tile_for,
)
from flink_gpu.compute.embeddings.history import Epoch
from flink_gpu.compute.embeddings.module_decoders import make_decoder
from flink_gpu.errors import DataError, NumericalError, UsageError
from flink_gpu.kernels.precision import float32_products

_ELEMENTS_AT_ONCE = 1 << 23
_MOST_NAMES_FOR_A_HINT = 100_000


class Prediction(NamedTuple):
    id: str
    score: float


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
    def entity_count(self) -> int:
        return sum(self.shard_sizes)

    @property
    @abstractmethod
    def shard_sizes(self) -> Sequence[int]: ...

    @abstractmethod
    def shard(self, number: int) -> tuple[np.ndarray, Tensor]:
        """The ascending keys of some entities, and their vectors."""

    @abstractmethod
    def shard_names(self, number: int) -> pa.Array: ...

    @abstractmethod
    def _keys(self, names: pa.Array | Sequence[Any]) -> np.ndarray:
        """Each name's key. That of an unknown name or of None is in no shard."""

    @abstractmethod
    def _gather(self, wanted: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """The vectors of some keys, on the model's device, and which of those keys exist."""

    def _home(self, wanted: np.ndarray) -> np.ndarray:
        return np.zeros_like(wanted)

    def shards(self, numbers: Iterable[int] | None = None) -> Iterator[tuple[pa.Array, Tensor]]:
        """The entities' names and vectors, a shard at a time."""
        for number in range(len(self.shard_sizes)) if numbers is None else numbers:
            yield self.shard_names(number), self.shard(number)[1]

    def vectors(self, names: Sequence[Any]) -> Tensor:
        """Each name's vector, or NaN where training never saw the name."""
        vectors, is_found = self._gather(self._keys(names))
        return vectors.masked_fill_(torch.from_numpy(~is_found).to(self.device)[:, None], math.nan)

    def sample(self, count: int) -> tuple[list[str], Tensor]:
        """The names and vectors of up to `count` entities, the same each time."""
        names, vectors = [], []
        for number, (shard_names, shard_vectors) in enumerate(self.shards()):
            rows = sample_rows(self.shard_sizes, count, number, seed=0)
            rows = np.arange(len(shard_names)) if rows is None else rows
            names += shard_names.take(rows).to_pylist()
            vectors.append(shard_vectors[rows])
        return names, torch.cat(vectors)

    def score(self, heads: Sequence[str], relations: Sequence[str], tails: Sequence[str]) -> Tensor:
        """Each triple's score, or NaN where training never saw one of its names."""
        if not len(heads) == len(relations) == len(tails):
            raise UsageError(
                f"There are {len(heads)} heads, {len(relations)} relations and {len(tails)} tails. "
                "Pass one of each for every triple."
            )
        scores, stride = [self.relations_RD.new_zeros(0)], max(1, _ELEMENTS_AT_ONCE // self.config.dim)
        for tile in (slice(start, start + stride) for start in range(0, len(heads), stride)):
            ends, is_found = self._gather(self._keys([*heads[tile], *tails[tile]]))
            relation_ids, (heads_TD, tails_TD) = self.relation_names.look_up(relations[tile]), ends.chunk(2)
            is_unknown = (relation_ids < 0) | torch.from_numpy(~is_found.reshape(2, -1).all(0))
            found = self._score_vectors(heads_TD, self.relations_RD[relation_ids.to(self.device)], tails_TD)
            scores.append(found.masked_fill(is_unknown.to(self.device), math.nan))
        return torch.cat(scores)

    def predict(
        self, head: Any, relation: Any, tail: Any, k: int, known: Iterable[EdgeSource] = ()
    ) -> list[Prediction]:
        """The `k` best names for the part that is None, leaving out those that complete a known edge."""
        k = check_count(k, "k")
        if relation is None and len(self.relation_names) == 1 and (head is None or tail is None):
            relation = self.only_relation()
        if sum(part is None for part in (head, relation, tail)) != 1:
            raise UsageError("Give two of head, relation and tail; the third is predicted.")
        names = [None if part is None else str(part) for part in (head, relation, tail)]
        asked, edge = names.index(None), self._keys(names)
        ends_2D, is_found = self._gather(edge[::2])
        edge[1] = self.relation_names.look_up(names[1:2])[0]
        for place, exists in enumerate((is_found[0], edge[1] >= 0, is_found[1])):
            if place != asked and not exists:
                raise self._unknown(str(names[place]), is_relation=place == 1)
        given = [place for place in range(3) if place != asked]
        pieces = itertools.chain.from_iterable(map(self._keyed, known))
        hidden = np.concatenate([edge[:0], *(p[(p[:, given] == edge[given]).all(1), asked] for p in pieces)])
        head_1D, tail_1D = ends_2D.split(1)
        relations = len(self.relation_names)
        if asked == 1:
            scores = self._score_vectors(head_1D, self.relations_RD[:relations], tail_1D)
            return _best_answers(scores, hidden, self.relation_names.names, k)
        query = (tail_1D if asked == 0 else head_1D), self.relations_RD[[edge[1] + (asked == 0) * relations]]
        best: list[Prediction] = []
        for number in range(len(self.shard_sizes)):
            shard_keys, vectors = self.shard(number)
            tiles = vectors.split(max(1, _ELEMENTS_AT_ONCE // self.config.dim))
            scores = torch.cat([self._score_vectors(*query, tile.to(self.device)) for tile in tiles])
            best += _best_answers(scores, keys.find(shard_keys, hidden), self.shard_names(number), k)
        return sorted(best, key=lambda prediction: -prediction.score)[:k]

    def evaluate(
        self,
        test: EdgeSource,
        known: Iterable[EdgeSource] = (),
        *,
        candidates: int | None = None,
        seed: int = 0,
    ) -> Metrics:
        check_candidates(candidates, seed)
        sources, results, unseen = [test, *known], [], 0
        # The ends of a group of test edges are in memory together, as one shard can be.
        at_once = LARGEST if len(self.shard_sizes) == 1 else max(1, _ELEMENTS_AT_ONCE // self.config.dim)
        for edges in _regrouped(self._keyed(test), at_once):
            ends = np.unique(edges[:, ::2])
            ends_UD, is_found = self._gather(ends)
            seen = edges[is_found[keys.find(ends, edges[:, ::2])].all(1) & (edges[:, 1] >= 0)]
            unseen += len(edges) - len(seen)
            if not len(seen):
                continue
            others = (piece[piece[:, 1] >= 0] for source in sources for piece in self._keyed(source))
            with closing(Ranker(seen, others, len(self.relation_names), self._home)) as ranker:
                ends_UD = ends_UD[keys.find(ends, ranker.ends)]
                results.append(self.ranks(ranker, ends_UD, candidates, seed))
        if not results:
            raise nothing_to_rank(unseen)
        count = min(self.entity_count, candidates or self.entity_count)
        return summarise(torch.cat(results, 1), unseen=unseen, candidates=count)

    def ranks(
        self, ranker: Ranker, ends_UD: Tensor, candidates: int | None, seed: int, budget: int | None = None
    ) -> Tensor:
        """`Ranker.ranks` among all entities, or among a sample of `candidates`."""

        def shards() -> Iterator[tuple[int, np.ndarray, Tensor]]:
            for number in range(len(self.shard_sizes)):
                shard_keys, vectors = self.shard(number)
                rows = sample_rows(self.shard_sizes, candidates, number, seed)
                chosen = slice(None) if rows is None else rows
                yield number, shard_keys[chosen], vectors[chosen]

        return ranker.ranks(self.decoder, self.relations_RD, ends_UD, shards(), tile_for(self.device, budget))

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

    def _keyed(self, source: EdgeSource) -> Iterator[np.ndarray]:
        """Edges as head key, relation id and tail key. An unknown relation is -1."""
        for heads, relations, tails in map(name_columns, pieces_of(source)):
            relation_ids = self.relation_names.encode(relations).numpy()
            yield np.stack([self._keys(heads), relation_ids, self._keys(tails)], 1)

    def _unknown(self, name: str, *, is_relation: bool) -> DataError:
        shards = map(self.shard_names, range(len(self.shard_sizes)))
        some = self.relation_names.names if is_relation else next(filter(len, shards))
        names = some[:_MOST_NAMES_FOR_A_HINT].to_pylist()
        hint = suggestion(name, names, f"Its names look like {names[0][:80]!r}.")
        return DataError(f"The model has no {'relation' if is_relation else 'entity'} {name!r}. {hint}")

    @torch.no_grad()
    def _score_vectors(self, *vectors: Tensor) -> Tensor:
        """Score sources, relations and targets. A single row stands for all."""
        rows = min(map(len, vectors)) and max(map(len, vectors))
        with float32_products(self.device, "fp32"):
            return self.decoder.score(*(part.expand(rows, -1) for part in vectors))


@dataclass(frozen=True, kw_only=True)
class Embeddings(Trained):
    """A model in memory, as one shard. An entity's key is its row."""

    entity_names: Vocabulary
    entities_ED: Tensor

    @property
    def shard_sizes(self) -> Sequence[int]:
        return [len(self.entity_names)]

    def shard(self, number: int) -> tuple[np.ndarray, Tensor]:
        return np.arange(len(self.entity_names)), self.entities_ED

    def shard_names(self, number: int) -> pa.Array:
        return self.entity_names.names

    def _keys(self, names: pa.Array | Sequence[Any]) -> np.ndarray:
        known = self.entity_names
        return (known.encode(names) if isinstance(names, pa.Array) else known.look_up(names)).numpy()

    def _gather(self, wanted: np.ndarray) -> tuple[Tensor, np.ndarray]:
        return self.entities_ED[torch.from_numpy(wanted.clip(0)).to(self.device)], wanted >= 0


def _best_answers(scores_N: Tensor, hidden: np.ndarray, names: pa.Array, k: int) -> list[Prediction]:
    """The `k` best of `names`, apart from those at the places `hidden`, where -1 is no place."""
    if not scores_N.isfinite().all():
        raise NumericalError("Some scores are NaN or infinite. Train again with a lower learning_rate.")
    scores_N[torch.from_numpy(hidden[hidden >= 0]).to(scores_N.device)] = -math.inf
    best = scores_N.topk(min(k, int(scores_N.isfinite().sum())))
    return list(map(Prediction, names.take(best.indices.cpu().numpy()).to_pylist(), best.values.tolist()))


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
