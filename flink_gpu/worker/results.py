"""Taking a function's result apart, and telling whether the function may write to it again."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from flink_gpu.errors import DataError
from flink_gpu.runtime.containers import is_table, named_columns
from flink_gpu.runtime.devices import is_tensor
from flink_gpu.runtime.types import SqlType
from flink_gpu.worker.groups import as_rows
from flink_gpu.worker.plan import Stage


def by_output(result: Any, stage: Stage) -> list[Any]:
    """What the result holds for each of the outputs that the stage's function gives, in their order."""
    values = _by_label(result, stage)
    if stage.library == "pandas":
        values = [_from_pandas(*each, stage) for each in zip(values, stage.returned.values(), strict=True)]
    if stage.shape == "groups":
        values = list(map(as_rows, values, stage.returned.values()))
    return values


def _by_label(result: Any, stage: Stage) -> list[Any]:
    names = list(map(stage.label, stage.returned))
    is_single = len(names) == 1
    if is_single and (type(result) is np.ndarray or is_tensor(result)):
        return [result]
    if isinstance(result, tuple) and set(getattr(result, "_fields", ())) == set(names):
        return [getattr(result, name) for name in names]
    if is_table(result) or isinstance(result, Mapping):
        columns = result if isinstance(result, Mapping) else named_columns(result)
        if set(columns) == set(names):
            return [columns[name] for name in names]
        declared = next(iter(stage.returned.values()))
        if is_single and (pa.types.is_struct(declared.arrow) or (declared.is_vector and is_table(result))):
            return [result]
        found = f"the columns {list(columns)}"
    elif isinstance(result, tuple) or (isinstance(result, list) and not is_single):
        if len(result) == len(names):
            return list(result)
        found = f"{len(result)} results"
    elif is_single and result is not None:
        return [result]
    else:
        found = "None" if result is None else "one result"
    raise DataError(
        f"{stage.name} returned {found}, but its outputs are {names}. Return one array for each "
        "output, in a tuple or a dict."
    )


def _from_pandas(value: Any, type_: SqlType, stage: Stage) -> Any:
    """As pandas itself would read a column: rows by their index, and NaN among objects as missing."""
    if not hasattr(value, "iloc"):
        return value
    if stage.shape == "map" and value.index.dtype.kind == "i" and not value.index.is_monotonic_increasing:
        ordered = value.sort_index()
        value = ordered if np.array_equal(ordered.index, np.arange(len(value))) else value
    holds_objects = value.ndim == 1 and value.dtype == object
    return (
        value.where(value.notna(), None) if holds_objects and not pa.types.is_floating(type_.arrow) else value
    )


def owner_of(array: Any) -> Any:
    """The array of which this is a view, or else itself."""
    base = getattr(array, "base", None)
    if is_tensor(array):
        from flink_gpu.distributed.torch_internals import base_of

        base = base_of(array)
    return base if is_tensor(base) or isinstance(base, np.ndarray) else array


def is_kept(values: list[Any], position: int, arguments: Collection[int]) -> bool:
    """Whether something but `values` refers to one of them, or to the array that it views.

    `arguments` are the ids of the owners of the call's own inputs, which do not count.
    """
    if id(owner_of(values[position])) in arguments:
        return False
    if sys.getrefcount(values[position]) > _references("alone"):
        return True
    value = values[position]
    if isinstance(value, list):
        return bool(value) and hasattr(value[0], "shape") and is_kept(value, 0, arguments)
    is_view = owner_of(value) is not value
    return is_view and sys.getrefcount(owner_of(value)) > _references(
        "tensor" if is_tensor(value) else "array"
    )


@cache
def _references(case: str) -> int:
    """The count of a new value in a list, or of a new array's or tensor's that has one view."""
    if case == "alone":
        values = [object()]
        return sys.getrefcount(values[0])
    view = (sys.modules["torch"] if case == "tensor" else np).zeros(2)[1:]
    return sys.getrefcount(owner_of(view))
