"""A Python function as the body of a gang. The jar launches it; this gives it tables and takes results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from pyflink.table import Table, TableEnvironment

from flink_gpu.checks import check_count
from flink_gpu.distributed.gang import Event, Gang
from flink_gpu.errors import StorageError
from flink_gpu.operators.bridge import Bridge
from flink_gpu.operators.flow import Flow, Placement, RowInput, common_bridge, flow_of
from flink_gpu.operators.gang_watch import Watcher
from flink_gpu.operators.mapping import pickle_function
from flink_gpu.operators.persistence import blocks_of, discard, keep, new_generation
from flink_gpu.runtime import pickling
from flink_gpu.runtime.blobs import Blob
from flink_gpu.runtime.discovery import has_driver
from flink_gpu.runtime.types import schema_from_json, schema_to_json, select_columns
from flink_gpu.storage.block_store import Snapshot
from flink_gpu.storage.manifests import Manifest
from flink_gpu.storage.table_rows import StoredRows
from flink_gpu.worker import plan

_PREFERRED_BLOCKS = 16


@dataclass(frozen=True)
class GangResult:
    values: list[Any]
    """What each rank's body returned."""
    tables: dict[str, Table]
    """The outputs, as persisted tables with the ranks' rows in rank order."""


def run_gang(
    body: Callable[[Gang], Any],
    *,
    name: str,
    inputs: Mapping[str, Table] | None = None,
    level: str = "device",
    stream: Table | None = None,
    stream_columns: Sequence[str] | None = None,
    outputs: Sequence[str] = (),
    t_env: TableEnvironment | None = None,
    workers: int | None = None,
    device: str | None = None,
    stay_on_cpu: str | None = None,
    default_group: bool = False,
    clears_card: bool = False,
    timeout: float | None = None,
    restarts: int | None = None,
    on_event: Callable[[Event], None] | None = None,
) -> GangResult:
    """Run `body(gang)` on every rank, now, and wait for all of them.

    Args:
        inputs: Tables of which each rank gets a share. Those that are not persisted are, at `level`.
        stream: A table whose rows flow to the ranks as they are made.
        outputs: The names that the body may `write`.
        workers: The number of ranks. Unset, `default_workers`.
        default_group: Also initialise torch.distributed's default process group.
        clears_card: Have caches and unused models leave the ranks' GPUs first. Otherwise they only do when a
            rank runs out of memory, and the body must then bear being run again.
        timeout: Overrides `gpu.gang.stall-timeout`, in seconds.
        restarts: How often the whole gang starts again after a failure. Unset, Flink's own setting.
        on_event: Called with each event that a rank emits.
    """
    bridge = common_bridge([*(inputs or {}).values(), *([] if stream is None else [stream])], t_env)
    placement = Placement(device, isolated=True, stay_on_cpu=stay_on_cpu)
    ranks = default_workers(bridge, placement) if workers is None else check_count(workers, "workers")
    pickled = pickle_function(name, body)
    store = bridge.store()

    with ExitStack() as stack:
        manifests = {
            key: stack.enter_context(blocks_of(table, level, name)) for key, table in (inputs or {}).items()
        }
        run, signing_key = store.begin(), pickling.new_key()
        stack.callback(discard, store, run)
        leases = {output: stack.enter_context(new_generation(store)) for output in outputs}
        sink = {
            "kind": "gang",
            "key": signing_key,
            "columns": schema_to_json(plan.RECEIPT),
            "body": 0,
            "root": store.root,
            "generation": run.generation,
            "inputs": {key: manifest.reference for key, manifest in manifests.items()},
            "outputs": {output: lease.generation for output, lease in leases.items()},
            "default_group": default_group,
            "timeout": timeout,
        }
        blobs = [pickled]
        session, rows = _session(sink, blobs, name, placement, stream, stream_columns, ranks)
        cached = _blocks_by_rank(manifests, ranks)
        session["worker"] |= {"gang": True, "clears_card": clears_card, "blocks": cached}
        if rows is not None:
            bridge.jvm.planning.TableBridge.requireBounded(rows, name)
        watcher = Watcher(store.folder(run.generation), ranks, on_event)
        spec = bridge.spec(session, blobs)
        is_watched = on_event is not None or rows is not None
        try:
            receipts = bridge.launch(
                lambda jobs: bridge.jvm.jobs.GangJob(jobs, name, rows, spec, ranks, restarts),
                name,
                store,
                lambda: is_watched and watcher.watch(),
            )
        finally:
            if is_watched:
                with suppress(StorageError):
                    watcher.look()

        # An application that repeats its program is given the receipts of its first run.
        own = [receipt for receipt in receipts if receipt["generation"] == run.generation]
        results, made = watcher.results(own, signing_key), {}
        for output, lease in leases.items():
            parts = [written[output] for _, written in results if output in written]
            blocks = [block for _, part in parts for block in part]
            manifest = store.commit(lease.generation, schema_from_json(parts[0][0]), "device", blocks)
            made[output] = keep(bridge, Snapshot(manifest, lease))
        return GangResult([value for value, _ in results], made)


def default_workers(bridge: Bridge, placement: Placement) -> int:
    """A rank for each GPU, up to the parallelism. Counting the GPUs may take a job."""
    may_have_gpus = (
        not bridge.java.isEmbedded() or bridge.options()["gpu.testing.simulated-gpus"] or has_driver()
    )
    asked = bridge.jvm.sql.calls.Placement(placement.device, False, placement.stay_on_cpu)
    return bridge.wait(bridge.jvm.jobs.GangSize(bridge.jobs(), asked, bool(may_have_gpus)), "find GPUs")


def _session(
    sink: dict[str, Any],
    blobs: list[Blob],
    name: str,
    placement: Placement,
    stream: Table | None,
    columns: Sequence[str] | None,
    ranks: int,
) -> tuple[dict[str, Any], Any]:
    """The plan of a rank's session, and the Java stream that feeds the ranks, if one does."""
    if stream is None:
        worker = placement.needs([])
        return {"name": f"GPU[{name}]", "source": {"kind": "none"}, "sink": sink, "worker": worker}, None
    flow = flow_of(stream)
    taken = flow.schema if columns is None else select_columns(flow.schema, columns)
    if not _reads_in_ranks(flow, placement, ranks):
        flow = flow.through_flink()
    session = flow.plan({**sink, "takes": schema_to_json(taken)}, list(taken), blobs, name, placement)
    return session, flow.source.rows if isinstance(flow.source, RowInput) else None


def _reads_in_ranks(flow: Flow, placement: Placement, ranks: int) -> bool:
    """Whether each rank can read and transform a share by itself, keeping the rows out of the JVM."""
    options = flow.bridge.options()
    if isinstance(flow.source, RowInput) or not options["gpu.fusion.enabled"]:
        return False
    fits = not flow.stages or flow.placement.joined(Placement(placement.device), options["gpu.device"])
    return bool(fits) and flow.source.most_shares >= ranks


def _blocks_by_rank(manifests: Mapping[str, Manifest], ranks: int) -> list[list[str]]:
    """Some of each rank's blocks, by which the pool picks the worker that has them cached."""
    shares = [
        [StoredRows(manifest).share(rank, ranks) for manifest in manifests.values()] for rank in range(ranks)
    ]
    return [[file for share in own for file in share.block_files()[-_PREFERRED_BLOCKS:]] for own in shares]
