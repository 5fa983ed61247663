"""Edge lists, triples, adjacency lists and N-Triples."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flink_gpu.errors import DataError, UsageError
from flink_gpu.formats.files import File, Paths, find_files
from flink_gpu.formats.layout import (
    Layout,
    Row,
    TextOptions,
    find_layout,
    first_lines,
    header_by_types,
    is_column_name,
    is_text,
    mismatch,
    words_of,
)
from flink_gpu.formats.lines import CHUNK_LENGTH, TextSplit, whole_file
from flink_gpu.formats.records import NUMBER, WHITESPACE, Dialect, Rows, read_rows, shorten
from flink_gpu.formats.scan import SPLIT_BYTES, Scan, Split
from flink_gpu.formats.values import (
    Misfit,
    TypeGuess,
    all_match,
    convert,
    find_decimal,
    sql_name,
    without_missing,
)

DEFAULT_RELATION = "edge"
ROLES = ("head", "relation", "tail", "weight", "timestamp")

_ROLE_WORDS = {
    "head": "head h source src from subject subj s u lhs start origin user parent 1 a",
    "relation": "relation relationship rel r predicate pred p type label property attribute edge",
    "tail": "tail t target tgt dst dest destination to object obj o v rhs end item movie child 2 b",
    "weight": "weight w rating score value cost distance length count strength confidence",
    "timestamp": "timestamp time ts date datetime unixts",
}
_ROLE_OF = {word: role for role, words in _ROLE_WORDS.items() for word in words.split()}
_FILLER_WORDS = {"id", "node", "n", "name", "entity", "vertex", "index"}
_EPOCH = r"^(?:\d{9,10}|\d{12,13})$"
_DATE = r"^\d{4}-\d\d-\d\d|^\d{1,4}[/.]\d\d?[/.]\d{2,4}"
_NODE = r"<[^<>\s]*>|_:[^\s<>]*[^\s<>.]"
_TRIPLE = (
    rf"^\s*(?P<head>{_NODE})\s*(?P<relation><[^<>\s]*>)\s*"
    rf'(?P<tail>{_NODE}|"(?:[^"\\]|\\.)*"(?:@[A-Za-z0-9-]+|\^\^<[^<>\s]*>)?)\s*\.\s*(?:#.*)?$'
)

Roles = list[str | None]


@dataclass(frozen=True)
class _Source:
    dialect: Dialect
    form: str  # "columns", "adjacency" or "n-triples"
    positions: dict[str, int]
    decimal: str = "."


class EdgeScan(Scan):
    def __init__(
        self, schema: pa.Schema, splits: list[TextSplit], sources: dict[str, _Source], relation: str
    ) -> None:
        self.schema, self.splits, self.sources, self.relation = schema, splits, sources, relation

    def _read(self, split: Split, columns: list[str]) -> Iterator[pa.RecordBatch]:
        assert isinstance(split, TextSplit)
        source = self.sources[split.file.path]
        for rows in read_rows(split, source.dialect):
            if source.form == "n-triples":
                found = _triples(rows)
            elif source.form == "adjacency":
                found = _neighbours(rows)
            else:
                found = {role: self._column(rows, source, role) for role in source.positions}
            if "relation" not in found:
                found["relation"] = pa.repeat(self.relation, len(found["head"]))
            yield pa.RecordBatch.from_arrays([found[name] for name in self.schema.names], schema=self.schema)

    def _column(self, rows: Rows, source: _Source, role: str) -> pa.Array:
        texts, type_ = rows.column(source.positions[role]), self.schema.field(role).type
        if role in ROLES[:3]:
            if (row := pc.index(texts, "").as_py()) >= 0:
                fix = " If it is a title, pass skip_rows=." if not (row or rows.split.start) else ""
                raise rows.error(row, f"the {role} is empty: {shorten(rows.records[row].as_py())}.{fix}")
            return texts
        try:
            return convert(without_missing(texts), type_, source.decimal, inferred=False)
        except Misfit as misfit:
            raise rows.error(
                misfit.index,
                f"the {role} {shorten(texts[misfit.index].as_py())} is not a {sql_name(type_)}. "
                "Mend it, or say what the columns are with columns=.",
            ) from None


def _triples(rows: Rows) -> dict[str, pa.Array]:
    terms = pc.extract_regex(rows.records, _TRIPLE)
    if terms.null_count:
        row = pc.index(terms.is_null(), True).as_py()
        text = shorten(rows.records[row].as_py())
        raise rows.error(
            row, f"{text} is not an N-Triples statement: subject, predicate, object and a full stop."
        )
    return {role: terms.field(role) for role in ROLES[:3]}


def _neighbours(rows: Rows) -> dict[str, pa.Array]:
    names, firsts = rows.cells.flatten(), rows.cells.offsets.to_numpy()[:-1]
    if (row := pc.index(names.take(firsts), "").as_py()) >= 0:
        raise rows.error(row, f"the head is empty: {shorten(rows.records[row].as_py())}.")
    heads = firsts[pc.list_parent_indices(rows.cells).to_numpy()]
    is_tail = pc.and_(pa.array(heads != np.arange(len(names))), pc.not_equal(names, ""))
    return {"head": names.take(heads).filter(is_tail), "tail": names.filter(is_tail)}


def scan_edges(
    path: Paths,
    *,
    columns: Sequence[str | None] | None = None,
    relation: str | None = None,
    adjacency: bool = False,
    delimiter: str | None = None,
    header: bool | None = None,
    skip_rows: int = 0,
    comments: str | None = None,
    quote: str = '"',
    decimal: str | None = None,
    encoding: str | None = None,
    split_bytes: int = SPLIT_BYTES,
) -> EdgeScan:
    """Plans the reading of edges as head, relation, tail, and weight and timestamp where present.

    `columns` gives each column's role in file order, with None for one to leave out. `relation` names
    the relation of files that have none. docs/files.md describes the other options.
    """
    options = TextOptions(
        delimiter=delimiter,
        header=header,
        skip_rows=skip_rows,
        comments=comments,
        quote=quote,
        decimal=decimal,
        encoding=encoding,
        split_bytes=split_bytes,
    )
    if columns is not None and (adjacency or not _are_roles(columns)):
        raise UsageError(
            "columns lists each column's role: 'head' and 'tail' once, 'relation', 'weight' and "
            f"'timestamp' at most once, None for the rest; an adjacency list takes none. Got {columns!r}."
        )
    plans = [plan for file in find_files(path) if (plan := _plan(file, options, columns, adjacency))]
    extras = [[role for role in ROLES[3:] if role in source.positions] for _, source in plans]
    for (layout, source), own in zip(plans, extras, strict=True):
        if own != extras[0]:
            raise mismatch(plans[0][0].path, layout.path, "the extra columns", extras[0], own)
        if relation is not None and "relation" in source.positions:
            raise UsageError(f"relation= is for files without relations, and {layout.path} has them.")
    fields = [(role, pa.string()) for role in ROLES[:3]]
    for role in extras[0] if plans else []:
        fields.append((role, pa.float64() if role == "weight" else _timestamp_type(plans)))
    return EdgeScan(
        pa.schema(fields),
        [split for layout, _ in plans for split in layout.splits(split_bytes)],
        {layout.path: source for layout, source in plans},
        DEFAULT_RELATION if relation is None else relation,
    )


def _plan(
    file: File, options: TextOptions, columns: Sequence[str | None] | None, adjacency: bool
) -> tuple[Layout, _Source] | None:
    whole = whole_file(file, options.encoding)
    lines = Dialect("", comments=options.comments, first_line=options.skip_rows)
    first = first_lines(whole, options)
    if not first:
        return None
    if adjacency:
        commas = any("," in text for _, text in first)
        start = first[0][0] + 1 if options.header else options.skip_rows
        delimiter = options.delimiter or ("," if commas else WHITESPACE)
        dialect = Dialect(delimiter, options.quote, options.comments, first_line=start)
        return Layout(whole, dialect, None), _Source(dialect, "adjacency", {})
    if (
        columns is None
        and options.delimiter is None
        and (file.suffix == ".nt" or re.match(_TRIPLE, first[0][1]))
    ):
        return Layout(whole, lines, None), _Source(lines, "n-triples", {"relation": 1})
    if file.suffix == ".mtx":
        raise UsageError(f"{file.path} is a Matrix Market file. Read it with read_matrix_market.")

    layout = find_layout(file, options, _is_header)
    if layout is None:
        return None
    if columns is not None and len(columns) != layout.dialect.width:
        raise UsageError(
            f"columns has {len(columns)} entries, but {file.path} has {layout.dialect.width} columns."
        )
    roles = columns or _named_roles(layout.names or []) or _guess_roles(layout)
    positions = {role: index for index, role in enumerate(roles) if role}
    decimal = options.decimal
    if decimal is None and "weight" in positions and (sample := layout.sample):
        decimal = find_decimal(sample, [sample.column(positions["weight"])])
    return layout, _Source(layout.dialect, "columns", positions, decimal or ".")


def _are_roles(roles: Sequence[str | None]) -> bool:
    used = [role for role in roles if role is not None]
    return len(set(used)) == len(used) and {"head", "tail"} <= set(used) <= set(ROLES)


def _role(name: str) -> str | None:
    words = [word for word in words_of(name) if word not in _FILLER_WORDS]
    if len(words) == 2 and words[0] in ("edge", "relation"):
        words = words[1:]
    return _ROLE_OF.get(words[0]) if len(words) == 1 else None


def _named_roles(names: Row) -> Roles | None:
    """Roles by header name. Where two columns claim one role, the more explicit name has it."""
    roles: Roles = [_role(name) for name in names]
    for role, words in _ROLE_WORDS.items():
        ranks = words.split()
        claims = [i for i, claimed in enumerate(roles) if claimed == role]
        claims.sort(key=lambda i: min(ranks.index(word) for word in words_of(names[i]) if word in ranks))
        for index in claims[1:]:
            roles[index] = None
    # A lone unknown third column may well be the relation or the weight; its values tell.
    return roles if _are_roles(roles) and not (len(roles) == 3 and None in roles) else None


def _is_header(row: Row, below: Sequence[Row]) -> bool | None:
    cells = [cell for cell in row if cell]
    values = {cell for other in below for cell in other}
    if not all(map(is_text, cells)):
        return False
    stems = [re.sub(r"\d+$|(?<=[_ ])[A-Za-z]$", "", cell) for cell in cells[:2]]
    if len(cells) > 1 and stems[0] == stems[1] and cells[0] != cells[1]:
        # `protein1 protein2` is a header unless other nodes are named that way too.
        paired = cells[0][-1] + cells[1][-1] in ("12", "ab", "AB") and len(stems[0]) > 1
        return bool(below) and paired and not any(value.startswith(stems[0]) for value in values)
    named = [cell for cell in cells if _role(cell)]
    # Single letters are also what people call nodes: `a b` is an edge, though `u v` and `h r t` are not.
    spelled = [cell for cell in named if sum(map(str.isalnum, cell)) > 1]
    letters = "".join(cells).lower() in ("uv", "uvw", "hrt", "htr", "spo")
    ends = {"head", "tail"} <= set(map(_role, named))
    if ends and (len(spelled) > 1 or letters):
        recurs = any(cell in values for cell in named) and row not in below
        return None if recurs and not letters else not recurs
    if values.intersection(cells):
        return False
    by_types = header_by_types(row, below)
    if by_types is not None:
        return by_types
    if below and all(cell.isidentifier() and is_column_name(cell) for cell in cells):
        return None
    # Names that nobody knows still stand out as the only row that shares nothing with another.
    uses = Counter(cell for other in below for cell in other)
    alone = len(below) >= 50 and all(any(uses[cell] > 1 for cell in other[:3]) for other in below)
    return None if len(spelled) > 1 or (alone and len(cells) == 2) else False


def _guess_roles(layout: Layout) -> Roles:
    """Roles from the values, where the header is missing or does not say."""
    sample, width = layout.sample, layout.dialect.width
    if width == 2:
        named: Roles = [_role(name) for name in layout.names or []]
        return named if _are_roles(named) else ["head", "tail"]
    if sample is None:
        return ["head", "relation", "tail"]
    if width == 1:
        problem = f"an edge needs two values, but this is one: {shorten(sample.records[0].as_py())}."
        raise sample.error(0, f"{problem} Pass delimiter= or skip_rows=.")
    try:
        columns = [sample.column(index) for index in range(min(width, 6))]
    except DataError as error:
        raise DataError(f"{error} For a node followed by all its neighbours, pass adjacency=True.") from None
    kinds = [_kind(column) for column in columns]
    named = [_role(name) for name in layout.names or [""] * width]
    ends = [role for role in named[:3] if role in ("head", "tail")]

    roles: Roles | None = None
    if named[1] == "relation" or (kinds[1] == "text" and kinds[0] == kinds[2] != "text"):
        roles = ["head", "relation", "tail"]
    elif named[2] in ("relation", "weight", "timestamp"):
        roles = ["head", "tail", named[2]]
    elif kinds[2] == "text":
        # Relations are not nodes: of the two candidates, the tail is the one that shares names with heads.
        third = named[1] in ("head", "tail") or (len(sample) > 1 and kinds[0] == kinds[1] != "text")
        third = third or (_shared(columns[1], columns[0]) > 0.5 and not _shared(columns[2], columns[0]))
        roles = ["head", "tail", "relation"] if third else ["head", "relation", "tail"]
    elif (
        kinds[1] == "text"
        and not ends
        and not _shared(columns[1], columns[0])
        and 2 * len(pc.unique(columns[1])) <= len(sample)
    ):
        roles = None  # `ann born 1990-01-01` and `ann Alien 4.5` have one shape
    elif kinds[2] == "date" or (kinds[2] == "epoch" and "epoch" not in kinds[:2]):
        roles = ["head", "tail", "timestamp"]
    elif (
        kinds[2] == "real"
        or named[1] in ("head", "tail")
        or (kinds[1] == "text" and _shared(columns[1], columns[0]))
        or (kinds[3:] == ["epoch"] and layout.names is None and kinds[1] != "text" and _few(columns[2]))
    ):
        roles = ["head", "tail", "weight"]
    if roles:
        if ends == ["tail", "head"]:
            roles = [{"head": "tail", "tail": "head"}.get(role or "", role) for role in roles]
        by_kind = {"date": "timestamp", "epoch": "timestamp", "real": "weight", "integer": "weight"}
        roles += [named[i] or by_kind.get(kinds[i], "unknown") for i in range(3, len(kinds))]
        agrees = all(name in (role, None, "head", "tail") for name, role in zip(named, roles, strict=False))
        if len(roles) == width and _are_roles(roles) and agrees:
            return roles
    rest = [None] * min(width - 3, 5)
    raise sample.error(
        0,
        f"cannot tell what the {width} columns of {shorten(sample.records[0].as_py())} are. Say so, as in "
        f"columns={['head', 'relation', 'tail', *rest]} or columns={['head', 'tail', 'weight', *rest]}.",
    )


def _kind(column: pa.StringArray) -> str:
    """What nearly all of a column's values are, so that one bad weight is an error and not a node."""
    values = without_missing(column).drop_null()
    if 2 * len(values) < len(column):
        return "text"
    for kind, pattern in (("date", _DATE), ("epoch", _EPOCH), ("integer", r"^\d+$")):
        if all_match(values, pattern):
            return kind
    numbers = values.filter(pc.match_substring_regex(values, f"^(?:{NUMBER.pattern}|(?i:nan|-?inf))$"))
    if 2 * len(numbers) <= len(values):
        return "text"
    return "integer" if all_match(numbers, r"^\d+$") else "real"


def _shared(column: pa.StringArray, heads: pa.StringArray) -> float:
    """The share of the column's distinct values that are also heads."""
    return float(pc.mean(pc.is_in(pc.unique(column), heads)).as_py())


def _few(column: pa.StringArray) -> bool:
    """Whether whole numbers look like ratings or counts rather than node ids."""
    return all_match(column, r"^(?:\d|10)$")


def _timestamp_type(plans: list[tuple[Layout, _Source]]) -> pa.DataType:
    guess = TypeGuess()
    for layout, source in plans:
        for rows in layout.rows(CHUNK_LENGTH):
            guess.see(without_missing(rows.column(source.positions["timestamp"])), source.decimal)
            if guess.has_values:
                break
    return guess.type
