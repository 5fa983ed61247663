"""Trained embeddings: their names, vectors and scores."""

from __future__ import annotations

import copy
import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from flink_gpu.compute.embeddings import keys
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.decoders import Decoder
from flink_gpu.compute.embeddings.edges import EdgeSource, Vocabulary, name_columns, pieces_of
from flink_gpu.compute.embeddings.evaluation import (
    Ranker,
    sample_rows,
    tile_for,
)
from flink_gpu.compute.embeddings.history import Epoch
from flink_gpu.compute.embeddings.module_decoders import make_decoder
from flink_gpu.errors import UsageError
from flink_gpu.kernels.precision import float32_products

ELEMENTS_AT_ONCE = 1 << 23


class Extras(NamedTuple):
    """What else a model's folder holds, such as an encoder. Saving the model writes it again."""

    description: dict[str, Any]
    parts: dict[str, dict[str, Tensor]]


@dataclass(frozen=True, kw_only=True)
class Trained(ABC):
    """A model, wherever its entities are.

    Row r of `relations_RD` is a relation, and in a directed graph row R + r is its inverse, which predicts
    heads.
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
    def inverse_offset(self) -> int:
        return self.config.inverse_offset(len(self.relation_names))

    @property
    def has_loops(self) -> bool:
        """Whether a training edge led from a node to itself. A model that does not say may have had one."""
        return self.run.get("has_loops", True)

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
    def keys_of(self, names: pa.Array | Sequence[Any]) -> np.ndarray:
        """Each name's key. That of an unknown name or of None is in no shard."""

    @abstractmethod
    def gather(self, wanted: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """The vectors of some keys, on the model's device, and which of those keys exist."""

    def home(self, wanted: np.ndarray) -> np.ndarray:
        return np.zeros_like(wanted)

    def shards(self, numbers: Iterable[int] | None = None) -> Iterator[tuple[pa.Array, Tensor]]:
        """The entities' names and vectors, a shard at a time."""
        for number in range(len(self.shard_sizes)) if numbers is None else numbers:
            yield self.shard_names(number), self.shard(number)[1]

    def vectors(self, names: Sequence[Any]) -> Tensor:
        """Each name's vector, or NaN where training never saw the name."""
        vectors, is_found = self.gather(self.keys_of(names))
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
        scores, stride = [self.relations_RD.new_zeros(0)], max(1, ELEMENTS_AT_ONCE // self.config.dim)
        for tile in (slice(start, start + stride) for start in range(0, len(heads), stride)):
            ends, is_found = self.gather(self.keys_of([*heads[tile], *tails[tile]]))
            relation_ids, (heads_TD, tails_TD) = self.relation_names.look_up(relations[tile]), ends.chunk(2)
            is_unknown = (relation_ids < 0) | torch.from_numpy(~is_found.reshape(2, -1).all(0))
            found = self.score_edges(heads_TD, self.relations_RD[relation_ids.to(self.device)], tails_TD)
            scores.append(found.masked_fill(is_unknown.to(self.device), math.nan))
        return torch.cat(scores)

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

    def keyed(self, source: EdgeSource) -> Iterator[np.ndarray]:
        """Edges as head key, relation id and tail key. An unknown relation is -1."""
        for heads, relations, tails in map(name_columns, pieces_of(source)):
            relation_ids = self.relation_names.encode(relations).numpy()
            yield np.stack([self.keys_of(heads), relation_ids, self.keys_of(tails)], 1)

    def names_of(self, wanted: np.ndarray) -> pa.Array:
        names, places = [pa.array([], pa.large_string())], [np.zeros(0, np.int64)]
        for number, own in keys.by_home(self.home(wanted)):
            names.append(self.shard_names(number).take(keys.find(self.shard(number)[0], wanted[own])))
            places.append(own)
        return pa.concat_arrays(names).take(np.argsort(np.concatenate(places)))

    def score_edges(self, *vectors: Tensor) -> Tensor:
        return self.either_way(self.score_vectors, *vectors)

    def either_way(
        self, score: Callable[..., Tensor], head: Tensor, relation: Tensor, tail: Tensor
    ) -> Tensor:
        """An undirected edge has one score, even where the decoder tells its ends apart."""
        forward = score(head, relation, tail)
        return forward if self.config.directed else (forward + score(tail, relation, head)) / 2

    @torch.no_grad()
    def score_vectors(self, *vectors: Tensor) -> Tensor:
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

    def keys_of(self, names: pa.Array | Sequence[Any]) -> np.ndarray:
        known = self.entity_names
        return (known.encode(names) if isinstance(names, pa.Array) else known.look_up(names)).numpy()

    def gather(self, wanted: np.ndarray) -> tuple[Tensor, np.ndarray]:
        return self.entities_ED[torch.from_numpy(wanted.clip(0)).to(self.device)], wanted >= 0
