"""The version of a table that a running search uses."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

from flink_gpu.errors import StorageError
from flink_gpu.runtime.types import schema_from_json
from flink_gpu.storage.block_store import BlockStore, NoTableError, Snapshot
from flink_gpu.storage.manifests import Manifest
from flink_gpu.storage.targets import check_declaration
from flink_gpu.storage.versions import DROPPED

# A job that writes the table may have been started together with this one.
_FIRST_VERSION_SECONDS = 30
logger = logging.getLogger("flink_gpu")


class Follower:
    """Holds the version that a reference names.

    With `name`, it takes that name's newest where the version is gone or not given. With `refresh`, it starts
    from the newest, and stays within so many seconds of it. Those versions must have the columns `declared`.
    """

    def __init__(
        self,
        store: BlockStore,
        reference: Mapping[str, Any],
        grace: float,
        check_cancelled: Callable[[], None],
    ) -> None:
        self._store, self._reference, self._grace = store, reference, grace
        self._name, self._refresh = reference.get("name"), reference.get("refresh")
        self._looked = time.monotonic()
        self._snapshot = self._given() if self._refresh is None else self._first(check_cancelled)

    @property
    def manifest(self) -> Manifest:
        return self._snapshot.manifest

    def refresh(self) -> bool:
        """Move on if that is due, and say whether it did. No rows of the old version may be in use."""
        # Twice in each interval, which leaves time to commit and to load a version within it.
        if self._refresh is None or (now := time.monotonic()) < self._looked + self._refresh / 2:
            return False
        self._looked = now
        try:
            if self._store.head(str(self._name)).generation in (self.manifest.generation, DROPPED):
                return False
            newest = self._newest()
        except StorageError as failure:
            logger.warning(
                "flink-gpu: version %d of %r stays in use: %s", self.manifest.version, self._name, failure
            )
            return False
        self._snapshot.lease.release()
        self._snapshot = newest
        return True

    def __enter__(self) -> Follower:
        return self

    def __exit__(self, *failure: object) -> None:
        self._snapshot.__exit__(*failure)

    def _given(self) -> Snapshot:
        if "generation" not in self._reference:
            return self._newest()
        try:
            return self._store.snapshot(self._reference["generation"], self._grace)
        except NoTableError:
            if self._name is None or self._store.head(self._name).generation == DROPPED:
                raise
        logger.warning(
            "flink-gpu: %r changed while the job was down, and its newest version is used.", self._name
        )
        return self._newest()

    def _first(self, check_cancelled: Callable[[], None]) -> Snapshot:
        while self._store.head(str(self._name)).generation == DROPPED:
            if time.monotonic() > self._looked + _FIRST_VERSION_SECONDS:
                break
            check_cancelled()
            time.sleep(0.2)
        return self._newest()

    def _newest(self) -> Snapshot:
        # No grace: after a restart, a follower takes the newest version in any case.
        snapshot = self._store.resolve(str(self._name), self._grace if self._refresh is None else 0)
        with snapshot.lease.released_on_failure():
            declared = schema_from_json(self._reference["declared"])
            check_declaration(str(self._name), declared, snapshot.manifest.schema)
        return snapshot
