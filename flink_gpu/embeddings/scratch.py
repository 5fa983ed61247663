"""Temporary tables and folders in the persist folder, which even a killed program does not leave for good."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from flink_gpu.compute.embeddings.partitioned.keyed_rows import as_stage
from flink_gpu.errors import UsageError
from flink_gpu.storage.leases import Lease

if TYPE_CHECKING:
    from pyflink.table import Table, TableEnvironment


class Scratch:
    """Folders that the client and the workers share, until the block ends."""

    def __init__(self, t_env: TableEnvironment) -> None:
        from flink_gpu.operators.bridge import Bridge

        self._store = Bridge.of(t_env).store()
        self._leases: list[Lease] = []

    def __enter__(self) -> Scratch:
        return self

    def __exit__(self, *exception: object) -> None:
        from flink_gpu.operators.persistence import discard

        while self._leases:
            discard(self._store, self._leases.pop())

    def folder(self) -> Path:
        self._leases.append(self._store.begin())
        files = self._store.folder(self._leases[-1].generation)
        if not files.is_local:
            raise UsageError(
                "A partitioned graph and its model need a local or mounted folder, and gpu.persist.dir is a "
                "URI. Call embeddings.preprocess with such a folder, and train with output."
            )
        return Path(files.path) / "files"

    def keep(self) -> None:
        """Keep the folders until the program ends."""
        from flink_gpu.operators.persistence import discard

        while self._leases:
            atexit.register(discard, self._store, self._leases.pop())


@contextmanager
def snapshot(table: Table) -> Iterator[Table]:
    """A table that gives the same rows each time, without filling any worker's cache."""
    from flink_gpu.operators.flow import manifest_of
    from flink_gpu.operators.persistence import persist, unpersist

    if manifest_of(table) is not None:
        yield table
        return
    persisted = persist(table, level="disk")
    try:
        yield persisted
    finally:
        unpersist(persisted)


def derive(
    table: Table,
    make: Callable[..., pa.Table],
    inputs: tuple[str, ...],
    outputs: Mapping[str, str],
    *arguments: Any,
    keep_columns: bool = False,
) -> Table:
    """The rows that `make(batch, *arguments)` gives for batches of those `inputs` that the table has."""
    from flink_gpu.operators.flow import schema_of_table
    from flink_gpu.operators.mapping import flat_map_batches, map_batches

    present = [name for name in inputs if name in schema_of_table(table)]
    stage = as_stage(make, present, list(outputs), *arguments)
    mapper = map_batches if keep_columns else flat_map_batches
    return mapper(table, stage, inputs=present, outputs=outputs, library="arrow", device="cpu")
