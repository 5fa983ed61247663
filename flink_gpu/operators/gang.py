"""A Python function as the body of a gang. The jar launches it; this gives it tables and takes results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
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
    with ExitStack() as stack:
        gang = GangPlan(bridge, body, name, placement, workers, stack)
        store, ranks = gang.store, gang.ranks
        manifests = gang.read(inputs or {}, level)
        leases = {output: stack.enter_context(new_generation(store)) for output in outputs}
        more = {
            "outputs": {output: lease.generation for output, lease in leases.items()},
            "default_group": default_group,
            "timeout": timeout,
        }
        session, rows = gang.session(manifests, more, stream, stream_columns, clears_card=clears_card)
        if rows is not None:
            bridge.jvm.planning.TableBridge.requireBounded(rows, name)
        watcher, spec = gang.watcher(on_event), bridge.spec(session, gang.blobs)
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
        results, made = gang.results(watcher, receipts), {}
        for output, lease in leases.items():
            parts = [written[output] for _, written in results if output in written]
            blocks = [block for _, part in parts for block in part]
            manifest = store.commit(lease.generation, schema_from_json(parts[0][0]), "device", blocks)
            made[output] = keep(bridge, Snapshot(manifest, lease))
        return GangResult([value for value, _ in results], made)


class GangPlan:
    """What the ranks of one run are sent. Its tables and its folder last until `stack` closes."""

    def __init__(
        self,
        bridge: Bridge,
        body: Callable[[Gang], Any],
        name: str,
        placement: Placement,
        workers: int | None,
        stack: ExitStack,
    ) -> None:
        self._name, self._placement, self._stack = name, placement, stack
        self.ranks = (
            default_workers(bridge, placement) if workers is None else check_count(workers, "workers")
        )
        self.blobs = [pickle_function(name, body)]
        self.store, self._key = bridge.store(), pickling.new_key()

    @cached_property
    def generation(self) -> str:
        run = self.store.begin()
        self._stack.callback(discard, self.store, run)
        return run.generation

    def read(self, inputs: Mapping[str, Table], level: str) -> dict[str, Manifest]:
        return {
            key: self._stack.enter_context(blocks_of(table, level, self._name))
            for key, table in inputs.items()
        }

    def session(
        self,
        manifests: Mapping[str, Manifest],
        more: Mapping[str, Any],
        stream: Table | None,
        columns: Sequence[str] | None,
        *,
        clears_card: bool,
        through_flink: bool = False,
    ) -> tuple[dict[str, Any], Any]:
        """The plan of a rank's session, with `more` in its sink, and any Java stream that feeds the ranks."""
        sink = {
            "kind": "gang",
            "key": self._key,
            "columns": schema_to_json(plan.RECEIPT),
            "body": 0,
            "root": self.store.root,
            "generation": self.generation,
            "inputs": {key: manifest.reference for key, manifest in manifests.items()},
            **more,
        }
        name, placement, rows = self._name, self._placement, None
        session: dict[str, Any] = {
            "name": f"GPU[{name}]",
            "source": {"kind": "none"},
            "sink": sink,
            "worker": placement.needs([]),
        }
        if stream is not None:
            flow = flow_of(stream)
            taken = flow.schema if columns is None else select_columns(flow.schema, columns)
            if through_flink or not _reads_in_ranks(flow, placement, self.ranks):
                flow = flow.through_flink()
            session = flow.plan(
                {**sink, "takes": schema_to_json(taken)}, list(taken), self.blobs, name, placement
            )
            rows = flow.source.rows if isinstance(flow.source, RowInput) else None
        session["worker"] |= {
            "gang": True,
            "clears_card": clears_card,
            "blocks": _blocks_by_rank(manifests, self.ranks),
        }
        return session, rows

    def watcher(self, on_event: Callable[[Event], None] | None) -> Watcher:
        return Watcher(self.store.folder(self.generation), self.ranks, on_event)

    def results(self, watcher: Watcher, receipts: Sequence[Mapping[str, Any]]) -> list[Any]:
        # An application that repeats its program is given the receipts of its first run.
        return watcher.results(
            [each for each in receipts if each["generation"] == self.generation], self._key
        )


def default_workers(bridge: Bridge, placement: Placement) -> int:
    """A rank for each GPU, up to the parallelism. Counting the GPUs may take a job."""
    may_have_gpus = (
        not bridge.java.isEmbedded() or bridge.options()["gpu.testing.simulated-gpus"] or has_driver()
    )
    asked = bridge.jvm.sql.calls.Placement(placement.device, False, placement.stay_on_cpu)
    return bridge.wait(bridge.jvm.jobs.GangSize(bridge.jobs(), asked, bool(may_have_gpus)), "find GPUs")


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
