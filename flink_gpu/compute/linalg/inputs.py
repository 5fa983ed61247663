"""Checks of the arguments of linear algebra. It imports no torch, so the client need not."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from flink_gpu.errors import UsageError
from flink_gpu.runtime.devices import is_tensor, to_host

if TYPE_CHECKING:
    from flink_gpu.runtime.types import SqlType

METRICS = ("cosine", "dot", "l2")


def float_type(column: SqlType) -> str:
    """The type that a column's numbers are computed in: float32 for FLOAT, and float64 for all others."""
    return "float32" if column.dtype == np.float32 else "float64"


def real_array(value: Any, name: str) -> np.ndarray:
    """A NumPy array from a list, an array or a tensor on any device."""
    if is_tensor(value):
        value = to_host(value.detach() if value.element_size() > 2 else value.detach().float())
    elif hasattr(value, "__cuda_array_interface__"):
        value = value.get()
    try:
        array = np.asarray(value)
    except ValueError as failure:
        raise UsageError(f"{name} is not a regular array: {failure}") from None
    if array.dtype.kind not in "biuf":
        raise UsageError(
            f"{name} must be an array of real numbers, not a {type(value).__name__} of {array.dtype}."
        )
    return array
