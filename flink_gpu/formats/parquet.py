"""Parquet files, read by row group."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from flink_gpu.errors import DataError, UsageError
from flink_gpu.formats.files import File, Paths, find_files
from flink_gpu.formats.scan import BATCH_BYTES, SPLIT_BYTES, Scan, Split, check_columns, check_split_bytes
from flink_gpu.runtime.conforming import decoded

MAX_NESTING = 32

_WIDER = {
    pa.null(): pa.string(),
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
    pa.large_string(): pa.string(),
    pa.string_view(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
    pa.date64(): pa.date32(),
}


class ParquetScan(Scan):
    """Splits are runs of row groups."""

    def __init__(
        self, schema: pa.Schema, splits: list[Split], partitions: dict[str, dict[str, str | None]]
    ) -> None:
        self.schema, self.splits, self.partitions = schema, splits, partitions

    def _read(self, split: Split, columns: list[str]) -> Iterator[pa.RecordBatch]:
        schema = pa.schema([self.schema.field(name) for name in columns or self.schema.names[:1]])
        constants = self.partitions[split.file.path]
        stored = [name for name in schema.names if name not in constants]
        with _open(split.file) as reader:
            for index in range(split.start, split.stop):
                group = reader.metadata.row_group(index)
                rows = _batch_rows(group, stored)
                for batch in reader.iter_batches(rows, [index], stored, use_threads=False):
                    arrays = [
                        pa.repeat(pa.scalar(constants[field.name], pa.string()).cast(field.type), len(batch))
                        if field.name in constants
                        else _conform(batch.column(field.name), field.type)
                        for field in schema
                    ]
                    yield from _bounded(pa.RecordBatch.from_arrays(arrays, schema=schema))


def scan_parquet(
    path: Paths, *, columns: Sequence[str] | None = None, split_bytes: int = SPLIT_BYTES
) -> ParquetScan:
    """Plans the reading of Parquet files. Only `columns` are read, and only their types must suit Flink."""
    check_split_bytes(split_bytes)
    if columns is not None and (
        not columns or (not isinstance(columns, str) and len(set(columns)) < len(columns))
    ):
        raise UsageError(f"columns must name at least one column, and each once, not {list(columns)}.")
    files = find_files(path)
    partitions = _partitions(path, files)
    types: dict[str, pa.DataType] = {}
    splits: list[Split] = []
    for file in files:
        with file.reading(), _open(file) as reader:
            stored = reader.schema_arrow
            splits += _row_group_splits(file, reader.metadata, split_bytes)
        if len(set(stored.names)) != len(stored):
            raise DataError(f"{file.path} has two columns of one name. Write it again with unique names.")
        constants = partitions[file.path] = {
            key: value for key, value in partitions[file.path].items() if key not in stored.names
        }
        own = dict(zip(stored.names, stored.types, strict=True)) | dict.fromkeys(constants, pa.null())
        if columns is not None:
            check_columns(columns, list(own), file.path)
            own = {name: own[name] for name in columns}
        types = _merge(types, own, file, files[0]) if types else own
    for name in types:
        values = [constants[name] for constants in partitions.values() if constants.get(name) is not None]
        if values and types[name] == pa.null() and all(map(_is_plain_integer, values)):
            types[name] = pa.int64()
    fields = [(name, _plain(type_, f"Column {name!r} of {files[0].path}")) for name, type_ in types.items()]
    return ParquetScan(pa.schema(fields), splits, partitions)


def _open(file: File) -> pq.ParquetFile:
    # Without a buffer size PyArrow loads whole column chunks, however large.
    return pq.ParquetFile(file.path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)


def _row_group_splits(file: File, metadata: pq.FileMetaData, split_bytes: int) -> Iterator[Split]:
    start = size = 0
    for index in range(metadata.num_row_groups):
        size += metadata.row_group(index).total_byte_size
        if size >= split_bytes or index + 1 == metadata.num_row_groups:
            yield Split(file, start, index + 1, size)
            start, size = index + 1, 0


def _batch_rows(group: pq.RowGroupMetaData, names: list[str]) -> int:
    """Rows that decode to about BATCH_BYTES. Dictionary pages are far smaller than their values."""
    size, prefixes = 1, tuple(f"{name}." for name in names)
    for chunk in map(group.column, range(group.num_columns)):
        if f"{chunk.path_in_schema}.".startswith(prefixes):
            width = 4 if chunk.physical_type in ("FLOAT", "INT32") else 8
            size += max(chunk.total_uncompressed_size, chunk.num_values * width)
    return max(1, min(1 << 16, BATCH_BYTES * group.num_rows // size))


def _bounded(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    pieces = max(1, batch.get_total_buffer_size() // (2 * BATCH_BYTES))
    rows = max(1, -(-len(batch) // pieces))
    for start in range(0, len(batch), rows):
        yield batch.slice(start, rows)


def _partitions(path: Paths, files: list[File]) -> dict[str, dict[str, str | None]]:
    """The `key=value` folders between the path given and each file, as Hive and Spark write them."""
    entries = [path] if isinstance(path, str | os.PathLike) else path
    roots = [os.path.abspath(os.path.expanduser(os.fspath(e).removeprefix("file://"))) for e in entries]
    partitions: dict[str, dict[str, str | None]] = {}
    for file in files:
        root = max((os.path.commonpath([root, file.path]) for root in roots), key=len)
        folders = os.path.relpath(file.path, root).split(os.sep)[:-1]
        partitions[file.path] = {
            unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for key, value in (folder.split("=", 1) for folder in folders if "=" in folder)
        }
    return partitions


def _is_plain_integer(text: str | None) -> bool:
    with suppress(ValueError):
        return str(int(text or "")) == text and abs(int(text or "")) < 2**63
    return False


def _merge(
    types: dict[str, pa.DataType], own: dict[str, pa.DataType], file: File, first: File
) -> dict[str, pa.DataType]:
    if own.keys() != types.keys():
        raise DataError(
            f"{file.path} has the columns {list(own)}, but {first.path} has {list(types)}. "
            "Pass columns= to read those they share."
        )
    merged = {}
    for name, type_ in types.items():
        pair = [type_, own[name]]
        if type_ != own[name] and pa.null() not in pair:
            pair = [_plain(t, f"Column {name!r} of {file.path}") for t in pair]
        numbers = all(map(pa.types.is_integer, pair)) or all(map(pa.types.is_floating, pair))
        for candidates in (pair, [type_, own[name]]):  # the second keeps an all-NULL element type open
            with suppress(pa.ArrowException):
                schemas = [pa.schema([(name, t)]) for t in candidates]
                promote = "permissive" if numbers or candidates is not pair else "default"
                merged[name] = pa.unify_schemas(schemas, promote_options=promote).types[0]
                break
        else:
            raise DataError(
                f"Column {name!r} is {own[name]} in {file.path} but {type_} in {first.path}. "
                "Read them separately, or leave it out of columns=."
            )
    return merged


def _plain(type_: pa.DataType, what: str, depth: int = 0) -> pa.DataType:
    """The type that Flink has for `type_`, which holds all of its values."""
    if depth > MAX_NESTING:
        raise DataError(f"{what} is nested more than {MAX_NESTING} deep. Leave it out of columns=.")
    is_ = pa.types
    if isinstance(type_, pa.FixedShapeTensorType):
        nested = _plain(type_.storage_type, what, depth)
        for _ in type_.shape[1:]:
            nested = pa.list_(nested)
        return nested
    if isinstance(type_, pa.BaseExtensionType):
        return _plain(type_.storage_type, what, depth)
    if is_.is_dictionary(type_):
        return _plain(type_.value_type, what, depth)
    if is_.is_map(type_):
        return pa.map_(_plain(type_.key_type, what, depth + 1), _plain(type_.item_type, what, depth + 1))
    if is_.is_list(type_) or is_.is_large_list(type_) or is_.is_fixed_size_list(type_):
        return pa.list_(_plain(type_.value_type, what, depth + 1))
    if is_.is_struct(type_):
        return pa.struct([(field.name, _plain(field.type, what, depth + 1)) for field in type_])
    if is_.is_decimal(type_) and type_.precision <= 38:
        return pa.decimal128(type_.precision, type_.scale)
    if is_.is_fixed_size_binary(type_):
        return pa.binary()
    if is_.is_timestamp(type_):
        return pa.timestamp(type_.unit, type_.tz and "UTC")
    if type_ in _WIDER:
        return _WIDER[type_]
    simple = (pa.bool_(), pa.string(), pa.binary(), pa.date32())
    if is_.is_signed_integer(type_) or is_.is_floating(type_) or type_ in simple:
        return type_
    raise DataError(f"{what} holds {type_}, which cannot be read. Leave it out of columns=.")


def _conform(array: pa.Array, type_: pa.DataType) -> pa.Array:
    if isinstance(array, pa.ExtensionArray):
        array = decoded(array)
    return array if array.type.equals(type_, check_metadata=True) else array.cast(type_)
