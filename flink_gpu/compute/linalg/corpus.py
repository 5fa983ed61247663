"""The corpus of a nearest-neighbour search: its rows in chunks, each prepared for a metric."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from flink_gpu.errors import DataError
from flink_gpu.kernels.score_terms import Terms, rounding_error

# Beyond these lengths, products of float32 values overflow or vanish.
SHORTEST, LONGEST = 1e-15, 1e15
_CENTER_ROWS = 1024


class Chunk(NamedTuple):
    """Rows from the corpus's `first_row` on. Holding one that `is_cached` costs no memory."""

    rows_ND: torch.Tensor
    terms: Terms
    first_row: int
    is_cached: bool = False
    excluded_N: torch.Tensor | None = None
    positions_N: torch.Tensor | None = None
    """Where the rows are not neighbours, the position of each."""


def floats(vectors: torch.Tensor) -> torch.Tensor:
    return vectors if vectors.is_floating_point() else vectors.double()


def prepare(rows_ND: torch.Tensor, metric: str, previous: Terms | None) -> Terms:
    """Express the metric as `dot * scale + bias`, larger being better. Chunks share one centre."""
    if previous is not None:
        center_D = previous.center_D
    else:
        center_D = _far_center(rows_ND[:_CENTER_ROWS]) if metric == "l2" else None
    if center_D is not None and len(center_D) != rows_ND.shape[1]:
        raise width_mismatch(len(center_D), rows_ND.shape[1])
    return _terms(rows_ND, metric, center_D, rows_ND.dtype)


def excluding(terms: Terms, excluded_N: torch.Tensor) -> Terms:
    biases_N = torch.zeros_like(terms.norms_N) if terms.biases_N is None else terms.biases_N
    return replace(terms, biases_N=biases_N.masked_fill(excluded_N, -math.inf))


def width_mismatch(queries: int, corpus: int) -> DataError:
    return DataError(
        f"The queries have {queries} values each, but the corpus's vectors have {corpus}.\n"
        "Search vectors of the same length."
    )


def _far_center(sample: torch.Tensor) -> torch.Tensor | None:
    """Return the rows' mean if they lie so far from the origin that rounding would hide their distances."""
    sample = sample[sample.isfinite().all(dim=1)]
    mean = sample.double().mean(dim=0)
    spread = (sample - mean).square().sum(dim=1).mean()
    return mean.to(sample.dtype) if mean.square().sum() > 4 * spread else None


def _terms(rows_ND: torch.Tensor, metric: str, center_D: torch.Tensor | None, dtype: torch.dtype) -> Terms:
    vectors_ND = rows_ND.to(dtype) if center_D is None else rows_ND.to(dtype) - center_D
    norms_N = torch.linalg.vector_norm(vectors_ND, dim=1)
    biases_N = None
    unusual_N = ~((norms_N > SHORTEST) & (norms_N < LONGEST))
    if unusual_N.any():
        finite_N = rows_ND.isfinite().all(dim=1)
        if dtype == torch.float32 and vectors_ND[unusual_N & finite_N].any():
            return _terms(rows_ND, metric, center_D, torch.float64)
        norms_N = torch.where(finite_N, norms_N, 0)
        biases_N = torch.zeros_like(norms_N).masked_fill(~finite_N, -math.inf)
    rules_out = biases_N is not None
    if metric == "cosine":
        scales_N = torch.where(norms_N > 0, 1 / norms_N, 0)
        return Terms((norms_N > 0).to(dtype), scales_N, biases_N, None, rules_out)
    if metric == "l2":
        halves_N = norms_N.square() * (rounding_error(rows_ND.shape[1], dtype) - 0.5)
        biases_N = halves_N if biases_N is None else biases_N + halves_N
    return Terms(norms_N, None, biases_N, center_D, rules_out)
