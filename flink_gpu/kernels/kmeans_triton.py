"""kernels/kmeans.py in Triton. The tensor-core kernels store neither scores nor a matrix of members.

Shapes: N rows, K centres, D values in a vector.
"""

import torch
import triton
import triton.language as tl

from flink_gpu.kernels.score_terms import Scoring

ROW_TILE, CENTER_TILE, WIDTH_TILE = 128, 64, 32
SUMMED_ROWS, SUM_ROW_TILE, SUM_WIDTH_TILE = 2048, 32, 128


@triton.jit(do_not_specialize=["count", "centers"])
def label_kernel(
    rows: tl.tensor,
    origin: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    lengths: tl.tensor,
    out_labels: tl.tensor,
    count: tl.tensor,
    centers: tl.tensor,
    longest: tl.tensor,
    error: tl.tensor,
    least_slack: tl.tensor,
    WIDTH: tl.constexpr,
    ROW_TILE: tl.constexpr,
    CENTER_TILE: tl.constexpr,
    WIDTH_TILE: tl.constexpr,
) -> None:
    """Give each row the centre of the lowest score, or -1 where rounding may have decided between two."""
    row = tl.program_id(0).to(tl.int64) * ROW_TILE + tl.arange(0, ROW_TILE)
    is_row = row < count
    lowest = tl.full((ROW_TILE,), float("inf"), tl.float32)
    second = lowest
    squares = tl.zeros((ROW_TILE,), tl.float32)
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
            if first == 0:
                squares += tl.sum(left * left, axis=1)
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
        others = tl.where(tl.arange(0, CENTER_TILE)[None, :] == place[:, None], float("inf"), scores)
        second = tl.minimum(tl.minimum(second, tl.min(others, axis=1)), tl.maximum(lowest, low))
        labels = tl.where((low < lowest) & (first + place < centers), first + place, labels)
        lowest = tl.minimum(lowest, low)
        first += CENTER_TILE
    twice = 2 * tl.sqrt(squares)
    reach = tl.minimum(twice + tl.load(lengths + labels), longest)
    is_sure = second - lowest > error * reach * (twice + reach) + least_slack
    tl.store(out_labels + row, tl.where(is_sure, labels, -1).to(tl.int64), is_row)


@triton.jit(do_not_specialize=["count", "centers"])
def settle_kernel(
    rows: tl.tensor,
    exact_centers: tl.tensor,
    labels: tl.tensor,
    count: tl.tensor,
    centers: tl.tensor,
    WIDTH: tl.constexpr,
    ROW_TILE: tl.constexpr,
    CENTER_TILE: tl.constexpr,
    WIDTH_TILE: tl.constexpr,
) -> None:
    """Give each row whose label is -1 the first centre at the least distance, from differences in float64."""
    first_row = tl.program_id(0).to(tl.int64) * ROW_TILE
    place = tl.arange(0, ROW_TILE)
    is_row = first_row + place < count
    own = tl.load(labels + first_row + place, is_row, 0)
    doubtful = tl.min(tl.where(own < 0, place, ROW_TILE), axis=0)
    while doubtful < ROW_TILE:
        lowest = tl.full((CENTER_TILE,), float("inf"), tl.float64)
        best = tl.zeros((CENTER_TILE,), tl.int64)
        first = 0
        while first < centers:
            center = first + tl.arange(0, CENTER_TILE).to(tl.int64)
            squares = tl.zeros((CENTER_TILE,), tl.float64)
            for start in range(0, WIDTH, WIDTH_TILE):
                column = start + tl.arange(0, WIDTH_TILE)
                is_column = column < WIDTH
                values = tl.load(rows + (first_row + doubtful) * WIDTH + column, is_column, 0.0)
                gaps = tl.load(
                    exact_centers + center[:, None] * WIDTH + column[None, :],
                    (center < centers)[:, None] & is_column[None, :],
                    0.0,
                )
                gaps -= values.to(tl.float64)[None, :]
                squares += tl.sum(gaps * gaps, axis=1)
            is_nearer = (squares < lowest) & (center < centers)
            lowest, best = tl.where(is_nearer, squares, lowest), tl.where(is_nearer, center, best)
            first += CENTER_TILE
        nearest = tl.min(tl.where(lowest == tl.min(lowest, axis=0), best, centers), axis=0)
        own = tl.where(place == doubtful, nearest, own)
        doubtful = tl.min(tl.where(own < 0, place, ROW_TILE), axis=0)
    tl.store(labels + first_row + place, own, is_row)


