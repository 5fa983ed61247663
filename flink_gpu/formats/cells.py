"""Blocks of lines to rows of text cells, cut by PyArrow. An empty cell is NULL."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from flink_gpu.errors import DataError
from flink_gpu.formats import lines, values
from flink_gpu.formats.dialect import SPACES, TAKEN_OUT, Dialect
from flink_gpu.formats.lines import BLOCK_BYTES, LineBlock, TextSplit, count_lines, shorten, split_lines
from flink_gpu.formats.values import convert, first_failure, matches, to_mask, trimmed
from flink_gpu.runtime.types import sql_type_of

REMARK = "^ *[#%]+ "
IN_DOUBT = "{line} could be a comment or a row. Pass comments='#%' to skip such lines, or '' to read them."


class CellRows:
    """A block's records, without its comments and rows of empty values, which `skipped` counts."""

    def __init__(self, block: LineBlock, *, as_table: bool = False) -> None:
        self.block, self.dialect, self.skipped = block, block.split.dialect, Counter[str]()
        self._columns = self._read_as_table() if as_table else None

    def __len__(self) -> int:
        return len(self._columns[0] if self._columns else self.cells)

    @cached_property
    def cells(self) -> pa.ListArray:
        """Each row's cells, however many it has."""
        return self._records[0]

    @property
    def spans(self) -> np.ndarray:
        """For each row, the block's line on which it begins, and the one after it."""
        return self._records[1]

    def error(self, row: int, problem: str) -> DataError:
        return self.block.error(self.spans[row, 0], problem)

    def converted(self, texts: pa.Array, type_: pa.DataType, what: str, fix: str = "", *how: Any) -> pa.Array:
        """`texts`, as many for each row, as `type_`. `what` may show a misfit's {value}, and {at}."""
        with suppress(ValueError):
            return convert(texts, type_, *how)
        index = first_failure(len(texts), lambda start, stop: convert(texts[start:stop], type_, *how))
        row, position = divmod(index, len(texts) // len(self))
        what = what.replace("{value}", shorten(texts[index].as_py()), 1).replace("{at}", str(position + 1), 1)
        fix = f"Mend it, or pass {fix}." if fix else "Mend it."
        raise self.error(row, f"{what} is not a {sql_type_of(type_).text}. {fix}")

    def warn_of_stray_text(self, texts: pa.StringArray, marks: str, what: str) -> None:
        """Says where a column of numbers had to become text: a total, a unit or an error cell, usually."""
        numbers = matches(values.without_missing(texts), values.number_pattern(marks))
        if 0 < numbers.false_count < numbers.true_count:
            row = pc.index(numbers, False).as_py()
            problem = f"{shorten(texts[row].as_py())} is not a number, so {what} is read as STRING."
            warnings.warn(f"{self.error(row, problem)} Mend it, or declare the type.", stacklevel=3)

    def column(self, index: int) -> pa.StringArray:
        if self._columns:
            return self._columns[self.dialect.order[index] if self.dialect.order else index]
        return self.columns(np.array([index]))

    def columns(self, indices: np.ndarray) -> pa.StringArray:
        """The cells of several columns, row after row."""
        positions = np.array(self.dialect.order)[indices] if self.dialect.order else indices
        return self.cells.values.take((self._checked_starts[:, None] + positions).ravel())

    def _read_as_table(self) -> list[pa.StringArray] | None:
        """The quick way, for a block of nothing but rows of one width. None for any other."""
        dialect, data = self.dialect, self.block.data
        quote = dialect.has_quotes(data) and dialect.quote
        reading = csv.ReadOptions(use_threads=False, block_size=len(data), autogenerate_column_names=True)
        parsing = csv.ParseOptions(
            delimiter=dialect.delimiter, quote_char=quote, newlines_in_values=bool(quote)
        )
        types = {f"f{index}": pa.string() for index in range(dialect.width)}
        try:
            converting = csv.ConvertOptions(check_utf8=False, column_types=types, null_values=[""])
            [batch] = csv.read_csv(pa.py_buffer(data), reading, parsing, converting).to_batches()
        except ValueError:
            return None
        used, surplus = batch.columns[: dialect.width], batch.columns[dialect.width :]
        used = [trimmed(column, spaces=dialect.delimiter != SPACES) for column in used]
        is_irregular = (
            len(used) < dialect.width
            or any(column.type != pa.null() for column in surplus)
            or any(
                pc.starts_with(used[0], mark).true_count for mark in dialect.marks if mark.encode() in data
            )
            or (dialect.delimiter == SPACES and any(column.null_count for column in used))
            or (used[0].null_count and reduce(pc.and_, (column.is_null() for column in used)).true_count)
        )
        return None if is_irregular else used

    @cached_property
    def _records(self) -> tuple[pa.ListArray, np.ndarray]:
        dialect, (rest, quoted) = self.dialect, _take_out(self.block)
        records = split_lines(rest)
        if dialect.delimiter == SPACES:
            cut = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(records))
        else:
            cut = pc.split_pattern(records, dialect.delimiter or "\n")
        cells = cut.values
        cells = pc.replace_with_mask(cells, pc.equal(cells, TAKEN_OUT), quoted) if quoted else cells
        rows = pa.ListArray.from_arrays(cut.offsets, trimmed(cells, spaces=dialect.delimiter != SPACES))
        starts, used = _first_lines(records, quoted), used_widths(rows)
        keep = used > 0
        are_empty = to_mask(matches(records.take(np.flatnonzero(~keep)), r"[^\s\pZ]"))  # and not just blank
        keep[~keep] = are_empty & dialect.keeps_empty_rows
        self.skipped["row(s) of empty values"] = np.count_nonzero(are_empty & (not dialect.keeps_empty_rows))
        for mark in (mark for mark in dialect.marks if mark.encode() in rest):
            are_comments = to_mask(pc.starts_with(pc.ascii_ltrim(records, " "), mark))
            if dialect.comments is None:
                are_remarks, width = to_mask(matches(records, REMARK)), dialect.width or used
                fits = are_comments & (used <= width) & (width <= np.diff(rows.offsets))
                for kind, verdict in ((are_remarks, dialect.remarks), (~are_remarks, dialect.tags)):
                    if verdict is None and (fits & kind).any():
                        raise self.block.error(starts[(fits & kind).argmax()], IN_DOUBT)
                    are_comments[fits & kind] = bool(verdict)
                self.skipped["comment(s)"] += np.count_nonzero(are_comments)
            keep &= ~are_comments
        spans = np.column_stack([starts[:-1], starts[1:]])
        return (rows, spans) if keep.all() else (rows.take(np.flatnonzero(keep)), spans[keep])

    @cached_property
    def _checked_starts(self) -> np.ndarray:
        """Where each row's cells begin. Empty cells may follow the last column."""
        width, offsets = self.dialect.width, self.cells.offsets.to_numpy()
        for row in np.flatnonzero((np.diff(offsets) < width) | (used_widths(self.cells) > width)):
            problem = f"expected {width} values but found {len(self.cells[row])}: {{line}}."
            raise self.error(row, f"{problem} Mend it, or pass delimiter=, skip_rows=, escape= or names=.")
        return offsets[:-1]


