"""Edges from delimited columns, adjacency lists, networkx's edge lists, N-Triples and JSON Lines."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from flink_gpu.errors import DataError, UsageError
from flink_gpu.formats.cells import CellRows, read_rows
from flink_gpu.formats.dialect import SPACES, Dialect
from flink_gpu.formats.edge_roles import ROLES, are_roles, find_roles, is_edge_header, named_roles
from flink_gpu.formats.files import File
from flink_gpu.formats.headers import ROLE_NAMES
from flink_gpu.formats.heads import Head, TextOptions, first_heads
from flink_gpu.formats.json_lines import is_json, json_edges
from flink_gpu.formats.layout import TextLayout, find_layout, find_marks, telling_skipped
from flink_gpu.formats.lines import BLOCK_BYTES, TextSplit
from flink_gpu.formats.listing import Paths, find_files
from flink_gpu.formats.scan import INFER_BYTES, Columns, Scan, key_types
from flink_gpu.formats.values import TypeGuess, first_null, matches, without_missing
from flink_gpu.storage.paths import for_each

DEFAULT_RELATION = "edge"
_OPTIONAL = ("relation", "weight", "timestamp")
_NODE = r"<[^<>\s]*>|_:[^\s<>]*[^\s<>.]"
_TRIPLE = (
    rf"^\s*(?P<head>{_NODE})\s*(?P<relation><[^<>\s]*>)\s*"
    rf'(?P<tail>{_NODE}|"(?:[^"\\]|\\.)*"(?:@[A-Za-z0-9-]+|\^\^<[^<>\s]*>)?)\s*\.\s*(?:#.*)?$'
)
_ESCAPE = r"""\\(?:[\\'"nrt]|(?:x|u[\da-cef][\da-f]|U000[\da-f]{3})[\da-f]{2})"""  # as `repr` writes them
_STRING = rf"""'(?:[^'\\]|{_ESCAPE})*'|"(?:[^"\\]|{_ESCAPE})*\""""
_ITEMS = rf"""(?:{_STRING}|[^{{}}'"]|\{{(?:{_STRING}|[^{{}}'"])*\}})*"""  # of a Python dict

Texts = Callable[[CellRows], Columns]  # each role's cells


class EdgeScan(Scan):
    def __init__(self, files: list[File], layout: TextLayout, texts: Texts, options: TextOptions) -> None:
        self.texts, self.relation, self.splits = texts, DEFAULT_RELATION, layout.splits(options.split_bytes)
        sample = [(rows, texts(rows)) for rows in layout.first_rows(BLOCK_BYTES, tell=True)]
        self.roles, keys = list(sample[0][1] if sample else named_roles(layout.names or [])), key_types(files)
        named = zip(named_roles(list(keys)), keys, strict=True)
        self.keys = {role: key for role, key in named if role in _OPTIONAL and role not in self.roles}
        for file in files:
            if "relation" in self.keys and file.keys.get(self.keys["relation"]) is None:
                raise DataError(f"{file.path} is in no folder that names its relation. Read it separately.")
        weights = [(rows, found["weight"]) for rows, found in sample if "weight" in found]
        self.marks, time = find_marks(options.decimal, weights), TypeGuess()
        if sample and "timestamp" in self.roles:
            layout.see_first_values({"timestamp": time}, lambda rows, role: texts(rows)[role], self.marks)
        types = {"weight": pa.float64(), "timestamp": keys.get(self.keys.get("timestamp", ""), time.type)}
        present = [role for role in ROLES if role in [*ROLES[:3], *self.roles, *self.keys]]
        self.schema = pa.schema((role, types.get(role, pa.string())) for role in present)
        self.add_keys(files)

    def _read(self, split: TextSplit, columns: list[str]) -> Iterator[Columns]:
        for rows in telling_skipped(read_rows(split)):
            found = {role: self._typed(rows, role, texts) for role, texts in self.texts(rows).items()}
            if "relation" in columns and "relation" not in [*found, *self.keys]:
                found["relation"] = pa.repeat(self.relation, len(found["head"]))
            yield found

    def _typed(self, rows: CellRows, role: str, texts: pa.StringArray) -> pa.Array:
        if role not in ROLES[:3]:
            type_, fix = self.schema.field(role).type, "columns= or decimal="
            return rows.converted(without_missing(texts), type_, f"the {role} {{value}}", fix, self.marks)
        if texts.null_count:
            raise rows.error(first_null(texts), f"the {role} is empty: {{line}}. Mend it, or use skip_rows=.")
        return texts


def scan_edges(
    path: Paths,
    *,
    columns: Sequence[str | None] | None = None,
    relation: str | None = None,
    adjacency: bool = False,
    **text_options: Any,
) -> EdgeScan:
    """Plans the reading of edges as head, relation, tail, weight and timestamp. See docs/files.md."""
    options = TextOptions(**text_options)
    if columns is not None and (adjacency or not are_roles(columns)):
        raise UsageError(
            "columns lists each column's role: 'head' and 'tail' once, 'relation', 'weight' and "
            f"'timestamp' at most once, None for the rest; an adjacency list takes none. Got {columns!r}."
        )
    files = find_files(path)
    description, layout, texts = _find_form(files, options, columns, adjacency)
    scan = EdgeScan(files, layout, texts, options)
    if relation is not None and "relation" in [*scan.roles, *scan.keys]:
        raise UsageError(f"relation= is for files without relations, and {files[0].path} has them.")
    scan.relation = DEFAULT_RELATION if relation is None else relation
    scan.findings = [*layout.findings(), description] if layout.width else [description]
    return scan


def _find_form(
    files: list[File], options: TextOptions, columns: Sequence[str | None] | None, adjacency: bool
) -> tuple[str, TextLayout, Texts]:
    if reader := {".mtx": "read_matrix_market", ".parquet": "read_parquet"}.get(files[0].suffix):
        raise UsageError(f"{files[0].path} is no list of edges in text. Read it with {reader}.")
    heads, given = first_heads(files, options), options.delimiter
    whole = Dialect("", backslashes=options.escape == "\\", comments=options.comments)
    lines = pa.array([text for head in heads for text in head.lines], pa.string())

    def line_by_line(dialect: Dialect = whole) -> TextLayout:
        """For lines of no set width. Those that begin like comments above the rows are comments."""

        def text_of(file: File) -> TextSplit:
            remarks = any(map(str.strip, (head := Head(file, options)).above)) or None
            return head.from_line(len(head.above) + bool(options.header), replace(dialect, remarks=remarks))

        return TextLayout(for_each(files, text_of))

    if adjacency:
        delimiter = given or ("," if matches(lines, ",").true_count else SPACES)
        layout = line_by_line(replace(whole, delimiter=delimiter, quote=options.quote))
        return "a node and its neighbours on each line", layout, _neighbours
    if heads and is_json(heads[0]):
        roles, texts = json_edges(files, options, columns)
        return f"JSON Lines, with columns={roles}", line_by_line(), texts
    if not (columns or given) and (files[0].suffix == ".nt" or matches(lines[:1], _TRIPLE).true_count):
        what = "an N-Triples statement: subject, predicate, object and a full stop"
        layout = line_by_line(replace(whole, comments=options.comments or "#", allows_nul=True))
        return "N-Triples", layout, partial(_terms, _TRIPLE, what)
    for gap in [re.escape(given)] if given else (r"\t", r" \t", ",", ";", "|"):
        node = rf"\([^()]*\)|[^{gap}]+"  # A node may be a tuple.
        pattern = rf"^(?P<head>{node})[{gap}]+(?P<tail>{node})[{gap}]+(?P<attributes>\{{{_ITEMS}\}})$"
        if not columns and 2 * matches(lines, pattern).true_count > len(lines):
            layout = line_by_line()
            text = b"".join(rows.block.data for rows in layout.first_rows(INFER_BYTES))
            held = [(r, n) for r in _OPTIONAL for n in ROLE_NAMES[r].split() if f"'{n}': ".encode() in text]
            names = dict(reversed(held))
            return f"networkx's edge list, with {names}", layout, partial(_networkx, pattern, names)
    layout = find_layout(files, heads, is_edge_header, named=len(columns or []))
    if layout.texts and columns and len(columns) != layout.width:
        raise UsageError(f"columns has {len(columns)} entries, but {files[0].path} has {layout.width}.")
    roles = list(columns or find_roles(layout))
    return f"columns={roles[:30]}", layout, partial(_by_position, roles)


def _by_position(roles: list[str | None], rows: CellRows) -> Columns:
    return {role: rows.column(index) for index, role in enumerate(roles) if role}


def _neighbours(rows: CellRows) -> Columns:
    heads, tails = pc.list_element(rows.cells, 0), pc.list_slice(rows.cells, 1)
    if heads.null_count:
        raise rows.error(first_null(heads), "the head is empty: {line}.")
    owners = pc.list_parent_indices(tails).filter(tails.flatten().is_valid())
    return {"head": heads.take(owners), "tail": tails.flatten().drop_null()}


def _terms(pattern: str, what: str, rows: CellRows) -> dict[str, pa.Array]:
    if (terms := pc.extract_regex(rows.cells.flatten(), pattern)).null_count:
        raise rows.error(first_null(terms), f"{{line}} is not {what}.")
    return {field.name: terms.field(field.name) for field in terms.type}


def _networkx(pattern: str, names: dict[str, str], rows: CellRows) -> Columns:
    """`names` has the attribute that fills each optional role."""
    found = _terms(pattern, "two nodes and their attributes, as the first rows are", rows)
    attributes = found.pop("attributes")
    for role in (role for role in _OPTIONAL if role in names or f"'{role}': ".encode() in rows.block.data):
        value = rf"^\{{{_ITEMS}?'{names.get(role, role)}': (?:[\w.]+\()?(?P<value>{_STRING}|[^,(){{}}]*)"
        coded = pc.struct_field(pc.extract_regex(attributes, value), "value").dictionary_encode()
        plain = [ast.literal_eval(t) if t[:1] in ("'", '"') else t for t in coded.dictionary.to_pylist()]
        texts = pa.array(plain, pa.string()).take(coded.indices)
        if role in names:
            found[role] = texts.fill_null(DEFAULT_RELATION) if role == "relation" else texts
        elif (row := pc.index(texts.is_valid(), True).as_py()) >= 0:
            raise rows.error(row, f"the first rows have no {role!r}. Write an edge that has one first.")
    return found
