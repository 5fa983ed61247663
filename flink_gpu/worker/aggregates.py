"""The device's part of `GPU_GRAM` and `GPU_COVARIANCE`. Java adds up the blocks, in `sql/vectors/`."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import torch

from flink_gpu.kernels.matmul import matmul
from flink_gpu.runtime import counters
from flink_gpu.runtime.devices import to_tensor

_LEAST_SQUARES = 1e-25


class BlockMoments:
    """Gives a block's origin, and the sums of its rows and of their outer products relative to that.

    With `centered`, the origin is the block's mean, so that single precision loses nothing to it.
    """

    def __init__(self, dtype: str, centered: bool, device: torch.device) -> None:
        self._dtype, self._centered, self._device = dtype, centered, device

    def __call__(self, blocks: pa.Array, widths: pa.Array) -> tuple[torch.Tensor, ...]:
        [block], [width] = blocks, widths
        values = np.frombuffer(block.as_buffer(), self._dtype).reshape(-1, width.as_py())
        rows = to_tensor(values).to(self._device)
        counters.count("bytesToDevice", values.nbytes if rows.is_cuda else 0)
        origin = rows.mean(dim=0) if self._centered else rows.new_zeros(rows.shape[1])
        if self._centered:
            rows = rows - origin
        products = matmul(rows.T, rows)
        squares = products.diagonal()
        is_doubtful = ~((squares > _LEAST_SQUARES) & squares.isfinite())
        if rows.dtype == torch.float32 and is_doubtful.any() and rows[:, is_doubtful].any():
            # The result is DOUBLE, which holds squares that FLOAT does not.
            rows = rows.double()
            products = matmul(rows.T, rows)
        return origin[None], rows.sum(dim=0)[None], products.reshape(1, -1)
