"""Arrow arrays and NumPy numbers in another type, with the same values. ValueError names one that differs.

Arrow's own cast parses text, matches a row's fields by position, and drops the time of a timestamp.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flink_gpu.runtime.batches import arrow_from_dense, dense_view, offsets_of

_types = pa.types
_KINDS = {
    "numbers": (_types.is_boolean, _types.is_integer, _types.is_floating, _types.is_decimal),
    "text": (_types.is_string, _types.is_large_string),
    "bytes": (_types.is_binary, _types.is_large_binary, _types.is_fixed_size_binary),
    "dates": (_types.is_date, _types.is_timestamp),
    "times of day": (_types.is_time,),
    "durations": (_types.is_duration,),
    "intervals": (_types.is_interval,),
    "lists": (_types.is_list, _types.is_large_list, _types.is_fixed_size_list, _types.is_map),
    "rows": (_types.is_struct,),
}
_VIEWS = (_types.is_string_view, _types.is_binary_view, _types.is_list_view, _types.is_large_list_view)
_WIDEST_DECIMAL = 76


def conform(array: pa.Array, target: pa.DataType) -> pa.Array:
    if array.type == target:
        return array
    array = decoded(array)
    if array.null_count == len(array):
        return pa.nulls(len(array), target)
    found, wanted = _kind(array.type), _kind(target)
    is_as_text = wanted == "text" and _types.is_integer(array.type)
    if not (found == wanted or {found, wanted} == {"text", "bytes"} or is_as_text):
        raise ValueError(f"{found}, such as {_first(array)}, where {wanted} belong")
    missing = array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None
    if wanted == "lists":
        return _conform_lists(array, target, missing)
    if wanted == "rows":
        check_fields(names := [field.name for field in array.type], target)
        fields = dict(zip(names, array.flatten(), strict=True))
        return rows_of([conform(fields[field.name], field.type) for field in target], target, missing)
    if wanted == "numbers":
        return _conform_numbers(array, target, missing)
    return _conform_dates(array, target) if wanted == "dates" else array.cast(target)


def convert_numbers(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Floats are rounded to a narrower float, as long as they stay finite."""
    if values.dtype == dtype:
        return values
    if values.dtype.kind == "c":
        raise ValueError("complex numbers, whose real and imaginary parts need a column each")
    with np.errstate(invalid="ignore", over="ignore"):
        converted = values.astype(dtype)
        if values.dtype.kind == dtype.kind == "f":
            lost = (
                np.isinf(converted) & np.isfinite(values) if values.itemsize > dtype.itemsize else np.False_
            )
        else:
            # The first comparison is made in float64 for some pairs, and the second wraps for others.
            lost = (converted != values) | (converted.astype(values.dtype) != values)
            if dtype.kind == "f" and values.dtype.kind in "iu":
                lost |= converted >= float(np.iinfo(values.dtype).max + 1)
    if lost.any():
        raise ValueError(f"the value {values[lost][0]}")
    return converted


def check_fields(names: Iterable[object], target: pa.StructType) -> None:
    found, wanted = list(names), [field.name for field in target]
    if len(found) != len(wanted) or set(found) != set(wanted):
        raise ValueError(f"a row with the fields {found}, not {wanted}")


def rows_of(fields: Sequence[pa.Array], target: pa.StructType, missing: np.ndarray | None) -> pa.Array:
    mask = None if missing is None else pa.array(missing)
    return pa.StructArray.from_arrays(fields, fields=list(target), mask=mask)


def element_type(target: pa.DataType) -> pa.DataType:
    """A list's elements, or a map's entries as rows."""
    if _types.is_map(target):
        return pa.struct([("key", target.key_type), ("value", target.item_type)])
    return target.value_type


def lists_of(
    lengths: np.ndarray, elements: pa.Array, target: pa.DataType, missing: np.ndarray | None
) -> pa.Array:
    """Lists or maps of these lengths, from their elements end to end."""
    if len(elements) >= 2**31:
        raise ValueError(f"{len(elements):,} elements in one batch, which a lower gpu.batch.size avoids")
    if _types.is_map(target):
        keys, items = elements.flatten()
        if keys.null_count:
            raise ValueError("a map with a NULL key")
        elements = pa.StructArray.from_arrays([keys, items], fields=[target.key_field, target.item_field])
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return pa.Array.from_buffers(
        target, len(lengths), [_validity(missing), pa.py_buffer(offsets)], children=[elements]
    )


def _validity(missing: np.ndarray | None) -> pa.Buffer | None:
    return None if missing is None else pa.py_buffer(np.packbits(~missing, bitorder="little"))


