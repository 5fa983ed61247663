"""Lloyd's k-means, started by greedy k-means++ on a sample.

The sample is chosen by a hash of each row's values, so the result depends on the seed and the data, and not
on the order of the rows or the number of ranks. Outliers join it, since the start must not miss them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from flink_gpu.compute.linalg.block_math import least_by_group
from flink_gpu.compute.linalg.exchange import agree
from flink_gpu.compute.linalg.products import require_finite
from flink_gpu.compute.linalg.row_matrix import RowMatrix, zip_rows
from flink_gpu.errors import DataError, NumericalError, UsageError
from flink_gpu.kernels.kmeans import PRODUCT_CLUSTERS, Assigner, counts, direct_distances
from flink_gpu.kernels.matmul import matmul

_SAMPLE_ROWS = 8192
_SAMPLE_ROWS_PER_CLUSTER = 32
# An outlier is this many times as far from the sample's middle as 99% of the sample are at most.
_OUTLIER_FACTOR = 3
# Below this share of the points' squared lengths, squared distances from a product are mostly rounding.
_TRUSTED_SHARE = 1e-10


@dataclass(frozen=True)
class Clustering:
    """`inertia` is the sum of squared distances from each row to its nearest centre."""

    centers: torch.Tensor
    sizes: torch.Tensor
    inertia: float
    iterations: int


def kmeans(
    rows: RowMatrix,
    k: int,
    *,
    init: torch.Tensor | None = None,
    iterations: int | None = None,
    max_iterations: int = 300,
    tolerance: float = 1e-4,
    seed: int = 0,
) -> Clustering:
    """Cluster the rows of a dense matrix.

    It stops when the centres' squared movement is at most `tolerance` times the mean variance of a column,
    outliers aside. With `iterations`, it makes that many rounds instead, or fewer if nothing moves.
    """
    if k > rows.shape[0]:
        raise UsageError(f"k is {k}, but the table has only {rows.shape[0]} rows.")
    if init is not None and init.shape != (k, rows.columns):
        raise UsageError(f"init has shape {tuple(init.shape)}, but {k} centres need {(k, rows.columns)}.")
    rows = rows.kept()
    threshold = 0.0
    if init is None or iterations is None:
        size = max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_CLUSTER * k)
        points, weights = _sample(rows, size, seed)
        middle = points.median(dim=0).values
        distances = _distances(points, middle)
        radius = _OUTLIER_FACTOR * distances.kthvalue(math.ceil(0.99 * len(points))).values
        usual = distances <= radius
        if iterations is None:
            threshold = tolerance * _mean_variance(points[usual], weights[usual])
        if init is None and len(points) == size:
            outliers, repeats = _outliers(rows, middle, radius, size, seed)
            share = (rows.shape[0] - repeats.sum()) / weights[usual].sum()
            points = torch.cat([points[usual], outliers])
            weights = torch.cat([weights[usual] * share, repeats])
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
        squares, labels = assigner.squared_distances(tile)
        return torch.cat([counts(labels, k), squares.sum()[None]])

    total = rows.total(sizes_and_inertia, (k + 1,), width=k)
    return Clustering(centers, total[:k].long(), float(total[k]), done)


def _next_centers(rows: RowMatrix, centers: torch.Tensor) -> torch.Tensor:
    k, assigner = len(centers), Assigner(centers, rows.dtype)
    if assigner.is_fused and k <= PRODUCT_CLUSTERS:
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
        distances = rows.each(lambda tile: -assigner.squared_distances(tile)[0], width=k)
        farthest, _ = _lowest_rows(rows, torch.cat([rows.zeros(0), *distances]), len(empty))
        centers[empty] = farthest[torch.arange(len(empty)) % len(farthest)].double()
    return centers


def _sample(rows: RowMatrix, size: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return up to `size` distinct rows, and how often each occurs."""
    factors = _hash_factors(rows, seed)
    keys = torch.cat([factors[:0], *rows.each(lambda tile: _hashes(tile, factors), width=4 * len(factors))])
    points, repeats = _lowest_rows(rows, keys, size)
    return require_finite(points, "The table"), repeats.double()


