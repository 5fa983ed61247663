"""Products and sums over all rows. Tiles are multiplied in the input's type and added up in float64."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import scipy.sparse
import torch

from flink_gpu.compute.linalg import block_math
from flink_gpu.compute.linalg.row_matrix import RowMatrix, zip_rows
from flink_gpu.compute.linalg.sparse import Csr
from flink_gpu.compute.linalg.threads import map_tiles
from flink_gpu.errors import DataError
from flink_gpu.kernels import scatter

_GRAM_TILE_VALUES = 1 << 21


def gram(rows: RowMatrix) -> torch.Tensor:
    """Return AᵀA of a dense matrix."""
    # Nothing else reads the tile, so it need not fit a cache, and syrk is faster on tall ones.
    tall = _GRAM_TILE_VALUES // max(1, rows.columns)

    def product(tile: torch.Tensor) -> torch.Tensor:
        totals = scatter.shifted_sums(tile, tile.new_zeros(rows.columns))
        return block_math.transposed_times(tile, tile) if totals is None else totals[:-1]

    return rows.total(product, (rows.columns, rows.columns), least_rows=tall)


def cross(left: RowMatrix, right: RowMatrix) -> torch.Tensor:
    """Return AᵀB for two matrices of one layout and type, at least one of them dense."""
    if right.sparse:
        return cross(right, left).T
    total = left.zeros(left.columns, right.columns)
    pairs = zip_rows(left.tiles(right.columns, least_rows=4 * left.columns), right)
    for part in map_tiles(lambda pair: block_math.transposed_times(*pair), pairs, left.device):
        total += part
    return left.group.all_reduce(total)


def sparse_cross(left: RowMatrix, right: RowMatrix) -> Csr:
    """Return AᵀB, itself sparse, for two sparse matrices of one layout."""

    def product(pair: tuple[Csr, Csr]) -> Any:
        one, other = (block.to(torch.float64).scipy for block in pair)
        return one.T @ other

    nothing = scipy.sparse.csr_array((left.columns, right.columns))
    own = sum(map_tiles(product, zip_rows(left, right), left.device), nothing)
    return Csr.from_scipy(sum(left.group.all_gather_objects(own), nothing)).to(left.device)


def column_sums(rows: RowMatrix, squared: bool = False) -> torch.Tensor:
    return rows.total(lambda tile: block_math.sums(tile, 0, squared), (rows.columns,))


@dataclass(frozen=True)
class Moments:
    """`scatter` is the Gram matrix of the centred rows: the covariance times `count - 1`."""

    count: int
    mean: torch.Tensor
    scatter: torch.Tensor


def moments(rows: RowMatrix) -> Moments:
    """Return the mean and scatter of a dense matrix, in one pass, however far it lies from the origin."""
    count, columns = rows.shape
    sample = rows.zeros(columns + 1)
    for tile in itertools.islice(rows.tiles(), 1):
        sample[:-1], sample[-1] = block_math.sums(tile, 0), len(tile)
    rows.group.all_reduce(sample)
    shift = (sample[:-1] / sample[-1].clamp(min=1)).to(rows.dtype)

    def shifted_sums(tile: torch.Tensor) -> torch.Tensor:
        if (totals := scatter.shifted_sums(tile, shift)) is not None:
            return totals
        tile = tile - shift
        return torch.cat(
            [block_math.transposed_times(left, tile) for left in (tile, tile.new_ones((len(tile), 1)))]
        )

    total = rows.total(shifted_sums, (columns + 1, columns))
    rest = total[-1] / max(1, count)
    return Moments(count, shift + rest, total[:-1] - count * torch.outer(rest, rest))


def require_finite(result: torch.Tensor, subject: str = "The matrix") -> torch.Tensor:
    """Check a result that every rank holds, into which any NaN or infinity of the input has spread."""
    if not result.isfinite().all():
        raise DataError(
            f"{subject} holds NaN or infinity, or values so large that their squares overflow.\n"
            "Filter out or replace those values."
        )
    return result
