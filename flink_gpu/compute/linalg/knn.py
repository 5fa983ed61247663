"""Exact nearest neighbours over a corpus that arrives block by block.

Each query keeps its k best rows so far. A fast kernel picks the few rows of the next chunk that could
beat the k-th, with rounding allowed for, and only those are scored again, directly and in float64. So no
score matrix is kept, and the answer does not depend on the device or on how the corpus is cut.

Shapes: Q queries, K neighbours, P pairs, D values in a vector.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import torch

from flink_gpu.compute.linalg.task import check_metric
from flink_gpu.compute.linalg.threads import map_tiles, thread_count
from flink_gpu.errors import DataError
from flink_gpu.kernels.knn_select import Corpus, rounding_error, select

_FIRST_CHUNK_ROWS = 1024
_CHUNK_GROWTH = 3
# Beyond these lengths, products of float32 values overflow or vanish.
_SHORTEST, _LONGEST = 1e-15, 1e15


def nearest(
    queries: torch.Tensor, blocks: Iterable[torch.Tensor], k: int, metric: str = "cosine"
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the float64 scores and the corpus positions of each query's neighbours, both [Q, k].

    The best comes first: the largest cosine or dot product, or the smallest Euclidean distance. Of equal
    scores the earlier row wins. A zero vector has cosine 0 with everything, and a vector that holds NaN or
    infinity matches nothing. Places left unfilled have position -1. `blocks` is read once.
    """
    check_metric(metric)
    device = queries.device
    searches: list[_Search] = []
    center = None
    seen = 0
    for block in blocks:
        if len(block) == 0 or len(queries) == 0:
            continue
        if block.shape[1] != queries.shape[1]:
            raise DataError(
                f"The queries have {queries.shape[1]} values each, but the corpus's vectors have "
                f"{block.shape[1]}.\nSearch vectors of the same length."
            )
        block = block.to(device)
        if not searches:
            center = _far_center(block[:_FIRST_CHUNK_ROWS]) if metric == "l2" else None
            searches = [_Search(tile, k, metric, center) for tile in _query_tiles(queries)]
        dtype = functools.reduce(torch.promote_types, (search.dtype for search in searches), block.dtype)
        corpus = _prepare(block, metric, center, dtype)
        for _ in map_tiles(
            functools.partial(_Search.add, block=block, corpus=corpus, seen=seen), searches, device
        ):
            pass
        seen += len(block)
    searches = searches or [_Search(queries, k, metric, None)]
    scores_QK = torch.cat([search.scores_QK for search in searches])
    positions_QK = torch.cat([search.positions_QK for search in searches])
    return (scores_QK.abs().sqrt() if metric == "l2" else scores_QK), positions_QK


