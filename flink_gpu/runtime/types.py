"""Flink SQL types and the Arrow types that hold them. The Java side is `arrow/Layouts.java`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

from flink_gpu.checks import require_columns
from flink_gpu.errors import UsageError

MAX_NESTING = 64

_PLAIN = {
    "BOOLEAN": pa.bool_(),
    "TINYINT": pa.int8(),
    "SMALLINT": pa.int16(),
    "INT": pa.int32(),
    "BIGINT": pa.int64(),
    "FLOAT": pa.float32(),
    "DOUBLE": pa.float64(),
    "STRING": pa.string(),
    "BYTES": pa.binary(),
    "DATE": pa.date32(),
}
_ALIASES = {
    "INTEGER": "INT",
    "CHAR": "STRING",
    "VARCHAR": "STRING",
    "BINARY": "BYTES",
    "VARBINARY": "BYTES",
    "DEC": "DECIMAL",
    "NUMERIC": "DECIMAL",
}
# These travel as the bytes that Flink serializes them to.
_OPAQUE = ("RAW", "VARIANT", "BITMAP")
_TOKEN = re.compile(r"`(?:[^`]|``)*`|'(?:[^']|'')*'|[\w$]+|\S")


@dataclass(frozen=True)
class SqlType:
    """A Flink type: its SQL text, and the Arrow type of its values."""

    text: str
    arrow: pa.DataType
    nullable: bool = True
    children: tuple[SqlType, ...] = ()

    @cached_property
    def depth(self) -> int:
        return max((child.depth + 1 for child in self.children), default=0)

    @cached_property
    def is_vector(self) -> bool:
        return pa.types.is_list(self.arrow) and _dtype(self.arrow.value_type) is not None

    @cached_property
    def is_nested_array(self) -> bool:
        """Whether it is an array of vectors, or of such arrays."""
        element = self.children[0] if pa.types.is_list(self.arrow) else None
        return element is not None and (element.is_vector or element.is_nested_array)

    @cached_property
    def dtype(self) -> np.dtype | None:
        """The NumPy type of a number, a boolean or a vector's elements; None for other types."""
        return _dtype(self.arrow.value_type if self.is_vector else self.arrow)


Schema = dict[str, SqlType]


def _dtype(arrow: pa.DataType) -> np.dtype | None:
    if pa.types.is_boolean(arrow):
        return np.dtype(bool)
    if pa.types.is_signed_integer(arrow) or pa.types.is_floating(arrow):
        return np.dtype(f"{'f' if pa.types.is_floating(arrow) else 'i'}{arrow.bit_width // 8}")
    return None


def quote(name: str) -> str:
    """`name` as a SQL identifier."""
    return "`" + name.replace("`", "``") + "`"


