"""The linear algebra gangs, from arguments that are checked here for Python, SQL and Java alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from flink_gpu import checks
from flink_gpu.compute.linalg import expression
from flink_gpu.compute.linalg.expression import MatrixSource, Node, Shape
from flink_gpu.compute.linalg.inputs import float_type, real_array
from flink_gpu.distributed.gang import Gang, Task
from flink_gpu.errors import UsageError
from flink_gpu.runtime.types import Schema

if TYPE_CHECKING:
    from flink_gpu.compute.linalg.jobs import MatrixJob

FIELDS = {
    "rows": {"vector": "arrays of numbers"},
    "sparse rows": {"indices": "arrays of integers", "entries": "arrays of numbers"},
    "entries": {"row": "integers", "column": "integers", "entry": "numbers"},
}
"""For each form of a matrix's table, the arguments that name its columns, and what those hold."""


def matrix_task(
    roots: Sequence[Node], action: Callable[[MatrixJob], Any], *, from_every_rank: bool = False
) -> Task:
    """Returns the sources' shapes and the action's result, which only the first rank gives unless told."""
    graph = expression.flatten(roots)

    def body(gang: Gang) -> tuple[dict[str, Shape], Any]:
        from flink_gpu.compute.linalg.jobs import MatrixJob

        job = MatrixJob(gang, *graph)
        result = action(job)
        return job.shapes, result if from_every_rank or gang.group.rank == 0 else None

    return Task(body)


def element_type(schema: Schema, form: str, fields: Sequence[str], index: str | None) -> str:
    """Check the columns of a matrix's table, and return the type that it is computed in."""
    *_, values = (
        checks.column_type(schema, column, kind, argument)
        for column, (argument, kind) in zip(fields, FIELDS[form].items(), strict=True)
    )
    if index is not None:
        checks.column_type(schema, index, "integers or strings", "index=None, or index")
    return float_type(values)


def kmeans(points: Schema, *, k: int, vector: str, init: Any, seed: int, **stopping: Any) -> Task:
    """Clusters the gang's "input"."""
    dtype = element_type(points, "rows", [vector], None)
    options: dict[str, Any] = {"k": checks.check_count(k, "k"), "seed": checks.check_seed(seed), "init": None}
    options |= checks.check_stopping(**stopping)
    if init is not None:
        init = options["init"] = real_array(init, "init").astype(np.float64)
        if init.ndim != 2 or len(init) != k or not np.isfinite(init).all():
            raise UsageError(f"init must be {k} rows of finite numbers; this one has shape {init.shape}.")
    root = expression.source(MatrixSource("input", "rows", (vector,)), (None, None), dtype)
    return replace(matrix_task([root], lambda job: job.kmeans(**options)), columns={"input": [vector]})


def spectral_options(
    shape: Shape, k: int, tolerance: float | None, max_iterations: int | None, seed: int
) -> dict[str, Any]:
    expression.check_rank(shape, checks.check_count(k, "k"))
    stopping = checks.check_stopping(None, max_iterations, tolerance)
    return {"k": int(k), "seed": checks.check_seed(seed), **stopping}


def lstsq_options(
    is_sparse: bool, *, ridge: float, tolerance: float | None, max_iterations: int | None
) -> dict[str, Any]:
    options = checks.check_stopping(None, max_iterations, tolerance)
    if options and not is_sparse:
        raise UsageError(f"lstsq factorises a dense matrix directly, so it takes no {next(iter(options))}.")
    return {"ridge": checks.check_number(ridge, "ridge"), **options}
