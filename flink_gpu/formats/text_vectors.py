"""Vectors in text: word2vec and GloVe files, delimited columns, or a list in one cell."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flink_gpu.errors import UsageError
from flink_gpu.formats.cells import CellRows, read_rows
from flink_gpu.formats.dialect import SPACES, Dialect
from flink_gpu.formats.files import File
from flink_gpu.formats.headers import ID_NAMES, LABEL_NAMES, Row, header_by_values, is_pandas_index, last_word
from flink_gpu.formats.heads import Head
from flink_gpu.formats.layout import TextLayout, find_layout, find_marks, telling_skipped
from flink_gpu.formats.lines import BLOCK_BYTES, TextSplit
from flink_gpu.formats.scan import Columns, check_columns, check_length
from flink_gpu.formats.values import TypeGuess, all_match, first_null, holds_any, is_number, is_text
from flink_gpu.storage.paths import for_each

Column = int | str

_LIST = r"(?s)^[\[({].*[\])}]$|^[-+.\deE]+(?:(?:\s*,\s*|\s+)[-+.\deE]+){2,}$|^\S*\.\S*[, ]+\S*\.\S*$"
_COUNTED_ROWS = 8  # this many consecutive integers are an id, not a coincidence


class TextVectors:
    """The vectors of all the text files of a call. `length` is 0 where they have no rows."""

    def __init__(
        self, heads: list[Head], files: list[File], id_column: Column | None, ignored: Sequence[Column]
    ) -> None:
        words = _word_lists(files, heads)
        self.layout = layout = words or find_layout(files, heads, _is_header)
        self.has_words, self.length, self.id_type = bool(words), 0, pa.int64()
        if layout.width > 1:
            check_length(files[0], layout.width - 1)
        if not (sample := list(layout.first_rows(BLOCK_BYTES // 8, by_row=True, tell=True))):
            return
        left_out = {_position(layout, column) for column in ignored}
        kept = [index for index in range(layout.width) if index not in left_out]
        if id_column is None:
            self.id_position = 0 if words and 0 in kept else _find_id(layout, sample, kept)
        else:
            self.id_position = None if id_column is False else _position(layout, id_column)
        index = 0 if layout.names and is_pandas_index(layout.names[0]) else None  # never part of a vector
        self.positions = np.array([at for at in kept if at not in (self.id_position, index)], np.int64)
        if not len(self.positions):
            raise sample[0].error(0, "{line} holds no vector. Pass delimiter= or id_column=.")
        if self.id_position is not None:
            guess = TypeGuess()
            for rows in [] if words else sample:
                guess.see(_without_point(ids := rows.column(self.id_position)))
                rows.warn_of_stray_text(ids, ".", "the id")
            self.id_type = pa.int64() if guess.type == pa.int64() else pa.string()
        first = sample[0].column(self.positions[0])[:1] if len(self.positions) == 1 and not words else None
        self.is_packed = first is not None and all_match(first, _LIST)
        self.length = len(_unpack(first).flatten()) if self.is_packed else len(self.positions)
        check_length(files[0], self.length)
        columns = ((rows, self._texts(rows)) for rows in sample)
        self.marks = find_marks(heads[0].options.decimal, columns)

    def read(self, split: TextSplit, id_type: pa.DataType, value_type: pa.DataType) -> Iterator[Columns]:
        """Each block's `values` row after row, and its `id` if the files have one."""
        what, fix = "value {at} of the vector, {value},", "ignore_columns=, decimal= or dtype="
        for rows in telling_skipped(read_rows(split, by_row=True)):
            texts = self._texts(rows).fill_null("")
            found = {"values": rows.converted(texts, value_type, what, fix, self.marks)}
            if self.id_position is not None:
                if (ids := rows.column(self.id_position)).null_count:
                    raise rows.error(first_null(ids), "the id is empty.")
                ids = ids if id_type == pa.string() else _without_point(ids)
                found["id"] = rows.converted(ids, id_type, "the id {value}", "id_type='STRING'", ".", True)
            yield found

    def _texts(self, rows: CellRows) -> pa.StringArray:
        if self.has_words:
            _join_words(rows, self.layout.width)
        if not self.is_packed:
            return rows.columns(self.positions)
        lengths = pc.list_value_length(lists := _unpack(rows.columns(self.positions))).to_numpy()
        for row in np.flatnonzero(lengths != self.length):
            raise rows.error(row, f"a vector of {lengths[row]} values after vectors of {self.length}.")
        return lists.flatten()


def _join_words(rows: CellRows, width: int) -> None:
    """Joins the pieces of words that hold spaces, unless the last could be one value too many."""

    def joined(cells: Row) -> Row:
        word, numbers = cells[: 1 - width], cells[1 - width :]
        is_value = is_number(word[-1]) and ("." in word[-1] or not all("." in n for n in numbers))
        return cells if is_value else [" ".join(word), *numbers]

    if len(long := np.flatnonzero(pc.list_value_length(rows.cells).to_numpy() > width)):
        mended, order = pa.array(map(joined, rows.cells.take(long).to_pylist())), np.arange(len(rows))
        order[long] = len(rows) + np.arange(len(long))
        rows.cells = pa.concat_arrays([rows.cells, mended]).take(order)


def _without_point(ids: pa.StringArray) -> pa.StringArray:
    """A whole number that went through a float column is written `7.0`."""
    return pc.replace_substring_regex(ids, r"\.0$", "") if holds_any(ids, ".") else ids


