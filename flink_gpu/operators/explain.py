"""`explain`: which GPU calls share a session, and where each session will run."""

from __future__ import annotations

import os
from functools import cache

from pyflink.table import Table

from flink_gpu.errors import DeviceError
from flink_gpu.formats.whole_files import WholeFileScan
from flink_gpu.operators.failures import flink_failures
from flink_gpu.operators.flow import BlockInput, FileInput, Flow, FlowTable, RowInput, bridge_of
from flink_gpu.operators.pyflink_internals import java_of
from flink_gpu.runtime import discovery
from flink_gpu.runtime.dispatch import choose_device
from flink_gpu.runtime.types import describe_columns
from flink_gpu.worker.plan import needed_columns


def explain(table: Table) -> str:
    """The sessions that make the table, first to last. Nothing runs.

    For a table that a Flink operation made, this is Flink's plan, then the GPU operators that take the
    place of its calls, then the job's graph.
    """
    bridge = bridge_of(table)
    if isinstance(table, FlowTable):
        return "\n".join(_describe(flow, number) for number, flow in enumerate(table._flow.sessions, start=1))
    with flink_failures("Planning the table"):
        *operators, graph = bridge.java.route(java_of(table))
        plan = table.explain()
    return "\n".join([plan, "== GPU Operators ==", *(operators or ["none"]), "", "== Job Graph ==", graph])


def _describe(flow: Flow, number: int) -> str:
    lines = [f"Session {number} on {_device(flow)}", f"  source  {_source(flow)}"]
    for position, stage in enumerate(flow.stages):
        label = "fused " if position or not isinstance(flow.source, RowInput) else "stage "
        lines.append(
            f"  {label}  {stage.name}({', '.join(stage.inputs)}) -> {describe_columns(stage.outputs)}"
        )
    return "\n".join(lines)


def _source(flow: Flow) -> str:
    source = flow.source
    if isinstance(source, BlockInput):
        manifest, named = source.manifest, "" if source.name is None else f" {source.name!r}"
        size = f"{manifest.rows:,} rows, {len(manifest.blocks)} blocks, level {manifest.level}"
        return f"persisted table{named} ({size}), read by the workers"
    if isinstance(source, FileInput):
        scan = source.scan
        columns = describe_columns(source.schema)
        files = scan.files if isinstance(scan, WholeFileScan) else {split.file for split in scan.splits}
        summary = f"{len(files)} files in {len(scan.splits)} splits, read by the workers"
        keys = [f"from the names of folders: {', '.join(scan.keys)}"] if scan.keys else []
        return "\n          ".join([summary, *scan.findings, *keys, f"columns: {columns}"])
    made = [name for stage in flow.stages for name in stage.outputs]
    sent = needed_columns(flow.stages, [name for name in flow.schema if name in made or not flow.keeps_rows])
    return f"rows from Flink, through the ring ({', '.join(sent[0])})"


def _device(flow: Flow) -> str:
    options, placement = flow.bridge.options(), flow.placement
    request = placement.device or options["gpu.device"]
    process = ", in a process of its own" if placement.isolated else ""
    if not flow.stages:
        return "the CPU (nothing is computed)"
    if request != "cpu" and not flow.bridge.java.isEmbedded():
        return f"device {request!r}, as each TaskManager finds it{process}"
    simulated = options["gpu.testing.simulated-gpus"]
    try:
        decision = choose_device(
            request,
            lambda: discovery.simulated_gpus(simulated) if simulated else _local_gpus(),
            needs_cupy=placement.needs(flow.stages)["cupy"],
            stay_on_cpu=placement.stay_on_cpu,
        )
    except DeviceError as failure:
        return f"no device ({failure})"
    return f"{decision.device} ({decision.reason}){process}"


@cache
def _local_gpus() -> list[discovery.DeviceInfo]:
    return discovery.find_gpus(os.environ)
