"""The plan that a Table of this package carries, so that the next GPU call can extend its session."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, TypeVar

from pyflink.datastream import DataStream
from pyflink.table import Table, TableEnvironment

from flink_gpu.errors import UsageError
from flink_gpu.formats.scan import Scan
from flink_gpu.operators import lifetime
from flink_gpu.operators.bridge import Bridge
from flink_gpu.operators.data_streams import TIMESTAMP, StreamColumns
from flink_gpu.operators.failures import flink_failures
from flink_gpu.operators.pyflink_internals import LazyStream, LazyTable, environment_of, java_of
from flink_gpu.runtime.blobs import Blob, pack
from flink_gpu.runtime.options import check_device
from flink_gpu.runtime.types import Schema, schema_to_json, select_columns
from flink_gpu.storage.leases import Lease
from flink_gpu.storage.manifests import Manifest
from flink_gpu.worker import plan
from flink_gpu.worker.plan import Stage

SAME_PARALLELISM = 0
TableOrStream = TypeVar("TableOrStream", bound=Table | DataStream)
"""The lazy calls take either kind, and return the same."""


@dataclass(frozen=True)
class Placement:
    """Where a stage asks to run."""

    device: str | None = None
    """None leaves it to `gpu.device`."""
    isolated: bool = False
    stay_on_cpu: str | None = None
    """Why a GPU would not pay under `auto`."""

    def __post_init__(self) -> None:
        if self.device is not None:
            object.__setattr__(self, "device", check_device(self.device))

    def needs(self, stages: Sequence[Stage]) -> dict[str, Any]:
        """What a plan asks of its worker."""
        cupy = any(stage.library == "array" for stage in stages)
        where = {"device": self.device, "stay_on_cpu": self.stay_on_cpu}
        return where | {"exclusive": self.isolated, "cupy": cupy}

    def joined(self, other: Placement, default_device: str) -> Placement | None:
        """A placement that suits both stages, or None where they cannot share a session."""
        if (self.device or default_device) != (other.device or default_device):
            return None
        if self.isolated or other.isolated:
            return None
        return replace(self, stay_on_cpu=self.stay_on_cpu and other.stay_on_cpu)


@dataclass(frozen=True)
class RowInput:
    """Rows that Flink feeds through the ring."""

    plan_rows: Callable[[], Any]
    """Gives the Java `DataStream<RowData>`, the same each time."""
    schema: Schema
    rowtime: str | None = None
    parallelism: int = SAME_PARALLELISM
    upstream: Flow | None = None
    """The session that produces the rows, where they could not stay in it."""
    table: Any = None
    """The Java table whose rows they are, if Flink made it."""

    @property
    def rows(self) -> Any:
        with flink_failures("Planning the table"):
            return self.plan_rows()


@dataclass(frozen=True)
class BlockInput:
    manifest: Manifest
    lease: Lease
    name: str | None = None
    refresh: float | None = None
    """The seconds after which a search of it looks for a newer version."""
    parallelism: int = SAME_PARALLELISM

    @property
    def schema(self) -> Schema:
        return self.manifest.schema

    @property
    def most_shares(self) -> int:
        return self.manifest.rows

    def readable(self) -> Manifest:
        if not self.lease.is_held:
            raise UsageError("The table has been unpersisted. Persist it again, or unpersist it later.")
        return self.manifest

    def to_json(self, blobs: list[Blob]) -> dict[str, Any]:
        return {"kind": "blocks", "table": self.readable().reference}


@dataclass(frozen=True)
class FileInput:
    scan: Scan
    schema: Schema
    parallelism: int = SAME_PARALLELISM

    @property
    def most_shares(self) -> int:
        return len(self.scan.splits)

    def to_json(self, blobs: list[Blob]) -> dict[str, Any]:
        return {"kind": "files", "scan": plan.add_blob(blobs, pack(self.scan))}


@dataclass(frozen=True)
class Flow:
    """A source and the stages that have been fused onto it."""

    bridge: Bridge
    source: RowInput | BlockInput | FileInput
    stages: tuple[Stage, ...] = ()
    placement: Placement = field(default_factory=Placement)

    @cached_property
    def schema(self) -> Schema:
        schema = self.source.schema
        for stage in self.stages:
            schema = stage.result_schema(schema)
        return schema

    @property
    def keeps_rows(self) -> bool:
        return all(stage.shape == "map" for stage in self.stages)

    @property
    def sessions(self) -> list[Flow]:
        """The flows whose rows lead to this one through the JVM, first to last, and this one."""
        upstream = self.source.upstream if isinstance(self.source, RowInput) else None
        return [self] if upstream is None else [*upstream.sessions, self]

    @property
    def uid(self) -> str | None:
        return next((stage.uid for stage in self.stages if stage.uid is not None), None)

    @property
    def first_uid(self) -> str | None:
        return next((flow.uid for flow in self.sessions if flow.uid is not None), None)

    @property
    def rowtime(self) -> str | None:
        name = self.source.rowtime if isinstance(self.source, RowInput) else None
        is_lost = any(stage.shape in ("flat", "groups") or name in stage.outputs for stage in self.stages)
        return None if is_lost else name

    @property
    def shares(self) -> int:
        assert not isinstance(self.source, RowInput)
        return max(1, min(self.source.parallelism or self.bridge.parallelism(), self.source.most_shares))

    def then(self, stage: Stage, placement: Placement, parallelism: int = SAME_PARALLELISM) -> Flow:
        """This flow with one more stage: in the same session where possible, else in the next."""
        select_columns(self.schema, stage.inputs)
        options, source = self.bridge.options(), self.source
        joined = self.placement.joined(placement, options["gpu.device"]) if self.stages else placement
        if joined is None or not (self._is_bare or self._can_fuse(parallelism)):
            return self.through_flink().then(stage, placement, parallelism)
        source = replace(source, parallelism=parallelism or source.parallelism)
        return Flow(self.bridge, source, (*self.stages, stage), joined)

    @property
    def _is_bare(self) -> bool:
        """Whether the rows are simply Flink's."""
        return isinstance(self.source, RowInput) and not self.stages

    def _can_fuse(self, parallelism: int) -> bool:
        if not self.bridge.options()["gpu.fusion.enabled"]:
            return False
        if parallelism == SAME_PARALLELISM:
            return True
        # Only Flink can deal a session's output, or one long file, to other subtasks.
        too_few = isinstance(self.source, FileInput) and self.source.most_shares < parallelism
        return not self.stages and not too_few

    def through_flink(self) -> Flow:
        """A flow that starts from this one's rows in the JVM."""
        if self._is_bare:
            return self
        return Flow(self.bridge, RowInput(cache(self.rows), self.schema, self.rowtime, upstream=self))

    def fusable(self) -> Flow:
        """The flow that a sink may extend."""
        return self if self.bridge.options()["gpu.fusion.enabled"] else self.through_flink()

    def rows(self) -> Any:
        """The flow's rows as a Java stream."""
        if isinstance(self.source, RowInput) and not self.stages:
            return self.source.rows
        if isinstance(self.source, BlockInput) and not self.stages:
            return self.bridge.java.scan(self._snapshot(self.source))
        if not self._may_read_in_workers:
            return self._after_scan().rows()
        if not (isinstance(self.source, RowInput) and self.keeps_rows):
            return self.into(plan.ring(self.schema), list(self.schema))
        return self.into(*self._row_by_row())

    def table(self) -> Any:
        """The flow's rows as a Java table. Flink pushes filters and projections past row-wise stages."""
        java, flows = self.bridge.java, self.sessions
        source, fused = flows[0].source, None
        self.note_planned()
        if isinstance(self.source, BlockInput) and not self.stages:
            return java.table(self._snapshot(self.source))
        is_row_wise = all(flow.stages and flow.keeps_rows for flow in flows)
        if is_row_wise and isinstance(source, RowInput) and source.table is not None:
            rows = source.table
        elif is_row_wise and len(flows) == 1 and not isinstance(source, RowInput):
            # A filter is worth taking the rows through the JVM first.
            rows, flows = Flow(self.bridge, source).table(), [self._after_scan()]
            if self._may_read_in_workers:
                fused = self._spec(plan.ring(self.schema), list(self.schema))
        else:
            return java.table(self.rows(), self.rowtime)
        specs = [flow._spec(*flow._row_by_row()) for flow in flows]
        mapping = self.bridge.jvm.planning.Mapping(specs, [flow.source.parallelism for flow in flows])
        return java.mapped(rows, mapping, fused)

    def into(self, sink: Mapping[str, Any], columns: Sequence[str], name: str | None = None) -> Any:
        """The Java stream of a session that ends in `sink`, which takes `columns`."""
        spec = self._spec(sink, columns, name)
        if isinstance(self.source, RowInput):
            return self.bridge.jvm.operators.Sessions.feed(self.source.rows, spec, self.source.parallelism)
        return self.bridge.java.read(spec)

    def note_planned(self) -> None:
        """Flink is about to get a plan that may outlive this flow, and needs its tables."""
        for flow in self.sessions:
            tables = [table for stage in flow.stages for table in stage.tables.values()]
            tables += [flow.source.manifest.reference] if isinstance(flow.source, BlockInput) else []
            lifetime.note_planned(table["generation"] for table in tables)

    @property
    def _may_read_in_workers(self) -> bool:
        """A checkpoint could not say how far a session has come that reads and transforms a table."""
        return not (isinstance(self.source, BlockInput) and self.bridge.java.takesCheckpoints())

    def _after_scan(self) -> Flow:
        return replace(self, source=Flow(self.bridge, self.source).through_flink().source)

    def _snapshot(self, source: BlockInput) -> Any:
        refresh = None if source.refresh is None else round(1e3 * source.refresh)
        reader = self._spec(plan.ring(self.schema), list(self.schema))
        return self.bridge.jvm.sql.cache.SnapshotTable(reader, source.name, refresh)

    def _row_by_row(self) -> tuple[dict[str, Any], list[str]]:
        """The sink that sends only what the stages produce, and those columns. The JVM adds the rest."""
        produced = [name for name in self.schema if any(name in stage.outputs for stage in self.stages)]
        return plan.ring(select_columns(self.schema, produced)) | {"result": list(self.schema)}, produced

    def _spec(self, sink: Mapping[str, Any], columns: Sequence[str], name: str | None = None) -> Any:
        blobs: list[Blob] = []
        # Rows that only pass through are not worth a CUDA context, unless they are to be cached.
        idle = not self.stages and self.placement.device is None and sink.get("level", "disk") == "disk"
        return self.bridge.spec(
            self.plan(sink, columns, blobs, name, Placement("cpu") if idle else None), blobs
        )

    def plan(
        self,
        sink: Mapping[str, Any],
        columns: Sequence[str],
        blobs: list[Blob],
        name: str | None = None,
        placement: Placement | None = None,
    ) -> dict[str, Any]:
        placement = placement or self.placement
        read = select_columns(self.source.schema, plan.needed_columns(self.stages, columns)[0])
        source = plan.ring(read)
        if not isinstance(self.source, RowInput):
            source = {**self.source.to_json(blobs), "columns": schema_to_json(read), "shares": self.shares}
        names = [stage.name for stage in self.stages] + ([] if name is None else [name])
        return {
            "name": f"GPU[{', '.join(names) or 'read'}]",
            "source": source,
            "stages": [stage.to_json(blobs) for stage in self.stages],
            "sink": sink,
            "worker": placement.needs(self.stages),
            "uid": self.uid,
        }


