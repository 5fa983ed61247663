"""Large products with a matrix of a few columns, on the CPU, through native/thin_products.c.

Each function returns None where its libraries are as good, or there is no C compiler.
"""

from __future__ import annotations

import torch

from flink_gpu.kernels import host

_VECTOR_BYTES = 32
# Below these sizes the time saved is not worth a compiler's run.
FEWEST_DENSE_VALUES = 1 << 19
FEWEST_ENTRIES = 1 << 18
# Beyond this the thin matrix leaves the cache, and one running sum loses too many digits.
_LONGEST_ROW = 2048
# BLAS wins again from about three vectors a row, and SciPy is good at one column.
_MOST_GROUPS = {"dense": 2, "sparse": 4}


def dense_times(tall: torch.Tensor, thin: torch.Tensor) -> torch.Tensor | None:
    """Return `tall @ thin`."""
    suits = tall.dim() == thin.dim() == 2 and tall.numel() >= FEWEST_DENSE_VALUES and tall.is_contiguous()
    if not (
        suits and tall.shape[1] == len(thin) <= _LONGEST_ROW and (module := _module("dense", tall, thin))
    ):
        return None
    padded = _padded(thin)
    product = tall.new_empty((len(tall), padded.shape[1]))
    module.call(host.typed("dense", thin), tall, padded, product, *tall.shape, _groups(thin))
    return product[:, : thin.shape[1]].contiguous()


def sparse_times(
    offsets: torch.Tensor,
    indices: torch.Tensor,
    values: torch.Tensor,
    columns: int,
    thin: torch.Tensor,
    *,
    transposed: bool = False,
) -> torch.Tensor | None:
    """Return the matrix in compressed-row form, or its transpose, times `thin`."""
    suits = len(values) >= FEWEST_ENTRIES and offsets.dtype == indices.dtype == torch.int32
    if not (suits and (module := _module("sparse", values, thin))):
        return None
    rows, padded = len(offsets) - 1, _padded(thin)
    assert len(thin) == (rows if transposed else columns)
    product = values.new_zeros((columns if transposed else rows, padded.shape[1]))
    matrix = (part.contiguous() for part in (offsets, indices, values))
    module.call(host.typed("sparse", thin), *matrix, padded, product, rows, _groups(thin), int(transposed))
    return product[:, : thin.shape[1]].contiguous()


def _module(kind: str, values: torch.Tensor, thin: torch.Tensor) -> host.HostModule | None:
    is_thin = thin.dim() == 2 and thin.shape[1] > 1 and _groups(thin) <= _MOST_GROUPS[kind]
    is_real = values.dtype == thin.dtype and thin.dtype in (torch.float32, torch.float64)
    return host.load("thin_products.c")[0] if is_thin and is_real else None


def _groups(thin: torch.Tensor) -> int:
    return -(-thin.shape[1] * thin.element_size() // _VECTOR_BYTES)


def _padded(thin: torch.Tensor) -> torch.Tensor:
    missing = _groups(thin) * _VECTOR_BYTES // thin.element_size() - thin.shape[1]
    return (torch.nn.functional.pad(thin, (0, missing)) if missing else thin).contiguous()
