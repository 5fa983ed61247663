"""Turning what a function returns, or a user supplies, into a column of a declared type.

Floats are rounded to the declared type. Any other value arrives as it is, or is refused.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from flink_gpu.errors import DataError
from flink_gpu.runtime.batches import ArrowColumn, Column, DenseColumn, children_of
from flink_gpu.runtime.conforming import convert_numbers
from flink_gpu.runtime.containers import as_array, to_arrow
from flink_gpu.runtime.devices import Array, is_tensor, to_host
from flink_gpu.runtime.types import Schema, SqlType

_CONVERSION_ERRORS = (pa.ArrowException, ArithmeticError, TypeError, ValueError)


def to_column(value: Any, type_: SqlType, name: str) -> Column:
    """Convert one value for each row, in any container. Numbers and vectors stay on their device."""
    if _is_as_declared(value, type_):
        return DenseColumn(type_, value)
    value = as_array(value)
    is_numeric = is_tensor(value) or (type(value) is np.ndarray and value.dtype.kind in "biufc")
    if type_.dtype is None or not is_numeric:
        return ArrowColumn(type_, to_arrow_array(value, type_, name))
    if value.ndim != 1 + type_.is_vector:
        shape = "(rows, length)" if type_.is_vector else "(rows,)"
        raise DataError(
            f"Column {name!r} is declared {type_.text}, which takes an array of shape {shape}, "
            f"but got shape {tuple(value.shape)}. Reshape the result, or declare another type."
        )
    try:
        return DenseColumn(type_, _convert_dense(value, type_.dtype))
    except _CONVERSION_ERRORS as failure:
        raise _refusal(failure, type_, name) from None


def to_arrow_array(value: Any, type_: SqlType, name: str) -> pa.Array:
    try:
        array = to_arrow(value, type_.arrow)
        _check_values(array, type_)
    except _CONVERSION_ERRORS as failure:
        raise _refusal(failure, type_, name) from None
    return array


def to_arrow_batch(batch: pa.RecordBatch, schema: Schema) -> pa.RecordBatch:
    arrays = [to_arrow_array(batch.column(name), type_, name) for name, type_ in schema.items()]
    return pa.RecordBatch.from_arrays(arrays, list(schema))


def _refusal(failure: Exception, type_: SqlType, name: str) -> DataError:
    return DataError(
        f"Column {name!r} is declared {type_.text}, which cannot hold what it got: {failure}. "
        "Convert the values, or declare another type."
    )


def _is_as_declared(value: Any, type_: SqlType) -> bool:
    is_plain = type(value) is np.ndarray and type_.dtype is not None
    return is_plain and value.dtype == type_.dtype and value.ndim == 1 + type_.is_vector


def _convert_dense(values: Array, dtype: np.dtype) -> Array:
    if is_tensor(values):
        wanted = _torch_dtype(dtype)
        if values.dtype is wanted:
            return values
        if values.is_floating_point() and wanted.is_floating_point:
            converted = values.to(wanted)
            # Where narrowing may have overflowed, the host decides.
            if values.itemsize < converted.itemsize or not converted.isinf().any():
                return converted
    return convert_numbers(to_host(values), dtype)


@cache
def _torch_dtype(dtype: np.dtype) -> Any:
    import torch

    return getattr(torch, dtype.name)


def _check_values(array: pa.Array, type_: SqlType) -> None:
    """Refuse what Arrow's type allows and Flink's does not."""
    if not type_.nullable and array.null_count:
        raise ValueError("a NULL where the type says NOT NULL")
    if pa.types.is_interval(array.type):
        if any(value.days or value.nanoseconds for value in array.drop_null().to_pylist()):
            raise ValueError("an interval of months has days or nanoseconds too")
    elif type_.children:
        for field, child in zip(children_of(array), type_.children, strict=True):
            _check_values(field, child)
