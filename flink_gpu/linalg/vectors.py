"""Lazy operations on a column of vectors. They work on batch and streaming tables and on DataStreams."""

from __future__ import annotations

import pickle
from dataclasses import replace
from typing import Any

from pyflink.table import Table

from flink_gpu.compute.linalg.task import check_metric, float_type
from flink_gpu.errors import UsageError
from flink_gpu.linalg.calls import column_type, narrowed, real_array, too_small_for_a_gpu
from flink_gpu.operators.environment import check_count
from flink_gpu.operators.flow import Placement, Rows, add_stage, manifest_of, schema_of_table
from flink_gpu.operators.persistence import persist
from flink_gpu.runtime.types import parse_type
from flink_gpu.worker.plan import Stage

# With fewer results a row, the CPU has multiplied a batch before a GPU has received it.
_FEWEST_GPU_COLUMNS = 8


def matmul(
    table: Rows, column: str, weights: Any, output: str = "projected", *, device: str | None = None
) -> Rows:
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
        function="flink_gpu.compute.linalg.stages:project",
        pickled=pickle.dumps((None, {"weights": weights})),
        constants={"column": column},
        trusted=True,
        shrinks=max(1, len(weights) // weights[0].size),
    )
    reason = too_small_for_a_gpu([table])
    if manifest_of(table) is None and weights[0].size < _FEWEST_GPU_COLUMNS:
        reason = "the product is too narrow to pay for the transfer"
    return add_stage(table, stage, Placement(device, stay_on_cpu=reason))


def knn(
    queries: Rows,
    corpus: Table,
    k: int = 10,
    metric: str = "cosine",
    *,
    vector: str = "vector",
    corpus_vector: str | None = None,
    corpus_id: str = "id",
    device: str | None = None,
) -> Rows:
    """Each query's `k` exact neighbours: its own columns, plus `neighbor`, `score` and `neighbor_rank`.

    The queries are lazy and may be a stream. The corpus is persisted now, unless it is already, and may be
    larger than the device. Rank 1 is the best, and of equal scores the corpus's earlier row wins. A query
    that is NULL, holds NaN or finds nothing keeps one row, with NULLs.

    Args:
        metric: `"cosine"` or `"dot"`, where the largest score is the best, or `"l2"`, the Euclidean distance.
        vector: The queries' column of vectors, and the corpus's unless `corpus_vector` is given.
        corpus_id: The corpus's column that `neighbor` repeats. It may be of any type.
    """
    corpus_vector = corpus_vector or vector
    column_type(queries, vector, "arrays of numbers", "vector")
    column_type(corpus, corpus_vector, "arrays of numbers", "corpus_vector")
    id_type = column_type(corpus, corpus_id, "anything", "corpus_id")
    outputs = {
        "neighbor": parse_type(id_type.text.removesuffix(" NOT NULL")),
        "score": parse_type("DOUBLE"),
        "neighbor_rank": parse_type("INT"),
    }
    if taken := [name for name in outputs if name in schema_of_table(queries)]:
        raise UsageError(
            f"The queries already have a column {taken[0]!r}, which knn adds. Rename or drop it."
        )
    constants = {
        "vector": corpus_vector,
        "id": corpus_id,
        "k": check_count(k, "k"),
        "metric": check_metric(metric),
    }
    placement = Placement(device)
    if manifest_of(corpus) is None:
        corpus = persist(narrowed(corpus, [corpus_id, corpus_vector]))
    manifest = manifest_of(corpus)
    assert manifest is not None
    stage = Stage(
        name="knn",
        inputs=[vector],
        outputs=outputs,
        shape="expand",
        library="torch",
        function="flink_gpu.compute.linalg.stages:neighbors",
        constants=constants,
        tables={"corpus": manifest.reference},
        trusted=True,
    )
    return add_stage(queries, stage, replace(placement, stay_on_cpu=too_small_for_a_gpu([corpus])))
