"""Delimited text with named, typed columns."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from flink_gpu.checks import check_count
from flink_gpu.errors import DataError, UsageError
from flink_gpu.formats.cells import CellRows, read_rows
from flink_gpu.formats.headers import is_table_header, unique_names
from flink_gpu.formats.heads import TextOptions, first_heads
from flink_gpu.formats.json_lines import refuse_json
from flink_gpu.formats.layout import TextLayout, find_layout, find_marks, telling_skipped
from flink_gpu.formats.lines import TextSplit
from flink_gpu.formats.listing import Paths, find_files
from flink_gpu.formats.scan import INFER_BYTES, Columns, Scan, Types, check_columns, key_types
from flink_gpu.formats.values import MISSING, TypeGuess, parse_type, without_missing

MAX_COLUMNS = 20_000


class CsvScan(Scan):
    def __init__(self, names: Sequence[str], declared: Types, nulls: Sequence[str] | None) -> None:
        self.positions, self.declared = {name: index for index, name in enumerate(names)}, declared
        self.nulls, self.missing = nulls, MISSING if nulls is None else nulls

    def infer_types(self, layout: TextLayout, budget: float, decimal: str | None) -> None:
        """Reads `budget` bytes, and beyond that for as long as some column has shown only NULLs."""
        sample = list(layout.first_rows(min(budget, INFER_BYTES), tell=True))
        numeric = [at for name, at in self.positions.items() if self.declared.get(name) != pa.string()]
        self.marks = find_marks(decimal, ((rows, rows.column(at)) for rows in sample for at in numeric), True)
        guesses = {name: TypeGuess(self.missing) for name in self.positions if name not in self.declared}
        for rows in layout.first_rows(budget) if budget > INFER_BYTES else sample:
            for name, guess in guesses.items():
                if guess.candidates and not guess.see(texts := rows.column(self.positions[name]), self.marks):
                    rows.warn_of_stray_text(texts, self.marks, f"column {name!r}")
        layout.see_first_values(guesses, lambda rows, name: rows.column(self.positions[name]), self.marks)
        self.schema = pa.schema((n, self.declared.get(n) or guesses[n].type) for n in self.positions)

    def _read(self, split: TextSplit, columns: list[str]) -> Iterator[Columns]:
        for rows in telling_skipped(read_rows(split)):
            yield {name: self._column(rows, name) for name in columns if name in self.positions}

    def _column(self, rows: CellRows, name: str) -> pa.Array:
        texts, type_ = rows.column(self.positions[name]), self.schema.field(name).type
        if type_ == pa.string():
            return texts if self.nulls is None else without_missing(texts.fill_null(""), self.nulls)
        inferred, what = name not in self.declared, f"{{value}} in column {name!r}"
        fix = f"types={{{name!r}: ...}}, decimal= or infer_bytes=None" if inferred else "nulls= or decimal="
        return rows.converted(without_missing(texts, self.missing), type_, what, fix, self.marks, inferred)


def scan_csv(
    path: Paths,
    *,
    names: Sequence[str] | None = None,
    types: Mapping[str, str | pa.DataType] | None = None,
    nulls: Sequence[str] | None = None,
    keep_empty_rows: bool = False,
    infer_bytes: int | None = INFER_BYTES,
    **text_options: Any,
) -> CsvScan:
    """Plans the reading of delimited text. docs/files.md describes the options."""
    options, files, named = TextOptions(**text_options), find_files(path), len(names or [])
    infer_bytes = None if infer_bytes is None else check_count(infer_bytes, "infer_bytes")
    if isinstance(nulls, str):
        raise UsageError(f"nulls is a list: write [{nulls!r}].")
    heads = refuse_json(first_heads(files, options))
    layout = find_layout(files, heads, is_table_header, prose=named < 2, named=named)
    if not layout.texts and not names:
        raise DataError(f"{files[0].path} is empty, so its columns are unknown. Pass names=.")
    if layout.width > MAX_COLUMNS:
        raise DataError(f"{files[0].path} has over {MAX_COLUMNS:,} columns, the limit. Use read_vectors.")
    names = names or unique_names(layout.names or [""] * layout.width)
    for given in (names, list(types or {})):
        check_columns(given, [*names, *key_types(files)], files[0].path)
    if layout.texts and len(names) != layout.width:
        raise UsageError(f"names has {named} entries, but {files[0].path} has {layout.width} columns.")
    for index, text in enumerate(layout.texts):
        layout.texts[index] = replace(text, dialect=replace(text.dialect, keeps_empty_rows=keep_empty_rows))
    scan = CsvScan(names, {name: parse_type(spec) for name, spec in (types or {}).items()}, nulls)
    scan.infer_types(layout, infer_bytes or math.inf, options.decimal)
    scan.splits = layout.splits(options.split_bytes)
    scan.findings = [*layout.findings(), f"decimal={scan.marks[0]!r}"]
    scan.add_keys(files, scan.declared)
    return scan
