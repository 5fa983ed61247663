"""`persist`: running a table once into blocks that later queries read instead."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from pyflink.table import Table, TableEnvironment
from pyflink.table.table_result import TableResult

from flink_gpu.checks import check_choice
from flink_gpu.errors import JobError, UsageError
from flink_gpu.operators import lifetime
from flink_gpu.operators.bridge import Bridge
from flink_gpu.operators.failures import flink_failures
from flink_gpu.operators.flow import (
    BlockInput,
    Flow,
    FlowTable,
    Placement,
    RowInput,
    bridge_of,
    flow_of,
    manifest_of,
    persisted_source,
    unplanned_flow,
)
from flink_gpu.operators.pyflink_internals import environment_of, java_of, settle_jars
from flink_gpu.operators.sql import load_module
from flink_gpu.runtime.options import seconds_of
from flink_gpu.runtime.types import schema_to_json
from flink_gpu.storage.block_store import BlockStore, Snapshot, check_name
from flink_gpu.storage.blocks import Block
from flink_gpu.storage.changes import Change, Committer
from flink_gpu.storage.cleanup import collect, collect_table
from flink_gpu.storage.leases import Lease
from flink_gpu.storage.manifests import LEVELS, Manifest
from flink_gpu.storage.table_rows import StoredRows
from flink_gpu.storage.targets import Target
from flink_gpu.storage.writing import BlockWriter
from flink_gpu.worker import plan

_MODES = ("replace", "append", "upsert")


def persist(
    table: Table,
    name: str | None = None,
    level: str | None = None,
    *,
    mode: str = "replace",
    key: str | Sequence[str] | None = None,
    device: str | None = None,
) -> Any:
    """Run the table now, and return a snapshot of the persisted table that later queries read instead.

    An unbounded table is appended or upserted at each checkpoint, by a job that runs on. The result is then
    that job's `TableResult`.

    Args:
        name: Keeps the table after the program ends, for `persisted`. A table without a name is removed
            when nothing refers to it any more.
        level: The highest place where workers cache its blocks: `"device"`, `"host"` or `"disk"`. Unset,
            `"device"`, or what the table has that is changed.
        mode: `"replace"` the table of that name, `"append"` to it, or `"upsert"`: a row replaces the one
            with its key, and keeps that row's other columns. Each happens in one step.
        key: The column or columns that identify a row. Unset, those of the table that is changed.
        device: The device whose workers write, and so first cache, a table that no GPU call made.
    """
    level = None if level is None else check_choice(level, "level", LEVELS)
    mode = check_choice(mode, "mode", _MODES)
    flow = unplanned_flow(table)
    bridge, store = flow.bridge, flow.bridge.store()
    if name is None:
        if mode != "replace" or key is not None:
            raise UsageError(
                "Only a table with a name has a mode or a key. Pass one, as in persist(t, 'items')."
            )
        with new_generation(store) as lease:
            manifest = write_unnamed(flow_of(table), store, lease, level or "device", device)
        return keep(bridge, Snapshot(manifest, lease))

    columns = () if key is None else (key,) if isinstance(key, str) else tuple(dict.fromkeys(key))
    target = Target(check_name(name), mode, flow.schema, columns, level)
    committer = Committer(store, bridge.options()["gpu.persist.block-size"])
    planned = committer.check(Change(target, []))
    if bridge.java.isStreaming() and isinstance(flow.sessions[0].source, RowInput):
        with flink_failures("Planning the table"):
            is_endless = bridge.java.isUnbounded(java_of(table))
            is_updating = bridge.java.isUpdating(java_of(table))
        if is_updating or (is_endless and mode != "replace"):
            return _insert(table, target, planned, committer, device, is_endless)
    # A highly available application runs its program again after a failover. Only its jobs are remembered.
    turn = bridge.java.jobs().nextChange(name)
    write = _blocks_for_a_change if turn is None else _write_blocks
    with new_generation(store, name) as lease:
        change = Change(target, write(flow_of(table), store, lease, planned.level, device))
        snapshot = committer.commit(change if turn is None else change.numbered(turn.writer(), turn.number()))
    lease.release()
    kept = keep(bridge, snapshot, name)
    collect(store) if target.replaces else collect_table(store, name)
    return kept


def persisted(t_env: TableEnvironment, name: str, *, refresh: str | timedelta | None = None) -> Table:
    """The table that is persisted under `name` now. It stays readable as it is, whatever happens to the name.

    Args:
        refresh: Such as `"30 s"`. A running search of the table then moves to a new version within that time.
    """
    bridge = Bridge.of(t_env)
    seconds = None if refresh is None else seconds_of(refresh, "refresh")
    lifetime.release_dropped()
    return keep(bridge, bridge.store().resolve(name), name, seconds)


def unpersist(table: Table) -> None:
    """Remove a persisted table, and its name if that has not changed since. Running readers finish."""
    source = persisted_source(table)
    if source is None:
        raise UsageError("This table is not a persisted one. Pass the table that persist returned.")
    store = BlockStore(source.manifest.root)
    name = source.name if source.lease.is_held else None
    if name is not None and not bridge_of(table).jvm.jobs.Recovery.isRepeating():
        store.drop(name, only_generation=source.manifest.generation)
    if lifetime.release(source.lease):
        collect_table(store, None) if source.name is None else collect(store)


def keep(bridge: Bridge, snapshot: Snapshot, name: str | None = None, refresh: float | None = None) -> Table:
    """A table of the version's rows, which stay until it is unpersisted or nothing refers to it."""
    lifetime.hold(snapshot, name)
    return FlowTable(Flow(bridge, BlockInput(snapshot.manifest, snapshot.lease, name, refresh)))


