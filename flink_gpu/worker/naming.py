"""Looking up and keeping versions of persisted tables, for a job that has no Python client to do it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from flink_gpu.runtime.batches import ColumnBatch
from flink_gpu.runtime.types import schema_from_json
from flink_gpu.storage import leases
from flink_gpu.storage.block_store import BlockStore
from flink_gpu.storage.targets import check_declaration
from flink_gpu.worker.plan import json_rows
from flink_gpu.worker.session import Session


class NamedSource:
    """Serves the requests of `sql/cache/Versions.java`, which come as tickets."""

    def __init__(self, spec: Mapping[str, Any], context: Session) -> None:
        self._context = context

    def read(self, ticket: Mapping[str, Any]) -> Iterator[ColumnBatch]:
        table = ticket["table"]
        if ticket["request"] == "find":
            yield json_rows("ticket", [self._find(table["name"], table["declared"])])
        elif ticket["request"] == "keep":
            job = self._context.task["job"]
            leases.keep(BlockStore(table["root"]).leases, table["generation"], ticket["holder"], job)
        else:
            leases.let_go(BlockStore(table["root"]).leases, table["generation"], ticket["holder"])

    def _find(self, name: str, declared: Any) -> Mapping[str, Any]:
        """The name's newest version, which then waits for the job's readers."""
        store = self._context.store
        with store.resolve(name) as manifest:
            check_declaration(name, schema_from_json(declared), manifest.schema)
            leases.reserve(store.leases, manifest.generation, self._context.hand_over)
            return manifest.reference
