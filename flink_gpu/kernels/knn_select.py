"""Score and select: which (query, corpus row) pairs may beat the query's floor.

A pair's score is `dot * scale + bias`. Both versions add a bound on the dot product's rounding error
before they compare, so they may pass a few pairs too many and never one too few. Pairs come in batches
of bounded size, and each query's rows come in ascending order.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from flink_gpu.kernels.matmul import matmul

_LOG = logging.getLogger(__name__)
Pairs = tuple[torch.Tensor, torch.Tensor]

# Tensor cores cut each factor to 10 bits of mantissa.
_TF32_ERROR = 1.01 * 2.0**-9
_CPU_TILE_SCORES = 1 << 19
_GPU_TILE_SCORES = 1 << 26
_FUSED_TILE_SCORES = 1 << 30
_CPU_BATCH_PAIRS = 1 << 17
_BATCH_WORDS = 1 << 19


@dataclass(frozen=True)
class Corpus:
    """Rows to score. `norms` are their lengths after scaling; a bias of -inf rules a row out."""

    vectors: torch.Tensor
    norms: torch.Tensor
    scales: torch.Tensor | None = None
    biases: torch.Tensor | None = None

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, rows: slice) -> Corpus:
        parts = (None if part is None else part[rows] for part in (self.scales, self.biases))
        return Corpus(self.vectors[rows], self.norms[rows], *parts)

    def scores(self, queries: torch.Tensor) -> torch.Tensor:
        scores = matmul(queries, self.vectors.T)
        if self.scales is not None:
            scores *= self.scales
        if self.biases is not None:
            scores += self.biases
        return scores


def rounding_error(vectors: torch.Tensor) -> float:
    """Bound the error of a full-precision dot product of such vectors, relative to their lengths."""
    return (vectors.shape[1] + 8) * torch.finfo(vectors.dtype).eps


def select(queries: torch.Tensor, corpus: Corpus, floors: torch.Tensor) -> Iterator[Pairs]:
    """Yield batches of (query numbers, corpus row numbers), by the fastest route that works here."""
    if queries.is_cuda and queries.dtype == torch.float32 and fused_kernel_works(queries.device):
        return select_fused(queries, corpus, floors)
    return select_reference(queries, corpus, floors)


def select_reference(queries: torch.Tensor, corpus: Corpus, floors: torch.Tensor) -> Iterator[Pairs]:
    """A matrix product and a comparison, one tile of scores at a time."""
    slacks = torch.linalg.vector_norm(queries, dim=1) * rounding_error(queries)
    step = max(1, (_GPU_TILE_SCORES if queries.is_cuda else _CPU_TILE_SCORES) // len(queries))
    found: list[Pairs] = []
    waiting = 0
    for start in range(0, len(corpus), step):
        tile = corpus[start : start + step]
        query, row = _above(tile.scores(queries), floors - slacks * tile.norms.max())
        found.append((query, row + start))
        waiting += len(query)
        if waiting >= _CPU_BATCH_PAIRS or start + step >= len(corpus):
            yield torch.cat([pair[0] for pair in found]), torch.cat([pair[1] for pair in found])
            found, waiting = [], 0


def _above(scores: torch.Tensor, floors: torch.Tensor) -> Pairs:
    if scores.is_cuda:
        query, row = (scores > floors[:, None]).nonzero(as_tuple=True)
        return query, row
    # NumPy skips runs of False many bytes at a time, and torch does not.
    queries, rows = np.divmod(np.flatnonzero(scores.numpy() > floors.numpy()[:, None]), scores.shape[1])
    return torch.from_numpy(queries), torch.from_numpy(rows)


def select_fused(queries: torch.Tensor, corpus: Corpus, floors: torch.Tensor) -> Iterator[Pairs]:
    """One Triton kernel that scores on tensor cores and writes a bit a pair, never a score."""
    from flink_gpu.kernels.knn_triton import WORD_BITS, mark

    slacks = torch.linalg.vector_norm(queries, dim=1) * (rounding_error(queries) + _TF32_ERROR)
    shifts = torch.arange(WORD_BITS, dtype=torch.int32, device=queries.device)
    # A launch grid's second dimension holds at most 65,535 tiles.
    step = min(max(1, _FUSED_TILE_SCORES // len(queries)), 1 << 22)
    for start in range(0, len(corpus), step):
        tile = corpus[start : start + step]
        scales = torch.ones_like(tile.norms) if tile.scales is None else tile.scales
        biases = torch.zeros_like(tile.norms) if tile.biases is None else tile.biases
        words = mark(queries, tile.vectors, floors, slacks, scales, biases, tile.norms)
        for marked in words.nonzero().split(_BATCH_WORDS):
            query, word = marked.unbind(1)
            which, bit = ((words[query, word][:, None] >> shifts) & 1).nonzero(as_tuple=True)
            yield query[which], start + word[which] * WORD_BITS + bit


@functools.cache
def fused_kernel_works(device: torch.device) -> bool:
    """Try the fused kernel once on `device`, and log why if it is not to be used."""
    try:
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
            reason = "the card has no TF32 tensor cores"
        elif _agrees_with_reference(device):
            return True
        else:
            reason = "it disagreed with the reference on a sample"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton may be missing, or lack a C compiler or support for the card.
        reason = f"{type(error).__name__}: {error}"
    _LOG.warning("knn uses matrix products on %s, not the fused kernel: %s", device, reason)
    return False


def _agrees_with_reference(device: torch.device) -> bool:
    generator = torch.Generator().manual_seed(0)
    queries, vectors, terms = (
        torch.randn(shape, generator=generator, dtype=torch.float32).to(device)
        for shape in ((150, 72), (333, 72), (2, 333))
    )
    scales = terms[0].abs()
    corpus = Corpus(vectors, torch.linalg.vector_norm(vectors, dim=1) * scales, scales, terms[1])
    scores = corpus.scores(queries)
    floors = scores.quantile(0.9, dim=1)
    passed = torch.zeros_like(scores, dtype=torch.bool)
    for query, row in select_fused(queries, corpus, floors):
        passed[query, row] = True
    lead = scores - floors[:, None]
    allowed = 3 * _TF32_ERROR * torch.linalg.vector_norm(queries, dim=1)[:, None] * corpus.norms
    return bool(passed[lead > 0].all()) and not bool(passed[lead < -allowed].any())
