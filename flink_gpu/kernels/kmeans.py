"""A round of k-means on a tile of rows: the labels that float64 gives, at the speed of the rows' own type.

Centres are scored by one matrix product. A row whose two best scores are closer than rounding allows is
measured again, directly and in float64. Sums are added up in float64.

Shapes: N rows, K centres, D values in a vector.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import scipy.sparse
import torch

from flink_gpu.kernels import fused, host
from flink_gpu.kernels.matmul import matmul
from flink_gpu.kernels.score_terms import Scoring

# With few clusters, a GPU's atomic additions would queue on the same sums; a product has no such wait.
PRODUCT_CLUSTERS = 512
# A smaller tile is not worth a compiler's run.
_FEWEST_HOST_VALUES = 1 << 16
# More differences than this take longer than a product in float64, which leaves few rows in doubt.
_MOST_DIFFERENCES = 1 << 20
# Beyond this the centres leave the cache, and BLAS is faster.
_CACHED_WEIGHT_BYTES = 256 << 10
_DOUBTFUL = -1


class Assigner:
    """Finds the nearest of fixed centres for rows of one type. Of equally near ones, the first wins."""

    def __init__(self, centers_KD: torch.Tensor, dtype: torch.dtype) -> None:
        self._centers_KD = centers_KD.double().contiguous()
        self._rounded_KD = self._centers_KD.to(dtype)
        self._scoring = Scoring.of(self._centers_KD, dtype)
        self.is_fused = (
            centers_KD.is_cuda and dtype == torch.float32 and fused_kernels_work(centers_KD.device)
        )

    def labels(self, rows_ND: torch.Tensor) -> torch.Tensor:
        if self.is_fused and rows_ND.numel():
            from flink_gpu.kernels import kmeans_triton

            return kmeans_triton.labels(rows_ND, self._centers_KD, self._scoring)
        if (labels_N := self._assigned_on_host(rows_ND)) is not None:
            return labels_N
        scoring, rows_ND = self._scoring, rows_ND.contiguous()
        shifted_ND = self._shifted(rows_ND)
        scores_NK = matmul(shifted_ND, scoring.weights_KD.T)
        if kernel := _host_kernels(rows_ND):
            labels_N = torch.empty(len(rows_ND), dtype=torch.int64)
            terms = (scores_NK, scoring.biases_K, scoring.lengths_K, self._bounds)
            sizes = (*scores_NK.shape, rows_ND.shape[1], scores_NK.shape[1])
            kernel("label_rows", rows_ND, self._centers_KD, shifted_ND, *terms, labels_N, *sizes)
            return labels_N
        labels_N = _sure_labels(shifted_ND, scores_NK, scoring)
        if len(doubtful := (labels_N == _DOUBTFUL).nonzero()[:, 0]):
            exact_ND = rows_ND[doubtful].double()
            is_large = exact_ND.numel() * len(self._centers_KD) > _MOST_DIFFERENCES
            if is_large and rows_ND.dtype != torch.float64:
                labels_N[doubtful] = self._in_float64.labels(exact_ND)
            else:
                labels_N[doubtful] = direct_distances(exact_ND, self._centers_KD).argmin(dim=1)
        return labels_N

    def sums_and_sizes(self, rows_ND: torch.Tensor) -> torch.Tensor:
        """For each centre, the sum of the rows that are nearest to it, and then their number."""
        k, kernel = len(self._centers_KD), _host_kernels(rows_ND)
        if kernel:
            sums = torch.zeros((k, rows_ND.shape[1] + 1), dtype=torch.float64)
            if self._assigned_on_host(rows_ND, sums) is None:
                kernel("sum_rows", rows_ND.contiguous(), self.labels(rows_ND), sums, *rows_ND.shape)
            return sums
        labels_N = self.labels(rows_ND)
        if self.is_fused and rows_ND.numel() and k <= PRODUCT_CLUSTERS:
            from flink_gpu.kernels import kmeans_triton

            return kmeans_triton.sums_and_sizes(rows_ND, self._rounded_KD, labels_N)
        return _sums_and_sizes(rows_ND, labels_N, k)

    def squared_distances(self, rows_ND: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """From each row to its nearest centre, and the labels."""
        labels_N = self.labels(rows_ND)
        if kernel := _host_kernels(rows_ND):
            squares_N = torch.empty(len(rows_ND), dtype=torch.float64)
            kernel(
                "measure_rows", rows_ND.contiguous(), self._centers_KD, labels_N, squares_N, *rows_ND.shape
            )
            return squares_N, labels_N
        return self._centers_KD.index_select(0, labels_N).sub_(rows_ND).square_().sum(dim=1), labels_N

    def _shifted(self, rows_ND: torch.Tensor) -> torch.Tensor:
        return rows_ND - self._scoring.origin_D if self._scoring.is_shifted else rows_ND

    def _assigned_on_host(
        self, rows_ND: torch.Tensor, sums: torch.Tensor | None = None
    ) -> torch.Tensor | None:
        """The labels from one kernel, which also adds to `sums`. None where BLAS is to score the centres."""
        if self._scoring.weights_KD.nbytes > _CACHED_WEIGHT_BYTES or not (kernel := _host_kernels(rows_ND)):
            return None
        rows_ND, weights_DK, scoring = rows_ND.contiguous(), self._padded_weights_DK, self._scoring
        labels_N = torch.empty(len(rows_ND), dtype=torch.int64)
        inputs = (rows_ND, self._centers_KD, self._shifted(rows_ND), weights_DK)
        terms = (scoring.biases_K, scoring.lengths_K, self._bounds)
        sizes = (len(rows_ND), len(self._centers_KD), *weights_DK.shape)
        if kernel("assign_rows", *inputs, *terms, labels_N, 0 if sums is None else sums, *sizes):
            raise MemoryError
        return labels_N

    @functools.cached_property
    def _bounds(self) -> torch.Tensor:
        scoring = self._scoring
        return scoring.biases_K.new_tensor([scoring.longest, scoring.error, scoring.least_slack])

    @functools.cached_property
    def _padded_weights_DK(self) -> torch.Tensor:
        """Whole tiles of columns, and a line more, so that rows fall into different sets of the cache."""
        weights_DK = self._scoring.weights_KD.T
        spare = -weights_DK.shape[1] % 32 + 64 // weights_DK.element_size()
        return torch.nn.functional.pad(weights_DK, (0, spare)).contiguous()

    @functools.cached_property
    def _in_float64(self) -> Assigner:
        return Assigner(self._centers_KD, torch.float64)


def direct_distances(left_ND: torch.Tensor, right_KD: torch.Tensor) -> torch.Tensor:
    """From differences, which lose nothing to where the points lie."""
    return torch.cdist(left_ND, right_KD, compute_mode="donot_use_mm_for_euclid_dist")


def counts(labels_N: torch.Tensor, k: int) -> torch.Tensor:
    # bincount would make the host wait for the GPU.
    ones_N = torch.ones(len(labels_N), dtype=torch.float64, device=labels_N.device)
    return ones_N.new_zeros(k).index_add_(0, labels_N, ones_N)


@functools.cache
def fused_kernels_work(device: torch.device) -> bool:
    return fused.works("k-means", device, _agree_with_torch)


def _agree_with_torch(device: torch.device) -> bool:
    from flink_gpu.kernels import kmeans_triton

    generator = torch.Generator().manual_seed(0)
    centers_KD = torch.randn((70, 40), generator=generator, dtype=torch.float64)
    centers_KD[-1] = centers_KD[-2] + 1e-9  # Only float64 tells these two apart.
    rows_ND = (centers_KD[torch.arange(300) % len(centers_KD)] * 1.01).float()
    labels_N = direct_distances(rows_ND.double(), centers_KD).argmin(dim=1)
    expected = _sums_and_sizes(rows_ND, labels_N, len(centers_KD))
    centers_KD, rows_ND = centers_KD.to(device), rows_ND.to(device)
    found_N = kmeans_triton.labels(rows_ND, centers_KD, Scoring.of(centers_KD, torch.float32))
    if not torch.equal(found_N.cpu(), labels_N):
        return False
    return torch.allclose(
        kmeans_triton.sums_and_sizes(rows_ND, centers_KD.float(), found_N).cpu(), expected, 0, 1e-6
    )


def _host_kernels(rows_ND: torch.Tensor) -> Callable[..., object] | None:
    """Calls a function of native/kmeans.c for the rows' type."""
    suits = not rows_ND.is_cuda and rows_ND.numel() >= _FEWEST_HOST_VALUES
    if not suits or (module := host.load("kmeans.c")[0]) is None:
        return None
    return lambda name, *arguments: module.call(host.typed(name, rows_ND), *arguments)


