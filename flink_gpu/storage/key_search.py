"""Finding rows by the values of some columns."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flink_gpu.errors import UsageError
from flink_gpu.runtime.types import Schema, SqlType, select_columns

Keys = Sequence[pa.Array | pa.ChunkedArray]
"""Columns of equal length."""


def require_comparable(schema: Schema, name: str) -> SqlType:
    """The column's type, if its equal values are exactly those with equal bytes."""
    type_, kinds = select_columns(schema, [name])[name], pa.types
    if type_.children or any(
        test(type_.arrow) for test in (kinds.is_floating, kinds.is_null, kinds.is_interval)
    ):
        raise UsageError(
            f"Column {name!r} is {type_.text}, and rows cannot be looked up by that. Use whole numbers, "
            "decimals, text, bytes, dates or times."
        )
    return type_


def find(wanted: Keys, among: Keys) -> np.ndarray:
    """For each row of `wanted`, the position of the first equal row in `among`, or -1."""
    found, own = _positions(wanted[0], among[0]), None
    for wanted_column, column in zip(wanted[1:], among[1:], strict=True):
        own = _positions(among[0], among[0]) if own is None else own
        # Two positions make one number, which then becomes a position again.
        pairs = pa.array(own * len(column) + _positions(column, column))
        second = _positions(wanted_column, column)
        wanted_pairs = np.where((found < 0) | (second < 0), -1, found * len(column) + second)
        found, own = _positions(pa.array(wanted_pairs), pairs), _positions(pairs, pairs)
    return found


def grouped(keys: Keys) -> tuple[np.ndarray, np.ndarray]:
    """The rows with equal ones together, in their order, and where each group starts and the last ends."""
    firsts = find(keys, keys)
    order = np.argsort(firsts, kind="stable")
    return order, np.flatnonzero(np.diff(firsts[order], prepend=-1, append=-1))


def _positions(values: pa.Array | pa.ChunkedArray, among: pa.Array | pa.ChunkedArray) -> np.ndarray:
    found = pc.index_in(values, value_set=among).fill_null(-1)
    return found.to_numpy().astype(np.int64)
