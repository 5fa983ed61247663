"""Alternating least squares, for explicit ratings and for implicit feedback (Hu, Koren and Volinsky, 2008).

Each rank owns a range of the users and a range of the items, with all their ratings, and holds both factor
matrices whole. Rows with about as many ratings are padded into batches and solved together.

Shapes: B rows of a batch, L ratings in a row, F unknowns in a row.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import compress

import torch

from flink_gpu.compute.linalg.block_math import Shelf
from flink_gpu.compute.linalg.exchange import Entries, collect_rows, reduce_integer
from flink_gpu.compute.linalg.sparse import Csr
from flink_gpu.compute.linalg.threads import map_tiles
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import DataError, NumericalError
from flink_gpu.kernels.matmul import matmul
from flink_gpu.kernels.precision import float32_products

# Own rows [B], their rating counts [B], whom they rated [B, L], and the ratings [B, L].
RatingBatch = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]

_BATCH_VALUES = {"cpu": 1 << 19, "cuda": 1 << 25}
# An explicit row is regularised as if it had this many more ratings, so one rating cannot make a favourite.
_PRIOR_RATINGS = 20


@dataclass(frozen=True, kw_only=True)
class AlsSettings:
    rank: int = 32
    iterations: int = 10
    regularization: float = 0.1
    implicit: bool = False
    alpha: float = 1.0
    seed: int = 0


@dataclass(frozen=True)
class Solution:
    """A score is `mean + user_biases[u] + item_biases[i] + users[u] @ items[i]`."""

    users: torch.Tensor
    items: torch.Tensor
    user_biases: torch.Tensor
    item_biases: torch.Tensor
    mean: float


def als(
    group: Group,
    device: torch.device,
    read: Callable[[], Iterable[Entries]],
    shape: tuple[int, int],
    settings: AlsSettings,
) -> Solution:
    """Fit float32 factors to the (user, item, rating) blocks that `read` yields on each rank."""
    totals = torch.zeros(2, dtype=torch.float64)
    for _, _, ratings in read():
        totals += torch.tensor([float(ratings.sum(dtype=torch.float64)), len(ratings)], dtype=torch.float64)
    total, count = group.all_reduce(totals).tolist()
    if count == 0:
        raise DataError("There are no ratings to learn from: the table is empty.")
    if not math.isfinite(total):
        raise DataError("A rating is NaN or infinite.\nFilter out or replace such ratings.")
    mean = 0.0 if settings.implicit else total / count

    def centered() -> Iterator[Entries]:
        """Without the mean, float32 holds what tells ratings apart."""
        return ((u, i, (r.double() - mean).float()) for u, i, r in read())

    by_user = _Side(group, device, centered, shape, settings)
    by_item = _Side(group, device, lambda: ((i, u, r) for u, i, r in centered()), shape[::-1], settings)
    # The last column of an explicit model's rows is the bias.
    width = settings.rank + (not settings.implicit)
    generator = torch.Generator().manual_seed(settings.seed)
    users = torch.randn((shape[0], width), generator=generator, dtype=torch.float32) / math.sqrt(
        settings.rank
    )
    users[:, settings.rank :] = 0
    users = users.to(device)
    for _ in range(settings.iterations):
        items = by_item.solve(users)
        users = by_user.solve(items)
    rank = settings.rank
    return Solution(users[:, :rank], items[:, :rank], users[:, rank:].sum(1), items[:, rank:].sum(1), mean)


class _Side:
    """This rank's users, or its items, with their ratings."""

    def __init__(
        self,
        group: Group,
        device: torch.device,
        read: Callable[[], Iterable[Entries]],
        shape: tuple[int, int],
        settings: AlsSettings,
    ) -> None:
        self._group, self._device, self._settings = group, device, settings
        matrix = self._own_rows(read, shape)
        # Repeated events add up to one confidence; repeated ratings are separate observations.
        matrix = matrix.summed() if settings.implicit else matrix
        self._count = len(matrix)
        self._batch_ratings = max(1, _BATCH_VALUES[device.type] // (settings.rank + 2))
        self._batches = Shelf(device, self._pad(matrix))

    def _own_rows(self, read: Callable[[], Iterable[Entries]], shape: tuple[int, int]) -> Csr:
        """Deal out ranges of rows of about equal work, and return this rank's on the host."""
        group, row_cost = self._group, 2 * self._settings.rank
        counts = torch.zeros(shape[0], dtype=torch.int64, device=self._device)
        if group.size > 1:
            for rows, _, _ in read():
                counts += torch.bincount(rows, minlength=shape[0])
        work = (group.all_reduce(counts).cpu() + row_cost).cumsum(0)
        cuts = torch.searchsorted(work, work[-1] * torch.arange(1, group.size) // group.size)
        return collect_rows(group, read(), [0, *cuts.tolist(), shape[0]], shape[1], torch.float32)

    def _pad(self, matrix: Csr) -> Iterator[RatingBatch]:
        lengths, order = matrix.offsets.diff().long().sort(stable=True)
        start = int((lengths == 0).sum())
        while start < len(order):
            longest = int(lengths[start]) * 5 // 4 + 2
            most_rows = max(1, self._batch_ratings // max(longest, self._settings.rank))
            stop = min(start + most_rows, int(torch.searchsorted(lengths, longest, right=True)))
            rows, counts = order[start:stop], lengths[start:stop]
            places = torch.arange(int(counts[-1]))
            padding = places >= counts[:, None]
            entries = (matrix.offsets[rows, None] + places).masked_fill(padding, 0)
            # Padding points at a row of zeros after the other side's factors.
            others = matrix.indices[entries].masked_fill(padding, matrix.columns)
            yield rows, counts, others, matrix.values[entries].masked_fill(padding, 0)
            start = stop

    def solve(self, others: torch.Tensor) -> torch.Tensor:
        """Return the best rows for this side, from all ranks, given the other side's."""
        settings = self._settings
        if settings.implicit:
            features = others
            shared = matmul(others.double().T, others.double()).to(others.dtype)
        else:
            # A constant feature fits the bias; the last column is what the rating is measured from.
            features = torch.cat([others[:, :-1], torch.ones_like(others[:, :1]), others[:, -1:]], dim=1)
            shared = None
        features = torch.cat([features, torch.zeros_like(features[:1])])
        own = others.new_zeros((self._count, others.shape[1]))

        def solve(batches: Iterable[RatingBatch], dtype: torch.dtype) -> list[bool]:
            """Say which batches failed, with one wait for the device."""
            failures = [own.new_zeros((), dtype=torch.bool)]
            solver = partial(self._solve_batch, features=features, shared=shared, dtype=dtype)
            for rows, solutions, failed in map_tiles(solver, batches, self._device):
                own[rows] = solutions
                failures.append(failed)
            return torch.stack(failures).tolist()[1:]

        # float32 nearly always serves; a system that its rounding has spoilt is formed again in float64.
        with float32_products(self._device, "fp32"):
            spoilt = solve(self._batches, torch.float32)
        is_singular = any(spoilt) and any(solve(compress(self._batches, spoilt), torch.float64))
        if reduce_integer(self._group, is_singular or not own.isfinite().all(), "max"):
            raise NumericalError(
                "ALS met a singular system: the ratings do not determine every factor.\n"
                "Raise regularization, lower rank, or scale very large ratings down."
            )
        return torch.cat(self._group.all_gather(own))

    def _solve_batch(
        self, batch: RatingBatch, features: torch.Tensor, shared: torch.Tensor | None, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        rows, counts, others_BL, ratings_BL = batch
        settings, step = self._settings, self._batch_ratings
        prior = 0 if settings.implicit else _PRIOR_RATINGS
        parts = zip(others_BL.split(step, dim=1), ratings_BL.to(dtype).split(step, dim=1), strict=True)
        systems = (self._normal_equations(features, *part) for part in parts)
        left_BFF, right_BF1 = next(systems)
        for more_left, more_right in systems:
            left_BFF += more_left
            right_BF1 += more_right
        if shared is not None:
            left_BFF += shared
        left_BFF.diagonal(dim1=1, dim2=2).add_(settings.regularization * (counts + prior)[:, None])
        factor_BFF, status_B = torch.linalg.cholesky_ex(left_BFF)
        pivots_BF = factor_BFF.diagonal(dim1=1, dim2=2).square() / left_BFF.diagonal(dim1=1, dim2=2)
        failed = status_B.any() | ~(pivots_BF.min() >= math.sqrt(torch.finfo(dtype).eps))
        return rows, torch.cholesky_solve(right_BF1, factor_BFF)[:, :, 0].float(), failed

    def _normal_equations(
        self, features: torch.Tensor, others_BL: torch.Tensor, ratings_BL: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rated_BLF = (
            features.index_select(0, others_BL.flatten()).view(*others_BL.shape, -1).to(ratings_BL.dtype)
        )
        if self._settings.implicit:
            extra_BL = self._settings.alpha * ratings_BL.abs()
            targets_BL = (1 + extra_BL) * (ratings_BL > 0)
            left_BFF = _stacked((rated_BLF * extra_BL[:, :, None]).mT, rated_BLF)
            return left_BFF, _stacked(rated_BLF.mT, targets_BL[:, :, None])
        # With the targets as the last column, one product gives both sides.
        rated_BLF[:, :, -1] = ratings_BL - rated_BLF[:, :, -1]
        both = _stacked(rated_BLF[:, :, :-1].mT, rated_BLF)
        return both[:, :, :-1], both[:, :, -1:]


def _stacked(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """A gang has its process to itself, so torch's float32 serves where `matmul` takes float64."""
    return torch.bmm(left, right) if left.is_cuda and left.shape[2] > 1 else matmul(left, right)
