"""Matrix products at the full precision of their inputs.

torch's TF32 and bfloat16 switches are global to the process, and user code on another thread may flip
them at any moment. So float32 products never go through torch: the CPU uses NumPy's BLAS, and a GPU
calls cuBLAS on this thread's own handle.
"""

from __future__ import annotations

import ctypes
import functools
import logging
from collections.abc import Callable

import numpy as np
import torch

from flink_gpu.kernels import thin_products
from flink_gpu.runtime import memory

_LOG = logging.getLogger(__name__)
_CUBLAS_DEFAULT_MATH = 0
_CUBLAS_ALLOC_FAILED = 3


def matmul(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return `left @ right` for two matrices, or two stacks of matrices, of one float type.

    Transposed views are not copied. On the CPU, `matmul(a.T, a)` computes one triangle (syrk).
    """
    if left.device.type == "cpu":
        if (product := thin_products.dense_times(left, right)) is not None:
            return product
        with np.errstate(all="ignore"):
            return torch.from_numpy(np.matmul(left.numpy(), right.numpy()))
    if left.shape[-1] == 1:  # For stacks, torch would compile a kernel, and need a C compiler for that.
        return left * right
    if left.dtype == torch.float64 or left.numel() == 0 or right.numel() == 0:
        return left @ right
    library = _checked_cublas(left.device) if left.dim() == right.dim() == 2 else None
    if library is None:
        return (left.double() @ right.double()).to(left.dtype)
    return _cublas_matmul(library, left, right)


def _cublas_matmul(library: ctypes.CDLL, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    with torch.cuda.device(left.device):
        # torch binds the handle to the current stream, and sets its math mode anew before its own calls.
        handle = ctypes.c_void_p(torch.cuda.current_blas_handle())
        _check(library.cublasSetMathMode(handle, _CUBLAS_DEFAULT_MATH))
        return sgemm(functools.partial(library.cublasSgemm_v2, handle), left, right)


def sgemm(routine: Callable[..., int], left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Multiply through a column-major `routine` that takes cublasSgemm's arguments after the handle."""
    (rows, inner), columns = left.shape, right.shape[1]
    product = left.new_empty((rows, columns))
    left, left_flipped, left_stride = _as_blas_operand(left)
    right, right_flipped, right_stride = _as_blas_operand(right)
    # Read by columns, a row-major matrix is its transpose, so ask for rightᵀ leftᵀ.
    status = routine(
        *(right_flipped, left_flipped, columns, rows, inner),
        ctypes.pointer(ctypes.c_float(1)),
        *(ctypes.c_void_p(right.data_ptr()), right_stride, ctypes.c_void_p(left.data_ptr()), left_stride),
        ctypes.pointer(ctypes.c_float(0)),
        *(ctypes.c_void_p(product.data_ptr()), columns),
    )
    _check(status)
    return product


def _as_blas_operand(matrix: torch.Tensor) -> tuple[torch.Tensor, int, int]:
    """Return storage that BLAS can read, whether it holds the transpose, and its leading dimension."""
    if not matrix.is_contiguous() and matrix.T.is_contiguous():
        return matrix, 1, matrix.shape[0]
    return matrix.contiguous(), 0, matrix.shape[1]


def _check(status: int) -> None:
    if status == _CUBLAS_ALLOC_FAILED:
        raise torch.OutOfMemoryError("cuBLAS ran out of memory (CUBLAS_STATUS_ALLOC_FAILED)")
    if status != 0:
        raise RuntimeError(f"cuBLAS returned status {status}")


@functools.cache
def _checked_cublas(device: torch.device) -> ctypes.CDLL | None:
    """Return the cuBLAS that torch has loaded, if it multiplies a sample exactly on `device`."""
    try:
        library = ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).split('.')[0]}")
        sample = 1024.5 + torch.arange(192 * 256, dtype=torch.float32, device=device).view(192, 256)
        identity = torch.eye(256, dtype=torch.float32, device=device)
        if torch.equal(_cublas_matmul(library, sample, identity), sample):
            return library
        reason = "it rounded a sample product"
    except (OSError, AttributeError, RuntimeError) as error:
        if memory.is_out_of_memory(error):
            raise
        reason = str(error)
    _LOG.warning("cuBLAS cannot be called directly on %s (%s); float32 products use float64.", device, reason)
    return None
