"""Tables from and to files. Workers parse and write them; docs/files.md lists the options."""

from __future__ import annotations

import fcntl
import glob
import inspect
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyflink.table import Table, TableEnvironment

from flink_gpu.errors import StorageError, UsageError
from flink_gpu.formats.delimited import scan_csv
from flink_gpu.formats.edges import scan_edges
from flink_gpu.formats.matrix_market import scan_matrix_market
from flink_gpu.formats.parquet import ParquetPartWriter, scan_parquet
from flink_gpu.formats.scan import Scan
from flink_gpu.formats.vectors import scan_vectors
from flink_gpu.operators.bridge import Bridge
from flink_gpu.operators.flow import FileSource, Flow, FlowTable, flow_of
from flink_gpu.operators.persistence import commit
from flink_gpu.runtime.types import arrow_schema, schema_of, schema_to_json
from flink_gpu.worker.plan import RECEIPT

_PART_LIST = "_parts.json"


def read_edges(t_env: TableEnvironment, path: Any, **options: Any) -> Table:
    """An edge list or N-Triples as `head`, `relation` and `tail`, and any `weight` and `timestamp`."""
    return _read(t_env, "read_edges", scan_edges, path, options)


def read_csv(t_env: TableEnvironment, path: Any, **options: Any) -> Table:
    """Delimited text, with its dialect, header and types worked out from the file."""
    return _read(t_env, "read_csv", scan_csv, path, options)


def read_vectors(t_env: TableEnvironment, path: Any, **options: Any) -> Table:
    """`.npy`, `.fvecs`, word2vec text or delimited columns, as `id` and `vector`."""
    return _read(t_env, "read_vectors", scan_vectors, path, options)


def read_matrix_market(t_env: TableEnvironment, path: Any, **options: Any) -> Table:
    """A Matrix Market file as `row_index`, `column_index` (both from 0) and `entry`."""
    return _read(t_env, "read_matrix_market", scan_matrix_market, path, options)


def read_parquet(t_env: TableEnvironment, path: Any, **options: Any) -> Table:
    """Parquet files. A GPU call that follows reads only the columns that it needs."""
    return _read(t_env, "read_parquet", scan_parquet, path, options)


def _read(
    t_env: TableEnvironment, name: str, make_scan: Callable[..., Scan], path: Any, options: dict[str, Any]
) -> Table:
    known = list(inspect.signature(make_scan).parameters)[1:]
    if unknown := sorted(options.keys() - set(known)):
        raise UsageError(f"{name} has no option {unknown[0]!r}. Its options are {', '.join(known)}.")
    bridge = Bridge.of(t_env)
    scan = make_scan(path, **options)
    return FlowTable(Flow(bridge, FileSource(scan, schema_of(scan.schema))))


def write_parquet(table: Table, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Run the table into a folder of `part-N.parquet` files, which appears whole or not at all.

    `overwrite` replaces a Parquet file, or a folder that holds nothing else.
    """
    if "://" in os.fspath(path):
        raise UsageError("write_parquet writes to a local or mounted folder, not to a URI.")
    target = Path(os.path.abspath(os.path.expanduser(path)))
    _check_replaceable(target, overwrite)
    flow = flow_of(table).fusable()
    with _staging(target) as staging:
        sink = {
            "folder": str(staging),
            "takes": schema_to_json(flow.schema),
            "columns": schema_to_json(RECEIPT),
        }
        receipts = flow.into({"kind": "parquet", **sink}, list(flow.schema), "write_parquet")
        commit(
            flow.bridge,
            receipts,
            {"kind": "commit-parquet", "folder": str(staging), "list": _PART_LIST},
            "write_parquet",
        )
        finished = _gather_parts(staging, arrow_schema(flow.schema))
        _check_replaceable(target, overwrite)
        if target.exists():
            target.rename(staging / "replaced")
        finished.rename(target)


def _check_replaceable(target: Path, overwrite: bool) -> None:
    files = list(target.iterdir()) if target.is_dir() else [target] * target.exists()
    if files and not overwrite:
        raise UsageError(f"{target} exists. Pass overwrite=True to replace it.")
    for file in files:
        if file.is_dir() or (file.suffix != ".parquet" and file.name != "_SUCCESS"):
            raise UsageError(f"{file} is not a Parquet file, so it is not replaced. Choose another path.")


@contextmanager
def _staging(target: Path) -> Iterator[Path]:
    staging = target.with_name(f".{target.name}.{uuid.uuid4().hex[:12]}")
    try:
        _remove_abandoned(target)
        staging.mkdir(parents=True)
        with _locked(staging):
            yield staging
    except OSError as failure:
        raise StorageError(f"{target} cannot be written: {failure.strerror or failure}.") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _remove_abandoned(target: Path) -> None:
    """Clean up after clients that were killed while they wrote to the same place."""
    for staging in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 12}"):
        with suppress(OSError), _locked(staging):
            if (staging / "replaced").exists() and not target.exists():
                (staging / "replaced").rename(target)
            shutil.rmtree(staging)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as refusal:
            if isinstance(refusal, BlockingIOError):  # Otherwise the file system has no locks.
                raise
        yield
    finally:
        os.close(descriptor)


def _gather_parts(staging: Path, schema: pa.Schema) -> Path:
    """Move the parts of finished attempts into a folder of their own, numbered in row order."""
    finished = staging / "finished"
    finished.mkdir()
    parts = json.loads((staging / _PART_LIST).read_text())
    for number, part in enumerate(parts):
        (staging / part).rename(finished / f"part-{number:05}.parquet")
    if not parts:
        ParquetPartWriter(str(finished / "part-00000.parquet"), schema).close()
    return finished
