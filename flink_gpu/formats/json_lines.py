"""JSON Lines: an object on each line, parsed by PyArrow into types that a sample fixes."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from flink_gpu.checks import check_count
from flink_gpu.errors import DataError, UsageError
from flink_gpu.formats.cells import CellRows
from flink_gpu.formats.edge_roles import are_roles, named_roles
from flink_gpu.formats.files import File
from flink_gpu.formats.heads import Head, TextOptions
from flink_gpu.formats.lines import BLOCK_BYTES, LineBlock, TextSplit, split_lines, whole_file
from flink_gpu.formats.listing import Paths, find_files
from flink_gpu.formats.scan import (
    INFER_BYTES,
    SPLIT_BYTES,
    Columns,
    Scan,
    check_columns,
    key_types,
)
from flink_gpu.formats.values import convert, first_failure, matches
from flink_gpu.runtime.casting import to_arrow_array
from flink_gpu.runtime.conforming import leaves
from flink_gpu.runtime.types import MAX_NESTING, SqlType, parse_type, sql_type_of
from flink_gpu.storage.paths import for_each

_LONG_INTEGER = re.compile(rb"[:,\[]\s*(-?\d{16,})\s*(?=[,}\]])")
_SHAPE = "Each line must hold one object, as from pandas' to_json(orient='records', lines=True)."


class JsonScan(Scan):
    def __init__(
        self, splits: list[TextSplit], found: pa.Schema, declared: dict[str, SqlType], chosen: bool
    ) -> None:
        """With `chosen`, fields that the schema lacks are left out, and are no error."""
        self.splits, self.declared, self.chosen = splits, declared, chosen
        self.schema = pa.schema(
            [(f.name, declared[f.name].arrow if f.name in declared else f.type) for f in found]
        )
        self.parsed = pa.schema([(field.name, _as_parsed(field.type)) for field in self.schema])
        self.findings = ["JSON Lines"]

    def _read(self, split: TextSplit, columns: list[str]) -> Iterator[Columns]:
        for block in split.blocks():
            yield self.columns(block)

    def columns(self, block: LineBlock) -> Columns:
        with suppress(ValueError):
            return self._parse(block.data)
        lines = block.data.splitlines(keepends=True)
        line = first_failure(len(lines), lambda start, stop: self._parse(b"".join(lines[start:stop])))
        try:
            return self._parse(lines[line]) and self._parse(block.data)
        except ValueError as failure:
            reason = re.sub(r"^JSON parse error: |\.? in row \d+$|\.$", "", str(failure))
            fix = "Mend it, or pass types=, columns=, or infer_bytes=None to infer from every row."
            raise block.error(line, f"{{line}} cannot be read: {reason}. {fix}") from None

    def _parse(self, data: bytes) -> Columns:
        lines = split_lines(data)
        count = matches(lines, r"^[ \t]*\{").true_count
        # Arrow crashes on a line of `null`.
        if count < len(lines) and count != matches(lines, r"\S").true_count:
            raise ValueError(_SHAPE)
        if not count or not self.parsed:  # Only keys may be wanted, for which the rows are counted.
            return dict.fromkeys(self.parsed.names or [""], pa.nulls(count))
        may_ignore = self.chosen and "struct<" not in str(self.parsed.types)
        behavior = "ignore" if may_ignore else "infer"
        table = pyarrow.json.read_json(
            pa.py_buffer(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data)),
            pyarrow.json.ParseOptions(explicit_schema=self.parsed, unexpected_field_behavior=behavior),
        )
        if len(table) != count:
            raise ValueError(_SHAPE)
        for field in list(table.schema)[: len(self.parsed) if self.chosen else None]:
            if field.name not in self.parsed.names or field.type != self.parsed.field(field.name).type:
                raise ValueError(f"{field.name!r} is or holds a field that the first rows lack")
        return {name: self._typed(name, table[name].combine_chunks(), data) for name in self.parsed.names}

    def _typed(self, name: str, array: pa.Array, data: bytes) -> pa.Array:
        array.validate(full=True)
        if name not in self.declared:
            _check_integers(name, array, data)
            return array
        type_ = self.declared[name]
        try:
            array = convert(array, type_.arrow) if pa.types.is_temporal(type_.arrow) else array
        except ValueError:
            raise ValueError(f"{name!r} is not a {type_.text}") from None
        return to_arrow_array(array, type_, name)


def scan_json(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, str | pa.DataType] | None = None,
    infer_bytes: int | None = INFER_BYTES,
    encoding: str | None = None,
    split_bytes: int = SPLIT_BYTES,
) -> JsonScan:
    """Plans the reading of JSON Lines. A field or a type that the first `infer_bytes` lack is an error."""
    infer_bytes = None if infer_bytes is None else check_count(infer_bytes, "infer_bytes")
    if columns is not None and not columns:
        raise UsageError("columns must name at least one column.")
    files, options = find_files(path), TextOptions(encoding=encoding, split_bytes=split_bytes)
    scan = plan_json(files, columns, types or {}, infer_bytes, options)
    if not scan.schema.names and columns is None:
        raise DataError(f"{files[0].path} holds no field, so its columns are unknown. Pass types=.")
    scan.add_keys(files, {name: type_.arrow for name, type_ in scan.declared.items()})
    if columns is not None:
        check_columns(columns, scan.schema.names, files[0].path)
        scan.schema = pa.schema([scan.schema.field(name) for name in columns])
    return scan


def plan_json(
    files: Sequence[File],
    columns: Sequence[str] | None,
    types: Mapping[str, str | pa.DataType],
    infer_bytes: int | None,
    options: TextOptions,
) -> JsonScan:
    texts = for_each(files, lambda file: whole_file(file, options.encoding))
    declared = {n: sql_type_of(t) if isinstance(t, pa.DataType) else parse_type(t) for n, t in types.items()}
    found: dict[str, Any] = {}
    for block in _sample(texts, infer_bytes):
        for number, line in enumerate(block.data.splitlines()):
            try:
                row = json.loads(line) if line.strip() else {}
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict):
                raise block.error(number, f"{{line}} is not a JSON object. {_SHAPE}")
            for name, value in row.items():
                try:
                    is_inferred = name not in declared and (columns is None or name in columns)
                    found[name] = _field(found, name, value, 0) if is_inferred else None
                except ValueError as failure:
                    problem = f"{name!r} {failure}. Mend it, or leave the field out of columns=."
                    raise block.error(number, problem) from None
    keys = key_types(files)
    present = list(dict.fromkeys([*found, *(name for name in declared if name not in keys)]))
    if columns is not None:
        check_columns(columns, [*present, *keys], files[0].path)
    names = [name for name in present if columns is None or name in columns]
    schema = pa.schema([(name, _arrow_type(found.get(name))) for name in names])
    splits = [split for text in texts for split in text.cut(options.split_bytes)]
    return JsonScan(splits, schema, declared, columns is not None)


def is_json(head: Head) -> bool:
    with suppress(ValueError, RecursionError, IndexError):
        return head.delimiter is None and isinstance(json.loads(head.lines[0]), dict)
    return False


def refuse_json(heads: list[Head]) -> list[Head]:
    if heads and is_json(heads[0]):
        raise UsageError(f"{heads[0].file.path} holds JSON. Read it with read_json.")
    return heads


def json_edges(
    files: Sequence[File], options: TextOptions, columns: Sequence[str | None] | None
) -> tuple[list[str | None], Callable[[CellRows], Columns]]:
    """Each field's role, and a function that gives their texts."""
    scan = plan_json(files, None, {}, INFER_BYTES, options)
    roles = list(columns or named_roles(scan.schema.names))
    fields = {role: field for field, role in zip(scan.schema, roles, strict=False) if role}
    is_nested = any(field.type.num_fields for field in fields.values())
    if len(roles) != len(scan.schema) or not are_roles(roles) or is_nested:
        raise DataError(
            f"{files[0].path} has the fields {scan.schema.names}. Give each its role or None, as in "
            "columns=['head', 'tail', None]. An array or an object can have none."
        )

    return roles, partial(_role_texts, scan, {role: field.name for role, field in fields.items()})