def _sure_labels(rows_ND: torch.Tensor, scores_NK: torch.Tensor, scoring: Scoring) -> torch.Tensor:
    scores_NK += scoring.biases_K
    # NumPy's argmin is vectorised, and torch's on the CPU is not.
    best_N = (
        scores_NK.argmin(dim=1) if rows_ND.is_cuda else torch.from_numpy(scores_NK.numpy().argmin(axis=1))
    )
    lowest_N = scores_NK.gather(1, best_N[:, None])[:, 0]
    second_N = scores_NK.scatter_(1, best_N[:, None], torch.inf).amin(dim=1)
    twice_N = 2 * torch.linalg.vector_norm(rows_ND, dim=1)
    reach_N = (twice_N + scoring.lengths_K[best_N]).clamp_(max=scoring.longest)
    is_sure_N = second_N - lowest_N > scoring.error * reach_N * (twice_N + reach_N) + scoring.least_slack
    return best_N.masked_fill_(~is_sure_N, _DOUBTFUL)


def _sums_and_sizes(rows_ND: torch.Tensor, labels_N: torch.Tensor, k: int) -> torch.Tensor:
    rows_ND = rows_ND.double()
    if rows_ND.is_cuda and k <= PRODUCT_CLUSTERS:
        sums_KD = matmul(rows_ND.new_zeros((len(rows_ND), k)).scatter_(1, labels_N[:, None], 1).T, rows_ND)
    elif rows_ND.is_cuda:
        # Atomic additions come in any order, which float64 hides.
        sums_KD = rows_ND.new_zeros((k, rows_ND.shape[1])).index_add_(0, labels_N, rows_ND)
    else:
        entries = (np.ones(len(rows_ND)), labels_N.numpy(), np.arange(len(rows_ND) + 1))
        sums_KD = torch.from_numpy(scipy.sparse.csc_array(entries, shape=(k, len(rows_ND))) @ rows_ND.numpy())
    return torch.cat([sums_KD, counts(labels_N, k)[:, None]], dim=1)