@triton.jit(do_not_specialize=["count", "centers"])
def sum_kernel(
    rows: tl.tensor,
    rounded_centers: tl.tensor,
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
    """For one stretch of rows, write each centre's sum of `row - centre`, and then its number of rows.

    Those differences are small wherever the cluster lies, so float32 holds their sum.
    """
    stretch = tl.program_id(0).to(tl.int64)
    center = tl.program_id(1) * CENTER_TILE + tl.arange(0, CENTER_TILE)
    column = tl.program_id(2) * WIDTH_TILE + tl.arange(0, WIDTH_TILE)
    is_column = column < WIDTH
    sums = tl.zeros((CENTER_TILE, WIDTH_TILE), tl.float32)
    sizes = tl.zeros((CENTER_TILE,), tl.float32)
    for start in range(0, SUMMED_ROWS, ROW_TILE):
        row = stretch * SUMMED_ROWS + start + tl.arange(0, ROW_TILE)
        is_row = row < count
        label = tl.load(labels + row, is_row, -1)
        members = (label[None, :] == center[:, None]).to(tl.float32)
        is_value = is_row[:, None] & is_column[None, :]
        values = tl.load(rows + row[:, None] * WIDTH + column[None, :], is_value, 0.0)
        values -= tl.load(rounded_centers + label[:, None] * WIDTH + column[None, :], is_value, 0.0)
        sums = tl.dot(members, values, sums, input_precision="tf32x3")
        sizes += tl.sum(members, axis=1)
    places = out_sums + (stretch * centers + center) * (WIDTH + 1)
    tl.store(places[:, None] + column[None, :], sums, (center < centers)[:, None] & is_column[None, :])
    tl.store(places + WIDTH, sizes, center < centers)


def labels(rows_ND: torch.Tensor, centers_KD: torch.Tensor, scoring: Scoring) -> torch.Tensor:
    """The rows are float32, and the centres float64."""
    rows_ND, (count, width), k = rows_ND.contiguous(), rows_ND.shape, len(centers_KD)
    labels_N = rows_ND.new_empty(count, dtype=torch.int64)
    grid = (triton.cdiv(count, ROW_TILE),)
    sizes = {"WIDTH": width, "ROW_TILE": ROW_TILE, "CENTER_TILE": CENTER_TILE, "WIDTH_TILE": WIDTH_TILE}
    with torch.cuda.device_of(rows_ND):
        label_kernel[grid](
            *(rows_ND, scoring.origin_D, scoring.weights_KD, scoring.biases_K, scoring.lengths_K, labels_N),
            *(count, k, scoring.longest, scoring.error, scoring.least_slack),
            **sizes,
            num_warps=8,
            num_stages=2,
            enable_fp_fusion=True,
        )
        settle_kernel[grid](rows_ND, centers_KD, labels_N, count, k, **sizes)
    return labels_N


def sums_and_sizes(rows_ND: torch.Tensor, rounded_KD: torch.Tensor, labels_N: torch.Tensor) -> torch.Tensor:
    """Each float32 centre's sum of rows, then their number, in float64. With no atomics, it is repeatable."""
    (count, width), k = rows_ND.shape, len(rounded_KD)
    grid = (triton.cdiv(count, SUMMED_ROWS), triton.cdiv(k, CENTER_TILE), triton.cdiv(width, SUM_WIDTH_TILE))
    parts = rows_ND.new_empty((grid[0], k, width + 1))
    with torch.cuda.device_of(rows_ND):
        sum_kernel[grid](
            *(rows_ND.contiguous(), rounded_KD, labels_N, parts, count, k),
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
    total[:, :-1].addcmul_(total[:, -1:], rounded_KD)
    return total
