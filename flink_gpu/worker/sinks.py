"""Where a session's rows go: back through the ring, or into files.

A writer answers with a receipt for each finished file. A committer of parallelism 1 publishes the
files that finished attempts have named, so a retried task never doubles a row.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flink_gpu.errors import StorageError
from flink_gpu.runtime.batches import ColumnBatch
from flink_gpu.runtime.types import arrow_schema, schema_from_json
from flink_gpu.storage.paths import AnyPath, RemotePath
from flink_gpu.worker.link import Link
from flink_gpu.worker.plan import json_rows
from flink_gpu.worker.session import Session

Spec = Mapping[str, Any]

# Publishing has S3 copy each part, which it does only up to 5 GB.
_UPLOADED_PART_BYTES = 1 << 30


class Sink:
    """Takes the columns that `takes` lists, or for the ring those of `columns`."""

    def __init__(self, spec: Spec, context: Session, link: Link) -> None:
        self.spec, self.context, self.link = spec, context, link
        self.schema = schema_from_json(spec.get("takes", spec["columns"]))
        self.part = context.subtask
        """Orders this sink's files among all: the share being read, else the subtask."""
        self._receipts = 0

    def write(self, batch: ColumnBatch) -> None:
        self.link.send_batch(batch)

    def flush(self) -> None:
        """Make every row written so far safe."""

    def finish(self) -> None:
        self.flush()

    def checkpoint(self, number: int) -> None:
        """Make whatever the rows so far have changed part of Flink's checkpoint."""

    def abort(self, number: int) -> None:
        """Flink has given that checkpoint up."""

    def send_receipt(self, receipt: Mapping[str, Any]) -> None:
        order = [self.part, self.context.task["attempt"], self._receipts]
        self._receipts += 1
        self.link.send_batch(json_rows("receipt", [{"order": order, **receipt}]))


class ParquetSink(Sink):
    """Writes parts into the staging `folder`, which the client has made."""

    def __init__(self, spec: Spec, context: Session, link: Link) -> None:
        super().__init__(spec, context, link)
        self._folder = _staging_folder(spec)
        if not self._folder.is_dir():
            raise StorageError(
                f"A TaskManager cannot see {self._folder.parent}. On a cluster, write to a folder that "
                "the client and every TaskManager share."
            )
        self._file = ""
        self._writer: Any = None

    def write(self, batch: ColumnBatch) -> None:
        from flink_gpu.formats.parquet_writer import ParquetPartWriter

        if self._writer is None:
            self._file = f"{uuid.uuid4().hex}.parquet"
            self._writer = ParquetPartWriter(self._folder / self._file, arrow_schema(self.schema))
        self._writer.write(batch.copy_to_arrow())
        if self._writer.uploaded_bytes >= _UPLOADED_PART_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
            self.send_receipt({"file": self._file})


class CommitSink(Sink):
    """Takes the requests of `operators/CommitOperator.java`, each a row of JSON that follows its receipts."""

    def __init__(self, spec: Spec, context: Session, link: Link) -> None:
        super().__init__(spec, context, link)
        self._received: list[dict[str, Any]] = []

    def write(self, batch: ColumnBatch) -> None:
        for row in map(json.loads, batch.columns["receipt"].arrow().to_pylist()):
            if "request" not in row:
                self._received.append(row)
                continue
            receipts, self._received = self._received, []
            self.serve(row, sorted(receipts, key=lambda receipt: (receipt["checkpoint"], receipt["order"])))

    def serve(self, request: Spec, receipts: list[dict[str, Any]]) -> None:
        """A committer whose client holds the files has only a `commit` to act on."""
        if request["request"] == "commit":
            self.publish(receipts)

    def publish(self, receipts: list[dict[str, Any]]) -> None:
        raise NotImplementedError


class ParquetCommitter(CommitSink):
    """Lists the finished parts in order, for the client to publish."""

    def publish(self, receipts: list[dict[str, Any]]) -> None:
        files = [receipt["file"] for receipt in receipts]
        (_staging_folder(self.spec) / self.spec["list"]).write_bytes(json.dumps(files).encode())


def _staging_folder(spec: Spec) -> AnyPath:
    return RemotePath(spec["uri"], spec["folder"]) if "uri" in spec else Path(spec["folder"])
