"""The best answers to many questions at once, apart from those that are known already.

A question is a row of head key, relation id and tail key, of which the `asked` column is not read.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flink_gpu.compute.embeddings import keys
from flink_gpu.compute.lists import to_offsets
from flink_gpu.errors import NumericalError

HEAD, RELATION, TAIL = range(3)
Hidden = tuple[np.ndarray, np.ndarray]
"""Places among the questions, each with a key that must not answer it."""


class KnownEdges(NamedTuple):
    """What edges have in the column `asked`, sorted by a hash of their other two."""

    asked: int
    questions: np.ndarray
    answers: np.ndarray

    @staticmethod
    def of(
        pieces: Iterable[np.ndarray], asked: int, *, directed: bool, only: np.ndarray | None = None
    ) -> KnownEdges:
        """With `only`, it keeps no more than those questions need."""
        parts = [np.zeros((2, 0), np.int64)]
        for piece in pieces:
            edges = piece if directed else np.concatenate([piece, piece[:, ::-1]])
            part = np.stack([_hashes(edges, asked), edges[:, asked]])
            parts.append(part if only is None else part[:, np.isin(part[0], _hashes(only, asked))])
        questions, answers = np.concatenate(parts, axis=1)
        order = np.argsort(questions)
        return KnownEdges(asked, questions[order], answers[order])

    def hidden(self, questions_Q3: np.ndarray) -> Hidden:
        wanted = _hashes(questions_Q3, self.asked)
        firsts = self.questions.searchsorted(wanted)
        counts = self.questions.searchsorted(wanted, "right") - firsts
        places = np.repeat(np.arange(len(wanted)), counts)
        return places, self.answers[np.arange(len(places)) + (firsts - to_offsets(counts)[:-1])[places]]


def best_candidates(
    score: Callable[[slice, Tensor], Tensor],
    questions: int,
    shards: Iterable[tuple[np.ndarray, Tensor]],
    hidden: Hidden,
    k: int,
    tile: tuple[int, int],
) -> np.ndarray:
    """The keys of each question's `k` best candidates, in no order, and -1 where it has fewer.

    `score` takes a range of the questions and some candidates' vectors. Each shard is read once.
    """
    height, width = tile
    spans = [slice(start, start + height) for start in range(0, questions, height)]
    best: dict[int, tuple[Tensor, Tensor]] = {}
    for shard_keys, vectors in shards:
        columns = keys.find(shard_keys, hidden[1])
        order = np.argsort(columns)
        rows, columns = hidden[0][order], columns[order]
        for first in range(0, len(vectors), width):
            inside = slice(*columns.searchsorted([first, first + width]))
            for number, span in enumerate(spans):
                scores_QN = score(span, vectors[first : first + width])
                if not scores_QN.sum().isfinite():
                    raise NumericalError(
                        "Some scores are NaN or infinite. Train again with a lower learning_rate."
                    )
                is_here = rows[inside] // height == number
                cells = np.stack([rows[inside][is_here] - span.start, columns[inside][is_here] - first])
                scores_QN[tuple(torch.from_numpy(cells).to(scores_QN.device))] = -math.inf
                tile_keys = torch.tensor(shard_keys[first : first + width], device=scores_QN.device)
                found = _top(scores_QN, tile_keys.expand_as(scores_QN), k)
                if number in best:
                    scores, chosen = (torch.cat(pair, 1) for pair in zip(best[number], found, strict=True))
                    found = _top(scores, chosen, k)
                best[number] = found
    return (
        torch.cat([found.masked_fill(scores == -math.inf, -1) for scores, found in best.values()])
        .cpu()
        .numpy()
    )


def _top(scores_QN: Tensor, keys_QN: Tensor, k: int) -> tuple[Tensor, Tensor]:
    scores_QK, places_QK = scores_QN.topk(min(k, scores_QN.shape[1]), sorted=False)
    return scores_QK, keys_QN.gather(1, places_QK)


def _hashes(edges: np.ndarray, asked: int) -> np.ndarray:
    return keys.combine(*(edges[:, column] for column in range(3) if column != asked))