@lru_cache(maxsize=1024)
def parse_type(text: str) -> SqlType:
    """Parse a type as Flink's DDL writes it, such as `ARRAY<FLOAT>`."""
    return _Parser(text).parse()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text.strip()
        self._tokens = _TOKEN.findall(text)[::-1]

    def parse(self) -> SqlType:
        parsed = self._type(depth=0)
        if self._tokens:
            self._fail(f"{self._tokens[-1]!r} is unexpected")
        return replace(parsed, text=self._text)

    def _type(self, depth: int) -> SqlType:
        self._check_depth(depth)
        parsed = self._base(depth + 1)
        while True:
            if self._accept("NOT", "NULL"):
                parsed = replace(parsed, nullable=False)
            elif self._accept("ARRAY"):
                parsed = self._composite(pa.list_, [parsed])
            elif not self._accept("NULL"):
                return parsed

    def _base(self, depth: int) -> SqlType:
        word = self._next().upper()
        word = _ALIASES.get(word, word)
        if word in ("ROW", "STRUCTURED"):
            return self._row(depth, named=word == "STRUCTURED")
        if word not in ("ARRAY", "MULTISET", "MAP"):
            return SqlType("", self._scalar(word))
        self._expect("<")
        children = [self._type(depth)]
        if word == "MAP":
            self._expect(",")
            children.append(self._type(depth))
        elif word == "MULTISET":
            children.append(parse_type("INT NOT NULL"))
        self._expect(">")
        if word != "ARRAY" and pa.types.is_null(children[0].arrow):
            self._fail("a key cannot be of type NULL")
        return self._composite(pa.list_ if word == "ARRAY" else pa.map_, children)

    def _composite(self, build: Callable[..., pa.DataType], children: list[SqlType]) -> SqlType:
        parsed = SqlType("", build(*(child.arrow for child in children)), children=tuple(children))
        self._check_depth(parsed.depth)
        return parsed

    def _check_depth(self, depth: int) -> None:
        if depth > MAX_NESTING:
            self._fail(f"it is nested more than {MAX_NESTING} deep")

    def _row(self, depth: int, named: bool) -> SqlType:
        closing = ")" if self._accept("(") else ">"
        if closing == ">":
            self._expect("<")
        if named:
            self._next()
            self._accept(",")
        fields: list[tuple[str, SqlType]] = []
        while not self._accept(closing):
            if fields:
                self._expect(",")
            name = self._next()
            fields.append((name[1:-1].replace("``", "`") if name[0] == "`" else name, self._type(depth)))
            if self._tokens and self._tokens[-1].startswith("'"):
                self._next()  # The field's comment.
        arrow = pa.struct([(name, field.arrow) for name, field in fields])
        return SqlType("", arrow, children=tuple(field for _, field in fields))

    def _scalar(self, word: str) -> pa.DataType:
        if word == "INTERVAL":
            return self._interval()
        numbers = [int(argument[:18]) for argument in self._arguments() if argument.isdecimal()]
        if word in _PLAIN:
            self._accept("PRECISION")
            return _PLAIN[word]
        if word in _OPAQUE:
            return pa.binary()
        if word == "NULL":
            return pa.null()
        if word == "DECIMAL":
            precision, scale = (*numbers, 0)[:2] if numbers else (10, 0)
            if not (1 <= precision <= 38 and scale <= precision):
                self._fail("a decimal has 1 to 38 digits, and no more of them after the point")
            return pa.decimal128(precision, scale)
        if word not in ("TIME", "TIMESTAMP", "TIMESTAMP_LTZ"):
            self._fail(f"{word} is not a type")
        self._accept("WITHOUT", "TIME", "ZONE")
        if word == "TIME":
            return pa.time32("ms")
        local = word == "TIMESTAMP_LTZ" or self._accept("WITH", "LOCAL", "TIME", "ZONE")
        precision = numbers[0] if numbers else 6
        unit = "ms" if precision <= 3 else "us" if precision <= 6 else "ns"
        return pa.timestamp(unit, "UTC" if local else None)

    def _interval(self) -> pa.DataType:
        months = self._next().upper() in ("YEAR", "MONTH")
        self._arguments()
        if self._accept("TO"):
            self._next()
            self._arguments()
        return pa.month_day_nano_interval() if months else pa.duration("ms")

    def _arguments(self) -> list[str]:
        arguments = []
        if self._accept("("):
            while not self._accept(")"):
                arguments.append(self._next())
        return arguments

    def _accept(self, *words: str) -> bool:
        if [token.upper() for token in self._tokens[: -len(words) - 1 : -1]] != list(words):
            return False
        del self._tokens[-len(words) :]
        return True

    def _expect(self, word: str) -> None:
        if not self._accept(word):
            self._fail(f"{word!r} is missing")

    def _next(self) -> str:
        if not self._tokens:
            self._fail("it ends too early")
        return self._tokens.pop()

    def _fail(self, reason: str) -> NoReturn:
        raise UsageError(
            f"{self._text[:200]!r} is not a Flink SQL type: {reason}. Write a type such as "
            "'DOUBLE', 'STRING' or 'ARRAY<FLOAT>'."
        )


