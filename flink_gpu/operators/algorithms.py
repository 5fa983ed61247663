"""What the built-in algorithms share on the client: preparing their tables, and starting a gang."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

import numpy as np
from pyflink.table import Table
from pyflink.table.expressions import col

from flink_gpu import checks
from flink_gpu.distributed.gang import Task
from flink_gpu.errors import UsageError
from flink_gpu.operators.flow import FlowTable, bridge_of, common_bridge, manifest_of, schema_of_table
from flink_gpu.operators.gang import GangResult, run_gang
from flink_gpu.operators.persistence import blocks_of
from flink_gpu.runtime.types import SqlType, select_columns

# Below this, a GPU spends longer on launches and transfers than the CPU does on the whole job.
_SMALL_BYTES = 1 << 18


def column_type(table: Table, name: str, kind: str | None, argument: str) -> SqlType:
    return checks.column_type(schema_of_table(table), name, kind, argument)


def narrowed(table: Table, columns: Iterable[str | None]) -> Table:
    """The table without the columns that a job does not read, where dropping them saves work."""
    schema = schema_of_table(table)
    kept = select_columns(schema, [name for name in columns if name is not None])
    # A projection would send the rows of this package's own tables through the JVM.
    if isinstance(table, FlowTable) or len(kept) == len(schema):
        return table
    # Flink would take a column that is named * for all columns.
    return table if "*" in kept else table.select(*map(col, kept))


def too_small_for_a_gpu(tables: Iterable[Table]) -> str | None:
    """The reason to stay on the CPU, if the tables are known to be tiny."""
    manifests = [manifest_of(table) for table in tables]
    size = sum(math.inf if manifest is None else manifest.bytes for manifest in manifests)
    return f"{size:,} bytes of input are too few to pay for a GPU" if size < _SMALL_BYTES else None


def run(
    name: str,
    task: Task,
    inputs: Mapping[str, Table],
    *,
    outputs: Sequence[str] = (),
    workers: int | None,
    device: str | None,
    may_be_small: bool = True,
) -> GangResult:
    """Run the task as one gang."""
    inputs = {
        key: narrowed(table, task.columns[key]) if key in task.columns else table
        for key, table in inputs.items()
    }
    return run_gang(
        task,
        name=name,
        inputs=inputs,
        outputs=outputs,
        workers=workers,
        device=device,
        stay_on_cpu=too_small_for_a_gpu(inputs.values()) if may_be_small else None,
    )


def call(algorithm: str, table: Table, output: str | os.PathLike[str], **settings: Any) -> dict[str, Any]:
    """Run one of the algorithms that SQL's `CALL` runs, now, and return its figures by name.

    Args:
        output: The name under which its result is persisted, or its model's folder.
        settings: As `CALL gpu.sys.help` lists them. A setting that is a table takes a Table, or a list.
    """
    bridge = bridge_of(table)
    with ExitStack() as stack:

        def plain(value: Any) -> Any:
            if isinstance(value, Table):
                common_bridge([table, value])
                return {"generation": stack.enter_context(blocks_of(value, action=algorithm)).generation}
            if isinstance(value, os.PathLike | np.generic | np.ndarray):
                return os.fspath(value) if isinstance(value, os.PathLike) else value.tolist()
            raise UsageError(f"A setting of {algorithm} cannot be {value!r}. Give a number, text or a table.")

        def as_json(name: str, value: Any) -> Any:
            def refuse(number: str) -> NoReturn:
                raise UsageError(f"{name} takes only finite numbers, not {number}.")

            return json.loads(json.dumps(value, default=plain), parse_constant=refuse)

        given = {name: as_json(name, value) for name, value in settings.items() if value is not None}
        spec = json.dumps({"input": table, "settings": given}, default=plain)
        arguments = checks.check_text(algorithm, "algorithm"), spec, checks.check_path(output, "output")
        work = bridge.jvm.algorithms.AlgorithmCall.fromPython(bridge.jobs(), *arguments)
        return json.loads(bridge.wait(work, algorithm))["figures"]