def _role_texts(scan: JsonScan, names: dict[str, str], rows: CellRows) -> Columns:
    found = scan.columns(rows.block)
    return {role: found[name].cast(pa.string()) for role, name in names.items()}


def _sample(texts: list[TextSplit], budget: int | None) -> Iterator[LineBlock]:
    seen = 0
    for text in texts:
        for block in text.blocks(min(budget or BLOCK_BYTES, BLOCK_BYTES)):
            yield block
            if budget is not None and (seen := seen + len(block.data)) >= budget:
                return


# A kind is None (only nulls so far), a Python type, a list of one kind, or a dict of kinds. Arrow's own
# inference would round large integers, take text for timestamps, and lose the nulls in lists.
_HUGE, _EXACT = "huge", "exact"  # integers beyond 64 bits, and beyond what a DOUBLE holds
_WIDER = {
    frozenset(pair): wider
    for *pair, wider in [
        (int, float, float),
        (int, _EXACT, _EXACT),
        (int, _HUGE, _HUGE),
        (_EXACT, _HUGE, _HUGE),
    ]
}
_TYPES = {
    bool: pa.bool_(),
    int: pa.int64(),
    _EXACT: pa.int64(),
    _HUGE: pa.decimal128(38, 0),
    float: pa.float64(),
}


