"""Whether a row is a header, and what the names in one mean. docs/files.md lists these names."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain, compress, count

from flink_gpu.formats.values import MISSING, is_text

Row = list[str]
# Whether a row is the header of those below, given whether pandas may have numbered it. None: no telling.
HeaderTest = Callable[[Row, Sequence[Row], bool], bool | None]

# The more explicit name comes first.
ROLE_NAMES = {
    "head": "head h source src from subject subj s u lhs start origin sender person user parent 1 a",
    "relation": "relation relationship rel r predicate pred p type label property attribute edge",
    "tail": "tail t target tgt dst dest destination to object obj o v rhs end receiver friend item "
    "movie child 2 b",
    "weight": "weight w rating score value cost distance length count strength confidence",
    "timestamp": "timestamp time ts date datetime unixts",
}
ID_NAMES = {"id", "key", "word", "token", "text", "name", "node", "entity", "index", "item", "user"}
LABEL_NAMES = {"label", "class", "target"}

_ROLE_OF = {name: role for role, names in ROLE_NAMES.items() for name in names.split()}
_FILLERS = {"id", "node", "n", "name", "entity", "vertex", "index"}
_ABSENT = ("", *MISSING)
_NO_NAME = re.compile(r'\w@\w+\.\w|://|:\\|^\{"|^\[[^]]*,')  # an address, a path, an object or a list
_TRAITS = (r"\d", r"^[A-Z]", " ", r"[^\w ]", _NO_NAME)
_MAX_TITLE_ROWS = 20
_TELLING_ROWS = 20  # this many rows show what a column's values are like


def words_of(name: str) -> list[str]:
    """`FromNodeId` and `from_node_id` both give from, node, id."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+", name)]


def last_word(name: str) -> str:
    return "".join(words_of(name)[-1:])


def role_of(name: str) -> str | None:
    """The part of an edge that a column of this name holds."""
    words = [word for word in words_of(name) if word not in _FILLERS]
    words = words[1:] if len(words) == 2 and words[0] in ("edge", "relation") else words
    return _ROLE_OF.get(words[0]) if len(words) == 1 and not name.isdigit() else None


def unique_names(header: Row) -> Row:
    """The header's names, made unique as Flink needs them."""
    names: dict[str, None] = {}
    for index, given in enumerate(header):
        base = given or f"f{index}"
        copies = (f"{base}_{number}" if number > 1 else base for number in count(1))
        names[next(name for name in copies if name not in names)] = None
    return list(names)


def used(row: Row) -> int:
    """The row's width without the empty cells at its end."""
    return next((index + 1 for index in reversed(range(len(row))) if row[index]), 0)


def is_pandas_index(name: str) -> bool:
    return bool(re.fullmatch(r"|Unnamed: 0(\.\d+)?|__index_level_\d+__", name))


def is_numbered(row: Row) -> bool:
    """Whether the row is how pandas names columns that have no names."""
    return row == [str(index) for index in range(len(row))]


def find_header(
    rows: list[Row], more: list[Row], is_header: HeaderTest, may_be_numbered: bool
) -> tuple[int, bool | None]:
    """The row that is the header if any is, and whether it is. Rows are titles only above a header."""

    def verdict(at: int, test: HeaderTest = is_header) -> bool | None:
        width = used(rows[at])
        below = [row for row in rows[at + 1 :] + more if len(row) >= width]
        return test(rows[at], below[:200], may_be_numbered)

    width = Counter(len(row) for row in reversed(rows)).most_common(1)[0][0]
    for at, row in enumerate(rows[: min(_MAX_TITLE_ROWS, len(rows) - 1)]):
        # A title has another width, is padded to the full one, or has captions over groups of names.
        is_padded = used(row) < min(3, used(rows[-1]), max(map(used, rows[at + 1 : at + 4])))
        has_gaps = "" in row[1:-1] and all(map(is_text, rows[at + 1]))
        is_title = is_padded or (has_gaps and verdict(at + 1, header_by_values))
        if width in (len(row), used(row)) and not is_title:
            return (at, True) if at and verdict(at) else (0, verdict(0))
    return 0, verdict(0)


def header_by_values(row: Row, below: Sequence[Row], may_be_numbered: bool) -> bool | None:
    """True where `row` is unlike the numbers and dates below it, False where it is like them, else None."""
    columns = [[cell for cell in column if cell not in _ABSENT] for column in zip(*below, strict=False)]
    are_numbers = [bool(cell) and not is_text(cell) for cell in row]
    numbers, values = list(compress(row, are_numbers)), list(compress(columns, are_numbers))
    if not row[0] and row[1:] and all(row[1:]) and is_numbered(numbers) and all(other[0] for other in below):
        return True  # pandas' index has no name
    if numbers and is_numbered(numbers):
        is_unlike = any(column and not any(map(str.isdigit, column)) for column in values)
        if numbers == row and not (is_unlike and (may_be_numbered or len(row) > 4)):
            return None if may_be_numbered or is_unlike else False
        if numbers == row or (numbers[1:] and (is_unlike or ID_NAMES & set(map(last_word, row)))):
            return True
    years = [cell for cell in chain(numbers, *values) if re.fullmatch(r"(19|20)\d\d", cell)]
    if years[1:] and years == numbers != row and len(set(years)) == len(years) and any(values):
        return True  # `country,2022,2023`
    typed = [2 * sum(map(is_text, column[:50])) < len(column[:50]) for column in columns]
    votes = [is_text(cell) for cell in compress(row, typed) if cell not in _ABSENT]
    if not votes:
        return None if all(is_text(cell) or cell in _ABSENT for cell in row) else False
    # A minority of text may be names beside such as 2023, or bad cells in a first row.
    return True if 2 * sum(votes) > len(votes) else None if any(votes) else False


def is_table_header(row: Row, below: Sequence[Row], may_be_numbered: bool) -> bool | None:
    """By the values, and for a row of text over text, by whether it stands out from its columns."""
    verdict = header_by_values(row, below, may_be_numbered)
    if verdict is not None or not all(is_text(cell) or cell in _ABSENT for cell in row):
        return verdict
    named = [last_word(cell) in ID_NAMES | LABEL_NAMES and not _NO_NAME.search(cell) for cell in row]
    columns, is_data = list(zip(*below, strict=False)), not any(named) and any(map(_NO_NAME.search, row))
    repeats = any(cell and cell in column for cell, column in zip(row, columns, strict=False))
    if (repeats and not all(named) and row not in below) or is_data:
        return False
    if any(named) or not below or names_both_ends(row) or any(stands_out(row, column) for column in columns):
        return True
    # In a column whose values all repeat, a new one is its name.
    return any(column[_TELLING_ROWS:] and 1 not in Counter(column).values() for column in columns) or None


def stands_out(row: Row, column: Sequence[str]) -> bool:
    """Whether the row lacks a trait that all of a column's values have, more than once in all."""
    lacked, cells = [t for t in _TRAITS if not any(re.search(t, c) for c in row)], list(filter(None, column))
    return len(cells) * sum(all(re.search(trait, cell) for cell in cells) for trait in lacked) > 1


def names_both_ends(row: Row) -> bool:
    return {"head", "tail"} <= set(map(role_of, row))