def _kind(type_: pa.DataType) -> str:
    return next((kind for kind, tests in _KINDS.items() if any(test(type_) for test in tests)), "NULLs")


def _first(array: pa.Array) -> str:
    return repr(array.drop_null()[0].as_py())[:60]


def decoded(array: pa.Array) -> pa.Array:
    """The same values in one of the layouts that Arrow can compute on."""
    if isinstance(array.type, pa.FixedShapeTensorType) and len(array.type.shape) > 1:
        return _nested_lists(array)
    if isinstance(array.type, pa.BaseExtensionType):
        return decoded(array.storage)
    if _types.is_dictionary(array.type):
        return decoded(array.dictionary_decode())
    if _types.is_run_end_encoded(array.type):
        return decoded(pc.run_end_decode(array))
    if any(test(array.type) for test in _VIEWS):
        return pa.array(array.to_pylist(), pa.list_(array.type.value_type) if array.type.num_fields else None)
    return array


def leaves(array: pa.Array) -> Iterator[pa.Array]:
    """The plain values inside an array's lists, maps and rows."""
    if not _types.is_nested(array.type):
        yield array
        return
    for child in array.flatten() if _types.is_struct(array.type) else [array.values]:
        yield from leaves(child)


def _nested_lists(tensors: pa.ExtensionArray) -> pa.Array:
    """Each tensor as lists of lists, in its logical order."""
    shape, count = tensors.type.shape, len(tensors) - tensors.null_count
    elements = tensors.storage.flatten()
    if order := tensors.type.permutation:
        places = np.arange(len(elements)).reshape(count, *shape).transpose(0, *(axis + 1 for axis in order))
        elements, shape = elements.take(places.ravel()), places.shape[1:]
    for depth in reversed(range(1, len(shape))):
        lengths = np.full(count * math.prod(shape[:depth]), shape[depth])
        elements = lists_of(lengths, elements, pa.list_(elements.type), None)
    missing = tensors.is_null().to_numpy(zero_copy_only=False)
    lengths = np.where(missing, 0, shape[0])
    return lists_of(lengths, elements, pa.list_(elements.type), missing if missing.any() else None)


def _conform_lists(array: pa.Array, target: pa.DataType, missing: np.ndarray | None) -> pa.Array:
    if _types.is_map(array.type):
        offsets = offsets_of(array)
        entries = array.values.slice(offsets[0], offsets[-1] - offsets[0])
        entries = pa.StructArray.from_arrays(entries.flatten(), ["key", "value"])
        array = lists_of(np.diff(offsets), entries, pa.list_(entries.type), missing)
    lengths = pc.list_value_length(array)
    lengths = (lengths if missing is None else lengths.fill_null(0)).to_numpy()
    return lists_of(lengths, conform(array.flatten(), element_type(target)), target, missing)


def _conform_numbers(array: pa.Array, target: pa.DataType, missing: np.ndarray | None) -> pa.Array:
    if _types.is_decimal(array.type) and not _types.is_floating(target):
        if _types.is_decimal(target):
            return array.cast(pa.decimal256(_WIDEST_DECIMAL, target.scale)).cast(target)
        array = array.cast(pa.int64())
    if _types.is_boolean(array.type):
        array = array.cast(pa.int8())
    values = present = dense_view(array if missing is None else array.drop_null())
    if missing is not None:  # What lies under a NULL is arbitrary.
        values = np.zeros(len(array), present.dtype)
        values[~missing] = present
    if _types.is_decimal(target):
        exact = convert_numbers(values, np.dtype(float)) if values.dtype.kind == "f" else values
        return pa.array(exact, mask=missing).cast(pa.decimal256(_WIDEST_DECIMAL, target.scale)).cast(target)
    converted = convert_numbers(values, np.dtype(target.to_pandas_dtype()))
    return arrow_from_dense(converted) if missing is None else pa.array(converted, mask=missing)


def _conform_dates(array: pa.Array, target: pa.DataType) -> pa.Array:
    """A timestamp without a zone counts as UTC."""
    zone = getattr(array.type, "tz", None)
    if zone not in (None, "UTC", "+00:00") and getattr(target, "tz", None) is None:
        raise ValueError(f"an instant in the zone {zone}, which only TIMESTAMP_LTZ keeps")
    converted = array.cast(target)
    if _types.is_date(target) or _types.is_date(array.type):
        changed = array.filter(pc.not_equal(converted.cast(array.type), array))
        if len(changed):
            raise ValueError(f"the value {changed[0]}")
    return converted
