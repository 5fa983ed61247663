"""Vectors in text: word2vec and GloVe files, delimited columns, or a list in one cell."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flink_gpu.errors import DataError, UsageError
from flink_gpu.formats.files import File
from flink_gpu.formats.layout import (
    Layout,
    Row,
    TextOptions,
    find_layout,
    first_lines,
    header_by_types,
    is_text,
    words_of,
)
from flink_gpu.formats.lines import TextSplit, whole_file
from flink_gpu.formats.records import NUMBER, WHITESPACE, Dialect, Rows, read_rows, shorten
from flink_gpu.formats.scan import MAX_VECTOR_LENGTH, check_columns
from flink_gpu.formats.values import (
    Misfit,
    TypeGuess,
    all_match,
    convert,
    find_decimal,
    floats,
    sql_name,
    warn_of_stray_text,
)

Column = int | str

_ID_WORDS = {"id", "key", "word", "token", "name", "node", "entity", "index", "item", "user"}
_LABEL_WORDS = {"label", "class", "target"}
_LIST = r"^[\[({].*[\])}]$|^[-+.\deE]+(?:(?:\s*,\s*|\s+)[-+.\deE]+){2,}$|^\S*\.\S*[, ]+\S*\.\S*$"
_COUNTED_ROWS = 8  # this many consecutive integers are an id, not a coincidence


@dataclass(frozen=True)
class TextVectors:
    dialect: Dialect
    id_position: int | None
    id_type: pa.DataType
    positions: np.ndarray  # of the values
    length: int
    packed: bool  # one cell holds the whole vector
    decimal: str

    def read(
        self, split: TextSplit, id_type: pa.DataType, value_type: pa.DataType
    ) -> Iterator[tuple[pa.Array | None, pa.Array]]:
        """Each chunk's ids, if the file has any, and its values row after row."""
        for rows in read_rows(split, self.dialect):
            texts = self.value_texts(rows)
            try:
                values = floats(texts, value_type, self.decimal)
            except Misfit as misfit:
                row, position = divmod(misfit.index, self.length)
                raise rows.error(
                    row,
                    f"value {position + 1} of the vector, {shorten(texts[misfit.index].as_py())}, is not a "
                    f"{sql_name(value_type)}. Mend it, or pass ignore_columns=, decimal= or dtype=.",
                ) from None
            yield self._ids(rows, id_type), values

    def value_texts(self, rows: Rows) -> pa.StringArray:
        if not self.packed:
            starts = np.arange(len(rows)) * self.dialect.width
            whole_row = len(self.positions) == self.dialect.width
            return rows.grid if whole_row else rows.grid.take((starts[:, None] + self.positions).ravel())
        lists = _unpack(rows.column(self.positions[0]))
        lengths = pc.list_value_length(lists).to_numpy()
        if (bad := lengths != self.length).any():
            row = int(bad.argmax())
            raise rows.error(row, f"a vector of {lengths[row]} values after vectors of {self.length}.")
        return lists.flatten()

    def _ids(self, rows: Rows, id_type: pa.DataType) -> pa.Array | None:
        if self.id_position is None:
            return None
        texts = rows.column(self.id_position)
        if (row := pc.index(texts, "").as_py()) >= 0:
            raise rows.error(row, "the id is empty.")
        try:
            return (
                texts
                if id_type == pa.string()
                else convert(_without_point(texts), id_type, ".", inferred=True)
            )
        except Misfit as misfit:
            problem = f"the id {shorten(texts[misfit.index].as_py())} is not a BIGINT. Pass id_type='STRING'."
            raise rows.error(misfit.index, problem) from None


def open_text(
    file: File,
    options: TextOptions,
    id_column: Column | None,
    ignore_columns: Sequence[Column],
    declared_id: bool,
) -> tuple[Layout, TextVectors] | None:
    """The file's layout and the meaning of its columns, or None where it has no rows."""
    word_list = _word_list(file, options)
    layout = word_list or find_layout(file, options, _is_header)
    if layout is None:
        return None
    width = layout.dialect.width
    if width > MAX_VECTOR_LENGTH + 1:
        raise DataError(f"{file.path} has vectors of {width:,} values; the limit is {MAX_VECTOR_LENGTH:,}.")
    if (sample := layout.sample) is None:
        return None

    ignored = {_position(layout, column) for column in ignore_columns}
    kept = [index for index in range(width) if index not in ignored]
    if id_column is None:
        id_position = 0 if word_list and 0 in kept else _find_id(layout, sample, kept)
    else:
        id_position = None if id_column is False else _position(layout, id_column)
    positions = np.array([index for index in kept if index != id_position], np.int64)
    if not len(positions):
        raise sample.error(
            0, f"{shorten(sample.records[0].as_py())} holds no vector. Pass delimiter= or id_column=."
        )

    id_type = pa.int64()
    if id_position is not None:
        guess = TypeGuess()
        guess.see(_without_point(sample.column(id_position)), ".")
        id_type = pa.int64() if guess.type == pa.int64() and not word_list else pa.string()
        if not word_list and not declared_id:
            warn_of_stray_text(sample, sample.column(id_position), ".", "the id")
    first = sample.column(positions[0])[:1]
    packed = len(positions) == 1 and all_match(first, f"(?s){_LIST}")
    length = len(_unpack(first).flatten()) if packed else len(positions)
    if length > MAX_VECTOR_LENGTH:
        raise sample.error(0, f"a vector of {length:,} values; the limit is {MAX_VECTOR_LENGTH:,}.")
    vectors = TextVectors(layout.dialect, id_position, id_type, positions, length, packed, ".")
    return layout, replace(
        vectors, decimal=options.decimal or find_decimal(sample, [vectors.value_texts(sample)])
    )


