"""Arrow columns as the arrays that features work on. No step makes a Python object for a value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flink_gpu.compute.lists import is_list, to_offsets
from flink_gpu.errors import DataError
from flink_gpu.kernels.category_keys import Coded, hash_strings, mix

_LARGEST = float(np.finfo(np.float32).max)
# What a NULL contributes to a cross. Stored models depend on it.
_NULL_KEY = np.uint64(0x4E554C4C_4E554C4C)
_MOST_COMBINATIONS = 1 << 28


class Values(NamedTuple):
    """A feature's values. With `offsets`, row `i` has `values[offsets[i] : offsets[i + 1]]`."""

    values: pa.Array
    offsets: np.ndarray | None = None


def numbers(array: pa.Array) -> np.ndarray:
    """As float64, with NaN for NULL, and finite values within float32's range."""
    values = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if array.type != pa.float64():
        return values
    return np.where(np.isinf(values), values, values.clip(-_LARGEST, _LARGEST))


def vectors(array: pa.Array, column: str, width: int | None) -> np.ndarray:
    """A column of numbers or vectors as a matrix. Unset, `width` is that of the first vector, or 0."""
    if not is_list(array.type):
        return numbers(array)[:, None]
    present = array.is_valid().to_numpy(zero_copy_only=False)
    lengths = _lengths(array)[present]
    width = int(lengths[:1].sum()) if width is None else width
    if len(odd := lengths[lengths != width]):
        raise width_error(column, int(odd[0]), width)
    matrix = np.full((len(array), width), np.nan)
    matrix[present] = numbers(array.flatten()).reshape(len(lengths), width)
    return matrix


def width_error(column: str, found: int, width: int) -> DataError:
    return DataError(
        f"Column {column!r} holds a vector of {found:,} values beside vectors of {width:,}.\n"
        "A dense feature has one length. For a list of ids, name the column in categorical=."
    )


def categories(array: pa.Array, separator: str | None) -> Values:
    """A categorical column's values. A NULL list counts as a list of one NULL."""
    if separator is not None:
        strings = array.cast(pa.string())
        array = pc.split_pattern(strings, separator)
        empty = pc.fill_null(pc.equal(strings, ""), False)
        if empty.true_count:
            array = pc.if_else(empty, pa.scalar([], array.type), array)
    if not is_list(array.type):
        return Values(array)
    lengths, values = _lengths(array), array.flatten()
    if not array.null_count:
        return Values(values, to_offsets(lengths))
    missing = array.is_null().to_numpy(zero_copy_only=False)
    stand_ins = np.repeat(missing, lengths + missing)
    places = pa.array(np.cumsum(~stand_ins) - 1, mask=stand_ins)
    return Values(values.take(places), to_offsets(lengths + missing))


def weights(array: pa.Array, listed: pa.Array, offsets: np.ndarray, column: str) -> np.ndarray:
    """A weight for each value of the `listed` column, whose `categories` have `offsets`. NULL weighs 1."""
    lengths, own = np.diff(offsets), _lengths(array)
    given = pc.and_(array.is_valid(), listed.is_valid()).to_numpy(zero_copy_only=False)
    if len(odd := np.flatnonzero(given & (own != lengths))):
        raise DataError(
            f"Column {column!r} holds {own[odd[0]]:,} weights for a list of {lengths[odd[0]]:,} values.\n"
            "Give each value one weight, or make the weights NULL."
        )
    values = numbers(array.flatten().cast(pa.float64(), safe=False).fill_null(1.0))[np.repeat(given, own)]
    if not np.isfinite(values).all():
        raise DataError(f"Column {column!r} holds a weight that is not finite. Replace it, or make it NULL.")
    result = np.ones(offsets[-1], np.float32)
    result[np.repeat(given, lengths)] = values
    return result


def plain(values: pa.Array) -> pa.Array:
    """As strings or 64-bit integers."""
    if pa.types.is_dictionary(values.type):
        return plain(values.dictionary).take(values.indices)
    is_text = pa.types.is_string(values.type) or pa.types.is_large_string(values.type)
    wanted = pa.string() if is_text else pa.int64()
    return values if values.type == wanted else values.cast(wanted, safe=False)


def by_key(values: pa.Array, convert: Callable[[np.ndarray], np.ndarray], null: np.generic) -> Coded:
    """`convert` of the values' uint64 keys, with `null` for NULL. A dictionary's entries are done once."""
    if pa.types.is_dictionary(values.type) and 0 < len(values.dictionary) <= len(values):
        entries = by_key(values.dictionary, convert, null).decoded()
        places = values.indices
        if places.null_count:
            entries, places = np.append(entries, null), places.cast(pa.int32()).fill_null(len(entries))
        return Coded(places.to_numpy(), entries)
    values = plain(values)
    if pa.types.is_string(values.type):
        result = convert(hash_strings(values))
    else:
        result = convert((values.fill_null(0) if values.null_count else values).to_numpy().view(np.uint64))
    if values.null_count:
        result = np.where(values.is_valid().to_numpy(zero_copy_only=False), result, null)
    return Coded(result)


def keys_of(values: pa.Array, null: np.uint64 = _NULL_KEY) -> np.ndarray:
    return by_key(values, np.asarray, null).decoded()


def cross(members: Sequence[Values], name: str) -> Values:
    """A key for each combination of the members' values within a row."""
    keys, offsets = keys_of(members[0].values), members[0].offsets
    for member in members[1:]:
        keys, others = mix(keys + np.uint64(0x9E3779B97F4A7C15)), keys_of(member.values)
        if offsets is None and member.offsets is None:
            keys = keys ^ others
            continue
        left = np.arange(len(keys) + 1) if offsets is None else offsets
        right = np.arange(len(others) + 1) if member.offsets is None else member.offsets
        counts = np.diff(left) * np.diff(right)
        offsets = to_offsets(counts)
        if offsets[-1] > _MOST_COMBINATIONS:
            raise DataError(
                f"The cross {name!r} has {offsets[-1]:,} combinations in {len(counts):,} rows. "
                "Shorten its lists, or leave it out."
            )
        rows = np.repeat(np.arange(len(counts)), counts)
        first, second = np.divmod(np.arange(offsets[-1]) - offsets[rows], np.diff(right)[rows])
        keys = keys[left[rows] + first] ^ others[right[rows] + second]
    return Values(pa.array(keys.view(np.int64)), offsets)


def _lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def latest(array: pa.Array, separator: str | None, length: int) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """The last values of each list that are not NULL, with their rows and their places from the end."""
    values, offsets = categories(array, separator)
    assert offsets is not None
    (present,) = np.nonzero(values.is_valid().to_numpy(zero_copy_only=False))
    rows = np.repeat(np.arange(len(array)), np.diff(offsets))[present]
    places = np.cumsum(np.bincount(rows, minlength=len(array)))[rows] - 1 - np.arange(len(rows))
    is_kept = places < length
    return values.take(present[is_kept]), rows[is_kept], places[is_kept]
