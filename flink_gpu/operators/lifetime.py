"""How long a program keeps the persisted tables that it has made or opened: while anything refers to them."""

from __future__ import annotations

import atexit
import threading
import weakref
from collections.abc import Iterable
from typing import NamedTuple

from pyflink.java_gateway import get_gateway

from flink_gpu.storage.block_store import BlockStore, Snapshot
from flink_gpu.storage.cleanup import collect, collect_table
from flink_gpu.storage.leases import Lease

# Java only finds out that no plan is left when it collects its garbage, which is slow.
_BYTES_WORTH_A_COLLECTION = 64 << 20


class _KeptTable(NamedTuple):
    root: str
    name: str | None
    bytes: int
    manifest: weakref.ref[object]


_held: dict[Lease, _KeptTable] = {}
_planned: set[str] = set()
_collected_for: set[Lease] = set()
_sweeping = threading.Lock()


def hold(snapshot: Snapshot, name: str | None) -> None:
    """Keep the lease as long as the manifest object lives, and then as long as Flink has a plan of it."""
    manifest = snapshot.manifest
    _held[snapshot.lease] = _KeptTable(manifest.root, name, manifest.bytes, weakref.ref(manifest))


def note_planned(generations: Iterable[str]) -> None:
    _planned.update(generations)


def release(lease: Lease) -> bool:
    """Let go now. False if that has been done."""
    if _held.pop(lease, None) is None:
        return False
    _collected_for.discard(lease)
    lease.release()
    return True


def release_dropped() -> None:
    """Let go of the tables that neither Python nor Flink refers to any more."""
    with _sweeping:
        dropped = {lease: held for lease, held in list(_held.items()) if held.manifest() is None}
        if planned := {lease for lease in dropped if lease.generation in _planned}:
            jvm = get_gateway().jvm
            if sum(dropped[lease].bytes for lease in planned - _collected_for) >= _BYTES_WORTH_A_COLLECTION:
                jvm.System.gc()
                _collected_for.update(planned)
            used = set(jvm.org.flinkgpu.session.TableUses.used().split())
            still_used = {lease for lease in planned if lease.generation in used}
            dropped = {lease: held for lease, held in dropped.items() if lease not in still_used}
        for lease in dropped:
            release(lease)
        for root, name in {(held.root, held.name) for held in dropped.values()}:
            collect_table(BlockStore(root), name)


@atexit.register
def release_all() -> None:
    roots = {held.root for held in _held.values()}
    for lease in list(_held):
        release(lease)
    for root in roots:
        collect(BlockStore(root))
