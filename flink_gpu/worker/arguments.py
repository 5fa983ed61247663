"""The stages that give the arguments of a SQL model or function their declared types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import pyarrow as pa

from flink_gpu.runtime.types import schema_from_json


def converted(*columns: pa.Array, declared: Sequence[Mapping[str, str]]) -> tuple[pa.Array, ...]:
    """As in SQL, an integer is rounded to a float, and a timestamp cut to a date. The rest must fit."""
    targets = [type_.arrow for type_ in schema_from_json(declared).values()]
    return tuple(
        column.cast(target, safe=False) if _is_rounded(column.type, target) else column
        for column, target in zip(columns, targets, strict=True)
    )


def as_struct(*fields: pa.Array, declared: Sequence[Mapping[str, str]]) -> pa.Array:
    """The outputs of a function that has several, as the row that another function takes."""
    (row,) = schema_from_json(declared).values()
    return pa.StructArray.from_arrays(fields, fields=list(row.arrow))


def _is_rounded(source: pa.DataType, target: pa.DataType) -> bool:
    if pa.types.is_list(source) and pa.types.is_list(target):
        return _is_rounded(source.value_type, target.value_type)
    if pa.types.is_timestamp(source):
        return pa.types.is_date(target) or pa.types.is_time(target)
    return pa.types.is_integer(source) and pa.types.is_floating(target)