def _field(kinds: dict[str, Any], name: str, value: Any, depth: int) -> Any:
    if name not in kinds and re.search(r"\A\s*\Z|[\ud800-\udfff]", name):
        raise ValueError(f"cannot be read, since Flink has no field of the name {name!r}")
    return _merged(kinds.get(name), value, depth)


def _merged(kind: Any, value: Any, depth: int) -> Any:
    """The kind that holds `value` and all that `kind` does."""
    own: Any = type(value)
    if own is int and abs(value) > 2**53:
        own = _EXACT if -(2**63) <= value < 2**63 else _HUGE
    if value is None or own is kind:
        return kind
    if own in (list, dict) and (kind is None or type(kind) is own):
        if depth == MAX_NESTING:
            raise ValueError(f"is nested more than {MAX_NESTING} deep")
        if own is dict:
            kind = kind or {}
            kind.update((name, _field(kind, name, inner, depth + 1)) for name, inner in value.items())
            return kind
        [element] = kind or [None]
        for inner in value if element is not float or set(map(type, value)) != {float} else ():
            element = _merged(element, inner, depth + 1)
        return [element]
    if kind is None:
        return own
    if not isinstance(kind, list | dict) and (wider := _WIDER.get(frozenset([kind, own]))):
        return wider
    if float in (kind, own) and (kind in (_EXACT, _HUGE) or own in (_EXACT, _HUGE)):
        raise ValueError(
            "holds fractions, and integers that a DOUBLE would round. Declare its type in types="
        )
    raise ValueError(f"holds {json.dumps(value)[:60]} after values of another type")


def _arrow_type(kind: Any) -> pa.DataType:
    if isinstance(kind, list):
        return pa.list_(_arrow_type(kind[0]))
    if isinstance(kind, dict):
        return pa.struct([(name, _arrow_type(inner)) for name, inner in kind.items()])
    return _TYPES.get(kind, pa.string())


def _as_parsed(type_: pa.DataType, is_column: bool = True) -> pa.DataType:
    """What Arrow parses a value as, for it to be narrowed with checks."""
    if pa.types.is_map(type_):
        raise UsageError(
            "JSON objects are read as ROW, not as MAP. Declare the fields: ROW<a INT, b STRING>."
        )
    if pa.types.is_temporal(type_) and is_column:
        return pa.string()
    if pa.types.is_list(type_):
        return pa.list_(_as_parsed(type_.value_type, is_column=False))
    if pa.types.is_struct(type_):
        return pa.struct([(field.name, _as_parsed(field.type, is_column=False)) for field in type_])
    return pa.float64() if pa.types.is_floating(type_) else type_


def _check_integers(name: str, array: pa.Array, data: bytes) -> None:
    """Refuses an integer that became another number in a column of fractions."""
    for leaf in leaves(array):
        if pa.types.is_floating(leaf.type) and (large := pc.greater_equal(pc.abs(leaf), 2.0**53)).true_count:
            read = set(leaf.filter(large).to_pylist())
            for integer in map(int, _LONG_INTEGER.findall(data)):
                if abs(integer) < 1e308 and float(integer) != integer and float(integer) in read:
                    raise ValueError(f"{name!r} is a DOUBLE, which would round {integer}")
