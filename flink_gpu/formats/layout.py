"""Working out a delimited file's layout from its first lines: delimiter, titles and header."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from flink_gpu.errors import DataError, UsageError
from flink_gpu.formats.files import File
from flink_gpu.formats.lines import TextSplit, cut, whole_file
from flink_gpu.formats.records import (
    MARKS,
    NUMBER,
    ONE_COLUMN,
    REMARK,
    WHITESPACE,
    Dialect,
    Rows,
    ambiguous_comment,
    read_rows,
    shorten,
)
from flink_gpu.formats.scan import SPLIT_BYTES, check_split_bytes
from flink_gpu.formats.values import MISSING

_HEAD_ROWS = 200
_HEAD_LENGTH = 1 << 16
_SAMPLE_LENGTH = 1 << 18
_MAX_TITLE_ROWS = 20
_NOT_TEXT = re.compile(rf"{NUMBER.pattern}|\d{{4}}-\d\d-\d\d.*|(?i:true|false|[-+]?(nan|inf|infinity))")

_COLUMN_WORDS = frozenset(
    re.findall(
        r"\w+",
        """id key name title label class category type kind group status text description comment value code
        date time user item product customer city country state region address email url path file word token
        tag source target head relation tail subject predicate object src dst question answer query author
        gender genre language column col field feature person friend follower followee sender receiver
        recipient paper page site company""",
    )
)

Row = list[str]
# Whether a row is the header of the rows below it; None where there is no telling.
HeaderTest = Callable[[Row, Sequence[Row]], bool | None]


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    """The options that the text readers share. None means: tell from the file."""

    delimiter: str | None = None
    header: bool | None = None
    skip_rows: int = 0
    comments: str | None = None
    quote: str = '"'
    decimal: str | None = None
    encoding: str | None = None
    split_bytes: int = SPLIT_BYTES

    def __post_init__(self) -> None:
        check_split_bytes(self.split_bytes)
        delimiter, quote = self.delimiter, self.quote
        for name, valid, expected in (
            ("quote", isinstance(quote, str) and len(quote) <= 1, "one character, or '' for none"),
            (
                "delimiter",
                delimiter is None
                or (isinstance(delimiter, str) and len(delimiter) == 1 and delimiter != quote),
                "one character other than the quote",
            ),
            ("header", isinstance(self.header, bool | None), "True or False"),
            ("skip_rows", isinstance(self.skip_rows, int) and self.skip_rows >= 0, "a count of lines"),
            ("comments", isinstance(self.comments, str | None), "the characters that start a comment"),
            ("decimal", self.decimal in (None, ".", ","), "'.' or ','"),
        ):
            if not valid:
                raise UsageError(f"{name} must be {expected}, not {getattr(self, name)!r}.")


@dataclass(frozen=True)
class Layout:
    """One file, its dialect and its header."""

    whole: TextSplit
    dialect: Dialect
    names: Row | None

    @property
    def path(self) -> str:
        return self.whole.file.path

    @cached_property
    def sample(self) -> Rows | None:
        """The first rows, or None where there are none."""
        return next(self.rows(_SAMPLE_LENGTH), None)

    def rows(self, length: int) -> Iterator[Rows]:
        with self.whole.file.reading():
            yield from read_rows(self.whole, self.dialect, length)

    def splits(self, split_bytes: int) -> list[TextSplit]:
        sample = self.sample
        if sample is None:
            return []
        if self.dialect.quote and any("\n" in record for record in sample.records.to_pylist()):
            return [self.whole]  # a line break may be inside a value, so no line is known to start a row
        return cut(self.whole, split_bytes, self.dialect.first_line)


def first_records(whole: TextSplit, dialect: Dialect) -> list[tuple[int, str]]:
    """The line and text of the first records."""
    records: list[tuple[int, str]] = []
    with whole.file.reading():
        for rows in read_rows(whole, dialect, _HEAD_LENGTH):
            records += zip(
                rows.lines[:_HEAD_ROWS].tolist(), rows.records[:_HEAD_ROWS].to_pylist(), strict=True
            )
            if len(records) > _MAX_TITLE_ROWS or sum(len(text) for _, text in records[3:]) > _SAMPLE_LENGTH:
                break
    return records[:_HEAD_ROWS]


def first_lines(whole: TextSplit, options: TextOptions) -> list[tuple[int, str]]:
    """The first lines with content, before the delimiter is known."""
    lines = first_records(whole, Dialect("", comments=options.comments, first_line=options.skip_rows))
    if not lines and options.comments is None:  # `#a,#b` throughout is more likely data than nothing
        for line, text in first_records(whole, Dialect("", comments="", first_line=options.skip_rows)):
            if not REMARK.match(text):
                raise ambiguous_comment(whole, line, text)
    return lines


def find_layout(
    file: File, options: TextOptions, is_header: HeaderTest, *, prose: bool = False
) -> Layout | None:
    """The file's layout, or None for a file with no content. With `prose`, one column may hold spaces."""
    whole = whole_file(file, options.encoding)
    lines = first_lines(whole, options)
    if not lines:
        return None
    start, delimiter = options.skip_rows, options.delimiter
    if declared := re.fullmatch(r'"?sep=(.)"?[,;\t]*', lines[0][1]):  # as Excel reads it
        start, delimiter = lines[0][0] + 1, delimiter or declared[1]
    if delimiter is None:
        delimiter = _find_delimiter([text for _, text in lines], options.quote, prose, file.suffix)
    dialect = Dialect(delimiter, options.quote, options.comments, first_line=start)
    records = first_records(whole, dialect)
    if not records:
        return None
    rows = [dialect.cells(text) for _, text in records]
    at = _find_header(rows, options.header, is_header)
    names = None
    if at is not None and at >= 0:
        line, text = records[at]
        names, rows, start = rows[at], rows[at:], line + text.count("\n") + 1
    elif options.header is None and options.comments is None:
        names, start = _commented_header(whole, dialect, records[0][0], rows, is_header)
    if at is None and names is None:
        raise whole.error(
            records[0][0],
            f"{shorten(records[0][1])} could be a header or a row. Pass header=True or header=False.",
        )
    # Spreadsheets pad rows with empty cells; a column counts once any row uses it.
    width = min(len(rows[0]), max(_used(row) for row in [*rows, names or []]))
    dialect = replace(dialect, width=width, first_line=start)
    return Layout(whole, dialect, names and names[:width])