def discard(store: BlockStore, lease: Lease, name: str | None = None) -> None:
    lease.release()
    collect_table(store, name)


@contextmanager
def new_generation(store: BlockStore, name: str | None = None) -> Iterator[Lease]:
    """A generation to write into, which is removed again where the block fails."""
    lifetime.release_dropped()
    lease = store.begin(name)
    try:
        yield lease
    except BaseException:
        discard(store, lease, name)
        raise


@contextmanager
def blocks_of(table: Table, level: str = "device", action: str = "persist") -> Iterator[Manifest]:
    """The table's blocks, for as long as the block runs. One that is not persisted is run now."""
    if (manifest := manifest_of(table)) is not None:
        yield manifest
        return
    flow = flow_of(table)
    store = flow.bridge.store()
    with new_generation(store) as lease:
        yield write_unnamed(flow, store, lease, level, action=action)
    discard(store, lease)


def write_unnamed(
    flow: Flow,
    store: BlockStore,
    lease: Lease,
    level: str,
    device: str | None = None,
    action: str = "persist",
) -> Manifest:
    blocks = _write_blocks(flow, store, lease, level, device, action)
    return store.commit(lease.generation, flow.schema, level, blocks)


def write_files(
    flow: Flow, kind: str, place: Mapping[str, Any], action: str, store: BlockStore | None = None
) -> None:
    """Run the flow into the sink `kind`, whose committer then lists the finished files at `place`."""
    bridge, receipt = flow.bridge, schema_to_json(plan.RECEIPT)
    writer = {"kind": kind, "takes": schema_to_json(flow.schema), "columns": receipt, **place}
    receipts = flow.into(writer, list(flow.schema), action)
    committer = {
        "name": "GPU[commit]",
        "source": plan.ring(plan.RECEIPT),
        "sink": {"kind": f"commit-{kind}", "takes": receipt, "columns": [], **place},
        "worker": {"device": "cpu"},
    }
    committed = bridge.jvm.operators.Sessions.commit(receipts, bridge.spec(committer))
    bridge.jvm.planning.TableBridge.requireBounded(committed, action)
    bridge.launch(lambda jobs: jobs.job(committed, action), action, store)


def stopped_early(action: str) -> JobError:
    return JobError(
        f"The job of {action} was stopped before its input ended, so it has no result. Run it again."
    )


def _write_blocks(
    flow: Flow, store: BlockStore, lease: Lease, level: str, device: str | None, action: str = "persist"
) -> list[Block]:
    bridge, flow = flow.bridge, flow.fusable()
    if device is not None:
        flow = flow.through_flink() if flow.stages and flow.placement.device != device else flow
        flow = flow if flow.stages else Flow(bridge, flow.source, placement=Placement(device))
    place = {"root": store.root, "generation": lease.generation, "level": level}
    write_files(flow, "blocks", place, action, store)
    folder = store.folder(lease.generation)
    if not folder.has(plan.WRITTEN):
        raise stopped_early(action)
    return [Block.from_json(block) for block in json.loads(folder.read(plan.WRITTEN).to_pybytes())]


def _blocks_for_a_change(
    flow: Flow, store: BlockStore, lease: Lease, level: str, device: str | None
) -> list[Block]:
    """A few stored rows are copied here, which is far quicker than a job."""
    source, block_bytes = flow.source, flow.bridge.options()["gpu.persist.block-size"]
    if flow.stages or device or not isinstance(source, BlockInput) or source.manifest.bytes > block_bytes:
        return _write_blocks(flow, store, lease, level, device)
    writer = BlockWriter(store, lease.generation, block_bytes)
    for batch in StoredRows(source.readable()).arrow():
        writer.write(batch)
    return writer.flush()


def _insert(
    table: Table,
    target: Target,
    planned: Manifest,
    committer: Committer,
    device: str | None,
    is_endless: bool,
) -> Table | TableResult:
    """Write through the connector, since only Flink's planner can put a stream's changes in order."""
    bridge = Bridge.of(environment_of(table))
    if target.mode == "append" and planned.key:
        raise UsageError(
            f"{target.name!r} has a key, so rows that update or never end need mode='upsert' for it."
        )
    load_module(bridge)
    settle_jars(bridge.t_env)
    with flink_failures("persist"):
        arguments = target.name, target.replaces, list(planned.key), target.level, device
        result = TableResult(bridge.jvm.api.Gpu.startWriting(java_of(table), *arguments))
        if not is_endless:
            result.wait()
            return persisted(bridge.t_env, target.name)
    committer.create(target)  # So that `persisted` finds it before the job has started.
    return result
