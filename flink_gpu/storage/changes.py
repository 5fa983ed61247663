"""Committing a change to a named table, as its next version."""

from __future__ import annotations

import logging
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace

from flink_gpu.errors import ConflictError, StorageError
from flink_gpu.storage import compaction
from flink_gpu.storage.block_store import BlockStore, Snapshot, hash_of
from flink_gpu.storage.blocks import Block
from flink_gpu.storage.cache import BlockCache
from flink_gpu.storage.folders import DamagedError
from flink_gpu.storage.leases import EXPIRY_SECONDS
from flink_gpu.storage.manifests import Manifest, WriterProgress
from flink_gpu.storage.merging import Merge
from flink_gpu.storage.targets import Target

_MOST_ATTEMPTS = 50
_PATIENT_ATTEMPTS = 2
Build = Callable[[Manifest | None, str, int], Manifest | None]
"""Makes the next version of the current one, given its generation and number. None leaves the table be."""


@dataclass(frozen=True)
class Change:
    """Blocks that their writer keeps leased. A change of the same `writer` and `progress` lands only once."""

    target: Target
    blocks: Sequence[Block]
    writer: str = field(default_factory=lambda: uuid.uuid4().hex)
    progress: WriterProgress = field(
        default_factory=lambda: WriterProgress(0, "", time.time() + EXPIRY_SECONDS)
    )

    def numbered(self, writer: str, number: int) -> Change:
        """This change as one of a series that may be repeated at any later time."""
        return replace(self, writer=writer, progress=WriterProgress(number, "", None))

    def is_in(self, table: Manifest | None) -> bool:
        done = None if table is None else table.writers.get(self.writer)
        return done is not None and done.sequence >= self.progress.sequence


