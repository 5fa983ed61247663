"""One layout for all the text files of a call. Their first rows settle it, and every file must keep to it."""

from __future__ import annotations

import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flink_gpu.formats import headers, values
from flink_gpu.formats.cells import IN_DOUBT, REMARK, CellRows, read_rows, used_widths
from flink_gpu.formats.dialect import SPACES
from flink_gpu.formats.files import File
from flink_gpu.formats.headers import HeaderTest, Row, find_header, is_pandas_index, unique_names, used
from flink_gpu.formats.heads import Head, is_from_spark
from flink_gpu.formats.lines import BLOCK_BYTES, TextSplit, count_lines, shorten
from flink_gpu.formats.scan import INFER_BYTES, mismatch
from flink_gpu.formats.values import GROUPED, TypeGuess, all_match, is_number, is_text, number_pattern
from flink_gpu.storage.paths import for_each

Found = tuple[Row | None, int]  # a header, if there is one, and the line after it
Cells = Callable[[CellRows, str], pa.StringArray]
_LIST = r"^[1-9]\d\d(,[1-9]\d\d)*$"


@dataclass
class TextLayout:
    texts: list[TextSplit]  # the files that have content, each from its first row
    width: int = 0
    names: Row | None = None

    def splits(self, size: int) -> list[TextSplit]:
        """A file stays whole where values hold line breaks, since no line is then known to begin a row."""
        splits = []
        for text in self.texts:
            first = next(read_rows(text), None) if text.size > size else None
            is_short = first and len(first) < count_lines(first.block.data)
            splits += [text] if first and is_short and np.diff(first.spans).max() > 1 else text.cut(size)
        return splits

    def first_rows(self, size: float, *, by_row: bool = False, tell: bool = False) -> Iterator[CellRows]:
        """About `size` bytes of rows."""
        for text in self.texts:
            blocks = read_rows(text, int(min(size, BLOCK_BYTES)), by_row=by_row)
            for rows in telling_skipped(blocks) if tell else filter(len, blocks):
                yield rows
                if (size := size - len(rows.block.data)) <= 0:
                    return

    def see_first_values(self, guesses: dict[str, TypeGuess], cells: Cells, marks: str) -> None:
        """Reads on for as long as one of these columns has shown only NULLs."""
        blocks = self.first_rows(math.inf)
        while (empty := [n for n in guesses if not guesses[n].has_values]) and (rows := next(blocks, None)):
            for name in empty:
                guesses[name].see(cells(rows, name), marks)

    def findings(self) -> list[str]:
        header = f"the header is {self.names[:30]}" if self.names else "no header"
        return [f"encoding={text.encoding!r}, {text.dialect}; {header}" for text in self.texts[:1]]


def telling_skipped(blocks: Iterator[CellRows]) -> Iterator[CellRows]:
    """Passes on the blocks that have rows, and then says what else they held."""
    skipped, seen = Counter[str](), 0
    try:
        for rows in blocks:
            seen, skipped = seen + len(rows), skipped + rows.skipped
            yield from [rows] if len(rows) else []
    finally:
        for what, count in skipped.items():
            message = f"{rows.block.split.file.path}: skipped {count:,} {what} among {seen:,} rows."
            # Unlike `warn`, this is shown again when a worker reads the file for a later job.
            warnings.warn_explicit(message.replace("(s)", "s" * (count > 1)), UserWarning, "flink_gpu", 0)


def find_layout(
    files: Sequence[File], heads: list[Head], is_header: HeaderTest, *, prose: bool = False, named: int = 0
) -> TextLayout:
    """`heads` are the evidence. `named` is the number of columns, where the user has told it."""
    if not heads:
        return TextLayout([])
    shared = max(heads, key=lambda head: len(head.lines)).find_dialect(heads, prose)
    if not (filled := [head for head in heads if head.read(shared, prose).rows]):
        return TextLayout([])
    first, below = filled[0], [row for head in filled[1:] for row in head.rows[1:]]
    header, start = _first_header(first, filled[1:], below, is_header)
    below = (first.rows[1:] + below) or first.rows[bool(header) :]
    top, path = header or first.rows[0], first.file.path

    def text_of(file: File) -> tuple[TextSplit, Row | None] | None:
        head = first if file is first.file else Head(file, first.options).read(shared, prose)
        own, line = (header, start) if head is first else _later_header(head, path, header, below, is_header)
        line = line if own else _first_row(head, len(top), is_first=head is first)
        # A line that begins like a comment is one if the file has others, or if its rows begin with numbers.
        has_numbers = bool(below) and all(is_number(row[0]) for row in below)
        is_table = False if own and head.dialect.delimiter != SPACES else None
        remarks = has_numbers or any(map(str.strip, head.above[:line])) or is_table
        dialect = replace(head.dialect, remarks=remarks, tags=None if has_numbers else False, width=len(top))
        return (head.from_line(line, dialect), own) if head.has_content else None

    found = [part for part in for_each(files, text_of) if part]
    width = named if used(top) < named <= len(top) else used(top)
    if width < len(top):  # Spreadsheets pad rows with empty cells. A column counts once any row uses it.
        for rows in TextLayout([text for text, _ in found]).first_rows(INFER_BYTES, by_row=True):
            width = min(len(top), max(width, int(used_widths(rows.cells).max())))
    names = (header or [""] * width)[:width]
    # pandas' index is left out unless every file has it.
    lacks_index = not all(is_pandas_index(own[0]) for _, own in found if own)
    kept, texts = _names_in(names, lacks_index), []
    for text, own in found:
        own = names if own in (None, header) else own[: max(used(own), len(kept))]
        if (places := _names_in(own, lacks_index)).keys() != kept.keys():
            raise mismatch(path, text.file.path, "the columns", names, own)
        order = tuple(map(places.__getitem__, kept))
        texts.append(replace(text, dialect=replace(text.dialect, width=len(own), order=order)))
    return TextLayout(texts, len(kept), header and [names[index] for index in kept.values()])


