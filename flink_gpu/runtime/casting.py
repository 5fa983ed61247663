"""Turning what a function returns, or a user supplies, into a column of a declared type."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from flink_gpu.errors import DataError
from flink_gpu.runtime.batches import ArrowColumn, Column, DenseColumn, arrow_from_dense, offsets_of
from flink_gpu.runtime.devices import Array, is_tensor, to_host
from flink_gpu.runtime.types import Schema, SqlType

_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)


def to_column(value: Any, type_: SqlType, name: str) -> Column:
    """Convert an array, tensor, Arrow array or list. Floats are rounded; nothing else may be lost."""
    if _is_as_declared(value, type_):
        return DenseColumn(type_, value)
    if not is_tensor(value) and hasattr(value, "__cuda_array_interface__"):
        value = _as_tensor(value)
    if is_tensor(value):
        value = value.detach()
        value = value.to(_torch_dtype(value, type_))
    elif not (type(value) is np.ndarray and value.dtype.kind in "biufc"):
        return ArrowColumn(type_, to_arrow_array(value, type_, name))
    if type_.dtype is None and value.ndim > 0:
        return ArrowColumn(type_, to_arrow_array(arrow_from_dense(to_host(value)), type_, name))
    if value.ndim != 1 + type_.is_vector:
        shape = "(rows, length)" if type_.is_vector else "(rows,)"
        raise DataError(
            f"Column {name!r} is declared {type_.text}, which takes an array of shape {shape}, "
            f"but got shape {tuple(value.shape)}. Reshape the result, or declare another type."
        )
    return DenseColumn(type_, _convert_numbers(value, type_, name))


def _is_as_declared(value: Any, type_: SqlType) -> bool:
    if type_.dtype is None:
        return False
    if type(value) is np.ndarray:
        fits = value.dtype == type_.dtype
    else:
        fits = is_tensor(value) and value.dtype is _torch_dtype_named(type_.dtype) and not value.requires_grad
    return fits and value.ndim == 1 + type_.is_vector


def _as_tensor(array: Any) -> Any:
    """Another library's device array. Both hand-offs put torch's stream behind the work that makes it."""
    import torch

    if not hasattr(array, "__dlpack__"):
        return torch.as_tensor(array)
    # Unlike CuPy, torch has no negative strides.
    is_reversed = any(stride < 0 for stride in getattr(array, "strides", ()))
    return torch.from_dlpack(array.copy() if is_reversed else array)


def _torch_dtype(tensor: Any, type_: SqlType) -> Any:
    """The tensor's type, or the nearest that NumPy has too."""
    import torch

    if not tensor.is_floating_point():
        return tensor.dtype
    if type_.dtype is not None and type_.dtype.kind == "f":
        return _torch_dtype_named(type_.dtype)
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


@cache
def _torch_dtype_named(dtype: np.dtype) -> Any:
    import torch

    return getattr(torch, dtype.name)


def _convert_numbers(values: Array, type_: SqlType, name: str) -> Array:
    dtype = type_.dtype
    assert dtype is not None
    if (values.dtype is _torch_dtype_named(dtype)) if is_tensor(values) else values.dtype == dtype:
        return values
    source = to_host(values)
    if source.dtype.kind == "c":
        raise DataError(f"Column {name!r} got complex numbers. Return the real and imaginary parts apart.")
    with np.errstate(invalid="ignore", over="ignore"):
        converted = source.astype(dtype)
    if dtype.kind != "f" and (lost := converted != source).any():
        raise DataError(
            f"Column {name!r} is declared {type_.text}, which cannot hold the value {source[lost][0]}. "
            "Declare a wider type, or round the result."
        )
    return converted


def to_arrow_array(value: Any, type_: SqlType, name: str) -> pa.Array:
    try:
        if not isinstance(value, (pa.Array, pa.ChunkedArray)):
            value = _from_python(value, type_)
        if isinstance(value, pa.ChunkedArray):
            value = value.combine_chunks()
        array = value if value.type == type_.arrow else _cast(value, type_.arrow)
        _check_values(array, type_)
    except _CONVERSION_ERRORS as failure:
        raise DataError(
            f"Column {name!r} is declared {type_.text}, which cannot hold what it got: {failure}. "
            "Convert the values, or declare another type."
        ) from None
    return array


def to_arrow_batch(batch: pa.RecordBatch, schema: Schema) -> pa.RecordBatch:
    arrays = [to_arrow_array(batch.column(name), type_, name) for name, type_ in schema.items()]
    return pa.RecordBatch.from_arrays(arrays, list(schema))


def _from_python(values: Any, type_: SqlType) -> pa.Array:
    if values is None or isinstance(values, (str, bytes, dict)) or not hasattr(values, "__len__"):
        raise TypeError(f"one value for each row is needed, not a {type(values).__name__}")
    if isinstance(values, (list, tuple)):
        values = [to_host(item.detach()).tolist() if is_tensor(item) else item for item in values]
    # Given an integer type, Arrow would cut 1.5 to 1. Inferring first lets the cast object.
    inferred = type_.dtype is not None and type_.dtype.kind == "i"
    return pa.array(values, None if inferred else type_.arrow, from_pandas=False)


def _cast(array: pa.Array, target: pa.DataType) -> pa.Array:
    if array.null_count == len(array):
        return pa.nulls(len(array), target)
    leaf = target
    while pa.types.is_list(leaf):
        leaf = leaf.value_type
    return array.cast(target, safe=not pa.types.is_floating(leaf))


def _check_values(array: pa.Array, type_: SqlType) -> None:
    """Refuse what Arrow's type allows and Flink's does not."""
    if not type_.nullable and array.null_count:
        raise ValueError("a NULL where the type says NOT NULL")
    if pa.types.is_interval(array.type):
        if any(value.days or value.nanoseconds for value in array.drop_null().to_pylist()):
            raise ValueError("an interval of months has days or nanoseconds too")
    elif type_.children:
        array = array.drop_null() if array.null_count else array
        if not pa.types.is_struct(array.type):
            offsets = offsets_of(array)
            array = array.values.slice(offsets[0], offsets[-1] - offsets[0])
            if len(type_.children) == 1:
                return _check_values(array, type_.children[0])
        for field, child in zip(array.flatten(), type_.children, strict=True):
            _check_values(field, child)
