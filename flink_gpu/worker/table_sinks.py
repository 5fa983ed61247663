"""Writing a session's rows into blocks, and publishing them.

A Python client opens a `generation`, holds it, and commits what the job lists there. Any other job names a
table, and keeps its blocks by reservations until its own committer has put them there.
"""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from flink_gpu.errors import ConflictError, DataError, StorageError, UsageError
from flink_gpu.runtime.batches import ColumnBatch
from flink_gpu.runtime.types import schema_from_json
from flink_gpu.storage import leases
from flink_gpu.storage.block_store import BlockStore
from flink_gpu.storage.blocks import Block
from flink_gpu.storage.changes import Change, Committer
from flink_gpu.storage.cleanup import collect_table
from flink_gpu.storage.manifests import WriterProgress
from flink_gpu.storage.targets import Target
from flink_gpu.storage.writing import BlockWriter
from flink_gpu.worker import sinks
from flink_gpu.worker.link import Link
from flink_gpu.worker.plan import WRITTEN
from flink_gpu.worker.session import Session
from flink_gpu.worker.sinks import Sink, Spec

_CLEAN_UP_SECONDS = 10
_LAST = 2**63 - 1
"""The sequence number of the commit at a job's end."""


class BlockSink(Sink):
    """An `incremental` one starts a generation after each flush, so that each can be collected alone."""

    def __init__(self, spec: Spec, context: Session, link: Link) -> None:
        super().__init__(spec, context, link)
        self._lease: leases.Lease | None = None
        self._writer: BlockWriter | None = None
        self._has_receipts = False
        self._store = BlockStore(spec["root"]) if "generation" in spec else context.store
        if "generation" in spec:
            self._store.require_open(spec["generation"])
        elif "name" in spec:
            # Columns that do not fit are refused before the job has done its work.
            Committer(self._store, 0).check(Change(Target.from_json(spec), []))
        context.resources.push(self._close)
        if not spec.get("incremental"):
            self._open()

    def write(self, batch: ColumnBatch) -> None:
        (self._writer or self._open()).write(batch.copy_to_arrow())

    def flush(self) -> None:
        if self._writer is None or self._lease is None:
            return
        blocks = self._writer.flush()
        self._has_receipts |= bool(blocks)
        if "generation" not in self.spec and self._has_receipts:
            leases.reserve(self._store.leases, self._lease.generation, self.context.hand_over)
        if self.spec.get("incremental"):
            self._close(None)
        for block in blocks:
            self.send_receipt({"block": block.to_json()})

    def _open(self) -> BlockWriter:
        spec, context = self.spec, self.context
        if "generation" in spec:
            # The client holds a lease too, but may die while its job runs on.
            self._lease = leases.Lease(self._store.leases, spec["generation"])
        elif "staged" in spec:
            self._lease = self._store.begin(seed=spec["staged"])
        else:
            seed = None if spec["incremental"] else f"{context.task['job']}/{spec['salt']}"
            self._lease = self._store.begin(spec["name"], seed)
        cache = None if spec["level"] == "disk" else context.cache
        block_bytes = context.options["gpu.persist.block-size"]
        self._writer = BlockWriter(self._store, self._lease.generation, block_bytes, cache)
        return self._writer

    def _close(self, failure: object, *_: object) -> None:
        """A failed attempt's blocks have no receipts, so nothing will ever want them."""
        if self._writer is None or self._lease is None:
            return
        with suppress(StorageError):
            self._writer.discard()
        self._lease.release()
        self._lease = self._writer = None
        if failure is not None and "name" in self.spec:
            collect_table(self._store, self.spec["name"])


class BlockLister(sinks.CommitSink):
    """Lists the finished blocks in order, for the client to publish."""

    def publish(self, receipts: list[dict[str, Any]]) -> None:
        store, generation = BlockStore(self.spec["root"]), self.spec["generation"]
        store.require_open(generation)
        store.folder(generation).write(WRITTEN, json.dumps([each["block"] for each in receipts]).encode())


class StagedCommitter(sinks.CommitSink):
    """Makes a table without a name for `algorithms/StagedTable.java`, and reserves it."""

    def publish(self, receipts: list[dict[str, Any]]) -> None:
        store, blocks = self.context.store, [Block.from_json(each["block"]) for each in receipts]
        with store.begin(seed=self.spec["staged"]) as lease:
            store.commit(lease.generation, schema_from_json(self.spec["table"]), "device", blocks)
            leases.reserve(store.leases, lease.generation, self.context.hand_over)


