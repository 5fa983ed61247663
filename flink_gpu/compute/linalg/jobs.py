"""The bodies of the linear algebra gangs. Results that every rank holds are returned by the first alone."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import torch

from flink_gpu.compute.linalg import block_math, expression, kmeans, qr, solvers, svd
from flink_gpu.compute.linalg.block_math import Tile
from flink_gpu.compute.linalg.evaluate import Evaluator, Value, whole
from flink_gpu.compute.linalg.expression import Node, Shape
from flink_gpu.compute.linalg.optimizer import Plan, optimize
from flink_gpu.compute.linalg.row_matrix import RowMatrix
from flink_gpu.compute.linalg.sparse import Csr
from flink_gpu.compute.linalg.tables import read_matrix, write_matrix
from flink_gpu.distributed.gang import Gang
from flink_gpu.errors import UsageError


def run(
    gang: Gang, graph: tuple[list[Node], list[Node]], action: str, options: dict[str, Any]
) -> tuple[dict[str, Shape], Any]:
    """Apply a method of `_Actions` to the expressions. Return the sources' shapes, and its result."""
    nodes, roots = graph
    sources = {node.detail.name: read_matrix(gang, node) for node in nodes if node.op == "source"}
    shapes: dict[str, Shape] = {name: rows.shape for name, rows in sources.items()}
    plans = [optimize(expression.bind(root, shapes)) for root in roots]
    fall_back = gang.note_fallback if gang.may_fall_back else None
    actions = _Actions(gang, Evaluator(gang.group, gang.device, sources, fall_back))
    result = getattr(actions, action)(*plans, **options)
    return shapes, result if gang.group.rank == 0 or action == "collect" else None


class _Actions:
    def __init__(self, gang: Gang, evaluator: Evaluator) -> None:
        self._gang, self._evaluator = gang, evaluator

    def _value(self, plan: Plan) -> Value:
        return self._evaluator.value(plan.by_rows())

    def _rows(self, plan: Plan, action: str | None = None) -> RowMatrix:
        """The matrix by rows. One that an `action` is to work on may not be empty."""
        rows = self._evaluator.rows(self._value(plan))
        if action and 0 in rows.shape:
            raise UsageError(
                f"{action} needs rows and columns, but the matrix is {expression.show(rows.shape)}."
            )
        return rows

    def shape(self, plan: Plan) -> Shape:
        shape = plan.node.shape if None not in plan.node.shape else self._evaluator.value(plan.node).shape
        return (shape[1], shape[0]) if plan.transposed else (shape[0], shape[1])

    def collect(self, plan: Plan) -> tuple[bool, np.ndarray, Any] | None:
        """Whether the result is the transpose of these rows, their positions, and the rows."""
        value = self._evaluator.value(plan.node)
        if isinstance(value, RowMatrix):
            return plan.transposed, value.layout.positions.numpy(), _exported(value.own())
        return (
            (plan.transposed, np.arange(len(value)), _exported(value)) if self._gang.group.rank == 0 else None
        )

    def write(self, plan: Plan, form: str) -> Shape:
        rows = self._rows(plan)
        write_matrix(self._gang, "matrix", rows, form)
        return rows.shape

    def persist(self, plan: Plan) -> tuple[bool, Shape]:
        return plan.transposed, self.write(Plan(plan.node), "rows")

    def svd(
        self, plan: Plan, k: int, repeatable: bool, **iteration: Any
    ) -> tuple[int, bool, np.ndarray, np.ndarray]:
        """The row count, whether u was written, s and vt. A `repeatable` matrix can give u later."""
        rows = self._rows(plan, "svd")
        found = svd.svd(rows, k, svd.Iteration(**iteration))
        u = found.u
        if u is None and not repeatable:
            turn = self._gang.group.broadcast((found.vt.T / found.s).to(rows.dtype).contiguous())
            u = rows.map(lambda tile: block_math.times(tile, turn), columns=k, sparse=False)
        if u is None:
            self._gang.write("matrix", pa.table({"id": pa.array([], pa.int64())}))
        else:
            write_matrix(self._gang, "matrix", u, "rows")
        return rows.shape[0], u is not None, _exported(found.s), _exported(found.vt)

    def pca(
        self, plan: Plan, k: int, **iteration: Any
    ) -> tuple[int, float, np.ndarray, np.ndarray, np.ndarray]:
        rows = self._rows(plan, "pca")
        found = svd.pca(rows, k, svd.Iteration(**iteration))
        return (
            rows.shape[0],
            found.total_squares,
            _exported(found.mean),
            _exported(found.s),
            _exported(found.vt),
        )

    def qr(self, plan: Plan) -> tuple[Shape, np.ndarray]:
        q, r = qr.qr(self._rows(plan, "qr"))
        write_matrix(self._gang, "matrix", q, "rows")
        return q.shape, _exported(r)

    def lstsq(self, plan: Plan, targets: Plan, **options: Any) -> np.ndarray:
        rows, b = self._rows(plan, "lstsq"), self._value(targets)
        expression.check_system(rows.shape, (b.shape[0], b.shape[1]), square=False)
        aligned = self._evaluator.rows(b, rows.layout)
        aligned = aligned.map(block_math.dense, sparse=False) if aligned.sparse else aligned
        return _exported(solvers.lstsq(rows, aligned, **options))

    def solve(self, plan: Plan, targets: Plan, **options: Any) -> np.ndarray:
        rows, b = self._rows(plan, "solve"), self._value(targets)
        expression.check_system(rows.shape, (b.shape[0], b.shape[1]), square=True)
        b = b.aligned(rows.layout) if isinstance(b, RowMatrix) else b
        return _exported(solvers.solve(rows, block_math.dense(whole(b)), **options))

    def kmeans(self, plan: Plan, k: int, init: np.ndarray | None, **options: Any) -> dict[str, Any]:
        start = None if init is None else torch.tensor(init)
        found = kmeans.kmeans(self._rows(plan, "kmeans"), k, init=start, **options)
        return {**vars(found), "centers": _exported(found.centers), "sizes": _exported(found.sizes)}


def _exported(block: Tile) -> Any:
    return block.scipy if isinstance(block, Csr) else block.cpu().numpy()
