"""The Gram matrix and the column sums of a tile of rows on the CPU, through native/scatter.c."""

from __future__ import annotations

import torch

from flink_gpu.kernels import host

# A smaller tile is not worth a compiler's run. BLAS is as fast on wider ones, and narrower ones fill no tile.
_FEWEST_VALUES = 1 << 17
_WIDTHS = range(16, 385)


def shifted_sums(rows_ND: torch.Tensor, shift_D: torch.Tensor) -> torch.Tensor | None:
    """The Gram matrix of `rows - shift` in float64, with a last row of its column sums.

    None where libraries are as good, or there is no C compiler.
    """
    width = rows_ND.shape[1]
    suits = rows_ND.device.type == "cpu" and rows_ND.numel() >= _FEWEST_VALUES and width in _WIDTHS
    if not suits or (module := host.load("scatter.c")[0]) is None:
        return None
    totals = torch.zeros((width + 1, width), dtype=torch.float64)
    name = host.typed("scatter", rows_ND)
    if module.call(name, rows_ND.contiguous(), shift_D.contiguous(), totals, *rows_ND.shape):
        raise MemoryError
    return totals
