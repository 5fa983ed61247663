"""k-means, PCA, SVD and least squares."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from flink_gpu import checks
from flink_gpu.compute import bundles
from flink_gpu.compute.linalg import expression, models, tasks
from flink_gpu.compute.linalg.expression import MatrixSource, Node
from flink_gpu.compute.linalg.inputs import float_type
from flink_gpu.errors import UsageError
from flink_gpu.runtime.batches import arrow_from_dense
from flink_gpu.runtime.types import Schema
from flink_gpu.worker.serving.calls import Call, Outcome
from flink_gpu.worker.serving.declaring import algorithm

# The figures travel through the JobManager's memory.
_MOST_COEFFICIENTS_SHOWN = 10_000
_USUAL_COLUMNS = {"row": "row_index", "column": "column_index"}
_VECTORS = {"float32": "ARRAY<FLOAT>", "float64": "ARRAY<DOUBLE>"}


@algorithm("model")
def kmeans(call: Call, **settings: Any) -> Outcome:
    """Clusters a column of vectors. The model gives a vector's cluster."""
    task, vector = tasks.kmeans(call.schema(), **settings), settings["vector"]
    bundles.LINALG.at(call.folder).prepare()
    _, found = task(call.gang)
    if found is None:
        return Outcome()
    models.Fitted(models.KMEANS, found | {"vector": vector}).save(call.folder)
    return Outcome({name: found[name] for name in ("inertia", "iterations", "sizes")}, (vector,), "INT")


@algorithm("model")
def pca(call: Call, *, matrix: list[str] | None, **settings: Any) -> Outcome:
    """Finds the principal components of a matrix's rows. The model gives a row's coordinates along them.

    Args:
        matrix: The matrix's columns: one of vectors; two, of indices and of entries; or three, of row
            numbers, column numbers and entries. Unset, `vector`, or `indices` and `entries`, or `row_index`,
            `column_index` and `entry`.
    """
    rows = _matrix(call.schema(), matrix)
    options = tasks.spectral_options(rows.shape, **settings)
    task = tasks.matrix_task([rows], lambda job: job.pca(**options))
    bundles.LINALG.at(call.folder).prepare()
    _, found = task(call.gang)
    if found is None:
        return Outcome()
    fitted = models.principal_components(rows.dtype, *found)
    fitted.save(call.folder)
    names = ("singular_values", "explained_variance", "explained_variance_ratio")
    return Outcome({name: fitted.values[name] for name in names}, _model_inputs(rows), _VECTORS[rows.dtype])


@algorithm("table")
def svd(
    call: Call, *, matrix: list[str] | None, index: str | None, v: str | None, **settings: Any
) -> Outcome:
    """The largest singular values of a matrix, and the rows of U as `id` and `vector`.

    Args:
        index: The column that gives the rows their `id`. Unset, `id` if there is one, and else their numbers.
        v: A name under which the rows of V are persisted too, with a column's number as their `id`.
    """
    rows = _matrix(call.schema(), matrix, index, has_ids=True)
    options = tasks.spectral_options(rows.shape, **settings)
    call.keep(matrix=call.output, v=v)
    _, found = tasks.matrix_task([rows], lambda job: job.svd(repeatable=False, **options))(call.gang)
    if found is not None and v is not None:
        columns = arrow_from_dense(found[3].T.astype(rows.dtype))
        call.gang.write("v", pa.table({"id": np.arange(len(columns)), "vector": columns}))
    call.gather()
    return Outcome() if found is None else Outcome({"rows": found[0], "singular_values": found[2]})


@algorithm("model", leaves_out=["b"])
def lstsq(call: Call, *, matrix: list[str] | None, target: str = "target", **settings: Any) -> Outcome:
    """Fits a linear model, without an intercept, by least squares. The model gives a row's fitted value.

    Args:
        matrix: The matrix's columns: one of vectors, or two, of indices and of entries. Unset, `vector`, or
            `indices` and `entries`.
        target: The column to predict: numbers, or vectors for several at once.
    """
    schema = call.schema()
    rows = _matrix(schema, matrix)
    if rows.detail.form == "entries":
        raise UsageError("lstsq needs each row beside its target. Group the entries into arrays first.")
    has_one = not pa.types.is_list(checks.column_type(schema, target, None, "target").arrow)
    dtype = float_type(
        checks.column_type(schema, target, "numbers" if has_one else "arrays of numbers", "target")
    )
    targets = expression.source(MatrixSource("target", "rows", (target,)), (None, None), dtype)
    options = tasks.lstsq_options(rows.sparse, **settings)
    task = tasks.matrix_task([rows, targets], lambda job: job.lstsq(**options))
    bundles.LINALG.at(call.folder).prepare()
    call.gang.inputs["target"] = call.gang.inputs["input"]
    _, x = task(call.gang)
    if x is None:
        return Outcome()
    models.Fitted(models.LEAST_SQUARES, {"coefficients": x, "has_one_target": has_one}).save(call.folder)
    figures = {"rows": call.inputs["input"].rows, "columns": len(x)}
    shown = {"coefficients": x.ravel()} if x.size <= _MOST_COEFFICIENTS_SHOWN else {}
    return Outcome(figures | shown, _model_inputs(rows), "DOUBLE" if has_one else "ARRAY<DOUBLE>")


def _matrix(
    schema: Schema, columns: list[str] | None, index: str | None = None, has_ids: bool = False
) -> Node:
    """The input as a matrix. The number of its columns says which form it has."""
    usual = {
        form: [_USUAL_COLUMNS.get(name, name) for name in fields] for form, fields in tasks.FIELDS.items()
    }
    columns = columns or next((names for names in usual.values() if schema.keys() >= set(names)), [])
    form = next((form for form, names in usual.items() if len(names) == len(columns)), None)
    if form is None:
        raise UsageError(
            f"Say which of the columns {list(schema)} hold the matrix, one to three, with matrix=."
        )
    if form == "entries" and index is not None:
        raise UsageError("The entries of a matrix number its rows themselves. Leave out index.")
    if has_ids and index is None and form != "entries" and "id" in schema:
        index = "id"
    dtype = tasks.element_type(schema, form, columns, index)
    return expression.source(MatrixSource("input", form, tuple(columns), index), (None, None), dtype)


def _model_inputs(rows: Node) -> tuple[str, ...]:
    return ("indices", "entries") if rows.detail.form == "entries" else rows.detail.fields
