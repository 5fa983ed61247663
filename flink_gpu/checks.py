"""Checks of the columns and numbers that a call is given, in whichever language it was made."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from flink_gpu.errors import UsageError
from flink_gpu.runtime.devices import is_tensor, to_host
from flink_gpu.runtime.types import Schema, SqlType

Ids = int | str | Iterable[int] | Iterable[str]
"""One id or several."""


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


_KINDS = {
    "numbers": _is_number,
    "floats": pa.types.is_floating,
    "strings": pa.types.is_string,
    "integers": pa.types.is_integer,
    "integers or strings": lambda kind: pa.types.is_integer(kind) or pa.types.is_string(kind),
    "arrays of numbers": lambda kind: pa.types.is_list(kind) and _is_number(kind.value_type),
    "arrays of floats": lambda kind: pa.types.is_list(kind) and pa.types.is_floating(kind.value_type),
    "arrays of integers": lambda kind: pa.types.is_list(kind) and pa.types.is_integer(kind.value_type),
    "anything": lambda kind: True,
}


def hold(types: Collection[SqlType], kinds: Sequence[str]) -> bool:
    """Whether there is a type for each of these `_KINDS`, in order."""
    return len(types) == len(kinds) and all(
        _KINDS[kind](type_.arrow) for type_, kind in zip(types, kinds, strict=True)
    )


def column_type(schema: Schema, name: str, kind: str, argument: str) -> SqlType:
    """The type of a column that must hold one of `_KINDS`. `argument` is the keyword that named it."""
    if not isinstance(name, str) or name not in schema:
        raise UsageError(f"The table has no column {name!r}. Pass {argument}= one of {list(schema)}.")
    if not _KINDS[kind](schema[name].arrow):
        raise UsageError(
            f"Column {name!r} is {schema[name].text}, but {argument} needs {kind}. Cast it first."
        )
    return schema[name]


def holds_strings(schema: Schema, name: str, argument: str) -> bool:
    """Check a column of ids, and say whether they are strings."""
    return pa.types.is_string(column_type(schema, name, "integers or strings", argument).arrow)


def id_list(ids: Any, strings: bool, argument: str) -> list[Any]:
    """One id or several, as a list, if they are of the table's kind."""
    listed = list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str | bytes) else [ids]
    if not listed:
        raise UsageError(f"{argument} is empty. Name at least one id.")
    for one in listed:
        if not (
            isinstance(one, str)
            if strings
            else isinstance(one, numbers.Integral) and -(2**63) <= int(one) < 2**63
        ):
            kind = "strings" if strings else "64-bit integers"
            raise UsageError(f"The ids are {kind}, but {argument} holds {one!r}.")
    return [str(one) if strings else int(one) for one in listed]


def check_count(value: object, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < 1:
        raise UsageError(f"{name} must be a positive whole number, not {value!r}.")
    return value.__index__()


def check_number(value: Any, name: str, *, positive: bool = False, below: float = math.inf) -> float:
    if isinstance(value, numbers.Real) and 0 <= float(value) < below and not (positive and value == 0):
        return float(value)
    limits = ("above 0" if positive else "of at least 0") + (f" and below {below:g}" * (below < math.inf))
    raise UsageError(f"{name} must be a number {limits}, not {value!r}.")


def check_seed(seed: Any) -> int:
    if not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**63:
        raise UsageError(f"seed must be a whole number from 0 to 2^63 - 1, not {seed!r}.")
    return int(seed)


def check_stopping(
    iterations: int | None, max_iterations: int | None, tolerance: float | None
) -> dict[str, int | float]:
    """The options that were given, for an algorithm that runs a fixed number of rounds or to convergence."""
    if iterations is not None and (max_iterations, tolerance) != (None, None):
        raise UsageError(
            "iterations fixes the number of rounds. Pass it, or tolerance and max_iterations, not both."
        )
    counts = {"iterations": iterations, "max_iterations": max_iterations}
    options: dict[str, int | float] = {
        name: check_count(value, name) for name, value in counts.items() if value is not None
    }
    return (
        options
        if tolerance is None
        else options | {"tolerance": check_number(tolerance, "tolerance", positive=True)}
    )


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
