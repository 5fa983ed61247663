"""QR of a tall, thin matrix by Householder reflections on tiles, then on their stacked R factors (TSQR).

It never forms AᵀA, so it is as stable as LAPACK's QR of the whole matrix.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal

import torch

from flink_gpu.compute.linalg import block_math
from flink_gpu.compute.linalg.block_math import HOST, Shelf, Tile
from flink_gpu.compute.linalg.products import require_finite
from flink_gpu.compute.linalg.row_matrix import RowMatrix
from flink_gpu.compute.linalg.threads import map_tiles
from flink_gpu.errors import UsageError
from flink_gpu.kernels.matmul import matmul


def qr(rows: RowMatrix) -> tuple[RowMatrix, torch.Tensor]:
    """Return Q, dense and laid out like `rows`, and R in float64, with no negative on its diagonal."""
    count, columns = rows.shape
    if count < columns:
        raise UsageError(
            f"qr needs at least as many rows as columns, but the matrix is {count} x {columns}.\n"
            "Factorise its transpose instead."
        )
    tile_qs: Shelf[torch.Tensor] = Shelf(rows.device)
    tile_rs = [torch.empty((0, columns), dtype=torch.float64)]
    for tile_q, tile_r in _factor_tiles(rows, "reduced"):
        tile_qs.add(tile_q.to(rows.dtype))
        tile_rs.append(tile_r.to(HOST))
    rank_q, rank_r = torch.linalg.qr(torch.cat(tile_rs))
    rank_rs = rows.group.all_gather(rank_r)
    top_q, r = torch.linalg.qr(require_finite(torch.cat(rank_rs)))
    signs = torch.where(r.diagonal() < 0, -1, 1)
    own_q = top_q.split([len(part) for part in rank_rs])[rows.group.rank]
    turns = matmul(rank_q, own_q * signs).to(rows.dtype).split([len(part) for part in tile_rs])[1:]

    def read() -> Iterable[torch.Tensor]:
        pairs = zip(tile_qs, turns, strict=True)
        return map_tiles(lambda pair: matmul(pair[0], pair[1].to(rows.device)), pairs, rows.device)

    return replace(rows, sparse=False, read=read, derived=True), (r * signs[:, None]).to(rows.device)


def r_factor(rows: RowMatrix) -> torch.Tensor:
    """Return R alone, square and in float64, in one pass that keeps nothing."""
    parts = [rows.zeros(0, rows.columns)]
    for _, tile_r in _factor_tiles(rows, "r"):
        parts.append(tile_r)
        if len(parts) > 8:
            parts = [torch.linalg.qr(torch.cat(parts), mode="r").R]
    parts = [*rows.group.all_gather(torch.cat(parts)), rows.zeros(rows.columns, rows.columns)]
    return torch.linalg.qr(require_finite(torch.cat(parts)), mode="r").R


def _factor_tiles(
    rows: RowMatrix, mode: Literal["reduced", "r"]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    def factor(tile: Tile) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.linalg.qr(block_math.dense(tile).double(), mode=mode)

    return rows.each(factor, width=2 * rows.columns, least_rows=16 * rows.columns)
