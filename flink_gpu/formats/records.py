"""Lines to rows of text cells, each row remembering its line."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flink_gpu.errors import DataError
from flink_gpu.formats.lines import CHUNK_LENGTH, MAX_LINE_LENGTH, TextSplit

WHITESPACE = " "
ONE_COLUMN = "\0"  # a delimiter that no text holds
MARKS = "#%"
REMARK = re.compile(r" *(?:[#%](?: |$)|##|%%)")  # no row starts like this
NUMBER = re.compile(r"[-+−]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Dialect:
    """How one file's lines become rows."""

    delimiter: str = WHITESPACE  # WHITESPACE is any run of spaces and tabs; "" keeps lines whole
    quote: str = ""
    comments: str | None = None  # None: MARKS, where the line cannot be taken for a row
    width: int = 0  # cells in a row; 0 where that varies or is not known yet
    first_line: int = 0  # lines before it are titles and the header
    words: bool = False  # rows are a word and its numbers, and `#` is a word like any other

    @cached_property
    def _cell(self) -> re.Pattern[str]:
        """One cell and its delimiter. Quotes count only where they enclose a whole cell."""
        q, d = re.escape(self.quote), re.escape(self.delimiter)
        if self.delimiter == WHITESPACE:
            return re.compile(rf"[ \t]*+(?:{q}((?:[^{q}]|{q}{q})*+){q}|([^ \t]++))[ \t]")
        return re.compile(rf" *+{q}((?:[^{q}]|{q}{q})*+){q} *+{d}|([^{d}]*+){d}")

    def cells(self, record: str) -> list[str]:
        """One record's cells, trimmed. `split` does the same for many."""
        if not self.delimiter:
            return [record.strip()]
        if self.quote and self.quote in record:
            found = self._cell.findall(record + self.delimiter)
            cells = [quoted.replace(self.quote * 2, self.quote) or plain for quoted, plain in found]
        elif self.delimiter == WHITESPACE:
            cells = re.findall(r"[^ \t]+", record)
        else:
            cells = record.split(self.delimiter)
        return cells if self.delimiter == WHITESPACE else [cell.strip() for cell in cells]

    def split(self, records: pa.StringArray) -> pa.ListArray:
        if self.quote and pc.any(quoted := pc.match_substring(records, self.quote)).as_py():
            return self._split_quoted(records, quoted)
        return self._split_plain(records)

    def _split_plain(self, records: pa.StringArray) -> pa.ListArray:
        if self.delimiter == WHITESPACE:
            return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(records))
        rows = pc.split_pattern(records, self.delimiter or ONE_COLUMN)
        return pa.ListArray.from_arrays(rows.offsets, pc.utf8_trim_whitespace(rows.values))

    def _split_quoted(self, records: pa.StringArray, quoted: pa.BooleanArray) -> pa.ListArray:
        # Most quotes enclose nothing special and can simply be dropped; only other rows go through Python.
        if self.delimiter != WHITESPACE:
            q, d = _re2(self.quote), _re2(self.delimiter)
            cell = f"(?: *{q}[^{q}{d}]*{q} *|[^{q}{d}]*)"
            quoted = pc.invert(pc.match_substring_regex(records, f"^{cell}(?:{d}{cell})*$"))
        hard = to_mask(quoted)
        easy_rows = self._split_plain(pc.replace_substring(records.filter(pc.invert(quoted)), self.quote, ""))
        hard_rows = pa.array([self.cells(r) for r in records.filter(quoted).to_pylist()], easy_rows.type)
        return pa.concat_arrays([easy_rows, hard_rows]).take(np.argsort(np.argsort(hard, kind="stable")))

    def is_comment(self, line: str) -> bool | None:
        """Whether a line that starts with a comment mark is one; None where it could as well be a row."""
        if self.comments is not None or not self.width:
            return True
        cells = self.cells(line)
        if len(cells) != self.width:
            return True
        if self.words:
            return not all(NUMBER.fullmatch(cell) for cell in cells[1:])
        return True if REMARK.match(line) else None


@dataclass(frozen=True)
class Rows:
    """A chunk of records."""

    split: TextSplit
    dialect: Dialect
    records: pa.StringArray
    lines: np.ndarray  # where each record starts, from 0 in the split

    def __len__(self) -> int:
        return len(self.records)

    def error(self, row: int, problem: str) -> DataError:
        return self.split.error(self.lines[row], problem)

    @cached_property
    def cells(self) -> pa.ListArray:
        return self.dialect.split(self.records)

    @cached_property
    def grid(self) -> pa.StringArray:
        """The cells of all rows, row after row. Empty cells beyond the last column are left out."""
        width, cells = self.dialect.width, self.cells
        counts = pc.list_value_length(cells).to_numpy()
        if (counts == width).all():
            return cells.flatten()
        column = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        surplus = (column >= width) & to_mask(pc.not_equal(cells.flatten(), ""))
        bad = counts < width
        bad[np.repeat(np.arange(len(counts)), counts)[surplus]] = True
        if bad.any():
            row = int(bad.argmax())
            raise self.error(
                row,
                f"expected {width} values but found {counts[row]}: {shorten(self.records[row].as_py())}. "
                "Mend the row, or pass delimiter= or skip_rows= if the layout was misjudged.",
            )
        return cells.flatten().filter(pa.array(column < width))

    def column(self, index: int) -> pa.StringArray:
        return self.grid.take(np.arange(index, len(self.grid), self.dialect.width))


