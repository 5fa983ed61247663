"""The tables behind lazy matrices, and running a gang over them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from pyflink.table import Table

from flink_gpu.compute.linalg import expression, tasks
from flink_gpu.compute.linalg.expression import Node, Shape
from flink_gpu.operators import algorithms
from flink_gpu.operators.flow import manifest_of
from flink_gpu.operators.gang import GangResult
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


def bound(root: Node, operands: Mapping[str, Operand]) -> Node:
    """The expression with all that jobs have shown of its operands' shapes, checked again."""
    return expression.bind(root, {name: operand.shape for name, operand in operands.items()})


def run(
    name: str,
    action: str,
    roots: Sequence[Node],
    operands: Mapping[str, Operand],
    options: Mapping[str, Any],
    *,
    writes: bool = False,
    workers: int | None,
    device: str | None,
) -> GangResult:
    """Run one of `compute.linalg.jobs`'s actions, and remember the shapes that it finds."""
    for root in roots:
        bound(root, operands)
    # A product of two small tables can be large, and a user's function may expect a GPU.
    may_be_small = len(operands) == 1 and not any(node.op == "map_blocks" for node in expression.walk(*roots))
    result = algorithms.run(
        name,
        tasks.action(action, roots, options),
        {name: operand.snapshot() for name, operand in operands.items()},
        outputs=["matrix"] * writes,
        workers=workers,
        device=device,
        may_be_small=may_be_small,
    )
    for source, shape in result.values[0][0].items():
        operands[source].shape = shape
    return GangResult([value for _, value in result.values], result.tables)
