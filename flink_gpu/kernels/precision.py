"""Scoped control of TF32, which torch keeps in a process-wide flag."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def float32_products(device: torch.device, precision: str | None) -> Iterator[None]:
    """Allow TF32 in a GPU's float32 matrix products, unless `precision` is "fp32"."""
    flags, tf32 = torch.backends.cuda.matmul, precision != "fp32"
    before = flags.fp32_precision
    if device.type != "cuda" or (before == "tf32") == tf32:
        yield
        return
    # This sets torch's old switch and its new one. Reading the old raises where they disagree.
    flags.allow_tf32 = tf32
    try:
        yield
    finally:
        flags.allow_tf32 = not tf32
        flags.fp32_precision = before


def product_error(factors: torch.Tensor) -> float:
    """About how far a product of such matrices is off now, relative to the lengths of the vectors."""
    is_tf32 = factors.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return 2.0**-10 if is_tf32 and factors.dtype == torch.float32 else torch.finfo(factors.dtype).eps


def has_bf16(precision: str | None) -> bool:
    """Whether `precision` asks for bf16, and the current GPU has it."""
    is_wanted = precision == "bf16" and torch.cuda.is_available()
    return is_wanted and torch.cuda.is_bf16_supported(including_emulation=False)
