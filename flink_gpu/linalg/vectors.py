"""Lazy operations on a column of vectors. They work on batch and streaming tables and on DataStreams."""

from __future__ import annotations

from typing import Any

from flink_gpu.compute.linalg import batch_functions
from flink_gpu.compute.linalg.inputs import float_type, real_array
from flink_gpu.errors import UsageError
from flink_gpu.operators.algorithms import column_type, too_small_for_a_gpu
from flink_gpu.operators.flow import Placement, TableOrStream, add_stage, manifest_of
from flink_gpu.runtime.blobs import pack
from flink_gpu.runtime.types import parse_type
from flink_gpu.worker.plan import Stage

# With fewer results a row, the CPU has multiplied a batch before a GPU has received it.
_FEWEST_GPU_COLUMNS = 8


def matmul(
    table: TableOrStream, column: str, weights: Any, output: str = "projected", *, device: str | None = None
) -> TableOrStream:
    """The table's columns, plus `output`: each vector of `column` times `weights`. Lazy.

    `ARRAY<FLOAT>` is multiplied in full float32, whatever TF32 setting other code has made, and any other
    array of numbers in float64. A NULL vector gives NULL.

    Args:
        weights: A matrix of shape (length of a vector, length of a result). A 1-D array gives numbers.
    """
    dtype = float_type(column_type(table, column, "arrays of numbers", "column"))
    weights = real_array(weights, "weights").astype(dtype, order="C")
    if weights.ndim not in (1, 2) or weights.size == 0:
        raise UsageError(
            f"weights must be a matrix or a vector with values in it, not of shape {weights.shape}."
        )
    number = "FLOAT" if dtype == "float32" else "DOUBLE"
    stage = Stage(
        name="matmul",
        inputs=[column],
        outputs={output: parse_type(f"ARRAY<{number}>" if weights.ndim == 2 else number)},
        library="torch",
        function=batch_functions.project,
        pickled=pack((None, {"weights": weights})),
        constants={"column": column},
        trusted=True,
        shrinks=max(1, len(weights) // weights[0].size),
    )
    reason = too_small_for_a_gpu([table])
    if manifest_of(table) is None and weights[0].size < _FEWEST_GPU_COLUMNS:
        reason = "the product is too narrow to pay for the transfer"
    return add_stage(table, stage, Placement(device, stay_on_cpu=reason))