def sql_type_of(arrow: pa.DataType, *, exact: bool = False) -> SqlType:
    """The Flink type for an Arrow type. With `exact`, it holds any value, and none has to be checked."""
    return parse_type(_sql_text(arrow, exact))


def _sql_text(arrow: pa.DataType, exact: bool) -> str:
    kinds = pa.types
    for text, plain in _PLAIN.items():
        if arrow == plain:
            return text
    if isinstance(arrow, pa.FixedShapeTensorType):
        depth = max(len(arrow.shape), 1)
        return "ARRAY<" * depth + _sql_text(arrow.value_type, exact) + ">" * depth
    if exact and isinstance(arrow, pa.BaseExtensionType):
        return _sql_text(arrow.storage_type, exact)
    if exact and (kinds.is_time(arrow) or kinds.is_duration(arrow)):
        raise UsageError(f"Flink keeps only the milliseconds of a {arrow}.")
    if exact and kinds.is_uint64(arrow):
        return "DECIMAL(20, 0)"
    if kinds.is_unsigned_integer(arrow):
        return {8: "SMALLINT", 16: "INT"}.get(arrow.bit_width, "BIGINT")
    if kinds.is_float16(arrow):
        return "FLOAT"
    if kinds.is_null(arrow) or kinds.is_large_string(arrow) or kinds.is_string_view(arrow):
        return "STRING"
    if kinds.is_large_binary(arrow) or kinds.is_fixed_size_binary(arrow) or kinds.is_binary_view(arrow):
        return "BYTES"
    if kinds.is_dictionary(arrow):
        return _sql_text(arrow.value_type, exact)
    if kinds.is_decimal(arrow) and 0 <= arrow.scale <= arrow.precision <= 38:
        return f"DECIMAL({arrow.precision}, {arrow.scale})"
    if kinds.is_date(arrow):
        return "DATE"
    if kinds.is_time(arrow):
        return "TIME(3)"
    if kinds.is_timestamp(arrow):
        precision = 3 * ("s", "ms", "us", "ns").index(arrow.unit)
        return f"TIMESTAMP{'_LTZ' if arrow.tz else ''}({precision})"
    if kinds.is_duration(arrow):
        return "INTERVAL SECOND(3)"
    if kinds.is_interval(arrow):
        return "INTERVAL MONTH"
    if kinds.is_map(arrow):
        return f"MAP<{_sql_text(arrow.key_type, exact)}, {_sql_text(arrow.item_type, exact)}>"
    if kinds.is_list(arrow) or kinds.is_large_list(arrow) or kinds.is_fixed_size_list(arrow):
        return f"ARRAY<{_sql_text(arrow.value_type, exact)}>"
    if kinds.is_struct(arrow):
        return f"ROW<{', '.join(f'{quote(field.name)} {_sql_text(field.type, exact)}' for field in arrow)}>"
    raise UsageError(f"Flink has no type for Arrow's {arrow}. Cast the column to a plainer type.")


def schema_of(arrow: pa.Schema) -> Schema:
    if len(set(arrow.names)) < len(arrow.names):
        raise UsageError(f"The column names {arrow.names} repeat. Rename the columns so that they differ.")
    return {field.name: sql_type_of(field.type) for field in arrow}


def arrow_schema(schema: Schema) -> pa.Schema:
    return pa.schema([(name, column.arrow) for name, column in schema.items()])


def describe_columns(schema: Schema) -> str:
    return ", ".join(f"{name} {type_.text}" for name, type_ in schema.items())


def schema_to_json(schema: Schema) -> list[dict[str, str]]:
    return [{"name": name, "type": column.text} for name, column in schema.items()]


def schema_from_json(columns: Iterable[Mapping[str, Any]]) -> Schema:
    return {column["name"]: parse_type(column["type"]) for column in columns}


def select_columns(schema: Schema, names: Iterable[str]) -> Schema:
    """The named columns, in the order given."""
    if isinstance(names, str):
        raise UsageError(f"Columns are given as a list: write [{names!r}].")
    require_columns(schema, names := list(names))
    return {name: schema[name] for name in names}
