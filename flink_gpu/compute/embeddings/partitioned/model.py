"""A model that stays in its folder, and answers from one shard of entities at a time."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from flink_gpu.compute.embeddings import keys
from flink_gpu.compute.embeddings.edges import EdgeSource, Vocabulary, name_columns, pieces_of, unpack_names
from flink_gpu.compute.embeddings.evaluation import Metrics, check_candidates, nothing_to_rank, summarise
from flink_gpu.compute.embeddings.model import Embeddings, Prediction, Trained, best_answers, row_of
from flink_gpu.compute.embeddings.partitioned.ranking import ShardRanker, sample_rows
from flink_gpu.errors import DataError
from flink_gpu.storage.part_folders import Contents

_ELEMENTS_AT_ONCE = 1 << 23


@dataclass(frozen=True, kw_only=True)
class StoredEmbeddings(Trained):
    """Shard p holds the entities of partition p, in the order of their keys."""

    contents: Contents
    sizes: Sequence[int]
    salt: int

    @property
    def entity_count(self) -> int:
        return sum(self.sizes)

    def shards(self, numbers: Iterable[int] | None = None) -> Iterator[tuple[pa.Array, Tensor]]:
        for shard in range(len(self.sizes)) if numbers is None else numbers:
            part = self._part(shard)
            yield self._names(part), part["vectors"]

    def vectors(self, names: Sequence[Any]) -> Tensor:
        texts = [None if name is None else str(name) for name in names]
        wanted = keys.name_keys([text or "" for text in texts], self.salt)
        vectors, is_found = self._gather(wanted)
        is_found &= np.array([text is not None for text in texts], bool)
        return vectors.masked_fill_(torch.from_numpy(~is_found)[:, None], math.nan).to(self.device)

    def sample(self, count: int) -> tuple[list[str], Tensor]:
        names, vectors = [], []
        for shard, (shard_names, shard_vectors) in enumerate(self.shards()):
            rows = sample_rows(self.sizes, count, shard, seed=0)
            rows = np.arange(len(shard_names)) if rows is None else rows
            names += shard_names.take(rows).to_pylist()
            vectors.append(shard_vectors[rows])
        return names, torch.cat(vectors)

    def score(self, heads: Sequence[str], relations: Sequence[str], tails: Sequence[str]) -> Tensor:
        return self._only([*heads, *tails]).score(heads, relations, tails)

    def predict(
        self,
        head: str | None,
        relation: str | None,
        tail: str | None,
        k: int,
        known: Iterable[EdgeSource] = (),
    ) -> list[Prediction]:
        head, relation, tail = self._question(head, relation, tail, k)
        given = self._only([name for name in (head, tail) if name is not None])
        for name in {head, tail} - {None, *given.entity_names.names.to_pylist()}:
            example = next(names[0].as_py() for names, _ in self.shards() if len(names))
            raise DataError(f"The model has no entity {name!r}. Its names look like {example[:80]!r}.")
        if relation is None:
            return given.predict(head, relation, tail, k, known)
        relation_id = row_of(relation, self.relation_names, "relation")
        answer, source = (0, 2) if head is None else (2, 0)
        source_key = keys.name_keys(given.entity_names.names, self.salt)
        answers = [
            edges[(edges[:, source] == source_key) & (edges[:, 1] == relation_id), answer]
            for edges in itertools.chain.from_iterable(map(self._keyed, known))
        ]
        hidden = np.concatenate([source_key[:0], *answers])
        relation_1D = self.relations_RD[[relation_id + (head is None) * len(self.relation_names)]]
        best: list[Prediction] = []
        for shard in range(len(self.sizes)):
            part = self._part(shard)
            scores = [
                self._score_vectors(given.entities_ED, relation_1D, tile.to(self.device))
                for tile in part["vectors"].split(max(1, _ELEMENTS_AT_ONCE // self.config.dim))
            ]
            rows = keys.find(part["keys"].numpy(), hidden)
            found = best_answers(
                torch.cat(scores), torch.from_numpy(rows[rows >= 0]), Vocabulary(self._names(part)), k
            )
            best = sorted(best + found, key=lambda prediction: -prediction.score)[:k]
        return best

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
        for edges in _regrouped(self._keyed(test), max(1, _ELEMENTS_AT_ONCE // self.config.dim)):
            ends = np.unique(edges[:, ::2])
            ends_UD, is_found = self._gather(ends)
            seen = edges[is_found[keys.find(ends, edges[:, ::2])].all(1) & (edges[:, 1] >= 0)]
            unseen += len(edges) - len(seen)
            if not len(seen):
                continue
            others = (piece[piece[:, 1] >= 0] for source in sources for piece in self._keyed(source))
            with closing(ShardRanker(seen, others, len(self.relation_names), self._home)) as ranker:
                ends_UD = ends_UD[keys.find(ends, ranker.ends)].to(self.device)
                results.append(
                    ranker.ranks(self.decoder, self.relations_RD, ends_UD, self._candidates(candidates, seed))
                )
        if not results:
            raise nothing_to_rank(unseen)
        ranks_Q, corruptions_Q = map(torch.cat, zip(*results, strict=True))
        count = min(self.entity_count, candidates or self.entity_count)
        return summarise(ranks_Q, corruptions_Q, unseen=unseen, candidates=count)

    def _candidates(self, count: int | None, seed: int) -> Iterator[tuple[int, np.ndarray, Tensor]]:
        for shard in range(len(self.sizes)):
            part, rows = self._part(shard), sample_rows(self.sizes, count, shard, seed)
            chosen = slice(None) if rows is None else rows
            yield shard, part["keys"].numpy()[chosen], part["vectors"][chosen]

    def _keyed(self, source: EdgeSource) -> Iterator[np.ndarray]:
        """Edges as head key, relation id and tail key. An unknown relation is -1."""
        for edges in pieces_of(source):
            heads, relations, tails = name_columns(edges)
            relation_ids = self.relation_names.encode(relations).numpy()
            yield np.stack(
                [keys.name_keys(heads, self.salt), relation_ids, keys.name_keys(tails, self.salt)], 1
            )

    def _only(self, names: Sequence[Any]) -> Embeddings:
        """The model in memory, with just those of `names` that it knows."""
        distinct = pa.array(list({str(name) for name in names if name is not None}), pa.large_string())
        vectors, is_found = self._gather(keys.name_keys(distinct, self.salt))
        return Embeddings(
            entity_names=Vocabulary(distinct.filter(pa.array(is_found))),
            entities_ED=vectors[torch.from_numpy(is_found)].to(self.device),
            **{field.name: getattr(self, field.name) for field in dataclasses.fields(Trained)},
        )

    def _gather(self, wanted: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """The vectors of some keys, on the CPU, and which of them exist."""
        vectors, is_found = np.zeros((len(wanted), self.config.dim), np.float32), np.zeros(len(wanted), bool)
        homes = self._home(wanted)
        order = np.argsort(homes, kind="stable")
        shards, firsts = np.unique(homes[order], return_index=True)
        for shard, places in zip(shards.tolist(), np.split(order, firsts[1:]), strict=False):
            part = self._part(shard)
            rows = keys.find(part["keys"].numpy(), wanted[places])
            is_found[places] = rows >= 0
            vectors[places[rows >= 0]] = part["vectors"].numpy()[rows[rows >= 0]]
        return torch.from_numpy(vectors), is_found

    def _home(self, wanted: np.ndarray) -> np.ndarray:
        return keys.partition_of(wanted, len(self.sizes))

    def _names(self, part: dict[str, Tensor]) -> pa.Array:
        with self.contents.interpreting():
            return unpack_names(part["name_offsets"].numpy(), part["name_bytes"].numpy())

    def _part(self, shard: int) -> dict[str, Tensor]:
        part = self.contents.part(f"entities-{shard:05}")
        with self.contents.interpreting():
            if (
                part["vectors"].shape != (len(part["keys"]), self.config.dim)
                or len(part["keys"]) != self.sizes[shard]
            ):
                raise ValueError
        return part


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