class Committer:
    def __init__(self, store: BlockStore, block_bytes: int, cache: BlockCache | None = None) -> None:
        self._store, self._block_bytes, self._cache = store, block_bytes, cache or BlockCache()

    def commit(self, change: Change) -> Snapshot:
        """Make the change, and then compact the table a little. Returns a version that has the change."""
        bytes_before = 0

        def build(stored: Manifest | None, generation: str, version: int) -> Manifest | None:
            nonlocal bytes_before
            bytes_before = 0 if stored is None else stored.bytes
            return None if change.is_in(stored) else self._changed(change, stored, generation, version)

        snapshot = self._advance(change.target.name, build, change.target.mode == "replace")
        assert snapshot is not None
        added = sum(block.bytes for block in change.blocks)
        removed = bytes_before + added - snapshot.manifest.bytes
        if change.target.replaces and not any(block.deleted for block in snapshot.manifest.blocks):
            return snapshot
        with snapshot.lease.released_on_failure():
            return self._compacted(change.target.name, snapshot, added + max(removed, 0))

    def create(self, target: Target) -> None:
        """Make the table, without rows, unless it exists."""

        def build(stored: Manifest | None, generation: str, version: int) -> Manifest | None:
            return self._base(target, None, generation, version) if stored is None else None

        if (snapshot := self._advance(target.name, build)) is not None:
            snapshot.lease.release()

    def check(self, change: Change) -> Manifest:
        """Refuse now what a commit would refuse in the change's own rows. Returns the table before it."""
        with self._stored(change.target) as (version, stored):
            table = self._base(change.target, stored, "", version)
            self._require_blocks(change)
            Merge(change.target, table, self._cache, self._block_bytes).check_values(
                change.blocks, only_given=True
            )
            return table

    @contextmanager
    def _stored(self, target: Target) -> Iterator[tuple[int, Manifest | None]]:
        version, snapshot = self._current(target.name, target.mode == "replace")
        with snapshot or nullcontext() as stored:
            yield version, stored

    def _current(self, name: str, replaces: bool) -> tuple[int, Snapshot | None]:
        try:
            return self._store.current(name)
        except DamagedError:
            if not replaces:
                raise
        return self._store.head(name).version, None  # Persisting it again is what the error advises.

    def _changed(self, change: Change, stored: Manifest | None, generation: str, version: int) -> Manifest:
        table = self._base(change.target, stored, generation, version)
        self._require_blocks(change)
        merge = Merge(change.target, table, self._cache, self._block_bytes)
        blocks = merge.blocks(change.blocks, had_key=stored is not None and bool(stored.key))
        now = time.time()
        writers = {w: done for w, done in table.writers.items() if done.until is None or done.until > now}
        return replace(
            table,
            blocks=blocks,
            next_id=max([table.next_id, *(block.first_id + block.written for block in blocks)]),
            writers=writers | {change.writer: change.progress},
        )

    def _base(self, target: Target, stored: Manifest | None, generation: str, version: int) -> Manifest:
        """The next version before its new rows."""
        schema, key = target.layout(stored)
        level = target.level or ("device" if stored is None or target.mode == "replace" else stored.level)
        # Row ids must not repeat those of a table that had the name before it was dropped.
        table = Manifest(
            self._store.root, generation, schema, level, [], time.time(), version, key, version << 32
        )
        if stored is None:
            return table
        blocks = [] if target.replaces else stored.blocks
        return replace(table, blocks=blocks, next_id=stored.next_id, writers=stored.writers)

    def _require_blocks(self, change: Change) -> None:
        if not self._store.has_all(change.blocks):
            raise StorageError(
                f"Rows that were written for {change.target.name!r} are not in {self._store.top.path}, so "
                "the table is unchanged. Either the folder is not shared (set gpu.persist.dir), or the job "
                "was down for longer than gpu.persist.grace (run it again from its start)."
            )

    def _compacted(self, name: str, snapshot: Snapshot, changed_bytes: int) -> Snapshot:
        table = snapshot.manifest
        if not (groups := compaction.choose(table.blocks, self._block_bytes, changed_bytes)):
            return snapshot
        try:
            with self._store.begin(name) as lease:
                rewrites = [
                    compaction.rewrite(table, group, lease.generation, self._block_bytes, self._cache)
                    for group in groups
                ]

                def build(stored: Manifest | None, generation: str, version: int) -> Manifest | None:
                    blocks = None if stored is None else compaction.applied(stored.blocks, rewrites)
                    if stored is None or blocks is None:
                        return None
                    return replace(stored, generation=generation, version=version, blocks=blocks)

                compacted = self._advance(name, build)
        except StorageError as failure:
            logging.getLogger("flink_gpu").warning("flink-gpu: %r was not compacted: %s", name, failure)
            return snapshot
        # A later version may hold another writer's change, or be another table.
        if compacted is not None and compacted.manifest.writers == table.writers:
            snapshot, compacted = compacted, snapshot
        if compacted is not None:
            compacted.lease.release()
        return snapshot

    def _advance(self, name: str, build: Build, replaces: bool = False) -> Snapshot | None:
        """Build on the newest version until no other writer has come between."""
        store, turn = self._store, None
        log = store.log(hash_of(name))
        with ExitStack() as waiting:
            for attempt in range(_MOST_ATTEMPTS):
                if attempt == _PATIENT_ATTEMPTS:
                    turn = waiting.enter_context(log.turn())
                log.await_turn(turn)
                leases, kept = [store.begin(name)], None
                try:
                    version, current = self._current(name, replaces)
                    leases += [] if current is None else [current.lease]
                    manifest = build(
                        None if current is None else current.manifest, leases[0].generation, version + 1
                    )
                    if manifest is None:
                        return (kept := current)
                    store.write_manifest(manifest)
                    if log.propose(version + 1, manifest.generation):
                        return (kept := Snapshot(manifest, leases[0]))
                finally:
                    for lease in leases:
                        if kept is None or lease is not kept.lease:
                            lease.release()
        raise ConflictError(
            f"Other writers changed {name!r} {_MOST_ATTEMPTS} times before this change could land. Nothing "
            "was changed. Try again, or let fewer jobs write to the table at once."
        )
