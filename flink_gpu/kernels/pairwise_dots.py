"""DLRM's interaction: the dot products of all pairs of a row's vectors.

On a CPU it is native/pairwise_dots.c. The torch code is its reference and fallback, and serves a GPU.

Shapes: B rows, F vectors a row, D their width, P = `dots_width(F)`.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from flink_gpu.kernels import host

# The C code keeps a row's vectors and dots on its stack.
_MOST_STACK_VALUES = 1 << 16


def dots_width(fields: int) -> int:
    """The number of pairs, rounded up. Matrix products over an odd width are far slower on both devices."""
    return -(-math.comb(fields, 2) // 16) * 16


def pairwise_dots(vectors_BFD: Tensor) -> Tensor:
    """The strict lower triangle of each row's Gram matrix, row by row, and then zeros: [B, P]."""
    _, fields, width = vectors_BFD.shape
    is_small = (fields + 16) * (2 * width + 32 + fields // 2) <= _MOST_STACK_VALUES
    if vectors_BFD.is_cpu and vectors_BFD.dtype == torch.float32 and is_small:
        kernels = host.load("pairwise_dots.c")[0]
        if kernels is not None:
            return _Native.apply(vectors_BFD.contiguous(), kernels)
    return in_torch(vectors_BFD)


def in_torch(vectors_BFD: Tensor) -> Tensor:
    fields = vectors_BFD.shape[1]
    rows, columns = torch.tril_indices(fields, fields, -1, device=vectors_BFD.device)
    dots = torch.bmm(vectors_BFD, vectors_BFD.mT).flatten(1).index_select(1, rows * fields + columns)
    return torch.nn.functional.pad(dots, (0, dots_width(fields) - len(rows)))


class _Native(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors_BFD: Tensor, kernels: host.HostModule) -> Tensor:
        ctx.save_for_backward(vectors_BFD)
        ctx.kernels = kernels
        rows, fields, width = vectors_BFD.shape
        dots_BP = vectors_BFD.new_empty(rows, dots_width(fields))
        kernels.call("pairwise_dots", vectors_BFD, rows, fields, width, dots_BP.shape[1], dots_BP)
        return dots_BP

    @staticmethod
    def backward(ctx: Any, gradients_BP: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        [vectors_BFD] = ctx.saved_tensors
        result = torch.empty_like(vectors_BFD)
        sizes = (*result.shape, gradients_BP.shape[1])
        ctx.kernels.call("pairwise_dots_backward", vectors_BFD, *sizes, gradients_BP.contiguous(), result)
        return result, None
