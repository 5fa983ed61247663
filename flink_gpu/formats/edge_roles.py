"""Which columns of an edge list are the head, the relation, the tail, the weight and the timestamp."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from flink_gpu.errors import DataError
from flink_gpu.formats import headers
from flink_gpu.formats.headers import ROLE_NAMES, Row, role_of, words_of
from flink_gpu.formats.layout import TextLayout
from flink_gpu.formats.lines import BLOCK_BYTES
from flink_gpu.formats.values import NUMBER, all_match, is_text, matches, without_missing

ROLES = tuple(ROLE_NAMES)
_EPOCH = r"^(?:\d{9,10}|\d{12,13})$"
_DATE = r"^\d{4}-\d\d-\d\d|^\d{1,4}[/.]\d\d?[/.]\d{2,4}"
_ROLE_OF_KIND = {"date": "timestamp", "epoch": "timestamp", "real": "weight", "integer": "weight"}

Roles = list[str | None]


def are_roles(roles: Sequence[str | None]) -> bool:
    used = [role for role in roles if role is not None]
    return len(set(used)) == len(used) and {"head", "tail"} <= set(used) <= set(ROLES)


def named_roles(names: Sequence[str]) -> Roles:
    """Each name's role. Where two claim one role, the more explicit name has it."""
    roles = [role_of(name) for name in names]
    for role, listed in ROLE_NAMES.items():
        ranks = listed.split()
        claims = [index for index, claimed in enumerate(roles) if claimed == role]
        claims.sort(key=lambda index: min(ranks.index(w) for w in words_of(names[index]) if w in ranks))
        for index in claims[1:]:
            roles[index] = None
    return roles


def is_edge_header(row: Row, below: Sequence[Row], may_be_numbered: bool) -> bool | None:
    cells, by_values = [cell for cell in row if cell], headers.header_by_values(row, below, may_be_numbered)
    if headers.is_numbered(row):
        return by_values if row[2:] else bool(by_values)  # Many lists of edges begin with `0,1`.
    if not row[0] or not all(map(is_text, cells)):
        return not row[0] and bool(by_values)
    uses = Counter(cell for other in below for cell in other)
    stems = {re.sub(r"\d+$|(?<=[_ ])[A-Za-z]$", "", cell) for cell in cells[:2]}
    if len(stems) == 1 and len(set(cells[:2])) == 2:
        # `protein1 protein2` is a header unless other nodes are named that way too.
        [stem], is_pair = stems, cells[0][-1] + cells[1][-1] in ("12", "ab", "AB")
        return bool(below) and is_pair and len(stem) > 1 and not any(value.startswith(stem) for value in uses)
    # Single letters are also what people call nodes: `a b` is an edge, though `u v` and `h r t` are not.
    spelled = [cell for cell in cells if role_of(cell) and sum(map(str.isalnum, cell)) > 1]
    are_letters = "".join(cells).lower() in ("uv", "uvw", "hrt", "htr", "spo")
    if headers.names_both_ends(cells) and (spelled[1:] or are_letters):
        recurs = any(cell in uses for cell in cells if role_of(cell)) and row not in below
        return None if recurs and not are_letters else not recurs
    if (recurs := any(cell in uses for cell in cells)) or by_values is not None:
        return not recurs and by_values
    if "relation" in row[1:] or sum(headers.stands_out(row, c) for c in zip(*below, strict=False)) > 1:
        return True
    # Names that nobody knows may be the only row that shares nothing with another.
    is_alone = len(below) >= 50 and all(any(uses[cell] > 1 for cell in other[:3]) for other in below)
    return None if spelled[1:] or (is_alone and len(cells) == 2) else False