def _find_delimiter(lines: list[str], quote: str, prose: bool, suffix: str) -> str:
    if not prose and all(re.fullmatch(r"\s*\[[^][]*\]\s*", line) for line in lines):
        return ONE_COLUMN  # a list on each line
    if quote:  # what is quoted says nothing, and may span lines
        q = re.escape(quote)
        text = re.sub(rf"(?m)(?<![^\s,;|]){q}(?:[^{q}]|{q}{q})*+{q}(?![^\s,;|])", "x", "\n".join(lines))
        lines = text.split("\n")
    rows = {d: [Dialect(d).cells(line) for line in lines] for d in ("\t", ";", ",", "|", WHITESPACE)}

    def agreement(delimiter: str) -> float:
        widths = Counter(len(row) for row in rows[delimiter] if len(row) > 1)
        return max(widths.values(), default=0) / len(lines)

    def is_common(delimiter: str) -> bool:
        found = [len(row) > 1 for row in rows[delimiter]]
        below_titles = found[found.index(True) :] if any(found) else []
        if prose and not found[0] and len(below_titles) < 2:
            return False
        return 2 * sum(found) > len(found) or (len(below_titles) > 1 and all(below_titles))

    common = [d for d in "\t;,|" if is_common(d)]
    spaced = [cell for row in rows[WHITESPACE] for cell in row]
    decimal_commas = all(NUMBER.fullmatch(cell) and not cell.endswith(",") for cell in spaced if "," in cell)
    if common == [","] and decimal_commas and agreement(WHITESPACE) >= agreement(","):
        return WHITESPACE
    if common:
        # Decimal commas can be as regular as the real delimiter, so a comma has to be clearly better.
        return max(common, key=lambda d: agreement(d) - {",": 0.01, "|": 0.02}.get(d, 0))
    if not prose:
        return WHITESPACE
    numeric = 2 * sum(bool(NUMBER.fullmatch(cell)) for cell in spaced) > len(spaced)
    needed = 0.5 if numeric else 1 if suffix in (".csv", ".tsv") else 0.75
    return WHITESPACE if agreement(WHITESPACE) >= needed else ONE_COLUMN


