"""Lloyd's k-means, started by greedy k-means++ on a sample.

The sample is chosen by a hash of each row's values, so the result depends on the seed and the data, and not
on the order of the rows or the number of ranks.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np
import scipy.sparse
import torch

from flink_gpu.compute.linalg.exchange import agree
from flink_gpu.compute.linalg.products import require_finite
from flink_gpu.compute.linalg.rows import Rows, zip_rows
from flink_gpu.errors import DataError, NumericalError, UsageError
from flink_gpu.kernels import fused
from flink_gpu.kernels.matmul import matmul

# With few clusters, a GPU's atomic additions would queue on the same sums; a product has no such wait.
_PRODUCT_CLUSTERS = 512
_SAMPLE_ROWS = 8192
_SAMPLE_ROWS_PER_CLUSTER = 32


@dataclass(frozen=True)
class Clustering:
    """`inertia` is the sum of squared distances from each row to its nearest centre."""

    centers: torch.Tensor
    sizes: torch.Tensor
    inertia: float
    iterations: int


class Assigner:
    """Finds the nearest of fixed centres."""

    def __init__(self, centers: torch.Tensor, dtype: torch.dtype) -> None:
        self._centers = centers.to(dtype)
        # Measuring from the centres' mean keeps the digits that data far from the origin would cancel.
        origin = centers.double().mean(dim=0)
        self._weights = (-2 * (centers - origin)).to(dtype)
        offsets = self._weights.double() / -2
        self._biases = (offsets * (offsets + 2 * origin)).sum(dim=1).to(dtype)
        self.is_fused = centers.is_cuda and dtype == torch.float32 and fused_kernels_work(centers.device)
        if self.is_fused:
            self._origin = origin.to(dtype)
            self._biases = (offsets * (offsets + 2 * (origin - self._origin))).sum(dim=1).to(dtype)

    def labels(self, tile: torch.Tensor) -> torch.Tensor:
        if self.is_fused and tile.numel():
            from flink_gpu.kernels import kmeans_triton

            return kmeans_triton.labels(tile, self._origin, self._weights, self._biases)
        scores = matmul(tile, self._weights.T).add_(self._biases)
        # NumPy's argmin is vectorised, and torch's on the CPU is not.
        return scores.argmin(dim=1) if scores.is_cuda else torch.from_numpy(scores.numpy().argmin(axis=1))

    def sums_and_sizes(self, tile: torch.Tensor) -> torch.Tensor:
        """For each centre, the sum of the rows that are nearest to it, and then their number."""
        k, labels = len(self._centers), self.labels(tile)
        if self.is_fused and tile.numel() and k <= _PRODUCT_CLUSTERS:
            from flink_gpu.kernels import kmeans_triton

            return kmeans_triton.sums_and_sizes(tile, self._origin, labels, k)
        sums = _cluster_sums(tile, labels, k)
        return torch.cat([sums, _counts(labels, k, sums.dtype)[:, None]], dim=1)

    def distances(self, tile: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return torch.linalg.vector_norm(self._centers.index_select(0, labels).sub_(tile), dim=1)


@functools.cache
def fused_kernels_work(device: torch.device) -> bool:
    return fused.works("k-means", device, _agree_with_torch)


def _agree_with_torch(device: torch.device) -> bool:
    from flink_gpu.kernels import kmeans_triton

    generator = torch.Generator().manual_seed(0)
    centers = torch.randn((70, 40), generator=generator, dtype=torch.float32).to(device)
    labels = torch.arange(300, device=device) % len(centers)
    tile, origin = centers[labels] * 1.01, centers[0]
    found = kmeans_triton.labels(
        tile, origin, -2 * (centers - origin), (centers - origin).square().sum(dim=1)
    )
    sums = kmeans_triton.sums_and_sizes(tile, origin, labels, len(centers))
    expected = torch.zeros_like(sums).index_add_(
        0, labels, torch.cat([tile, tile[:, :1] * 0 + 1], 1).double()
    )
    return torch.equal(found, labels) and torch.allclose(sums, expected, rtol=0, atol=1e-4)


def kmeans(
    rows: Rows,
    k: int,
    *,
    init: torch.Tensor | None = None,
    iterations: int | None = None,
    max_iterations: int = 300,
    tolerance: float = 1e-4,
    seed: int = 0,
) -> Clustering:
    """Cluster the rows of a dense matrix.

    It stops when the centres' squared movement is at most `tolerance` times the mean variance of a column.
    With `iterations`, it makes that many rounds instead, or fewer if nothing moves.
    """
    if k > rows.shape[0]:
        raise UsageError(f"k is {k}, but the table has only {rows.shape[0]} rows.")
    if init is not None and init.shape != (k, rows.columns):
        raise UsageError(f"init has shape {tuple(init.shape)}, but {k} centres need {(k, rows.columns)}.")
    rows = rows.kept()
    threshold = 0.0
    if init is None or iterations is None:
        points, weights = _sample(rows, max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_CLUSTER * k), seed)
        if iterations is None:
            threshold = tolerance * _mean_variance(points, weights)
        init = _kmeans_plus_plus(points, weights, k, seed) if init is None else init
    centers = rows.group.broadcast(init.to(rows.device, torch.float64, copy=True))

    for done in range(1, (iterations or max_iterations) + 1):  # noqa: B007
        previous, centers = centers, _next_centers(rows, centers)
        movement = float((centers - previous).square().sum())
        if agree(rows.group, movement <= threshold):
            break
    else:
        if iterations is None:
            raise NumericalError(
                f"k-means did not converge in {max_iterations} iterations: the centres still move by "
                f"{movement:.1e}, and the tolerance allows {threshold:.1e}.\n"
                "Raise max_iterations or tolerance, or pass iterations= for a fixed number of rounds."
            )
    assigner = Assigner(centers, rows.dtype)

    def sizes_and_inertia(tile: torch.Tensor) -> torch.Tensor:
        labels = assigner.labels(tile)
        inertia = assigner.distances(tile, labels).double().square().sum()
        return torch.cat([_counts(labels, k, torch.float64), inertia[None]])

    total = rows.total(sizes_and_inertia, (k + 1,), width=k)
    return Clustering(centers, total[:k].long(), float(total[k]), done)


def _counts(labels: torch.Tensor, k: int, dtype: torch.dtype) -> torch.Tensor:
    # bincount would make the host wait for the GPU.
    ones = torch.ones(len(labels), dtype=dtype, device=labels.device)
    return ones.new_zeros(k).index_add_(0, labels, ones)


def _cluster_sums(tile: torch.Tensor, labels: torch.Tensor, k: int) -> torch.Tensor:
    if tile.is_cuda and k <= _PRODUCT_CLUSTERS:
        members = tile.new_zeros((len(tile), k)).scatter_(1, labels[:, None], 1)
        return matmul(members.T, tile)
    if tile.is_cuda:
        # Atomic additions come in any order, which float64 hides.
        return tile.new_zeros((k, tile.shape[1]), dtype=torch.float64).index_add_(0, labels, tile.double())
    values = tile.numpy()
    entries = (np.ones(len(values), values.dtype), labels.numpy(), np.arange(len(values) + 1))
    return torch.from_numpy(scipy.sparse.csc_array(entries, shape=(k, len(values))) @ values)


def _next_centers(rows: Rows, centers: torch.Tensor) -> torch.Tensor:
    k, assigner = len(centers), Assigner(centers, rows.dtype)
    if assigner.is_fused and k <= _PRODUCT_CLUSTERS:
        # The kernels make nothing as large as their rows, so blocks need not be cut.
        total = rows.group.all_reduce(
            sum(map(assigner.sums_and_sizes, rows), rows.zeros(k, rows.columns + 1))
        )
    else:
        total = rows.total(assigner.sums_and_sizes, (k, rows.columns + 1), width=k)
    require_finite(total, "The table")
    centers = total[:, :-1] / total[:, -1:]
    empty = (total[:, -1] == 0).nonzero()[:, 0]
    if len(empty):
        distances = rows.each(lambda tile: -assigner.distances(tile, assigner.labels(tile)).double(), width=k)
        farthest, _ = _lowest_rows(rows, torch.cat([rows.zeros(0), *distances]), len(empty))
        centers[empty] = farthest[torch.arange(len(empty)) % len(farthest)].double()
    return centers


def _sample(rows: Rows, size: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return up to `size` distinct rows, and how often each occurs."""
    words = rows.columns * rows.dtype.itemsize // 4
    generator = torch.Generator().manual_seed(seed)
    factors = (torch.randint(-(2**62), 2**62, (words,), generator=generator) * 2 + 1).to(rows.device)

    def hashes(tile: torch.Tensor) -> torch.Tensor:
        mixed = tile.contiguous().view(torch.int32).long().mul_(factors).sum(dim=1) + factors[0]
        return (mixed ^ (mixed >> 32)) * 0x2545F4914F6CDD1D

    points, counts = _lowest_rows(rows, torch.cat([factors[:0], *rows.each(hashes, width=4 * words)]), size)
    return require_finite(points, "The table"), counts.double()


