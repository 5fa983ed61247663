"""A round of k-means in two tensor-core kernels, which store neither scores nor a matrix of members.

Both measure rows from an origin near the data, which keeps the digits that an offset would take.
Shapes: N rows, K centres, D values in a vector.
"""

import torch
import triton
import triton.language as tl

ROW_TILE, CENTER_TILE, WIDTH_TILE = 128, 64, 32
SUMMED_ROWS, SUM_ROW_TILE, SUM_WIDTH_TILE = 2048, 32, 128


@triton.jit(do_not_specialize=["count", "centers"])
def label_kernel(
    rows: tl.tensor,
    origin: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    out_labels: tl.tensor,
    count: tl.tensor,
    centers: tl.tensor,
    WIDTH: tl.constexpr,
    ROW_TILE: tl.constexpr,
    CENTER_TILE: tl.constexpr,
    WIDTH_TILE: tl.constexpr,
) -> None:
    """Give each row the first centre with the lowest `(row - origin) . weights + bias`."""
    row = tl.program_id(0).to(tl.int64) * ROW_TILE + tl.arange(0, ROW_TILE)
    is_row = row < count
    lowest = tl.full((ROW_TILE,), float("inf"), tl.float32)
    labels = tl.zeros((ROW_TILE,), tl.int32)
    first = 0
    while first < centers:
        center = first + tl.arange(0, CENTER_TILE).to(tl.int64)
        is_center = center < centers
        scores = tl.zeros((ROW_TILE, CENTER_TILE), tl.float32)
        for start in range(0, WIDTH, WIDTH_TILE):
            column = start + tl.arange(0, WIDTH_TILE)
            is_column = column < WIDTH
            left = tl.load(
                rows + row[:, None] * WIDTH + column[None, :], is_row[:, None] & is_column[None, :], 0.0
            )
            left -= tl.load(origin + column, is_column, 0.0)[None, :]
            right = tl.load(
                weights + center[None, :] * WIDTH + column[:, None],
                is_center[None, :] & is_column[:, None],
                0.0,
            )
            scores = tl.dot(left, right, scores, input_precision="tf32x3")
        scores += tl.load(biases + center, is_center, float("inf"))[None, :]
        # A minimum over NaNs has no defined place.
        scores = tl.where(scores == scores, scores, float("inf"))
        low, place = tl.min(scores, axis=1, return_indices=True, return_indices_tie_break_left=True)
        labels = tl.where((low < lowest) & (first + place < centers), first + place, labels)
        lowest = tl.minimum(lowest, low)
        first += CENTER_TILE
    tl.store(out_labels + row, labels.to(tl.int64), is_row)


@triton.jit(do_not_specialize=["count", "centers"])
def sum_kernel(
    rows: tl.tensor,
    origin: tl.tensor,
    labels: tl.tensor,
    out_sums: tl.tensor,
    count: tl.tensor,
    centers: tl.tensor,
    WIDTH: tl.constexpr,
    SUMMED_ROWS: tl.constexpr,
    ROW_TILE: tl.constexpr,
    CENTER_TILE: tl.constexpr,
    WIDTH_TILE: tl.constexpr,
) -> None:
    """For one stretch of rows, write each centre's sum of `row - origin`, and then its number of rows."""
    stretch = tl.program_id(0).to(tl.int64)
    center = tl.program_id(1) * CENTER_TILE + tl.arange(0, CENTER_TILE)
    column = tl.program_id(2) * WIDTH_TILE + tl.arange(0, WIDTH_TILE)
    is_column = column < WIDTH
    offset = tl.load(origin + column, is_column, 0.0)
    sums = tl.zeros((CENTER_TILE, WIDTH_TILE), tl.float32)
    sizes = tl.zeros((CENTER_TILE,), tl.float32)
    for start in range(0, SUMMED_ROWS, ROW_TILE):
        row = stretch * SUMMED_ROWS + start + tl.arange(0, ROW_TILE)
        is_row = row < count
        members = (tl.load(labels + row, is_row, -1)[None, :] == center[:, None]).to(tl.float32)
        values = tl.load(
            rows + row[:, None] * WIDTH + column[None, :], is_row[:, None] & is_column[None, :], 0.0
        )
        sums = tl.dot(members, values - offset[None, :], sums, input_precision="tf32x3")
        sizes += tl.sum(members, axis=1)
    places = out_sums + (stretch * centers + center) * (WIDTH + 1)
    tl.store(places[:, None] + column[None, :], sums, (center < centers)[:, None] & is_column[None, :])
    tl.store(places + WIDTH, sizes, center < centers)


def labels(
    rows_ND: torch.Tensor, origin_D: torch.Tensor, weights_KD: torch.Tensor, biases_K: torch.Tensor
) -> torch.Tensor:
    count, width = rows_ND.shape
    labels_N = rows_ND.new_empty(count, dtype=torch.int64)
    with torch.cuda.device_of(rows_ND):
        label_kernel[(triton.cdiv(count, ROW_TILE),)](
            *(rows_ND.contiguous(), origin_D, weights_KD.contiguous(), biases_K, labels_N),
            *(count, len(biases_K)),
            WIDTH=width,
            ROW_TILE=ROW_TILE,
            CENTER_TILE=CENTER_TILE,
            WIDTH_TILE=WIDTH_TILE,
            num_warps=8,
            num_stages=2,
            enable_fp_fusion=True,
        )
    return labels_N


def sums_and_sizes(
    rows_ND: torch.Tensor, origin_D: torch.Tensor, labels_N: torch.Tensor, k: int
) -> torch.Tensor:
    """Each centre's sum of rows, then their number, in float64. With no atomics, it is repeatable."""
    count, width = rows_ND.shape
    grid = (triton.cdiv(count, SUMMED_ROWS), triton.cdiv(k, CENTER_TILE), triton.cdiv(width, SUM_WIDTH_TILE))
    parts = rows_ND.new_empty((grid[0], k, width + 1))
    with torch.cuda.device_of(rows_ND):
        sum_kernel[grid](
            *(rows_ND.contiguous(), origin_D, labels_N, parts, count, k),
            WIDTH=width,
            SUMMED_ROWS=SUMMED_ROWS,
            ROW_TILE=SUM_ROW_TILE,
            CENTER_TILE=CENTER_TILE,
            WIDTH_TILE=SUM_WIDTH_TILE,
            num_warps=8,
            num_stages=2,
            enable_fp_fusion=True,
        )
    total = parts.sum(dim=0, dtype=torch.float64)
    total[:, :-1].addcmul_(total[:, -1:], origin_D.double())
    return total
