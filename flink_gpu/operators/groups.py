"""`map_groups`: the user's function on each key's rows, in order."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pyflink.table import Table

from flink_gpu.errors import UsageError
from flink_gpu.operators.failures import flink_failures
from flink_gpu.operators.flow import Placement, add_stage, bridge_of, schema_of_table
from flink_gpu.operators.mapping import Outputs, checked_stage, name_of
from flink_gpu.runtime.types import quote, select_columns
from flink_gpu.worker.functions import is_generator
from flink_gpu.worker.plan import POSITION


def map_groups(
    table: Table,
    fn: Callable[..., Any],
    *,
    by: Sequence[str],
    inputs: Sequence[str],
    outputs: Outputs,
    order_by: Sequence[str] = (),
    constants: Mapping[str, Any] | None = None,
    library: str | None = None,
    device: str | None = None,
    isolated: bool = False,
    keep: bool = False,
) -> Table:
    """A table of the `by` columns and the `outputs`, with as many rows as `fn` returns for each key. Lazy.

    `fn` gets one key's `inputs` at a time, ascending by `order_by`. A single value for each output, such
    as a sum or a mean vector, is one row. Flink sorts the table, on disk where it must, so only one
    group has to fit in memory. It needs batch mode. The other arguments are those of `map_batches`.
    """
    bridge, schema = bridge_of(table), schema_of_table(table)
    if bridge.java.isStreaming():
        raise UsageError(
            "map_groups needs batch mode, since a group is only complete at the end of the input."
        )
    if is_generator(fn):
        raise UsageError(f"{name_of(fn)} is a generator. Return all rows of a group at once.")
    keys, order = select_columns(schema, by), select_columns(schema, order_by)
    if not keys:
        raise UsageError("by is empty. Name the columns whose values make a group.")
    stage = checked_stage(table, fn, "groups", inputs, outputs, constants, library, keep)
    if POSITION in (read := [*keys, *inputs]):
        raise UsageError(f"map_groups uses the column name {POSITION!r} itself. Rename the column.")

    # An OVER window is how SQL has Flink partition by some columns and sort each part by others.
    t_env, view = bridge.t_env, f"gpu_groups_{uuid.uuid4().hex}"
    window = f"PARTITION BY {_listed(keys)} ORDER BY {_listed(order or keys)}"
    with flink_failures("Sorting the groups"):
        t_env.create_temporary_view(view, table)
        try:
            numbered = t_env.sql_query(
                f"SELECT {_listed(read)}, ROW_NUMBER() OVER ({window}) AS {quote(POSITION)} FROM {view}"
            )
        finally:
            t_env.drop_temporary_view(view)
    return add_stage(numbered, replace(stage, keys=list(keys)), Placement(device, isolated))


def _listed(columns: Sequence[str] | Mapping[str, object]) -> str:
    return ", ".join(map(quote, dict.fromkeys(columns)))
