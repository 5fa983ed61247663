"""Delimited text with named, typed columns."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from flink_gpu.errors import DataError, UsageError
from flink_gpu.formats.files import Paths, find_files
from flink_gpu.formats.layout import (
    Layout,
    Row,
    TextOptions,
    find_layout,
    header_by_types,
    is_column_name,
    mismatch,
)
from flink_gpu.formats.lines import CHUNK_LENGTH, TextSplit
from flink_gpu.formats.records import Dialect, Rows, read_rows, shorten
from flink_gpu.formats.scan import SPLIT_BYTES, Scan, Split, check_columns
from flink_gpu.formats.values import (
    MISSING,
    Misfit,
    TypeGuess,
    convert,
    find_decimal,
    parse_type,
    sql_name,
    warn_of_stray_text,
    without_missing,
)

MAX_COLUMNS = 20_000
INFER_BYTES = 16 << 20


@dataclass(frozen=True)
class _Source:
    dialect: Dialect
    decimal: str
    positions: dict[str, int]


class CsvScan(Scan):
    def __init__(self, nulls: Sequence[str] | None, declared: Mapping[str, pa.DataType]) -> None:
        self.splits: list[TextSplit] = []
        self.sources: dict[str, _Source] = {}
        self.declared = declared
        self.text_nulls = ("",) if nulls is None else tuple(nulls)
        self.other_nulls = MISSING if nulls is None else ("", *nulls)

    def _read(self, split: Split, columns: list[str]) -> Iterator[pa.RecordBatch]:
        assert isinstance(split, TextSplit)
        source = self.sources[split.file.path]
        fields = [self.schema.field(name) for name in columns or self.schema.names[:1]]
        for rows in read_rows(split, source.dialect):
            arrays = [self._column(rows, source, field) for field in fields]
            yield pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))

    def _column(self, rows: Rows, source: _Source, field: pa.Field) -> pa.Array:
        nulls = self.text_nulls if field.type == pa.string() else self.other_nulls
        texts = without_missing(rows.column(source.positions[field.name]), nulls)
        inferred = field.name not in self.declared
        try:
            return convert(texts, field.type, source.decimal, inferred=inferred)
        except Misfit as misfit:
            fix = "Mend it, or list it in nulls=."
            if inferred:
                fix = (
                    f"The type was inferred from earlier rows: pass types={{{field.name!r}: ...}}, "
                    "or infer_bytes=None to infer from every row."
                )
            value = shorten(texts[misfit.index].as_py())
            problem = f"{value} in column {field.name!r} is not a {sql_name(field.type)}. {fix}"
            raise rows.error(misfit.index, problem) from None


def scan_csv(
    path: Paths,
    *,
    names: Sequence[str] | None = None,
    types: Mapping[str, str | pa.DataType] | None = None,
    nulls: Sequence[str] | None = None,
    infer_bytes: int | None = INFER_BYTES,
    delimiter: str | None = None,
    header: bool | None = None,
    skip_rows: int = 0,
    comments: str | None = None,
    quote: str = '"',
    decimal: str | None = None,
    encoding: str | None = None,
    split_bytes: int = SPLIT_BYTES,
) -> CsvScan:
    """Plans the reading of delimited text. docs/files.md describes the options.

    Types come from `types`, else from the first `infer_bytes` of the data; a later value that does not
    fit is an error. Without a header or `names`, the columns are f0, f1, ...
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
    if isinstance(names, str) or isinstance(nulls, str):
        raise UsageError("names and nulls are lists of strings, such as nulls=['?'].")
    if names is not None and len(set(names)) != len(names):
        raise UsageError(f"names holds a name twice: {list(names)}.")
    files = find_files(path)
    layouts = [layout for file in files if (layout := find_layout(file, options, _is_header, prose=True))]
    if not layouts and not names:
        raise DataError(f"{files[0].path} is empty, so its columns are unknown. Pass names=.")
    columns = list(names or _column_names(layouts[0]))
    check_columns(list(types or {}), columns, files[0].path)

    scan = CsvScan(nulls, {name: parse_type(spec) for name, spec in (types or {}).items()})
    for layout in layouts:
        positions = _positions(layout, layouts[0], columns)
        mark = decimal or "."
        if decimal is None and (sample := layout.sample):
            numeric = [i for name, i in positions.items() if scan.declared.get(name) != pa.string()]
            mark = find_decimal(sample, map(sample.column, numeric))
        scan.sources[layout.path] = _Source(layout.dialect, mark, positions)
        scan.splits += layout.splits(split_bytes)
    found = _infer_types(scan, layouts, [name for name in columns if name not in scan.declared], infer_bytes)
    scan.schema = pa.schema([(name, found.get(name) or scan.declared[name]) for name in columns])
    return scan


