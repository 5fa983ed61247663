"""Lists of different lengths, laid end to end as in Arrow. It imports no torch, so the client need not."""

from __future__ import annotations

import numpy as np
import pyarrow as pa


def is_list(type_: pa.DataType) -> bool:
    return pa.types.is_list(type_) or pa.types.is_large_list(type_) or pa.types.is_fixed_size_list(type_)


def to_offsets(lengths: np.ndarray | list[int]) -> np.ndarray:
    """Where each list starts, and then where the last one stops."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets
