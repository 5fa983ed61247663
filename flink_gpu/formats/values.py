"""Text cells to typed columns. A cell that does not fit its type is never coerced."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flink_gpu.errors import UsageError
from flink_gpu.formats.records import Rows, shorten, to_mask

# NULL in a column of numbers, dates or booleans. In a column of text they are text.
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "\\N", "?", "-")

SQL_TYPES = {
    "BIGINT": pa.int64(),
    "DOUBLE": pa.float64(),
    "BOOLEAN": pa.bool_(),
    "DATE": pa.date32(),
    "TIMESTAMP": pa.timestamp("us"),
    "TIMESTAMP_LTZ": pa.timestamp("us", "UTC"),
    "STRING": pa.string(),
    "INT": pa.int32(),
    "SMALLINT": pa.int16(),
    "TINYINT": pa.int8(),
    "FLOAT": pa.float32(),
}
_INFERRED = list(SQL_TYPES.values())[:6]  # narrowest first
_GROUPING = r"\x{a0}\x{202f}'’"


class Misfit(Exception):
    """The cell at `index` is not of the type asked for."""

    def __init__(self, index: int) -> None:
        self.index = index


def sql_name(type_: pa.DataType) -> str:
    return next((name for name, known in SQL_TYPES.items() if known == type_), str(type_))


def parse_type(spec: str | pa.DataType) -> pa.DataType:
    if isinstance(spec, pa.DataType) and (spec in SQL_TYPES.values() or pa.types.is_decimal128(spec)):
        return spec
    name = str(spec).upper().replace(" ", "")
    if name in SQL_TYPES:
        return SQL_TYPES[name]
    if (match := re.fullmatch(r"DECIMAL\((\d+),(\d+)\)", name)) and max(int(match[2]), 1) <= int(
        match[1]
    ) <= 38:
        return pa.decimal128(int(match[1]), int(match[2]))
    raise UsageError(f"Text cannot be read as {spec!r}. Use DECIMAL(p, s) or one of {', '.join(SQL_TYPES)}.")


def number_pattern(decimal: str, *, whole: bool = False, padded: bool = True) -> str:
    """Numbers written with this decimal mark; `padded` admits the leading zeros of `007`."""
    group = "," if decimal == "." else "."
    plain = r"\d+" if padded else r"0|[1-9]\d*"
    digits = rf"(?:{plain}|[1-9]\d{{0,2}}(?:[{group}{_GROUPING}]\d{{3}})+)"
    if whole:
        return f"^[-+−]?{digits}$"
    fraction = rf"(?:{digits}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+−]?\d+)?"
    return f"^[-+−]?(?:{fraction}|(?i:nan|inf|infinity))$"


def all_match(texts: pa.StringArray, pattern: str) -> bool:
    """Whether there is a value, and every value matches."""
    return bool(pc.all(pc.match_substring_regex(texts, pattern)).as_py())


def without_missing(texts: pa.StringArray, missing: Iterable[str] = MISSING) -> pa.StringArray:
    absent = pc.is_in(texts, pa.array(list(missing), pa.string()))
    return pc.if_else(absent, None, texts) if absent.true_count else texts


def convert(texts: pa.StringArray, type_: pa.DataType, decimal: str, *, inferred: bool) -> pa.Array:
    """`texts` as `type_`. An inferred type also refuses what it would alter: `007`, or 2^53+1 as DOUBLE."""
    if pa.types.is_string(type_):
        return texts
    if pa.types.is_integer(type_) or pa.types.is_floating(type_) or pa.types.is_decimal(type_):
        return _numbers(texts, type_, decimal, inferred)
    if pa.types.is_boolean(type_) and inferred:
        _require(texts, "^(?i:true|false)$")
    if pa.types.is_temporal(type_) and b"/" in bytes(texts.buffers()[2] or b""):
        texts = pc.replace_substring(texts, "/", "-")  # only year-first dates pass the cast
    return _cast(texts, type_)


def floats(texts: pa.StringArray, type_: pa.DataType, decimal: str) -> pa.Array:
    """`convert` for cells that must all be floats, at the speed of a plain cast where that is enough."""
    if decimal == ".":
        try:
            return _finite(texts, texts.cast(type_))
        except pa.ArrowInvalid:
            pass
    return _numbers(texts, type_, decimal, inferred=False)


def _numbers(texts: pa.StringArray, type_: pa.DataType, decimal: str, inferred: bool) -> pa.Array:
    whole = pa.types.is_integer(type_)
    if whole and (plain := _plain_integers(texts, type_)) is not None:
        return plain
    if whole and not inferred:
        texts = pc.replace_substring_regex(texts, f"[{decimal}]0*$", "")
    _require(texts, number_pattern(decimal, whole=whole, padded=not inferred))
    used = bytes(texts.buffers()[2] or b"")
    for old, new in (
        *((mark, "") for mark in ("," if decimal == "." else ".", "\xa0", "\u202f", "'", "’", "+")),
        ("−", "-"),
        (",", "."),
    ):
        if old.encode() in used:
            texts = pc.replace_substring(texts, old, new)
    values = _cast(texts, type_)
    if not pa.types.is_floating(type_):
        return values
    if inferred:
        large = pc.and_(
            pc.greater_equal(pc.abs(values), 2.0**53), pc.match_substring_regex(texts, r"^-?\d+$")
        )
        _refuse(large)
    return _finite(texts, values)


def _plain_integers(texts: pa.StringArray, type_: pa.DataType) -> pa.Array | None:
    """The usual case without a regular expression: every cell is how its number prints."""
    try:
        values = _cast(texts, type_)
    except Misfit:
        return None
    return values if values.cast(pa.string()).equals(texts) else None


def _finite(texts: pa.StringArray, values: pa.Array) -> pa.Array:
    """Refuses a number that overflowed to infinity."""
    if pc.any(infinite := pc.is_inf(values)).as_py():
        _refuse(pc.and_(infinite, pc.invert(pc.match_substring(texts, "inf", ignore_case=True))))
    return values


def _require(texts: pa.StringArray, pattern: str) -> None:
    _refuse(pc.invert(pc.match_substring_regex(texts, pattern)))


def _refuse(bad: pa.BooleanArray) -> None:
    if pc.any(bad).as_py():
        raise Misfit(int(np.argmax(to_mask(bad.fill_null(False)))))


def _cast(texts: pa.StringArray, type_: pa.DataType) -> pa.Array:
    try:
        texts[:1].cast(type_)  # a failing cast is slow for each bad cell, so fail early where we can
    except pa.ArrowInvalid:
        raise Misfit(0) from None
    try:
        return texts.cast(type_)
    except pa.ArrowInvalid:
        low, high = 0, len(texts)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            texts[low:middle].cast(type_)
            low = middle
        except pa.ArrowInvalid:
            high = middle
    raise Misfit(low)


class TypeGuess:
    """The narrowest type that holds every value seen so far."""

    def __init__(self) -> None:
        self.candidates = list(_INFERRED)
        self.has_values = False

    @property
    def type(self) -> pa.DataType:
        return self.candidates[0] if self.has_values and self.candidates else pa.string()

    def see(self, texts: pa.StringArray, decimal: str) -> None:
        values = pc.unique(texts).drop_null() if self.candidates else []
        if not len(values):
            return
        self.has_values = True
        if _plain_integers(values, pa.int32()) is not None:
            self.candidates = [type_ for type_ in self.candidates if type_ in (pa.int64(), pa.float64())]
        else:
            self.candidates = [type_ for type_ in self.candidates if _fits(values, type_, decimal)]


def _fits(texts: pa.StringArray, type_: pa.DataType, decimal: str) -> bool:
    try:
        convert(texts, type_, decimal, inferred=True)
    except Misfit:
        return False
    return True


def warn_of_stray_text(rows: Rows, texts: pa.StringArray, decimal: str, what: str) -> None:
    """Says where a column of numbers had to become text: a total, a unit or an error cell, usually."""
    numbers = pc.match_substring_regex(without_missing(texts), number_pattern(decimal))
    if 0 < numbers.false_count < numbers.true_count:
        row = pc.index(numbers, False).as_py()
        problem = f"{shorten(texts[row].as_py())} is not a number, so {what} is read as STRING."
        warnings.warn(f"{rows.error(row, problem)} Mend it, or declare the type.", stacklevel=3)


def find_decimal(rows: Rows, columns: Iterable[pa.StringArray]) -> str:
    """The decimal mark that the numeric ones among `columns` show. Each holds as many cells for every row."""
    marks, doubt = set(), None
    for texts in columns:
        if not re.search(b"[.,]", texts.buffers()[2] or b""):
            continue
        texts = without_missing(texts)
        marked = pc.match_substring_regex(texts, "[.,]")
        if not pc.any(marked).as_py():
            continue
        fitting = [mark for mark in ".," if all_match(texts, number_pattern(mark))]
        if len(fitting) == 1:
            marks.add(fitting[0])
        elif fitting and doubt is None:
            index = pc.index(marked, True).as_py()
            if rows.dialect.delimiter == ";" or "," in texts[index].as_py():
                doubt = index * len(rows) // len(texts), texts[index].as_py()
    if doubt and len(marks) != 1:
        raise rows.error(
            doubt[0],
            f"{shorten(doubt[1])} could hold a decimal mark or a thousands separator. "
            "Pass decimal=',' or decimal='.'.",
        )
    return "," if marks == {","} else "."