def _is_header(row: Row, below: Sequence[Row]) -> bool | None:
    known = [cell for cell in row if is_column_name(cell)]
    repeats = any(cell and cell == other[i] for other in below for i, cell in enumerate(row[: len(other)]))
    verdict = header_by_types(row, below)
    if verdict is not None:
        # `country,2022,2023` has numbers over numbers, but no country is called that.
        years = all(cell in known or re.fullmatch(r"(19|20)\d\d", cell) for cell in row)
        return verdict or (bool(known) and years and not repeats)
    if repeats and len(known) < len(row):
        return False
    if known or not below:
        return True
    # All is text. A header is still unlike its column: it lacks the digits or capitals of every value.
    for trait in (r"\d", r"^[A-Z]", r"[@/ ]"):
        if not any(re.search(trait, cell) for cell in row) and len(below) > 1:
            columns = zip(*below, strict=False)
            if any(all(re.search(trait, cell) for cell in column) for column in columns):
                return True
    return None


def _column_names(layout: Layout) -> list[str]:
    """The header's names, made unique as Flink needs them."""
    names: dict[str, None] = {}
    for index, given in enumerate(layout.names or [""] * layout.dialect.width):
        name = base = given or f"f{index}"
        copies = 1
        while name in names:
            copies += 1
            name = f"{base}_{copies}"
        names[name] = None
    return list(names)


def _positions(layout: Layout, first: Layout, columns: list[str]) -> dict[str, int]:
    """Where this file keeps each column: by name if it has a header, else in the first file's order."""
    width = layout.dialect.width
    if width > MAX_COLUMNS:
        raise DataError(
            f"{layout.path} has {width:,} columns; the limit is {MAX_COLUMNS:,}. Use read_vectors."
        )
    if layout is first and width != len(columns):
        raise UsageError(f"names has {len(columns)} entries, but {layout.path} has {width} columns.")
    expected = _column_names(first)
    own = _column_names(layout) if layout.names else expected
    if width != len(columns) or set(own) != set(expected):
        raise mismatch(first.path, layout.path, "the columns", expected, _column_names(layout))
    index = {name: position for position, name in enumerate(own)}
    return {column: index[name] for column, name in zip(columns, expected, strict=True)}


def _infer_types(
    scan: CsvScan, layouts: list[Layout], columns: list[str], budget: int | None
) -> dict[str, pa.DataType]:
    """Reads `budget` bytes, and beyond that for as long as some column has shown only NULLs."""
    guesses = {name: TypeGuess() for name in columns}
    undecided, seen = columns, 0
    for rows in (
        rows for layout in layouts for rows in layout.rows(min(budget or CHUNK_LENGTH, CHUNK_LENGTH))
    ):
        source = scan.sources[rows.split.file.path]
        for name in undecided:
            texts = without_missing(rows.column(source.positions[name]), scan.other_nulls)
            guesses[name].see(texts, source.decimal)
            if not guesses[name].candidates:
                warn_of_stray_text(rows, texts, source.decimal, f"column {name!r}")
        seen += rows.records.nbytes
        spent = budget is not None and seen >= budget
        undecided = [n for n in undecided if guesses[n].candidates and not (spent and guesses[n].has_values)]
        if not undecided:
            break
    return {name: guess.type for name, guess in guesses.items()}
