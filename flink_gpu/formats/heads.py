"""The first lines of a text file, the delimiter that they show, and the options that overrule them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from flink_gpu.checks import check_count
from flink_gpu.errors import UsageError
from flink_gpu.formats.cells import IN_DOUBT, REMARK, CellRows, read_rows
from flink_gpu.formats.dialect import SPACES, Dialect
from flink_gpu.formats.files import File
from flink_gpu.formats.lines import LineBlock, TextSplit, whole_file
from flink_gpu.formats.scan import SPLIT_BYTES
from flink_gpu.formats.values import is_number, is_text

_HEAD_ROWS = 200
_HEAD_BYTES = 128 << 10
_POOLED_FILES = 8


@dataclass(kw_only=True)
class TextOptions:
    """The options that the text readers share. None means: tell from the files."""

    delimiter: str | None = None
    header: bool | None = None
    skip_rows: int = 0
    comments: str | None = None
    quote: str = '"'
    escape: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    split_bytes: int = SPLIT_BYTES

    def __post_init__(self) -> None:
        self.split_bytes = check_count(self.split_bytes, "split_bytes")
        mark, quote = self.delimiter or "", self.quote
        is_mark = isinstance(mark, str) and re.fullmatch(r".?|[^\w\r\n]+", mark) and quote not in [*mark]
        for name, valid, expected in (
            ("quote", isinstance(quote, str) and len(quote) <= 1, "one character, or '' for none"),
            ("delimiter", is_mark, "one character, punctuation, or ' ' for any spaces"),
            ("escape", self.escape in (None, "\\", quote), "a backslash or the quote"),
            ("header", isinstance(self.header, bool | None), "True or False"),
            ("skip_rows", isinstance(self.skip_rows, int) and self.skip_rows >= 0, "a count of lines"),
            ("comments", isinstance(self.comments, str | None), "the characters that start a comment"),
            ("decimal", self.decimal in (None, ".", ","), "'.' or ','"),
            ("encoding", _is_text_codec(self.encoding or "utf-8"), "a Python text codec, such as 'cp1252'"),
        ):
            if not valid:
                raise UsageError(f"{name} must be {expected}, not {getattr(self, name)!r}.")


def _is_text_codec(name: str) -> bool:
    try:
        "".encode(name)
    except (LookupError, TypeError, ValueError):
        return False
    return True


class Head:
    """A file's first lines after `skip_rows` and Excel's `sep=;` line. Methods count them from 0."""

    def __init__(self, file: File, options: TextOptions) -> None:
        self.file, self.options, self.delimiter = file, options, options.delimiter
        self.marks = Dialect(comments=options.comments).marks
        whole, skipped, size = whole_file(file, options.encoding), options.skip_rows, 0
        lines = (line for block in whole.blocks(_HEAD_BYTES) for line in block.data.splitlines(keepends=True))
        self._preamble, self._raw = sum(map(len, islice(lines, skipped))), list[bytes]()
        self.above: list[str] = []  # the blank lines and those that begin like comments, before any other
        self.lines: list[str] = []  # the first of those others
        for line in lines:
            text = line.decode().rstrip("\r\n")
            if not self._raw and (declared := re.fullmatch(r'"?sep=(.)"?[,;\t]*', text)):
                self.delimiter, skipped = options.delimiter or declared[1], skipped + 1
                self._preamble += len(line)
                continue
            if text.strip() and not text.lstrip(" ").startswith(tuple(self.marks)):
                self.lines.append(text)
            elif not self.lines:
                self.above.append(text)
            self._raw.append(line)
            size += len(line)
            if len(self.lines) == _HEAD_ROWS or size > (_HEAD_BYTES if self.lines[3:] else SPLIT_BYTES):
                break
        self.block = LineBlock(whole, skipped, b"".join(self._raw))

    @property
    def has_content(self) -> bool:
        """`#a,#b` throughout is more likely data than nothing."""
        tags = (text for text in self.above if text.strip() and not re.match(REMARK, text + " "))
        return bool(self.lines) or (self.options.comments is None and any(tags))

    def from_line(self, line: int, dialect: Dialect) -> TextSplit:
        preamble = self._preamble + sum(map(len, self._raw[:line]))
        return replace(self.block.split, dialect=dialect, preamble=preamble)

    def read(self, shared: Dialect, prose: bool) -> Head:
        """Finds `rows`, the first that do not begin like comments, and `ends`, the line after each."""
        # Files from different tools may differ in their delimiter, which their first lines then lack.
        is_other = self.delimiter or not all(shared.delimiter in text for text in self.lines[:1])
        self.dialect = replace(shared, delimiter=self.find_delimiter(prose)) if is_other else shared
        self.rows, self.ends = list[list[str]](), list[int]()
        for rows in read_rows(self.from_line(0, replace(self.dialect, comments=self.marks)), _HEAD_BYTES):
            self.rows += [[cell or "" for cell in row] for row in rows.cells[:_HEAD_ROWS].to_pylist()]
            self.ends += (rows.spans[:_HEAD_ROWS, 1] + rows.block.line - self.block.line).tolist()
            if len(self.rows) > 3:
                break
        self.width = len(self.rows[0]) if self.rows else 0
        is_csv = self.width > 2 or self.file.suffix == ".csv"
        self.may_be_numbered = is_csv and self.dialect.delimiter != SPACES
        return self

    def cells(self, text: str) -> list[str]:
        block = LineBlock(self.from_line(0, replace(self.dialect, comments="")), 0, f"{text}\n".encode())
        return CellRows(block).cells.flatten().fill_null("").to_pylist()

    def commented_names(self) -> list[str] | None:
        """The cells of a comment just above the rows, where NumPy and SNAP write their headers."""
        names = self.cells("\n".join(self.above).strip().rpartition("\n")[2].lstrip(" #%"))
        # With spaces any remark has some width, so it takes more to call it a header.
        are_names = self.dialect.delimiter != SPACES or all(map(str.isidentifier, names))
        return names if self.options.comments is None and len(names) == self.width > 1 and are_names else None

    def find_dialect(self, heads: list[Head], prose: bool) -> Dialect:
        """Quotes are escaped in the way that explains more of them. In a tie, Spark's files have Spark's."""
        if not self.lines:
            raise self.block.error(next(n for n, text in enumerate(self.above) if text.strip()), IN_DOUBT)
        quote, escape = self.options.quote, self.options.escape
        dialect = Dialect(self.find_delimiter(prose), quote, escape == "\\", self.options.comments)
        data = b"".join(next(head.from_line(0, dialect).blocks()).data for head in heads)
        if quote and not escape and (is_from_spark(self.file) or f"\\{quote}".encode() in data):
            ways = (replace(dialect, backslashes=way).take_out(data)[0] for way in (False, True))
            doubled, escaped = (rest.count(quote.encode()) for rest in ways)
            return replace(dialect, backslashes=escaped < doubled + is_from_spark(self.file))
        return dialect

    def find_delimiter(self, prose: bool) -> str:
        """Of the delimiters that most lines hold, the one that gives the most lines the same width.

        Ties go to the first of tab, `;`, `,`, `|`, `::` and a comma before a space. Spaces delimit what none
        of the first four does, unless with `prose` they lie inside the values of a single column.
        """
        if self.delimiter is not None:
            return self.delimiter
        text = "\n".join(self.lines)
        if quote := re.escape(self.options.quote):  # What is quoted says nothing, and may span lines.
            inside = rf"(?:\\{quote}(?![,;|\t\n])|[^{quote}]|{quote * 2})*+"
            text = re.sub(rf"(?<![^\s,;|:]){quote}{inside}(?:{quote}(?![^\s,;|:])|\Z)", "x", text)
        if not prose and re.fullmatch(r"(?:\s*\[[^][]*\])+\s*", text):
            return ""  # a list on each line
        lines = text.split("\n")
        spaced = [re.findall(r"[^ \t]+", line) for line in lines]
        widths = {mark: [line.count(mark) + 1 for line in lines] for mark in ("\t", ";", ",", "|", "::")}
        common = [mark for mark, counts in widths.items() if _is_common([n > 1 for n in counts], prose)]
        has_decimal_commas = all(is_number(cell) for row in spaced for cell in row if "," in cell)
        if common in ([], ["::"]) or (common == [","] and has_decimal_commas):
            common, widths[SPACES] = [SPACES, *common], list(map(len, spaced))
        agreeing = {mark: Counter(width for width in widths[mark] if width > 1) for mark in common}
        common.sort(key=lambda mark: mark == "," and text.count(",") == text.count(", "))
        best = max(common, key=lambda mark: max(agreeing[mark].values(), default=0))
        return "" if best == SPACES and prose and not self._spaces_delimit(spaced) else best

    def _spaces_delimit(self, rows: list[list[str]]) -> bool:
        width, count = Counter(map(len, reversed(rows))).most_common(1)[0]
        cells = [cell for row in rows for cell in row]
        if width == 1 or 2 * sum(map(is_number, cells)) > len(cells):
            return width > 1
        columns = zip(*(row for row in rows[1:] or rows if len(row) == width), strict=True)
        has_numbers = any(not any(map(is_text, column)) for column in columns)
        is_csv, is_ragged = self.file.suffix in (".csv", ".tsv"), len(rows[0]) == 1 or count < len(rows)
        if is_ragged or has_numbers != is_csv:
            return has_numbers and not is_csv and len(rows[0]) > 1 and 4 * count >= 3 * len(rows)
        problem = "{line} could be one value or several. Pass delimiter='' for one, or delimiter=' '."
        raise self.block.error(len(self.above), problem)


def first_heads(files: Sequence[File], options: TextOptions) -> list[Head]:
    """The heads of the first files that have content. A short one is no evidence on its own."""
    heads = (Head(file, options) for file in files)
    return list(islice((head for head in heads if head.has_content), _POOLED_FILES))


def is_from_spark(file: File) -> bool:
    return bool(re.search(r"/part-\d{5}-[-\w]{36,}[-.]c\d{3}\.csv[^/]*$", file.path))


def _is_common(held: list[bool], prose: bool) -> bool:
    """Whether a delimiter is in most lines, or in all of those below some titles."""
    below_titles = held[held.index(True) :] if any(held) else []
    is_throughout = len(below_titles) > 1 and all(below_titles)
    return is_throughout or (2 * sum(held) > len(held) and (held[0] or not prose))
