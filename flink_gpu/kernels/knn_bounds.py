"""For each query and each group of neighbouring corpus rows, a score that no row of the group exceeds.

A pair's score is `dot * scale + bias`. All versions add a bound on the dot product's rounding error, so a
group's bound may be a little too high and never too low.

Shapes: Q queries, N rows, G groups, D values in a vector.
"""

from __future__ import annotations

import functools
import math

import torch

from flink_gpu.kernels import fused, host
from flink_gpu.kernels.matmul import matmul
from flink_gpu.kernels.score_terms import GROUP, Terms

_TILE_SCORES = {"cpu": 1 << 19, "cuda": 1 << 26}
_FEWEST_HOST_QUERIES, _WIDEST_ON_HOST = 24, 256
# Less is not worth a compiler's run.
_FEWEST_HOST_PRODUCTS = 1 << 24


def group_count(rows: int, group: int = GROUP) -> int:
    return -(-rows // group)


def write_bounds(
    queries_QD: torch.Tensor,
    slacks_Q: torch.Tensor,
    rows_ND: torch.Tensor,
    terms: Terms,
    out_QG: torch.Tensor,
    group: int = GROUP,
) -> None:
    """Fill `out_QG` without waiting for the device. A query's slack times a row's norm covers rounding."""
    is_single = queries_QD.dtype == rows_ND.dtype == out_QG.dtype == torch.float32
    if queries_QD.is_cuda and is_single and fused_kernel_works(queries_QD.device):
        from flink_gpu.kernels import knn_triton

        knn_triton.write_bounds(queries_QD, slacks_Q, rows_ND, terms, out_QG, group)
    elif queries_QD.is_cuda or not (
        is_single and _written_on_host(queries_QD, slacks_Q, rows_ND, terms, out_QG, group)
    ):
        write_reference_bounds(queries_QD, slacks_Q, rows_ND, terms, out_QG, group)


def _written_on_host(
    queries_QD: torch.Tensor,
    slacks_Q: torch.Tensor,
    rows_ND: torch.Tensor,
    terms: Terms,
    out_QG: torch.Tensor,
    group: int,
) -> bool:
    """Through native/knn_bounds.c, where that beats BLAS and there is a C compiler."""
    (queries, width), rows = queries_QD.shape, len(rows_ND)
    suits = queries >= _FEWEST_HOST_QUERIES and width <= _WIDEST_ON_HOST and out_QG.stride(1) == 1
    if not (
        suits and queries * rows * width >= _FEWEST_HOST_PRODUCTS and (module := host.load("knn_bounds.c")[0])
    ):
        return False
    inputs = queries_QD, slacks_Q, rows_ND, terms.center_D, terms.scales_N, terms.biases_N, terms.norms_N
    arguments = [0 if part is None else part.float().contiguous() for part in inputs]
    if module.call(
        "write_bounds", *arguments, out_QG.data_ptr(), out_QG.stride(0), queries, rows, width, group
    ):
        raise MemoryError
    return True


def write_reference_bounds(
    queries_QD: torch.Tensor,
    slacks_Q: torch.Tensor,
    rows_ND: torch.Tensor,
    terms: Terms,
    out_QG: torch.Tensor,
    group: int = GROUP,
) -> None:
    """A matrix product and a maximum, one tile of scores at a time."""
    tile = _TILE_SCORES[queries_QD.device.type]
    step = GROUP * max(1, tile // (GROUP * max(len(queries_QD), rows_ND.shape[1] // 8)))
    for start in range(0, len(rows_ND), step):
        rows = slice(start, start + step)
        vectors_ND = rows_ND[rows].to(queries_QD.dtype)
        if terms.center_D is not None:
            vectors_ND = vectors_ND - terms.center_D.to(queries_QD.dtype)
        # With the queries along each row, the maximum over a group is taken for many at once.
        scores_NQ = matmul(vectors_ND, queries_QD.T)
        if terms.scales_N is not None and terms.biases_N is not None:
            torch.addcmul(terms.biases_N[rows, None], scores_NQ, terms.scales_N[rows, None], out=scores_NQ)
        elif terms.scales_N is not None:
            scores_NQ *= terms.scales_N[rows, None]
        elif terms.biases_N is not None:
            scores_NQ += terms.biases_N[rows, None]
        if terms.biases_N is not None and terms.rules_out:
            scores_NQ.masked_fill_(terms.biases_N[rows, None] == -math.inf, -math.inf)
        highest_GQ = _group_maxima(scores_NQ, group)
        highest_GQ.addcmul_(_group_maxima(terms.norms_N[rows, None], group), slacks_Q)
        out_QG[:, start // group :][:, : len(highest_GQ)] = highest_GQ.T


def _group_maxima(values: torch.Tensor, group: int) -> torch.Tensor:
    if missing := -len(values) % group:
        values = torch.cat([values, values[-1:].expand(missing, -1)])
    return values.unflatten(0, (-1, group)).amax(dim=1)


@functools.cache
def fused_kernel_works(device: torch.device) -> bool:
    return fused.works("knn", device, _agrees_with_reference)


def _agrees_with_reference(device: torch.device) -> bool:
    from flink_gpu.kernels import knn_triton

    generator = torch.Generator().manual_seed(0)
    queries_QD, rows_ND, (scales_N, biases_N), center_D = (
        torch.randn(shape, generator=generator, dtype=torch.float32).to(device)
        for shape in ((150, 72), (333, 72), (2, 333), (72,))
    )
    terms = Terms(torch.ones_like(scales_N), scales_N, biases_N, center_D, rules_out=False)
    slacks_Q = torch.ones_like(queries_QD[:, 0])
    found_QG, expected_QG = queries_QD.new_empty((2, len(queries_QD), group_count(len(rows_ND))))
    knn_triton.write_bounds(queries_QD, slacks_Q, rows_ND, terms, found_QG)
    write_reference_bounds(queries_QD, slacks_Q, rows_ND, terms, expected_QG)
    # Plain TF32 would be off by several times this.
    return torch.allclose(found_QG, expected_QG, rtol=0, atol=1e-3)