def _used(row: Row) -> int:
    """The row's width without trailing empty cells."""
    return next((i + 1 for i in reversed(range(len(row))) if row[i]), 0)


def _as_wide(row: Row, others: list[Row]) -> list[Row]:
    return [other for other in others if len(other) >= _used(row)]


def _find_header(rows: list[Row], header: bool | None, is_header: HeaderTest) -> int | None:
    """The header's index, -1 for none, or None if in doubt. Rows are titles only above a header."""
    if header is False:
        return -1
    width = Counter(len(row) for row in reversed(rows)).most_common(1)[0][0]
    for at, row in enumerate(rows[: min(_MAX_TITLE_ROWS, max(len(rows) - 1, 1))]):
        # A title is a row of another width, or a caption or a label and value padded to the full width.
        if len(row) != width and _used(row) != width:
            continue
        padded = _used(row) <= 2 and _used(row) < min(
            _used(rows[-1]), max(map(_used, rows[at:][1:4]), default=0)
        )
        captions = "" in row[1:-1] and at + 2 < len(rows) and all(map(is_text, rows[at + 1]))
        if padded or (captions and header_by_types(rows[at + 1], _as_wide(rows[at + 1], rows[at + 2 :]))):
            continue
        if is_header(row, _as_wide(row, rows[at + 1 :])):
            return at
        break
    first = rows[0]
    verdict = header or is_header(first, _as_wide(first, rows[1:]))
    return None if verdict is None else 0 if verdict else -1


def _commented_header(
    whole: TextSplit, dialect: Dialect, first_row: int, rows: list[Row], is_header: HeaderTest
) -> tuple[Row | None, int]:
    """Names from a comment just above the first row, as NumPy and SNAP write them, and where rows start."""
    if first_row > dialect.first_line:
        above = first_records(whole, Dialect("", comments="", first_line=first_row - 1))
        line, text = above[0]
        names = dialect.cells(re.sub(f"^ *[{MARKS}]+ *", "", text))
        body = [row for row in rows if len(row) == len(names)]
        # With spaces any remark has some width, so it takes more to call it a header.
        remark = dialect.delimiter == WHITESPACE and not all(name.isidentifier() for name in names)
        if line < first_row and len(names) == len(rows[0]) > 1 and not remark and is_header(names, body):
            return names, first_row
    return None, dialect.first_line


def is_text(cell: str) -> bool:
    return cell not in MISSING and not _NOT_TEXT.fullmatch(cell)


def header_by_types(row: Row, below: Sequence[Row]) -> bool | None:
    """True if text tops columns of numbers or dates, False if `row` is like the rest, None for all text."""
    numbered = len(row) > 2 and row[1:] == [str(i) for i in range(len(row) - 1)]
    if numbered and row[0].lower() in ("", "id", "word", "index"):
        return True  # pandas numbers unnamed columns
    votes = []
    for index, cell in enumerate(row[: _used(row)]):
        values = [other[index] for other in islice(below, 50) if other[index] not in MISSING]
        if values and cell not in MISSING and 2 * sum(map(is_text, values)) < len(values):
            votes.append(is_text(cell))
    if not votes:
        return False if any(cell not in MISSING and not is_text(cell) for cell in row) else None
    if all(votes) or not any(votes):
        return votes[0]
    # Names such as 2023 over numbers, or one bad cell in a first row that is data.
    return True if 2 * sum(votes) > len(votes) else None


def words_of(name: str) -> list[str]:
    """`FromNodeId` and `from_node_id` both give from, node, id."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+", name)]


def is_column_name(cell: str) -> bool:
    """Whether the cell ends in a word that people name columns with."""
    return bool(_COLUMN_WORDS.intersection(words_of(cell)[-1:]))


def mismatch(first: str, other: str, what: str, expected: object, found: object) -> DataError:
    return DataError(f"{other} has {what} {found}, but {first} has {expected}. Read them separately.")
