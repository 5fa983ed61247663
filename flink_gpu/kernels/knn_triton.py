"""The fused kernel of knn_bounds.py: tensor-core scores go straight into their groups' maxima."""

import torch
import triton
import triton.language as tl

from flink_gpu.kernels.score_terms import GROUP, Terms

ROW_TILE = 128
WIDTH_TILE = 32
# A few queries are bound by memory, and a wide tile of them would only multiply zeros.
# A wider tile of many would not fit the registers.
FEW_QUERIES, MANY_QUERIES = 16, 64


# Triton would otherwise compile again whenever a count, or the place of a slice, changes its divisors.
@triton.jit(
    do_not_specialize=["query_count", "row_count", "out_stride"],
    do_not_specialize_on_alignment=["slacks", "out"],
)
def bounds_kernel(
    queries: tl.tensor,
    slacks: tl.tensor,
    rows: tl.tensor,
    norms: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    center: tl.tensor,
    out: tl.tensor,
    query_count: tl.tensor,
    row_count: tl.tensor,
    out_stride: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    ROW_TILE: tl.constexpr,
    WIDTH_TILE: tl.constexpr,
) -> None:
    # Neighbouring programs share their rows, which then come from memory once.
    query_tiles = tl.cdiv(query_count, QUERY_TILE)
    row_tile = (tl.program_id(0) // query_tiles).to(tl.int64)
    query = (tl.program_id(0) % query_tiles).to(tl.int64) * QUERY_TILE + tl.arange(0, QUERY_TILE)
    row = row_tile * ROW_TILE + tl.arange(0, ROW_TILE)
    is_query = query < query_count
    is_row = row < row_count

    dots = tl.zeros((ROW_TILE, QUERY_TILE), tl.float32)
    for start in range(0, WIDTH, WIDTH_TILE):
        column = start + tl.arange(0, WIDTH_TILE)
        is_column = column < WIDTH
        left = tl.load(
            rows + row[:, None] * WIDTH + column[None, :], is_row[:, None] & is_column[None, :], 0.0
        )
        if center is not None:
            left -= tl.load(center + column, is_column, 0.0)[None, :]
        right = tl.load(
            queries + query[None, :] * WIDTH + column[:, None], is_query[None, :] & is_column[:, None], 0.0
        )
        # One TF32 product cannot tell apart the rows of a cluster that lies far from the others.
        dots = tl.dot(left, right, dots, input_precision="tf32x3")

    if scales is not None:
        dots *= tl.load(scales + row, is_row, 0.0)[:, None]
    dots += tl.load(norms + row, is_row, 0.0)[:, None] * tl.load(slacks + query, is_query, 0.0)[None, :]
    if biases is not None:
        bias = tl.load(biases + row, is_row, 0.0)
        dots += bias[:, None]
        is_row &= bias > float("-inf")
    dots = tl.where(is_row[:, None], dots, float("-inf"))

    highest = tl.max(tl.reshape(dots, (ROW_TILE // GROUP, GROUP, QUERY_TILE)), axis=1)
    group = row_tile * (ROW_TILE // GROUP) + tl.arange(0, ROW_TILE // GROUP)
    is_group = group * GROUP < row_count
    tl.store(
        out + query[None, :] * out_stride + group[:, None], highest, is_group[:, None] & is_query[None, :]
    )


def write_bounds(
    queries_QD: torch.Tensor,
    slacks_Q: torch.Tensor,
    rows_ND: torch.Tensor,
    terms: Terms,
    out_QG: torch.Tensor,
    group: int = GROUP,
) -> None:
    (queries, width), rows = queries_QD.shape, len(rows_ND)
    query_tile = FEW_QUERIES if queries <= 2 * FEW_QUERIES else MANY_QUERIES
    with torch.cuda.device_of(queries_QD):
        bounds_kernel[(triton.cdiv(queries, query_tile) * triton.cdiv(rows, ROW_TILE),)](
            *(queries_QD.contiguous(), slacks_Q.contiguous(), rows_ND.contiguous()),
            *(terms.norms_N, terms.scales_N, terms.biases_N, terms.center_D),
            *(out_QG, queries, rows, out_QG.stride(0)),
            WIDTH=width,
            GROUP=group,
            QUERY_TILE=query_tile,
            ROW_TILE=ROW_TILE,
            WIDTH_TILE=WIDTH_TILE,
            num_warps=4 if query_tile == FEW_QUERIES else 8,
            num_stages=2,
            enable_fp_fusion=True,
        )