def _unpack(cells: pa.StringArray) -> pa.ListArray:
    bare = pc.ascii_trim_whitespace(pc.ascii_trim(cells.fill_null(""), "[](){}"))
    if not holds_any(bare, ","):
        return pc.ascii_split_whitespace(bare)
    lists = pc.split_pattern(bare, ",")
    return pa.ListArray.from_arrays(lists.offsets, pc.ascii_trim_whitespace(lists.values))


def _word_lists(files: Sequence[File], heads: list[Head]) -> TextLayout | None:
    """The layout of word2vec or GloVe files, whose words may be quotes, commas or comment marks."""
    if not heads or heads[0].delimiter not in (None, SPACES) or not (width := _word_list_shape(heads[0])[0]):
        return None

    def text_of(file: File) -> TextSplit:
        head = Head(file, heads[0].options)
        # Above the words, a line that does not end in a vector is a comment.
        notes = [n + 1 for n, text in enumerate(head.above) if _vector_length(text.split()) != width - 1]
        start = len(head.above) + 1 if _word_list_shape(head)[1] else max(notes, default=0)
        return head.from_line(start, Dialect(comments=head.options.comments, width=width, remarks=False))

    return TextLayout(for_each(files, text_of), width)


def _word_list_shape(head: Head) -> tuple[int, bool]:
    """The width of a word list's rows, or 0 for another file, and whether word2vec's counts come first."""
    rows = [re.findall(r"[^ \t]+", text) for text in head.lines[:20]]
    counts = rows[1:] and re.fullmatch(r"(\d{1,18}) (\d{1,18})", " ".join(rows[0]))
    if counts and head.options.header is not False and (len(rows[1]) > 2 or is_text(rows[1][0])):
        width = int(counts[2]) + 1
        agrees = any(len(row) >= width for row in rows[1:]) and len(rows) - 1 <= int(counts[1])
        return (width, True) if agrees or head.file.suffix == ".vec" else (0, False)
    lengths, texts = list(map(_vector_length, rows)), [is_text(row[0]) for row in rows]
    is_other = (
        not (any(texts) and all(lengths))
        or head.options.header
        or (rows[1:] and not any(texts[1:]))  # a header of numbers after a name
        or any("\t" in text for text in head.lines)
        or all(re.match('".+"( |$)|[^ ]*[,;|]', text) for text in head.lines[:20])  # quoted or delimited
    )
    return 0 if is_other else Counter(lengths).most_common(1)[0][0] + 1, False


def _vector_length(row: Row) -> int:
    """A word may hold spaces, so its values are counted from the end."""
    return next((n for n, cell in enumerate(reversed(row[1:])) if not is_number(cell)), len(row) - 1)


def _is_header(row: Row, below: Sequence[Row], may_be_numbered: bool) -> bool | None:
    verdict = header_by_values(row, below, may_be_numbered)
    if verdict is None and any(map(is_text, row)):
        return all(is_text(cell) and not re.search(_LIST, cell) for cell in row if cell)
    return verdict


def _position(layout: TextLayout, column: Column) -> int:
    path, width = layout.texts[0].file.path, layout.width
    if isinstance(column, str):
        if layout.names is None:
            raise UsageError(f"{path} has no header, so give {column!r} by its position, from 0.")
        check_columns([column], layout.names, path)
        return layout.names.index(column)
    if isinstance(column, bool) or not isinstance(column, int) or not -width <= column < width:
        raise UsageError(f"{path} has {width} columns, so there is no column {column!r}.")
    return column % width


def _find_id(layout: TextLayout, sample: list[CellRows], kept: list[int]) -> int | None:
    """The column that identifies rows: by its name, or a first or last one of text or counted numbers."""

    def column(index: int) -> pa.StringArray:
        return pa.concat_arrays([rows.column(index) for rows in sample]).fill_null("")

    if len(kept) < 2:
        return None
    names = layout.names or []
    are_named = [last_word(name) in ID_NAMES | LABEL_NAMES or is_pandas_index(name) for name in names]
    named = [index for index in kept if names and are_named[index]]
    if named[1:] and is_pandas_index(names[named[0]]) and last_word(names[named[1]]) in ID_NAMES:
        named = named[1:]
    if len(named) > 1:
        one, other = (names[index] or index for index in named[:2])
        fix = f"Say which is the id, as in id_column={one!r}, ignore_columns=[{other!r}]."
        raise sample[0].error(0, f"neither {one!r} nor {other!r} looks like part of a vector. {fix}")
    ends = {index: column(index) for index in (*named, kept[named == kept[:1]], kept[-1])}
    for index, cells in ends.items():
        firsts = cells[:200].to_pylist()
        if 2 * sum(is_text(cell) and not re.search(_LIST, cell) for cell in firsts) > len(firsts):
            return index if not named or is_pandas_index(names[named[0]]) else named[0]
    if named or all_match(ends[kept[-1]][:1], _LIST):
        return (named or kept)[0]
    whole = {i: c.cast(pa.int64()).to_numpy() for i, c in ends.items() if all_match(c, r"^\d{1,18}$")}
    count, runs = len(ends[kept[0]]), {i: 1 + np.count_nonzero(np.diff(ids) != 1) for i, ids in whole.items()}
    counted = [index for index in whole if runs[index] <= min(len(sample), count // _COUNTED_ROWS)]
    if len(counted) == 1:
        return counted[0]
    are_distinct = len(np.unique(whole.get(kept[0], []))) == count > 1
    if are_distinct and all(holds_any(column(index), ".,") for index in kept[1:9]):
        problem = "the first column, of distinct whole numbers, could be ids or values."
        raise sample[0].error(0, f"{problem} Pass id_column=0, or id_column=False to number the rows.")
    return None
