"""Text cells to typed columns. A cell that does not fit its type is never coerced."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flink_gpu.checks import is_kind
from flink_gpu.errors import UsageError
from flink_gpu.runtime import types

# NULL in a column of numbers, dates or booleans. In a column of text they are text.
MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "\\N", "?", "-")
NUMBER = r"[-+−]?(?:(?:\d[\d.,]*|[.,]\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf|infinity))"
# How numbers are written is a string of `marks`: the decimal mark, then any thousands separators.
GROUPED = {".": ".,\xa0\u202f'’", ",": ",.\xa0\u202f'’"}

_INFERRED = [pa.int64(), pa.float64(), pa.bool_(), pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC")]
_READABLE = r"(BIG|SMALL|TINY|)INT|DOUBLE|FLOAT|BOOLEAN|DATE|STRING|(DECIMAL|TIMESTAMP(_LTZ)?)[\d(), ]*"
_NOT_TEXT = re.compile(rf"{NUMBER}|\d{{4}}-\d\d-\d\d.*|(?i:true|false)")


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(NUMBER, cell)) and not cell.endswith(",")


def is_text(cell: str) -> bool:
    return bool(cell) and cell not in MISSING and not _NOT_TEXT.fullmatch(cell)


def parse_type(spec: str | pa.DataType) -> pa.DataType:
    type_ = types.sql_type_of(spec) if isinstance(spec, pa.DataType) else types.parse_type(str(spec))
    if not re.fullmatch(_READABLE, type_.text.upper()):
        raise UsageError(f"Text cannot be read as {spec}. Use STRING, BOOLEAN, DATE, TIMESTAMP or a number.")
    return type_.arrow


def number_pattern(marks: str, *, whole: bool = False, intact: bool = False) -> str:
    """Numbers written with `marks`. With `intact`, not those that reading would change: `007` and `+44`."""
    sign, digits = ("[-−]?", r"0|[1-9]\d*") if intact else ("[-+−]?", r"\d+")
    if marks[1:]:
        digits += rf"|[1-9]\d{{0,2}}(?:[{marks[1:]}]\d{{3}})+"
    if whole:
        return f"^{sign}(?:{digits})$"
    fraction = rf"(?:(?:{digits})(?:[{marks[0]}]\d*)?|[{marks[0]}]\d+)(?:[eE][-+−]?\d+)?"
    return f"^{sign}(?:{fraction}|(?i:nan|inf|infinity))$"


def matches(texts: pa.StringArray, pattern: str) -> pa.BooleanArray:
    return pc.match_substring_regex(texts, pattern)


def all_match(texts: pa.StringArray, pattern: str) -> bool:
    """Whether there is a value, and every value matches."""
    return bool(pc.all(matches(texts, pattern)).as_py())


def to_mask(flags: pa.BooleanArray) -> np.ndarray:
    return (flags.fill_null(False) if flags.null_count else flags).to_numpy(zero_copy_only=False)


def first_null(array: pa.Array) -> int:
    return int(to_mask(array.is_null()).argmax())


def trimmed(texts: pa.StringArray, *, spaces: bool = True) -> pa.StringArray:
    """The cells without the spaces around them, and NULL where nothing is left."""
    data, offsets = _bytes_of(texts)
    # As signed numbers, the bytes of all kinds of space are at most 32.
    if spaces and data[offsets[0] : offsets[-1]].view(np.int8).min(initial=33) <= 32:
        texts = pc.utf8_trim_whitespace(texts)
        offsets = _bytes_of(texts)[1]
    is_empty = offsets[1:] == offsets[:-1]
    return texts if np.count_nonzero(is_empty) == texts.null_count else pc.if_else(is_empty, None, texts)


def without_missing(texts: pa.StringArray, missing: Sequence[str] = MISSING) -> pa.StringArray:
    data, offsets = _bytes_of(texts)
    # Each usual spelling holds a byte above the digits, or is a lone dash, and is quickly ruled out.
    has_dash = holds_any(texts, "-") and 1 in np.diff(offsets)
    if missing == MISSING and data.max() <= ord("9") and not has_dash:
        return texts
    return pc.if_else(pc.is_in(texts, pa.array(missing, pa.string())), None, texts)


def convert(texts: pa.Array, type_: pa.DataType, marks: str = ".", inferred: bool = False) -> pa.Array:
    """`texts` as `type_`, or a ValueError. An inferred type refuses what it would alter, such as `007`."""
    if is_kind(type_, "numbers"):
        plain = (marks[0] == "." or not holds_any(texts, ".,")) and _plain_numbers(texts, type_, inferred)
        return plain or _numbers(texts, type_, marks, inferred)
    if pa.types.is_boolean(type_) and inferred:
        _refuse(pc.invert(matches(texts, "^(?i:true|false)$")))
    if pa.types.is_temporal(type_) and holds_any(texts, "/"):
        texts = pc.replace_substring(texts, "/", "-")  # only year-first dates pass the cast
    return texts.cast(type_)


def holds_any(texts: pa.StringArray, characters: str) -> bool:
    data, offsets = _bytes_of(texts)
    held = data[offsets[0] : offsets[-1]].tobytes()
    return any(code[-1] in held and code in held for code in map(str.encode, characters))  # a byte is quicker


def _bytes_of(texts: pa.StringArray) -> tuple[np.ndarray, np.ndarray]:
    _, offsets, data = texts.buffers()
    starts = np.frombuffer(offsets or bytes(4), np.int32)[texts.offset : texts.offset + len(texts) + 1]
    return np.frombuffer(data or b"\0", np.uint8), starts


def _plain_numbers(texts: pa.StringArray, type_: pa.DataType, inferred: bool) -> pa.Array | None:
    """The usual case at the speed of a cast. Arrow also reads `0x1F` and `007`, so digits are checked."""
    if inferred or not pa.types.is_floating(type_):
        data, offsets = _bytes_of(texts.drop_null() if texts.null_count else texts)
        starts = offsets[:-1].astype(np.intp)
        if (firsts := data.take(starts, mode="clip")).min(initial=255) < ord("0"):
            firsts = data.take(starts := starts + (firsts == ord("-")), mode="clip")
        is_padded = (firsts == ord("0")) & (offsets[1:] - 1 > starts)
        if (firsts - ord("0")).max(initial=0) > 9 or (data[1:].take(starts[is_padded]) != ord(".")).any():
            return None
    with suppress(ValueError):
        values = texts.cast(type_)
        sizes = np.abs(values.to_numpy(zero_copy_only=False)) if pa.types.is_floating(type_) else np.empty(0)
        return None if (sizes >= (2.0**53 if inferred else np.inf)).any() else values
    return None


def _numbers(texts: pa.StringArray, type_: pa.DataType, marks: str, inferred: bool) -> pa.Array:
    whole = pa.types.is_integer(type_)
    if whole and not inferred:
        texts = pc.replace_substring_regex(texts, f"[{marks[0]}]0*$", "")
    _refuse(pc.invert(matches(texts, number_pattern(marks, whole=whole, intact=inferred))))
    for old, new in (*((mark, "") for mark in marks[1:] + "+"), ("−", "-"), (",", ".")):
        if holds_any(texts, old):
            texts = pc.replace_substring(texts, old, new)
    values = texts.cast(type_)
    if pa.types.is_floating(type_):
        _refuse(pc.and_not(pc.is_inf(values), pc.match_substring(texts, "inf", ignore_case=True)))
    if pa.types.is_floating(type_) and inferred:
        _refuse(pc.and_(pc.greater_equal(pc.abs(values), 2.0**53), matches(texts, r"^-?\d+$")))
    return values


def _refuse(bad: pa.BooleanArray) -> None:
    if bad.true_count:
        raise ValueError


def first_failure(count: int, attempt: Callable[[int, int], object]) -> int:
    """The first of `count` items that makes `attempt`, which takes a range of them, raise a ValueError."""
    good, bad = 0, count
    while (middle := (good + bad) // 2) > good:
        try:
            attempt(good, middle)
            good = middle
        except ValueError:
            bad = middle
    return good


class TypeGuess:
    """The narrowest type that holds every value seen so far."""

    def __init__(self, missing: Sequence[str] = MISSING) -> None:
        self.missing, self.candidates, self.has_values = missing, list(_INFERRED), False

    @property
    def type(self) -> pa.DataType:
        return self.candidates[0] if self.has_values and self.candidates else pa.string()

    def see(self, texts: pa.StringArray, marks: str = ".") -> bool:
        """Whether a type other than STRING is still possible."""
        if self.candidates and len(values := without_missing(texts, self.missing).drop_null()):
            self.has_values = True
            for type_ in self.candidates.copy():
                try:
                    for some in (values[:1], values):  # A cast is slow for each cell that fails it.
                        convert(some, type_, marks, inferred=True)
                except ValueError:
                    self.candidates.remove(type_)
        return bool(self.candidates)