def find_roles(layout: TextLayout) -> Roles:
    """Each column's role. What a header says is believed, and the values tell the rest."""
    names, sample = layout.names or [""] * layout.width, list(layout.first_rows(BLOCK_BYTES // 8))
    named = named_roles(names)
    if not sample or (layout.width == 2 and not are_roles(named)):
        return named if are_roles(named) else ["head", "tail"]
    if layout.width == 1:
        raise sample[0].error(0, "{line} is one value, and an edge has two. Pass delimiter= or skip_rows=.")
    try:
        columns = [pa.concat_arrays([rows.column(i) for rows in sample]) for i in range(min(layout.width, 7))]
    except DataError as error:
        raise DataError(f"{error} For a node followed by all its neighbours, pass adjacency=True.") from None
    first = int(bool(layout.names) and headers.is_pandas_index(names[0]) and layout.width > 2)
    if are_roles(named):
        # A third column of another name, after the first, may well be the relation or the weight.
        for index in (first + 1, first + 2) if layout.width == first + 3 else ():
            if named[index] is None and headers.last_word(names[index]) not in ("id", "key", "index"):
                kind = _kind(columns[index]) if index > first + 1 else "text"
                named[index] = _ROLE_OF_KIND.get(kind, "relation")
        return named
    is_index = not first or all_match(columns[0], r"^\d+$")
    roles = [None] * first + _guess_roles(named[first:], columns[first:]) if is_index else []
    agrees = all(name in (role, None, "head", "tail") for name, role in zip(named, roles, strict=False))
    if len(roles) == layout.width and are_roles(roles) and agrees:
        return roles
    rest = [None] * min(layout.width - 3, 5)
    fix = f"columns={['head', 'relation', 'tail', *rest]} or columns={['head', 'tail', 'weight', *rest]}"
    raise sample[0].error(0, f"cannot tell what the columns of {{line}} are. Say so, as in {fix}.")


def _guess_roles(named: Roles, columns: list[pa.StringArray]) -> Roles:
    if len(columns) == 2:
        return ["head", "tail"]
    kinds, count, is_end = list(map(_kind, columns)), len(columns[0]), named[1] in ("head", "tail")
    # The share of each column's distinct values that are also heads.
    shared = [pc.mean(pc.is_in(pc.unique(column), columns[0])).as_py() for column in columns[:3]]
    repeats = kinds[1] == "text" and not shared[1] and 2 * len(pc.unique(columns[1])) <= count
    are_ratings = kinds[3:] == ["epoch"] and kinds[1] != "text" and all_match(columns[2], r"^(?:\d|10)$")
    third: str | None = None
    if named[1] == "relation" or (kinds[1] == "text" and kinds[0] == kinds[2] != "text"):
        third = "tail"
    elif named[2] in ("relation", "weight", "timestamp"):
        third = named[2]
    elif kinds[2] == "text":
        # Relations are not nodes: of the two candidates, the tail is the one that shares names with heads.
        are_alike = count > 1 and kinds[0] == kinds[1] != "text"
        third = "relation" if is_end or are_alike or (shared[1] > 0.5 and not shared[2]) else "tail"
    elif repeats and not {"head", "tail"} & set(named[:3]):
        third = None  # `ann born 1990-01-01` and `ann Alien 4.5` have one shape
    elif kinds[2] == "date" or (kinds[2] == "epoch" and "epoch" not in kinds[:2]):
        third = "timestamp"
    elif kinds[2] == "real" or is_end or (kinds[1] == "text" and shared[1]) or are_ratings:
        third = "weight"
    extras = [named[i] or _ROLE_OF_KIND.get(kinds[i], "unknown") for i in range(3, len(kinds))]
    return ["head", "relation" if third == "tail" else "tail", third, *extras] if third else []


def _kind(column: pa.StringArray) -> str:
    """What nearly all of a column's values are, so that one bad weight is an error and not a node."""
    values = without_missing(column).drop_null()
    if 2 * len(values) < len(column):
        return "text"
    for kind, pattern in (("date", _DATE), ("epoch", _EPOCH), ("integer", r"^\d+$")):
        if all_match(values, pattern):
            return kind
    numbers = values.filter(matches(values, f"^{NUMBER}$"))
    if 2 * len(numbers) <= len(values):
        return "text"
    return "integer" if all_match(numbers, r"^\d+$") else "real"