class TableCommitter(sinks.CommitSink):
    """Makes versions of the table `name`.

    A request names the `writer` whose receipts it is about, which may be an earlier job of the same `line`.
    """

    def __init__(self, spec: Spec, context: Session, link: Link) -> None:
        super().__init__(spec, context, link)
        self._target, self._store = Target.from_json(spec), context.store
        self._committer = Committer(self._store, context.options["gpu.persist.block-size"], context.cache)
        self._kept: set[tuple[str, str]] = set()
        self._cleaned = 0.0

    def serve(self, request: Spec, receipts: list[dict[str, Any]]) -> None:
        blocks = [Block.from_json(receipt["block"]) for receipt in receipts]
        {"begin": self._begin, "keep": self._keep, "commit": self._commit}[request["request"]](
            request, blocks
        )

    def _begin(self, request: Spec, blocks: Sequence[Block]) -> None:
        """`blocks` are those of the restored `checkpoint`."""
        target, store, restored = self._target, self._store, request["checkpoint"]
        # What an earlier attempt kept for a checkpoint that never completed.
        needed = {block.generation for block in blocks}
        for generation, holder in leases.kept(store.leases):
            if holder == request["writer"] and generation not in needed:
                leases.let_go(store.leases, generation, holder)
        if (current := store.current(target.name)[1]) is None:
            if self.spec["incremental"]:  # So that a search can start before the first checkpoint.
                self._committer.create(target)
            return
        with current as table:
            others = (done for writer, done in table.writers.items() if writer != request["writer"])
            is_rewound = restored is not None and any(
                done.line == request["line"] and done.sequence > restored for done in others
            )
        may_repeat = target.replaces or table.key or self.context.options["gpu.persist.allow-replay"]
        if is_rewound and not may_repeat:
            raise UsageError(
                f"{target.name!r} has rows that were appended after the savepoint or checkpoint that this "
                "job starts from, and it would append them again.\nRestore the newest one, give the table a "
                "key, or set gpu.persist.allow-replay to true."
            )

    def _keep(self, request: Spec, blocks: Sequence[Block]) -> None:
        """A checkpoint is about to name `blocks`. One that could never be committed must not complete."""
        if self.spec["incremental"]:
            self._committer.check(Change(self._target, blocks))
        holder = request["writer"] + ("-savepoint" if request["is_savepoint"] else "")
        for generation in {block.generation for block in blocks}:
            if not request["is_lasting"]:
                leases.reserve(self._store.leases, generation, self.context.hand_over)
            elif (generation, holder) not in self._kept:
                leases.keep(self._store.leases, generation, holder, self.context.task["job"])
                self._kept.add((generation, holder))

    def _commit(self, request: Spec, blocks: Sequence[Block]) -> None:
        store, is_last = self._store, request["checkpoint"] is None
        # Without a checkpoint, only a restart of this very job could repeat the change.
        until = time.time() + max(self.context.options["gpu.persist.grace"], leases.EXPIRY_SECONDS)
        progress = WriterProgress(
            _LAST if is_last else request["checkpoint"],
            request["line"],
            None if request["is_saved"] else until,
        )
        generations = {block.generation for block in blocks}
        try:
            if blocks or not self.spec["incremental"]:
                self._committer.commit(
                    Change(self._target, blocks, request["writer"], progress)
                ).lease.release()
        except (ConflictError, DataError, UsageError):
            if not request["is_saved"]:  # The same rows would be refused again.
                self._let_go(generations)
                collect_table(store, self._target.name)
            raise
        self._let_go(generations)
        if is_last or time.monotonic() > self._cleaned + _CLEAN_UP_SECONDS:
            collect_table(store, self._target.name)
            self._cleaned = time.monotonic()

    def _let_go(self, generations: set[str]) -> None:
        for generation, holder in leases.kept(self._store.leases) if generations else ():
            if generation in generations:
                leases.let_go(self._store.leases, generation, holder)
                self._kept.discard((generation, holder))
        for generation in generations:
            leases.end_reservation(self._store.leases, generation)
