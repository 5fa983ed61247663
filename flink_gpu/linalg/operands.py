"""The tables behind lazy matrices."""

from __future__ import annotations

import itertools

from pyflink.table import Table

from flink_gpu.compute.linalg.expression import Shape
from flink_gpu.operators.flow import manifest_of
from flink_gpu.operators.persistence import persist

_numbers = itertools.count(1)


class Operand:
    """A matrix's table. Its first use takes a snapshot, which lasts until no matrix refers to it."""

    def __init__(self, table: Table, shape: Shape) -> None:
        self.name = f"matrix-{next(_numbers)}"
        self.shape = shape
        self._table = table

    def snapshot(self) -> Table:
        if manifest_of(self._table) is None:
            self._table = persist(self._table)
        return self._table