def _lowest_rows(rows: Rows, keys: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a row for each of the `size` lowest distinct keys of all ranks, and how many rows share it."""

    def lowest(keys: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        distinct, which = keys.unique(return_inverse=True)
        places = torch.arange(len(keys), device=keys.device)
        first = places.new_zeros(len(distinct)).scatter_reduce_(0, which, places, "amin", include_self=False)
        return first[:size], weights.new_zeros(len(distinct)).index_add_(0, which, weights)[:size]

    places, counts = lowest(keys, torch.ones_like(keys, dtype=torch.int64))
    places, order = places.sort()
    chosen = torch.zeros_like(keys, dtype=torch.bool).index_fill_(0, places, True)
    parts = [block[mask] for mask, block in zip_rows([chosen], rows)]
    points = torch.cat([rows.zeros(0, rows.columns).to(rows.dtype), *parts])
    keys, counts, points = (
        torch.cat(rows.group.all_gather(part)) for part in (keys[places], counts[order], points)
    )
    places, counts = lowest(keys, counts)
    return points[places], counts


def _mean_variance(points: torch.Tensor, weights: torch.Tensor) -> float:
    shares = (weights / weights.sum())[:, None]
    mean = (points * shares).sum(dim=0)
    return float(((points - mean).square() * shares).sum(dim=0).mean())


def _kmeans_plus_plus(points: torch.Tensor, weights: torch.Tensor, k: int, seed: int) -> torch.Tensor:
    if len(points) < k:
        raise DataError(f"k is {k}, but the table has only {len(points)} distinct vectors.\nLower k.")
    centered = points.double() - points.double().mean(dim=0)
    squares = centered.square().sum(dim=1)
    trials = 2 + int(math.log(k))
    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand((k, trials), generator=generator, dtype=torch.float64).to(points.device)
    nearest = torch.full_like(squares, math.inf)
    odds, chosen = weights, []
    for draw in draws:
        running = odds.cumsum(0)
        tried = torch.searchsorted(running, draw * running[-1], right=True).clamp(max=len(points) - 1)
        distances = (squares[tried, None] + squares - 2 * matmul(centered[tried], centered.T)).clamp(min=0)
        distances = torch.minimum(distances, nearest)
        best = (distances * weights).sum(dim=1).argmin(dim=0, keepdim=True)
        nearest = distances[best][0]
        odds = nearest * weights
        chosen.append(tried[best])
    return points[torch.cat(chosen)]
