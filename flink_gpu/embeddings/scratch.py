"""Temporary tables and folders in the persist folder, which even a killed program does not leave for good."""

from __future__ import annotations

import atexit
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pyflink.table import Table, TableEnvironment

from flink_gpu.operators.bridge import Bridge
from flink_gpu.operators.flow import manifest_of
from flink_gpu.operators.persistence import discard, persist, unpersist
from flink_gpu.storage.paths import AnyPath


class Scratch(ExitStack):
    """Folders that the client and the workers share, until the block ends."""

    def folder(self, t_env: TableEnvironment) -> AnyPath:
        store = Bridge.of(t_env).store()
        self.callback(discard, store, lease := store.begin())
        return store.path_of(lease.generation) / "files"

    def keep(self) -> None:
        """Keep the folders until the program ends."""
        atexit.register(self.pop_all().close)


@contextmanager
def snapshot(table: Table) -> Iterator[Table]:
    """A table that gives the same rows each time, without filling any worker's cache."""
    if manifest_of(table) is not None:
        yield table
        return
    persisted = persist(table, level="disk")
    try:
        yield persisted
    finally:
        unpersist(persisted)