def _query_tiles(queries: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if queries.is_cuda:
        return queries.split(16384)
    threads = thread_count(queries.device)
    count = threads * math.ceil(len(queries) / (1024 * threads))
    return queries.tensor_split(max(1, min(count, len(queries) // 32)))


def _far_center(sample: torch.Tensor) -> torch.Tensor | None:
    """Return the rows' mean if they lie so far from the origin that rounding would hide their distances."""
    sample = sample[sample.isfinite().all(dim=1)]
    mean = sample.double().mean(dim=0)
    spread = (sample - mean).square().sum(dim=1).mean()
    return mean.to(sample.dtype) if mean.square().sum() > 4 * spread else None


def _prepare(block: torch.Tensor, metric: str, center: torch.Tensor | None, dtype: torch.dtype) -> Corpus:
    """Express the metric as `dot * scale + bias`, larger being better."""
    vectors = block.to(dtype) if center is None else block.to(dtype) - center
    norms = torch.linalg.vector_norm(vectors, dim=1)
    biases = None
    unusual = ~((norms > _SHORTEST) & (norms < _LONGEST))
    if unusual.any():
        finite = block.isfinite().all(dim=1)
        if dtype == torch.float32 and vectors[unusual & finite].any():
            return _prepare(block, metric, center, torch.float64)
        vectors, norms = torch.where(finite[:, None], vectors, 0), torch.where(finite, norms, 0)
        biases = torch.zeros_like(norms).masked_fill(~finite, -math.inf)
    if metric == "cosine":
        return Corpus(vectors, (norms > 0).to(dtype), torch.where(norms > 0, 1 / norms, 0), biases)
    if metric == "l2":
        halves = norms.square() * (rounding_error(vectors) - 0.5)
        biases = halves if biases is None else biases + halves
    return Corpus(vectors, norms, None, biases)


class _Search:
    """The best rows so far for one tile of queries. For l2, a score is the negated squared distance."""

    def __init__(self, queries: torch.Tensor, k: int, metric: str, center: torch.Tensor | None) -> None:
        self._metric = metric
        self._finite_Q = queries.isfinite().all(dim=1)
        exact_QD = torch.where(self._finite_Q[:, None], queries.double(), 0)
        if metric == "cosine":
            exact_QD = _unit(exact_QD)
        self._exact_QD = exact_QD
        self._centered_QD = exact_QD if center is None else exact_QD - center
        self._norms_Q = torch.linalg.vector_norm(self._centered_QD, dim=1)
        unusual = (self._norms_Q > _LONGEST) | ((self._norms_Q < _SHORTEST) & (self._norms_Q > 0))
        self.dtype = torch.float64 if unusual.any() else queries.dtype
        self.scores_QK = exact_QD.new_full((len(queries), k), -math.inf)
        self.positions_QK = torch.full_like(self.scores_QK, -1, dtype=torch.int64)

    def add(self, block: torch.Tensor, corpus: Corpus, seen: int) -> None:
        """Take in a block that follows `seen` earlier rows."""
        queries = self._centered_QD.to(corpus.vectors.dtype)
        first_rows = max(_FIRST_CHUNK_ROWS, 2 * self.scores_QK.shape[1])
        start = 0
        while start < len(block):
            # Chunks grow with the rows seen, so each one yields a few times k candidates.
            stop = start + max(first_rows, _CHUNK_GROWTH * (seen + start))
            chunk = corpus[start:stop]
            floors = self._floors(queries) if seen + start else self._first_floors(queries, chunk)
            for query_P, row_P in select(queries, chunk, floors.masked_fill(~self._finite_Q, math.inf)):
                row_P = row_P + start
                self._merge(query_P, row_P + seen, self._score(query_P, row_P, block))
            start = stop

    def _floors(self, queries: torch.Tensor) -> torch.Tensor:
        """The k-th best score of each query, in the kernel's terms."""
        floors = self.scores_QK[:, -1]
        if self._metric == "l2":
            floors = floors / 2 + self._norms_Q.square() * (0.5 - rounding_error(queries))
        return floors.to(queries.dtype)

    def _first_floors(self, queries: torch.Tensor, chunk: Corpus) -> torch.Tensor:
        """Scores that k rows of the first chunk are sure to beat."""
        k = self.scores_QK.shape[1]
        if len(chunk) <= k:
            return self._floors(queries)
        kth = chunk.scores(queries).topk(k, dim=1, sorted=False).values.amin(dim=1)
        longest = chunk.norms.max()
        reach = (self._norms_Q + longest).square() if self._metric == "l2" else self._norms_Q * longest
        margin = 3 * rounding_error(queries) * reach + torch.finfo(queries.dtype).tiny
        return (kth - margin).to(queries.dtype)

    def _score(self, query_P: torch.Tensor, row_P: torch.Tensor, block: torch.Tensor) -> torch.Tensor:
        step = max(1, (1 << (24 if block.is_cuda else 16)) // max(1, block.shape[1]))
        parts = []
        for query, row in zip(query_P.split(step), row_P.split(step), strict=True):
            left_PD = self._exact_QD.index_select(0, query)
            right_PD = block.index_select(0, row).double()
            if self._metric == "l2":
                parts.append(-left_PD.sub_(right_PD).square_().sum(dim=1))
                continue
            dots = left_PD.mul_(right_PD).sum(dim=1)
            if self._metric == "cosine":
                norms = torch.linalg.vector_norm(right_PD, dim=1)
                dots = torch.where(norms > 0, dots / norms, 0)
            parts.append(dots)
        return torch.cat(parts)

    def _merge(self, query_P: torch.Tensor, position_P: torch.Tensor, score_P: torch.Tensor) -> None:
        better = (score_P > self.scores_QK[query_P, -1]).nonzero().squeeze(1)
        if len(better) == 0:
            return
        count, k = self.scores_QK.shape
        numbers = torch.arange(count, device=score_P.device)
        owners = torch.cat([numbers.repeat_interleave(k), query_P[better]])
        scores = torch.cat([self.scores_QK.flatten(), score_P[better]])
        positions = torch.cat([self.positions_QK.flatten(), position_P[better]])
        # Stable sorts keep equal scores in corpus order.
        order = scores.argsort(descending=True, stable=True)
        owners, by_owner = owners[order].sort(stable=True)
        places = torch.searchsorted(owners, numbers)[:, None] + torch.arange(k, device=score_P.device)
        kept_QK = order[by_owner[places]]
        self.scores_QK, self.positions_QK = scores[kept_QK], positions[kept_QK]


def _unit(vectors: torch.Tensor) -> torch.Tensor:
    norms = torch.linalg.vector_norm(vectors, dim=1, keepdim=True)
    return torch.where(norms > 0, vectors / norms, 0)
