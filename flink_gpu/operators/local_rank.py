"""The one rank of a run in the client's own process, where a debugger can stop it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, cast

import pyarrow as pa
from pyflink.table import Table

from flink_gpu.distributed.collectives import Group
from flink_gpu.distributed.gang import BatchStream, Event, Gang, Recovery
from flink_gpu.distributed.rendezvous import join_group
from flink_gpu.operators.flow import common_bridge
from flink_gpu.operators.persistence import blocks_of, discard
from flink_gpu.runtime.devices import Device
from flink_gpu.runtime.discovery import find_gpus
from flink_gpu.runtime.dispatch import choose_device
from flink_gpu.runtime.options import Options
from flink_gpu.storage.paths import AnyPath
from flink_gpu.storage.table_rows import StoredRows


class _StoredStream:
    def __init__(self, rows: StoredRows) -> None:
        self._batches = rows.arrow()

    def poll(self, timeout: float) -> pa.RecordBatch | None:
        return next(self._batches)


class _LocalRank:
    rank, size, attempt, run_id, device_reason, may_fall_back = 0, 1, 0, "", "it was asked for", False
    recovery: Recovery | None = None

    def __init__(
        self,
        group: Group,
        placement: Device,
        options: Options,
        folder: AnyPath,
        emit: Callable[[Event], None],
    ) -> None:
        self.group, self.placement, self.device, self.options = group, placement, placement.torch, options
        self.folder, self.emit = folder, emit
        self.inputs: dict[str, StoredRows] = {}
        self.stream: BatchStream | None = None


def run_here(
    body: Callable[[Gang], Any],
    inputs: Mapping[str, Table],
    stream: Table | None,
    device: str | None,
    emit: Callable[[Event], None],
) -> Any:
    """What `body` returns or raises. Flink computes a `stream` to its end beforehand."""
    bridge = common_bridge([*inputs.values(), *([] if stream is None else [stream])])
    options, store = bridge.options(), bridge.store()
    placement = choose_device(device or options["gpu.device"], lambda: find_gpus(os.environ)).device
    with ExitStack() as stack:

        def rows_of(table: Table) -> StoredRows:
            return StoredRows(stack.enter_context(blocks_of(table, "disk", "train(in_process=True)")))

        stack.callback(discard, store, run := store.begin())
        tables = {name: rows_of(table) for name, table in inputs.items()}
        streamed = None if stream is None else _StoredStream(rows_of(stream))
        alone = {"rank": 0, "size": 1, "host": "127.0.0.1", "timeout": options["gpu.gang.stall-timeout"]}
        group = stack.enter_context(
            join_group(**alone, device=placement.torch, exchange=lambda own: [own], default_group=True)
        )
        rank = _LocalRank(group, placement, options, store.path_of(run.generation), emit)
        rank.inputs, rank.stream = tables, streamed
        return body(cast(Gang, rank))
