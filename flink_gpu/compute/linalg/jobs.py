"""The bodies of the linear algebra gangs."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import torch

from flink_gpu.compute.linalg import block_math, expression, kmeans, qr, solvers, svd
from flink_gpu.compute.linalg.block_math import Tile
from flink_gpu.compute.linalg.evaluate import Evaluator, Value, whole
from flink_gpu.compute.linalg.expression import Node, Shape
from flink_gpu.compute.linalg.optimizer import optimize
from flink_gpu.compute.linalg.row_matrix import RowMatrix
from flink_gpu.compute.linalg.sparse import Csr
from flink_gpu.compute.linalg.tables import read_matrix, write_matrix
from flink_gpu.distributed.gang import Gang
from flink_gpu.errors import UsageError


class MatrixJob:
    """Reads the matrices. Each method acts on the first root; a second one is a system's right-hand side."""

    def __init__(self, gang: Gang, nodes: list[Node], roots: list[Node]) -> None:
        sources = {node.detail.name: read_matrix(gang, node) for node in nodes if node.op == "source"}
        self.shapes: dict[str, Shape] = {name: rows.shape for name, rows in sources.items()}
        self._plan, *self._targets = (optimize(expression.bind(root, self.shapes)) for root in roots)
        fall_back = gang.note_fallback if gang.may_fall_back else None
        self._gang, self._evaluator = gang, Evaluator(gang.group, gang.device, sources, fall_back)

    def _rows(self, action: str) -> RowMatrix:
        """The matrix by rows, for an `action` that cannot work on an empty one."""
        rows = self._evaluator.rows(self._evaluator.value(self._plan.by_rows()))
        if 0 in rows.shape:
            raise UsageError(
                f"{action} needs rows and columns, but the matrix is {expression.show(rows.shape)}."
            )
        return rows

    def _system(self, action: str, *, square: bool) -> tuple[RowMatrix, Value]:
        rows, b = self._rows(action), self._evaluator.value(self._targets[0].by_rows())
        expression.check_system(rows.shape, (b.shape[0], b.shape[1]), square)
        return rows, b

    def _write(self, node: Node, form: str) -> Shape:
        rows = self._evaluator.rows(self._evaluator.value(node))
        write_matrix(self._gang, rows, form)
        return rows.shape

    def shape(self) -> Shape:
        node = self._plan.node
        shape = node.shape if None not in node.shape else self._evaluator.value(node).shape
        return (shape[1], shape[0]) if self._plan.transposed else (shape[0], shape[1])

    def collect(self) -> tuple[bool, np.ndarray, Any] | None:
        """Whether the result is the transpose of these rows, their positions, and the rows."""
        value, transposed = self._evaluator.value(self._plan.node), self._plan.transposed
        if isinstance(value, RowMatrix):
            return transposed, value.layout.positions.numpy(), _exported(value.own())
        return (transposed, np.arange(len(value)), _exported(value)) if self._gang.group.rank == 0 else None

    def write(self, form: str) -> Shape:
        return self._write(self._plan.by_rows(), form)

    def persist(self) -> tuple[bool, Shape]:
        return self._plan.transposed, self._write(self._plan.node, "rows")

    def svd(self, k: int, repeatable: bool, **iteration: Any) -> tuple[int, bool, np.ndarray, np.ndarray]:
        """The row count, whether u was written, s and vt. A `repeatable` matrix can give u later."""
        rows = self._rows("svd")
        found = svd.svd(rows, k, svd.Iteration(**iteration))
        u = found.u
        if u is None and not repeatable:
            turn = self._gang.group.broadcast((found.vt.T / found.s).to(rows.dtype).contiguous())
            u = rows.map(lambda tile: block_math.times(tile, turn), columns=k, sparse=False)
        if u is None:
            self._gang.write("matrix", pa.table({"id": pa.array([], pa.int64())}))
        else:
            write_matrix(self._gang, u, "rows")
        return rows.shape[0], u is not None, _exported(found.s), _exported(found.vt)

    def pca(self, k: int, **iteration: Any) -> tuple[int, float, np.ndarray, np.ndarray, np.ndarray]:
        rows = self._rows("pca")
        found = svd.pca(rows, k, svd.Iteration(**iteration))
        mean, s, vt = map(_exported, (found.mean, found.s, found.vt))
        return rows.shape[0], found.total_squares, mean, s, vt

    def qr(self) -> tuple[Shape, np.ndarray]:
        q, r = qr.qr(self._rows("qr"))
        write_matrix(self._gang, q, "rows")
        return q.shape, _exported(r)

    def lstsq(self, **options: Any) -> np.ndarray:
        rows, b = self._system("lstsq", square=False)
        aligned = self._evaluator.rows(b, rows.layout)
        aligned = aligned.map(block_math.dense, sparse=False) if aligned.sparse else aligned
        return _exported(solvers.lstsq(rows, aligned, **options))

    def solve(self, **options: Any) -> np.ndarray:
        rows, b = self._system("solve", square=True)
        b = b.aligned(rows.layout) if isinstance(b, RowMatrix) else b
        return _exported(solvers.solve(rows, block_math.dense(whole(b)), **options))

    def kmeans(self, k: int, init: np.ndarray | None, **options: Any) -> dict[str, Any]:
        start = None if init is None else torch.tensor(init)
        found = kmeans.kmeans(self._rows("kmeans"), k, init=start, **options)
        return {**vars(found), "centers": _exported(found.centers), "sizes": _exported(found.sizes)}


def _exported(block: Tile) -> Any:
    return block.scipy if isinstance(block, Csr) else block.cpu().numpy()