class FlowTable(LazyTable):
    """An ordinary Table that remembers its flow. Flink only plans it when something needs that."""

    def __init__(self, flow: Flow) -> None:
        super().__init__(flow.bridge.t_env)
        self._flow = flow

    def plan(self) -> Any:
        with flink_failures("Planning the table"):
            return self._flow.table()


class FlowStream(LazyStream):
    """An ordinary DataStream of rows that remembers its flow, until another operator takes it."""

    def __init__(self, flow: Flow, origin: StreamColumns, unchanged: frozenset[str]) -> None:
        self.flow, self.origin, self.unchanged = flow, origin, unchanged

    def plan(self) -> Any:
        self.flow.note_planned()
        records = self.origin.java.records(self.flow.rows(), sorted(self.unchanged))
        uid = self.flow.first_uid
        for number, step in enumerate(self.origin.java.steps(records) if uid is not None else ()):
            if step.getUid() is None:
                step.setUid(f"{uid}-{number}")
        return records

    # Several of Flink's operators stand behind this stream, and these settings are meant for all.
    def set_parallelism(self, parallelism: int) -> DataStream:
        for step in self.origin.java.steps(java_of(self)):
            step.setParallelism(parallelism)
        return self

    def uid(self, uid: str) -> DataStream:
        for number, step in enumerate(self.origin.java.steps(java_of(self))):
            step.setUid(f"{uid}-{number}" if number else uid)
        return self


