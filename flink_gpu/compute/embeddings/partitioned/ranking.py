"""Filtered ranking against entities that pass by one shard at a time.

An entity is any int64 key, and keys ascend within a shard. Edges are [T, 3] arrays of head key, relation
id and tail key.
"""

from __future__ import annotations

import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import IO

import numpy as np
import torch
from torch import Tensor

from flink_gpu.compute.embeddings import keys
from flink_gpu.compute.embeddings.decoders import Decoder
from flink_gpu.compute.embeddings.evaluation import count_above, scorer, tile_for
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import StorageError
from flink_gpu.kernels.precision import float32_products

_ANSWERS_IN_MEMORY = 1 << 20


class ShardRanker:
    """Ranks the ends of `test`, leaving out the answers that `known` gives, which must include `test`.

    `home` maps keys to their shard, or to -1 for those that will not be candidates here.
    """

    def __init__(
        self,
        test: np.ndarray,
        known: Iterable[np.ndarray],
        relations: int,
        home: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        self.ends = np.unique(test[:, ::2])
        """The keys of the entities whose vectors `ranks` needs."""
        sources, self._relations_Q, targets = _both_directions(test, relations)
        self._sources_Q, self._targets_Q = keys.find(self.ends, sources), keys.find(self.ends, targets)
        asked_U, self._question_Q = np.unique(
            self._sources_Q * 2 * relations + self._relations_Q, return_inverse=True
        )
        self._answers = _Answers()
        for edges in known:
            sources, relation_ids, answers = _both_directions(edges, relations)
            places = keys.find(self.ends, sources)
            (rows,) = np.nonzero(places >= 0)
            questions = keys.find(asked_U, places[rows] * 2 * relations + relation_ids[rows])
            pairs = np.stack([questions, answers[rows]], axis=1)[questions >= 0]
            self._answers.add(home(pairs[:, 1]), pairs)

    @torch.no_grad()
    def ranks(
        self,
        decoder: Decoder,
        relations_RD: Tensor,
        ends_UD: Tensor,
        shards: Iterable[tuple[int, np.ndarray, Tensor]],
        group: Group | None = None,
        device_budget: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Each query's rank and its number of corruptions, among the (shard, keys, vectors) of all ranks."""
        device = relations_RD.device
        height, width = tile_for(device, device_budget)
        sources_Q, relations_Q, targets_Q = (
            torch.from_numpy(ids).to(device) for ids in (self._sources_Q, self._relations_Q, self._targets_Q)
        )
        above_Q, corruptions_Q = counts = torch.zeros((2, len(sources_Q)), dtype=torch.float64, device=device)
        with float32_products(device, tf32=False):
            for shard, shard_keys, vectors in shards:
                answers = self._answers.of(shard, shard_keys)
                # A tile's worth of rows for each query's scorer that is built.
                for first in range(0, len(shard_keys), 4 * width):
                    block = vectors[first : first + 4 * width].to(device)
                    for at in range(0, len(sources_Q), height):
                        queries = slice(at, at + height)
                        score, own_Q, slack_Q = scorer(
                            decoder,
                            ends_UD[sources_Q[queries]],
                            relations_RD[relations_Q[queries]],
                            ends_UD[targets_Q[queries]],
                        )
                        for start in range(0, len(block), width):
                            scores_QN = score(block[start : start + width])
                            above_Q[queries] += 0 * (scores_QN.sum(1) + own_Q)
                            bases = self._question_Q[queries] * len(shard_keys) + first + start
                            rows, columns, hidden_Q = _within(answers, bases, scores_QN.shape[1], device)
                            scores_QN[rows, columns] = -math.inf
                            corruptions_Q[queries] += scores_QN.shape[1] - hidden_Q
                            above_Q[queries] += count_above(scores_QN, own_Q, slack_Q)
        (group or Group()).all_reduce(counts)
        return 1 + above_Q.cpu(), corruptions_Q.cpu()

    def close(self) -> None:
        self._answers.close()


def sample_rows(sizes: Sequence[int], count: int | None, shard: int, seed: int) -> np.ndarray | None:
    """A shard's part of a sample of `count` entities, in ascending order; None where that is all of them."""
    total, before = sum(sizes), sum(sizes[:shard])
    if count is None or count >= total:
        return None
    quota = (before + sizes[shard]) * count // total - before * count // total
    return np.sort(np.random.default_rng([seed, shard]).choice(sizes[shard], quota, replace=False))


class _Answers:
    """(question, key) pairs by shard. A hub's answers can be much of the graph, so they spill to a file."""

    def __init__(self) -> None:
        self._held: dict[int, list[np.ndarray]] = defaultdict(list)
        self._spilled: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._count = 0
        self._file: IO[bytes] | None = None

    def add(self, homes: np.ndarray, pairs: np.ndarray) -> None:
        order = np.argsort(homes, kind="stable")
        shards, firsts = np.unique(homes[order], return_index=True)
        for shard, rows in zip(shards.tolist(), np.split(order, firsts[1:]), strict=False):
            if shard >= 0:
                self._held[shard].append(pairs[rows])
                self._count += len(rows)
        if self._count > _ANSWERS_IN_MEMORY:
            self._spill()

    def of(self, shard: int, shard_keys: np.ndarray) -> np.ndarray:
        """Each distinct answer among `shard_keys` as `question * len(shard_keys) + row`, ascending."""
        parts = [np.zeros((0, 2), np.int64), *self._held[shard]]
        for offset, size in self._spilled[shard]:
            assert self._file is not None
            self._file.seek(offset)
            parts.append(np.frombuffer(self._file.read(size), np.int64).reshape(-1, 2))
        questions, answers = np.concatenate(parts).T
        rows = keys.find(shard_keys, answers)
        return np.unique((questions * len(shard_keys) + rows)[rows >= 0])

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _spill(self) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            for shard, parts in self._held.items():
                self._spilled[shard].append(
                    (self._file.tell(), self._file.write(np.concatenate(parts).tobytes()))
                )
            self._file.flush()
        except OSError as error:
            raise StorageError(
                f"Cannot keep the known answers in {tempfile.gettempdir()}: {error.strerror}. Free some "
                "space there, or set TMPDIR."
            ) from error
        self._held.clear()
        self._count = 0


def _both_directions(edges: np.ndarray, relations: int) -> tuple[np.ndarray, ...]:
    heads, relation_ids, tails = edges.T
    pairs = (heads, tails), (relation_ids, relation_ids + relations), (tails, heads)
    return tuple(map(np.concatenate, pairs))


def _within(answers: np.ndarray, bases: np.ndarray, width: int, device: torch.device) -> tuple[Tensor, ...]:
    """The rows and columns of the answers in a tile whose rows begin at `bases`, and each row's count."""
    firsts, lasts = np.searchsorted(answers, bases), np.searchsorted(answers, bases + width)
    counts = lasts - firsts
    rows = np.repeat(np.arange(len(bases)), counts)
    columns = answers[np.arange(len(rows)) + (lasts - counts.cumsum())[rows]] - bases[rows]
    return tuple(torch.from_numpy(array).to(device) for array in (rows, columns, counts))