def _first_header(head: Head, others: list[Head], below: list[Row], is_header: HeaderTest) -> Found:
    if (given := head.options.header) is False:
        return None, 0
    at, verdict = find_header(head.rows, below, is_header, head.may_be_numbered)
    if not verdict and (names := head.commented_names()) and is_header(names, head.rows, False):
        return names, len(head.above)
    # Parts repeat their header, and Spark gives one to all of them or to none.
    repeats = any(other.rows[0] == head.rows[0] for other in others)
    if verdict is None and given is None and not repeats and not (others and is_from_spark(head.file)):
        problem = "{line} could be a header or a row. Pass header=True or header=False."
        raise head.block.error(len(head.above), problem)
    return (head.rows[at], head.ends[at]) if given or verdict or (verdict is None and repeats) else (None, 0)


def _later_header(head: Head, first: str, header: Row | None, below: list[Row], test: HeaderTest) -> Found:
    """Another file's header repeats the first's names. A row that only looks like one is never dropped."""
    names = {name for name in header or [] if not is_pandas_index(name)}
    candidates = zip([head.commented_names(), *head.rows[:20]], [len(head.above), *head.ends], strict=False)
    for row, end in candidates:
        if names and row and names <= set(row):
            return row, end
    for row in head.rows[:1] if head.options.header is not False else []:
        evidence = [other for other in head.rows[1:] + below if len(other) == len(row)]
        is_telling = header or headers.names_both_ends(row) or headers.header_by_values(row, evidence, False)
        looks_like_one = is_telling and any(map(is_text, row)) and test(row, evidence, False)
        if head.options.header or any(map(is_text, names & set(row))) or looks_like_one:
            raise mismatch(first, head.file.path, "the columns", header or "no header", row)
    return None, 0


def _first_row(head: Head, width: int, *, is_first: bool) -> int:
    """Where the rows begin without a header. Just above the others, a line like `#tag,3` may be one."""
    start = len(head.above)
    for line, text in reversed(list(enumerate(head.above if head.options.comments is None else []))):
        if text.strip() and (re.match(REMARK, text + " ") or len(head.cells(text)) != width):
            break
        if text.strip() and is_first:
            raise head.block.error(line, IN_DOUBT)
        start = line
    return start


def find_marks(decimal: str | None, columns: Iterable[tuple[CellRows, pa.Array]], lists: bool = False) -> str:
    """The fewest marks that explain the columns of numbers. A later value that needs others is an error."""
    possible, doubt = [".", ",", *GROUPED.values()], None
    for rows, cells in [] if decimal else columns:
        is_settled = possible == [".", GROUPED["."]]  # so that further points show nothing
        if not values.holds_any(cells, GROUPED["."][is_settled:]):
            continue
        texts, delimiter = values.without_missing(cells), rows.dialect.delimiter
        likely = [marks for marks in possible if all_match(texts.drop_null()[:9], number_pattern(marks))]
        if fitting := [marks for marks in likely if all_match(texts, number_pattern(marks))]:
            # `"1,2"` between commas, and `101,102,103` anywhere, may be lists, which prove nothing.
            is_list = lists and (delimiter == fitting[0][0] == "," or all_match(texts, _LIST))
            possible = possible if is_list else fitting
            at = pc.index(values.matches(texts, "[.,]" if is_list or delimiter == ";" else ","), True).as_py()
            if at >= 0 and not doubt:
                fix = "Pass its decimal mark, decimal=',' or decimal='.'" + ", or declare it STRING" * lists
                problem = f"{shorten(texts[at].as_py())} could be read in two ways. {fix}."
                doubt = rows.error(at * len(rows) // len(texts), problem)
    if doubt and len({marks[0] for marks in possible}) > 1:
        raise doubt
    return GROUPED[decimal] if decimal else possible[0]


def _names_in(header: Row, without_index: bool) -> dict[str, int]:
    skip = int(without_index and is_pandas_index(header[0]))
    return {name: index + skip for index, name in enumerate(unique_names(header[skip:]))}