def bridge_of(table: Table) -> Bridge:
    if isinstance(table, DataStream):
        raise UsageError("A Table is needed here, not a DataStream. t_env.from_data_stream makes one.")
    if not isinstance(table, Table):
        raise UsageError(
            f"A Flink Table is needed here, not a {type(table).__name__}. gpu.from_arrow and "
            "gpu.from_numpy make one."
        )
    return Bridge.of(environment_of(table))


def common_bridge(tables: Iterable[Table], t_env: TableEnvironment | None = None) -> Bridge:
    first, *others = [*map(bridge_of, tables), *([] if t_env is None else [Bridge.of(t_env)])]
    if any(other is not first for other in others):
        raise UsageError("The tables belong to different environments. Make them all from one.")
    return first


def schema_of_table(table: Table | DataStream) -> Schema:
    """The table's columns, without planning it."""
    if isinstance(table, DataStream):
        schema = table.flow.schema if isinstance(table, FlowStream) else StreamColumns.of(table).schema
        return {name: type_ for name, type_ in schema.items() if name != TIMESTAMP}
    return table._flow.schema if isinstance(table, FlowTable) else bridge_of(table).schema(table)


def flow_of(table: Table) -> Flow:
    """The table's flow, for a call that takes inserts only. What Flink has to plan is planned now."""
    flow = unplanned_flow(table)
    if isinstance(source := flow.sessions[0].source, RowInput):
        _ = source.rows
    return flow