def _outliers(
    rows: RowMatrix, middle: torch.Tensor, radius: torch.Tensor, size: int, seed: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return up to `size` distinct rows beyond `radius`, the farthest first, and how often each occurs."""
    factors = _hash_factors(rows, seed)

    def beyond(tile: torch.Tensor) -> torch.Tensor:
        return tile[_distances(tile, middle) > radius]

    far = torch.cat([middle[None][:0], *rows.each(beyond)])
    # The hash parts rows that are equally far.
    keys = (_hashes(far, factors) >> 33) - (_distances(far, middle).float().view(torch.int32).long() << 32)
    points, repeats = _lowest_rows(replace(rows, read=lambda: [far]), keys, size)
    return require_finite(points, "The table"), repeats.double()


def _distances(points: torch.Tensor, middle: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(points - middle, dim=1)


def _hash_factors(rows: RowMatrix, seed: int) -> torch.Tensor:
    words = rows.columns * rows.dtype.itemsize // 4
    generator = torch.Generator().manual_seed(seed)
    return (torch.randint(-(2**62), 2**62, (words,), generator=generator) * 2 + 1).to(rows.device)


def _hashes(tile: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    mixed = tile.contiguous().view(torch.int32).long().mul_(factors).sum(dim=1) + factors[0]
    return (mixed ^ (mixed >> 32)) * 0x2545F4914F6CDD1D


def _lowest_rows(rows: RowMatrix, keys: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a row for each of the `size` lowest distinct keys of all ranks, and how many rows share it."""

    def lowest(keys: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        distinct, which = keys.unique(return_inverse=True)
        places = torch.arange(len(keys), device=keys.device)
        first = least_by_group(places, which, len(distinct))
        return first[:size], weights.new_zeros(len(distinct)).index_add_(0, which, weights)[:size]

    places, repeats = lowest(keys, torch.ones_like(keys, dtype=torch.int64))
    places, order = places.sort()
    chosen = torch.zeros_like(keys, dtype=torch.bool).index_fill_(0, places, True)
    parts = [block[mask] for mask, block in zip_rows([chosen], rows)]
    points = torch.cat([rows.zeros(0, rows.columns).to(rows.dtype), *parts])
    keys, repeats, points = (
        torch.cat(rows.group.all_gather(part)) for part in (keys[places], repeats[order], points)
    )
    places, repeats = lowest(keys, repeats)
    return points[places], repeats


def _mean_variance(points: torch.Tensor, weights: torch.Tensor) -> float:
    shares = (weights / weights.sum())[:, None]
    mean = (points * shares).sum(dim=0)
    return float(((points - mean).square() * shares).sum(dim=0).mean())


def _kmeans_plus_plus(points: torch.Tensor, weights: torch.Tensor, k: int, seed: int) -> torch.Tensor:
    if len(points) < k:
        raise DataError(f"k is {k}, but the table has only {len(points)} distinct vectors.\nLower k.")
    centered = points.double() - points.median(dim=0).values
    squares = centered.square().sum(dim=1)

    def by_product(tried: torch.Tensor) -> torch.Tensor:
        return (squares[tried, None] + squares - 2 * matmul(centered[tried], centered.T)).clamp(min=0)

    chosen, cost = _greedy_choice(by_product, weights, k, seed)
    if cost < _TRUSTED_SHARE * (squares * weights).sum():
        chosen, _ = _greedy_choice(
            lambda at: direct_distances(centered[at], centered).square(), weights, k, seed
        )
    return points[chosen]


def _greedy_choice(
    squares_from: Callable[[torch.Tensor], torch.Tensor], weights: torch.Tensor, k: int, seed: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the places of `k` points, and the weighted sum of all points' squared distances to them."""
    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand((k, 2 + int(math.log(k))), generator=generator, dtype=torch.float64).to(weights.device)
    nearest = torch.full_like(weights, math.inf)
    odds, chosen = weights, []
    for draw in draws:
        running = odds.cumsum(0)
        tried = torch.searchsorted(running, draw * running[-1], right=True).clamp(max=len(weights) - 1)
        distances = torch.minimum(squares_from(tried), nearest)
        best = (distances * weights).sum(dim=1).argmin(dim=0, keepdim=True)
        nearest = distances[best][0]
        odds = nearest * weights
        chosen.append(tried[best])
    return torch.cat(chosen), odds.sum()
