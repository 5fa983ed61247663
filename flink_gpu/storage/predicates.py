"""Conditions on a table's rows, as JSON trees. Java writes them too, in `sql/cache/Predicates.java`.

A tree is `["and" | "or", *trees]`, `["not", tree]`, `["null" | "present", column]`, or
`[comparison | "in" | "like", column, *literals]`. A literal is `[kind, value]`. NULL counts as in SQL.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flink_gpu.checks import is_kind
from flink_gpu.errors import UsageError
from flink_gpu.runtime.types import Schema, SqlType, select_columns
from flink_gpu.storage.blocks import Block, as_numbers, is_time

Tree = Sequence[Any]
Columns = Callable[[str], pa.Array]

_COMPARISONS = {
    "=": (pc.equal, operator.eq),
    "<>": (pc.not_equal, operator.ne),
    "<": (pc.less, operator.lt),
    "<=": (pc.less_equal, operator.le),
    ">": (pc.greater, operator.gt),
    ">=": (pc.greater_equal, operator.ge),
}
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_EXAMPLES = {
    "number": "12.5",
    "text": "'text'",
    "boolean": "TRUE",
    "date": "DATE '2024-01-31'",
    "time": "TIME '12:30:00'",
    "timestamp": "TIMESTAMP '2024-01-31 12:30:00'",
    "instant": "TIMESTAMP '2024-01-31 12:30:00+00:00'",
}


class Predicate:
    """A tree, checked against a table's columns."""

    def __init__(self, tree: Tree, schema: Schema) -> None:
        self._operation, self._parts, self._values = tree[0], [], []
        if self._operation in ("and", "or", "not"):
            self._parts = [Predicate(part, schema) for part in tree[1:]]
            self.columns: list[str] = list(dict.fromkeys(n for part in self._parts for n in part.columns))
            return
        self.columns = [name := tree[1]]
        self._type = select_columns(schema, self.columns)[name]
        self._values = [stored_value(literal, name, self._type) for literal in tree[2:]]

    def may_hold_in(self, block: Block) -> bool:
        """False where the block's statistics show that no row passes."""
        operation, name = self._operation, self.columns[0]
        if operation in ("and", "or"):
            return (all if operation == "and" else any)(part.may_hold_in(block) for part in self._parts)
        if operation == "not" or (piece := block.piece(name)) is None:
            return True
        if operation == "null":
            return piece.nulls > 0
        if operation in ("=", "in"):
            return any(block.may_hold(name, value, value) for value in self._values)
        low = self._values[0] if operation in (">", ">=") else None
        return block.may_hold(name, low, self._values[0] if operation in ("<", "<=") else None)

    def passes(self, columns: Columns) -> np.ndarray:
        """Which rows it is true for."""
        return self._truth(columns).fill_null(False).to_numpy(zero_copy_only=False)

    def _truth(self, columns: Columns) -> pa.Array:
        operation = self._operation
        if operation == "not":
            return pc.invert(self._parts[0]._truth(columns))
        if self._parts:
            combine = pc.and_kleene if operation == "and" else pc.or_kleene
            return reduce(combine, (part._truth(columns) for part in self._parts))
        array = as_numbers(columns(self.columns[0]))
        if operation in ("null", "present"):
            return array.is_null() if operation == "null" else array.is_valid()
        if operation == "like":
            # Arrow's own LIKE takes a backslash for an escape, which SQL does not.
            parts = ({"%": ".*", "_": "."}.get(each, f"\\x{{{ord(each):x}}}") for each in self._values[0])
            return pc.match_substring_regex(array, f"(?s)^{''.join(parts)}$")
        if operation != "in":
            return self._compared(array, operation, self._values[0])
        if pa.types.is_floating(array.type):
            return reduce(pc.or_kleene, (self._compared(array, "=", value) for value in self._values))
        found = pc.is_in(array, value_set=as_numbers(as_array(self._values, self._type)).drop_null())
        return pc.if_else(array.is_valid(), found, None)

    def _compared(self, array: pa.Array, comparison: str, value: Any) -> pa.Array:
        function, in_python = _COMPARISONS[comparison]
        if not isinstance(value, Fraction):
            return function(array, value)
        if comparison not in ("=", "<>"):
            value = Fraction(math.ceil(value) if comparison in ("<", ">=") else math.floor(value))
        if (scalar := as_numbers(as_array([value], self._type))[0]).is_valid:
            return function(array, scalar)
        # The column's type cannot hold it, so every value compares with it as 0 does.
        return pc.if_else(array.is_valid(), in_python(0, value), None)


def stored_value(literal: Tree, name: str, type_: SqlType) -> Any:
    """A literal in the terms of a block's statistics. Exact numbers and times become fractions."""
    kind, value = literal
    arrow, expected = type_.arrow, _kind_of(type_.arrow)
    if kind != expected:
        advice = (
            f"Compare it with a value such as {_EXAMPLES[expected]}" if expected else "Only IS NULL tests it"
        )
        raise UsageError(f"Column {name!r} is {type_.text}, and cannot be compared with {value!r}. {advice}.")
    if kind in ("text", "boolean"):
        return value
    if pa.types.is_floating(arrow):
        return float(value)
    if pa.types.is_decimal(arrow):
        return Fraction(value) * 10**arrow.scale
    return Fraction(value) / (_NANOSECONDS[arrow.unit] if is_time(arrow) and kind != "date" else 1)


def as_array(values: Sequence[Any], type_: SqlType) -> pa.Array:
    """What `stored_value` gave, in the column's type. A value that the type cannot hold becomes NULL."""
    arrow = type_.arrow
    if not any(isinstance(value, Fraction) for value in values):
        return pa.array(values, arrow)
    is_decimal = pa.types.is_decimal(arrow)
    limit = 10**arrow.precision if is_decimal else 2 ** (arrow.bit_width - 1)
    whole = [int(v) if v.denominator == 1 and is_decimal - limit <= v < limit else None for v in values]
    if is_decimal:
        return pa.array([None if v is None else Decimal(f"{v}e-{arrow.scale}") for v in whole], arrow)
    return pa.array(whole, getattr(pa, f"int{arrow.bit_width}")()).view(arrow)


def _kind_of(arrow: pa.DataType) -> str | None:
    kinds = pa.types
    if is_kind(arrow, "numbers"):
        return "number"
    if kinds.is_timestamp(arrow):
        return "instant" if arrow.tz else "timestamp"
    tests = {
        "text": kinds.is_string,
        "boolean": kinds.is_boolean,
        "date": kinds.is_date,
        "time": kinds.is_time,
    }
    return next((kind for kind, test in tests.items() if test(arrow)), None)