def unplanned_flow(table: Table) -> Flow:
    bridge = bridge_of(table)
    if isinstance(table, FlowTable):
        return table._flow
    java = java_of(table)
    rows, rowtime = cache(lambda: bridge.java.rows(java)), bridge.jvm.planning.TableBridge.rowtime(java)
    return Flow(bridge, RowInput(rows, bridge.schema(table), rowtime, table=java))


def manifest_of(table: Table) -> Manifest | None:
    """The blocks of a table that is exactly a persisted one."""
    source = persisted_source(table)
    return None if source is None else source.readable()


def persisted_source(table: Table) -> BlockInput | None:
    if isinstance(table, FlowTable) and isinstance(table._flow.source, BlockInput) and not table._flow.stages:
        return table._flow.source
    return None


def add_stage(
    table: TableOrStream,
    stage: Stage,
    placement: Placement | None = None,
    parallelism: int = SAME_PARALLELISM,
) -> TableOrStream:
    """The table or stream after a stage, lazily."""
    placement = placement or Placement()
    if not isinstance(table, DataStream):
        before = unplanned_flow(table) if stage.shape == "map" else flow_of(table)
        return FlowTable(before.then(stage, placement, parallelism))
    stream = _as_flow(table)
    flow = stream.flow.then(stage, placement, parallelism)
    return FlowStream(flow, stream.origin, stream.unchanged - stage.outputs.keys())


def bridge_behind(rows: Table | DataStream) -> Bridge:
    if isinstance(rows, DataStream):
        return (rows.origin if isinstance(rows, FlowStream) else StreamColumns.of(rows)).bridge
    return bridge_of(rows)


def _as_flow(stream: DataStream) -> FlowStream:
    if isinstance(stream, FlowStream) and not stream.is_planned:
        return stream
    origin = StreamColumns.of(stream)
    flow = Flow(origin.bridge, RowInput(cache(origin.java.rows), origin.schema))
    return FlowStream(flow, origin, frozenset(origin.schema))