def read_rows(split: TextSplit, size: int = BLOCK_BYTES, *, by_row: bool = False) -> Iterator[CellRows]:
    """The split's rows, about `size` bytes at a time. `by_row` is for those not wanted column by column."""
    dialect, rest = split.dialect, None
    for block in split.blocks(size):
        block = replace(rest, data=rest.data + block.data) if rest else block
        is_plain = not by_row and dialect.width > 0 and dialect.suits_arrow(block.data)
        whole = block if is_plain else _whole_records(block, dialect)
        yield CellRows(whole, as_table=is_plain)
        rest = block.after(len(whole.data)) if len(whole.data) < len(block.data) else None
        if rest and len(rest.data) > lines.MAX_LINE_BYTES // 4:
            break
    if rest:
        other = repr(dialect.quote) if dialect.backslashes else r"'\\'"
        problem = "a quoted value starts here and is not closed. If quotes are plain text, pass quote=''."
        problem += f" If they are escaped otherwise than in the first rows, pass escape={other}."
        if split.stop < split.file.size:
            problem += f" If values hold line breaks, pass split_bytes={split.file.size}."
        raise rest.error(0, problem)


def _take_out(block: LineBlock) -> tuple[bytes, pa.StringArray]:
    if (at := block.data.find(b"\0")) >= 0 and not block.split.dialect.allows_nul:
        problem = "a NUL character. This is not text, or it needs its encoding= or compression suffix."
        raise block.error(count_lines(block.data[:at]), problem)
    return block.split.dialect.take_out(block.data)


def _whole_records(block: LineBlock, dialect: Dialect) -> LineBlock:
    """The block up to the first record in which a quote is left open."""
    rest, quoted = _take_out(block)
    if (at := dialect.left_open(rest)) is None:
        return block
    line = _first_lines(split_lines(rest), quoted)[count_lines(rest[:at])]
    return replace(block, data=b"".join(block.data.splitlines(keepends=True)[:line]))


def used_widths(rows: pa.ListArray) -> np.ndarray:
    """Each row's width without the empty cells at its end."""
    offsets = rows.offsets.to_numpy()
    if not rows.values.null_count:
        return np.diff(offsets)
    ends = np.maximum.accumulate(np.arange(1, len(rows.values) + 1) * to_mask(rows.values.is_valid()))
    return np.maximum(ends[offsets[1:] - 1] - offsets[:-1], 0)


def _first_lines(records: pa.StringArray, quoted: pa.StringArray) -> np.ndarray:
    """The line on which each record begins, and the one after the last."""
    starts = np.arange(len(records) + 1)
    if (breaks := pc.count_substring_regex(quoted, r"\r\n?|\n").to_numpy()).any():
        starts[1:] += np.append(0, np.cumsum(breaks))[np.cumsum(pc.count_substring(records, TAKEN_OUT))]
    return starts