def read_rows(split: TextSplit, dialect: Dialect, length: int = CHUNK_LENGTH) -> Iterator[Rows]:
    """The split's records, without the preamble, comments and blank rows."""
    first_line = 0 if split.start else dialect.first_line
    marks = MARKS if dialect.comments is None else dialect.comments
    for records, lines in _records(split, dialect, first_line, marks, length):
        filler = rf"[\s\x{{a0}}{_re2(dialect.delimiter)}]" + (
            f"|{_re2(dialect.quote * 2)}" if dialect.quote else ""
        )
        keep = ~to_mask(pc.match_substring_regex(records, f"^(?:{filler})*$"))
        if marks:
            for row in np.flatnonzero(to_mask(pc.match_substring_regex(records, f"^ *[{_re2(marks)}]"))):
                text = records[row].as_py()
                if (comment := dialect.is_comment(text)) is None:
                    raise ambiguous_comment(split, lines[row], text)
                keep[row] = not comment
        if keep.all():
            yield Rows(split, dialect, records, lines)
        elif keep.any():
            yield Rows(split, dialect, records.filter(pa.array(keep)), lines[keep])


def count_rows(split: TextSplit, dialect: Dialect) -> int:
    with split.file.reading():
        return sum(len(rows) for rows in read_rows(split, dialect))


def ambiguous_comment(split: TextSplit, line: int, text: str) -> DataError:
    return split.error(
        line,
        f"{shorten(text)} could be a comment or a row. Pass comments={text.lstrip()[0]!r} to skip such "
        "lines, or comments='' to read them.",
    )


def _records(
    split: TextSplit, dialect: Dialect, first_line: int, marks: str, length: int
) -> Iterator[tuple[pa.StringArray, np.ndarray]]:
    """Lines from `first_line` on, joined where a quoted cell holds line breaks."""
    joiner = _Joiner(split, dialect, marks) if dialect.quote and dialect.delimiter != WHITESPACE else None
    position = 0
    for chunk in split.chunks(length):
        skip = max(first_line - position, 0)
        records, lines = chunk[skip:], np.arange(position, position + len(chunk))[skip:]
        position += len(chunk)
        if joiner and len(records):
            records, lines = joiner.join(records, lines)
        if len(records):
            yield records, lines
    if joiner and joiner.pending:
        raise joiner.unclosed()


class _Joiner:
    """Joins the lines of records whose quoted cells hold line breaks, across chunks."""

    def __init__(self, split: TextSplit, dialect: Dialect, marks: str) -> None:
        self.split, self.quote, self.marks = split, dialect.quote, tuple(marks)
        q, d = re.escape(dialect.quote), re.escape(dialect.delimiter)
        inside = f"(?:[^{q}]|{q}{q})*+"
        self.opens = re.compile(f"(?> *{q}{inside}{q} *{d}|(?! *{q}{inside}$)[^{d}]*+{d})*+ *{q}{inside}")
        self.closes = re.compile(f"{inside}{q} *(?:{d}|$)")
        self.continues = re.compile(inside)
        q, d = _re2(dialect.quote), _re2(dialect.delimiter)
        self.may_open = f"(?:^|{d}) *{q}(?:[^{q}]|{q}{q})*$"
        self.pending: list[str] = []
        self.pending_length = self.pending_line = 0

    def join(self, chunk: pa.StringArray, lines: np.ndarray) -> tuple[pa.StringArray, np.ndarray]:
        if not self.pending and not pc.any(pc.match_substring_regex(chunk, self.may_open)).as_py():
            return chunk, lines
        records, starts = [], []
        for line, text in zip(lines.tolist(), chunk.to_pylist(), strict=True):
            if not self.pending:
                self.pending_line, self.pending_length = line, 0
                is_open = not text.startswith(self.marks) and self.opens.fullmatch(text)
            elif closed := self.closes.match(text):
                is_open = self.opens.fullmatch(text, closed.end())
            elif not (is_open := self.continues.fullmatch(text)):
                raise self.unclosed()
            self.pending.append(text)
            self.pending_length += len(text) + 1
            if not is_open:
                records.append("\n".join(self.pending))
                starts.append(self.pending_line)
                self.pending = []
            elif self.pending_length > MAX_LINE_LENGTH:
                raise self.unclosed()
        return pa.array(records, pa.string()), np.array(starts, np.int64)

    def unclosed(self) -> DataError:
        problem = "a quoted value starts here and is not closed. If quotes are plain text, pass quote=''."
        if self.split.stop < self.split.file.size:
            problem += f" If values hold line breaks, pass split_bytes={self.split.file.size}."
        return self.split.error(self.pending_line, problem)


def to_mask(flags: pa.BooleanArray) -> np.ndarray:
    return flags.to_numpy(zero_copy_only=False)


def shorten(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def _re2(characters: str) -> str:
    return "".join(rf"\x{{{ord(c):x}}}" for c in characters)
