"""Parquet files, read by row group."""

from __future__ import annotations

import datetime
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from flink_gpu.checks import check_count
from flink_gpu.errors import DataError, UsageError
from flink_gpu.formats import scan
from flink_gpu.formats.files import File
from flink_gpu.formats.listing import Paths, find_files
from flink_gpu.formats.scan import BATCH_BYTES, SPLIT_BYTES, Columns, Scan, Split, Types
from flink_gpu.runtime.conforming import decoded, leaves
from flink_gpu.runtime.types import sql_type_of
from flink_gpu.storage.paths import RemotePath, for_each

MAX_NESTING = 32
_SPARK = b"org.apache.spark.version"
_GREGORIAN_START = datetime.date(1582, 10, 15)


class ParquetScan(Scan):
    """Splits are runs of row groups."""

    def __init__(self, schema: pa.Schema, splits: list[Split], keys: Sequence[str], int96_unit: str) -> None:
        self.schema, self.splits, self.int96_unit = schema, splits, int96_unit
        self.keys = {key: key for key in keys if key in schema.names}

    def _read(self, split: Split, columns: list[str]) -> Iterator[Columns]:
        with _open(split.file, self.int96_unit) as reader:
            notes, present = reader.metadata.metadata or {}, reader.schema_arrow.names
            is_julian = notes.get(_SPARK, b"")[:2] == b"2." or any(b"spark.legacy" in key for key in notes)
            stored = [name for name in columns if name in present]
            for index in range(split.start, split.stop):
                rows = _batch_rows(reader.metadata.row_group(index), stored)
                for whole in reader.iter_batches(rows, [index], stored or present[:1], use_threads=False):
                    if is_julian:
                        _check_calendar(split.file, whole)
                    pieces = max(1, whole.get_total_buffer_size() // (2 * BATCH_BYTES))
                    for batch in pa.table(whole).to_batches(len(whole) // pieces + 1):
                        found = {n: decoded(batch[n]).cast(self.schema.field(n).type) for n in stored}
                        yield found or {"": batch[0]}


def scan_parquet(
    path: Paths, *, columns: Sequence[str] | None = None, split_bytes: int = SPLIT_BYTES
) -> ParquetScan:
    """Plans the reading of Parquet files. Only `columns` are read, and only their types must suit Flink."""
    split_bytes = check_count(split_bytes, "split_bytes")
    if columns is not None and not columns:
        raise UsageError("columns must name at least one column.")
    files = find_files(path)
    needs = set().union(*for_each(files, lambda file: _int96_needs(file, columns)))
    if len(needs) > 1:
        problem = "INT96 timestamps with nanoseconds, and ones outside the years 1677 to 2262"
        raise DataError(f"{files[0].path}: no one type holds {problem}. Leave them out of columns=.")
    unit = needs.pop() if needs else "us"

    def read_footer(file: File) -> tuple[pa.Schema, list[Split]]:
        with _open(file, unit) as reader:
            sizes = [reader.metadata.row_group(at).total_byte_size for at in range(reader.num_row_groups)]
            return reader.schema_arrow, [Split(file, *run) for run in scan.runs(sizes, split_bytes)]

    footers = for_each(files, read_footer)
    everywhere = set.intersection(*(set(stored.names) for stored, _ in footers))
    types: Types = {}
    for file, (stored, _) in zip(files, footers, strict=True):
        if len(set(stored.names)) != len(stored):
            raise DataError(f"{file.path} has two columns of one name. Write it again with unique names.")
        # pandas stores a frame's row labels only where they are not simply 0, 1, 2, ...
        own = {f.name: f.type for f in stored if f.name in everywhere or f.name[:14] != "__index_level_"}
        own |= {key: pa.null() for key in file.keys if key not in own}
        if columns is not None:
            scan.check_columns(columns, list(own), file.path)
            own = {name: own[name] for name in columns}
        types = _merge(types, own, file, files[0]) if types else own
    keys = {key: type_ for key, type_ in scan.key_types(files).items() if key not in everywhere}
    types |= {key: type_ for key, type_ in keys.items() if types.get(key) == pa.null()}
    schema = pa.schema([(name, _plain(type_, name, files[0])) for name, type_ in types.items()])
    return ParquetScan(schema, [split for _, splits in footers for split in splits], list(keys), unit)


@contextmanager
def _open(file: File, int96_unit: str) -> Iterator[pq.ParquetFile]:
    # Without a buffer size PyArrow loads whole column chunks, however large.
    megabytes = 8 if isinstance(file.source, RemotePath) else 1
    options = {"buffer_size": megabytes << 20, "page_checksum_verification": True}
    with file.open(as_stored=True) as stream:
        yield pq.ParquetFile(stream, pre_buffer=False, coerce_int96_timestamp_unit=int96_unit, **options)


def _int96_needs(file: File, columns: Sequence[str] | None) -> set[str]:
    """The units that INT96 timestamps need: microseconds drop digits, and nanoseconds wrap after 2262."""
    with _open(file, "us") as coarse:
        paths = [f"{leaf.path}." for leaf in coarse.schema if leaf.physical_type == "INT96"]
        names = [n for n in columns or coarse.schema_arrow.names if any(p.startswith(f"{n}.") for p in paths)]
        if not names or _SPARK in (coarse.metadata.metadata or {}):  # Spark has no nanoseconds.
            return {"us"} if names else set()
        needs = set()
        with _open(file, "ns") as fine:
            both = (chain.from_iterable(map(_times, r.iter_batches(columns=names))) for r in (coarse, fine))
            for micros, nanos in zip(*both, strict=True):
                needs |= set() if micros.cast(nanos.type, safe=False).equals(nanos) else {"ns"}
                needs |= set() if pc.year(micros).equals(pc.year(nanos)) else {"us"}
        return needs


def _check_calendar(file: File, batch: pa.RecordBatch) -> None:
    """Spark 2, and later ones in their legacy mode, count early days in the Julian calendar."""
    if any(pc.less(times.cast(pa.date32()), _GREGORIAN_START).true_count for times in _times(batch)):
        problem = f"{file.path} has dates before {_GREGORIAN_START} in Spark's legacy calendar."
        raise DataError(f"{problem} Write it with the rebase modes CORRECTED, or leave them out of columns=.")


def _times(batch: pa.RecordBatch) -> list[pa.Array]:
    return [leaf for column in batch.columns for leaf in leaves(column) if pa.types.is_temporal(leaf.type)]


def _batch_rows(group: pq.RowGroupMetaData, names: list[str]) -> int:
    """Rows that decode to about BATCH_BYTES. Dictionary pages are far smaller than their values."""
    size, prefixes = 1, tuple(f"{name}." for name in names)
    for chunk in map(group.column, range(group.num_columns)):
        if f"{chunk.path_in_schema}.".startswith(prefixes):
            width = 4 if chunk.physical_type in ("FLOAT", "INT32") else 8
            size += max(chunk.total_uncompressed_size, chunk.num_values * width)
    return max(1, min(1 << 16, BATCH_BYTES * group.num_rows // size))


def _merge(types: Types, own: Types, file: File, first: File) -> Types:
    if own.keys() != types.keys():
        problem = f"{file.path} has the columns {list(own)}, but {first.path} has {list(types)}."
        raise DataError(f"{problem} Pass columns= to read those they share.")
    merged = {}
    for name, type_ in types.items():
        pair = [type_, own[name]]
        if type_ != own[name] and pa.null() not in pair:
            pair = [_plain(t, name, file) for t in pair]
        numbers = all(map(pa.types.is_integer, pair)) or all(map(pa.types.is_floating, pair))
        for candidates in (pair, [type_, own[name]]):  # the second keeps an all-NULL element type open
            with suppress(pa.ArrowException):
                schemas = [pa.schema([(name, t)]) for t in candidates]
                promote = "permissive" if numbers or candidates is not pair else "default"
                merged[name] = pa.unify_schemas(schemas, promote_options=promote).types[0]
                break
        else:
            problem = f"Column {name!r} is {own[name]} in {file.path} but {type_} in {first.path}."
            raise DataError(f"{problem} Read them separately, or leave it out of columns=.")
    return merged


def _plain(type_: pa.DataType, name: str, file: File) -> pa.DataType:
    with suppress(UsageError):
        if (plain := sql_type_of(type_, exact=True)).depth <= MAX_NESTING:
            return plain.arrow
    is_deep = str(type_).count("<") > MAX_NESTING
    problem = f"is nested more than {MAX_NESTING} deep" if is_deep else f"holds {type_}, which cannot be read"
    raise DataError(f"Column {name!r} of {file.path} {problem}. Leave it out of columns=.")
