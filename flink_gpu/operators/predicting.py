"""`predict`: any model that this project has stored, applied from its folder."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from datetime import timedelta

from flink_gpu.checks import check_text
from flink_gpu.errors import UsageError
from flink_gpu.operators.flow import Placement, TableOrStream, add_stage, schema_of_table
from flink_gpu.operators.mapping import Outputs, output_type
from flink_gpu.runtime.options import seconds_of
from flink_gpu.runtime.types import schema_to_json, select_columns
from flink_gpu.storage.paths import Location, RemotePath, locate
from flink_gpu.worker.plan import Stage


def predict(
    table: TableOrStream,
    folder: Location,
    *,
    inputs: Sequence[str],
    outputs: Outputs,
    refresh: str | timedelta | None = None,
    version_column: str | None = None,
    device: str | None = None,
) -> TableOrStream:
    """The table's columns, plus what the model in `folder` gives for `inputs`, as `ML_PREDICT` would. Lazy.

    Args:
        folder: A trained model's folder or URI, which every TaskManager must see.
        outputs: Each output's name and SQL type. They choose what the model predicts.
        refresh: Such as `"30 s"`. A running job then moves to a new version of the folder within that time.
        version_column: The name of one more output, which holds the version that scored each row.
    """
    given, path = select_columns(schema_of_table(table), inputs), locate(folder, "folder")
    if not given or not outputs:
        raise UsageError('A model needs inputs, and outputs such as {"score": "FLOAT"}.')
    returned = {name: output_type(each) for name, each in with_version(outputs, version_column).items()}
    constants = {
        "path": path.uri if isinstance(path, RemotePath) else str(path),
        # Workers keep a model for later jobs, unless this differs.
        "version": uuid.uuid4().hex,
        "inputs": schema_to_json(given),
        "outputs": schema_to_json(returned),
        "refresh": None if refresh is None else seconds_of(refresh, "refresh"),
        "version_column": version_column,
    }
    function = "flink_gpu.worker.serving.trained:TrainedModel"
    stage = Stage(
        name="predict",
        inputs=list(given),
        outputs=returned,
        library="arrow",
        function=function,
        constants=constants,
        trusted=True,
    )
    return add_stage(table, stage, Placement(device))


def with_version(outputs: Outputs, version_column: str | None) -> Outputs:
    if version_column is None:
        return outputs
    if check_text(version_column, "version_column") in outputs:
        raise UsageError(f"The version column {version_column!r} is an output too. Rename it.")
    return {**outputs, version_column: "BIGINT"}