def _without_point(ids: pa.StringArray) -> pa.StringArray:
    """A whole number that went through a float column is written `7.0`."""
    return pc.replace_substring_regex(ids, r"\.0$", "")


def _unpack(cells: pa.StringArray) -> pa.ListArray:
    bare = pc.ascii_trim_whitespace(pc.ascii_trim(cells, "[](){}"))
    if pc.any(pc.match_substring(bare, ",")).as_py():
        return Dialect(",").split(bare)
    return Dialect(WHITESPACE).split(bare)


def _word_list(file: File, options: TextOptions) -> Layout | None:
    """The layout of a word2vec or GloVe file, whose words may be quotes, commas or comment marks."""
    if options.delimiter not in (None, WHITESPACE):
        return None
    whole = whole_file(file, options.encoding)
    lines = first_lines(whole, options)
    rows = [Dialect(WHITESPACE).cells(text) for _, text in lines[:20]]
    if not rows:
        return None
    start, width = options.skip_rows, len(rows[0])
    counts = options.header is not False and re.fullmatch(r"\s*(\d{1,18})\s+(\d{1,18})\s*", lines[0][1])
    if counts and len(rows) > 1 and (len(rows[1]) > 2 or is_text(rows[1][0])):
        start, width = lines[0][0] + 1, int(counts[2]) + 1
        if (
            all(len(row) != width for row in rows[1:]) or len(rows) - 1 > int(counts[1])
        ) and file.suffix != ".vec":
            return None
    elif options.header or any("\t" in text for _, text in lines) or not _are_words(rows):
        return None
    return Layout(whole, Dialect(WHITESPACE, "", options.comments, width, start, words=True), None)


def _are_words(rows: list[Row]) -> bool:
    """Whether each row is one word and then numbers."""
    numbers = all(len(row) > 1 and all(NUMBER.fullmatch(c) and c[-1] != "," for c in row[1:]) for row in rows)
    quoted = all(re.fullmatch('".+"', row[0]) for row in rows)
    delimited = all(re.search("[,;|]", row[0]) for row in rows)
    names = len(rows) > 1 and is_text(rows[0][0]) and not any(is_text(row[0]) for row in rows[1:])
    return numbers and not (quoted or delimited or names) and any(is_text(row[0]) for row in rows)


def _is_header(row: Row, below: Sequence[Row]) -> bool | None:
    if len(row) > 2 and row == [str(i) for i in range(len(row))] and below:
        # pandas numbers unnamed columns, but these could be values too.
        unlike, long = not all(map(str.isdigit, below[0])), len(row) >= 5
        return unlike if unlike == long else None
    verdict = header_by_types(row, below)
    if verdict is None and all(is_text(cell) and not re.search(_LIST, cell, re.S) for cell in row if cell):
        return True
    return bool(verdict)


def _position(layout: Layout, column: Column) -> int:
    width = layout.dialect.width
    if isinstance(column, str):
        if layout.names is None:
            raise UsageError(f"{layout.path} has no header, so give {column!r} by its position, from 0.")
        check_columns([column], layout.names, layout.path)
        return layout.names.index(column)
    if isinstance(column, bool) or not isinstance(column, int) or not -width <= column < width:
        raise UsageError(f"{layout.path} has {width} columns, so there is no column {column!r}.")
    return column % width


def _find_id(layout: Layout, sample: Rows, kept: list[int]) -> int | None:
    """The column that identifies rows: by its name, or a first or last one of text or counted numbers."""
    if len(kept) < 2:
        return None
    if layout.names:
        last_words = {index: "".join(words_of(layout.names[index])[-1:]) for index in kept}
        named = [i for i in kept if last_words[i] in _ID_WORDS | _LABEL_WORDS or not layout.names[i]]
        if len(named) > 1:
            one, other = (layout.names[index] or index for index in named[:2])
            raise DataError(
                f"{layout.path}: neither {one!r} nor {other!r} looks like part of a vector. Say which is the "
                f"id, as in id_column={one!r}, ignore_columns=[{other!r}]."
            )
        if named:
            return named[0]
    ends = {index: sample.column(index) for index in (kept[0], kept[-1])}
    for index, column in ends.items():
        cells = column[:200].to_pylist()
        if 2 * sum(is_text(cell) and not re.search(_LIST, cell, re.S) for cell in cells) > len(cells):
            return index
    if all_match(ends[kept[-1]][:1], f"(?s){_LIST}"):
        return kept[0]
    whole = {i: c.cast(pa.int64()).to_numpy() for i, c in ends.items() if all_match(c, r"^\d{1,18}$")}
    counted = [i for i, ids in whole.items() if len(ids) >= _COUNTED_ROWS and (np.diff(ids) == 1).all()]
    if len(counted) == 1:
        return counted[0]
    ids = whole.get(kept[0], np.empty(0))
    if len(np.unique(ids)) == len(sample) > 1:
        fractions = (pc.match_substring_regex(sample.column(index), "[.,]") for index in kept[1:9])
        if all(pc.any(found).as_py() for found in fractions):
            raise sample.error(
                0,
                "the first column, of distinct whole numbers, could be ids or values. Pass id_column=0, or "
                "id_column=False to number the rows.",
            )
    return None
