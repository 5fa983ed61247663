"""Runs a plan on one rank of a gang. Every rank runs the same plan, so their collectives line up.

Operations on rows are chained and run tile by tile when something finally reads them; only a result that
is used twice is kept.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import torch

from flink_gpu.compute.linalg import block_math, expression, products
from flink_gpu.compute.linalg.block_math import Shelf, Tile
from flink_gpu.compute.linalg.expression import Node
from flink_gpu.compute.linalg.row_matrix import RowLayout, RowMatrix, zip_rows
from flink_gpu.compute.linalg.sparse import Csr
from flink_gpu.compute.linalg.threads import map_tiles
from flink_gpu.compute.linalg.user_blocks import BlockCaller
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import DataError

Value = RowMatrix | Tile


class Evaluator:
    """Evaluates nodes over `sources`, the matrices that the gang's inputs hold, by name."""

    def __init__(
        self,
        group: Group,
        device: torch.device,
        sources: Mapping[str, RowMatrix],
        fall_back: Callable[[str], None] | None = None,
    ) -> None:
        self._group, self._device, self._sources, self._fall_back = group, device, sources, fall_back

    def value(self, root: Node) -> Value:
        nodes = list(expression.walk(root))
        uses = Counter(operand for node in nodes for operand in node.inputs)
        values: dict[Node, Value] = {}
        depths: dict[Node, int] = {}
        for node in nodes:
            value = self._apply(node, [values[operand] for operand in node.inputs]).to(
                getattr(torch, node.dtype)
            )
            depths[node] = 1 + max((depths[operand] for operand in node.inputs), default=0)
            # Each link of a chain holds a few tiles and stack frames, so a long one is cut.
            if isinstance(value, RowMatrix) and (uses[node] > 1 or depths[node] > 16):
                value, depths[node] = value.kept(), 0
            values[node] = value
            for operand in node.inputs:
                uses[operand] -= 1
                if not uses[operand]:
                    del values[operand]
        return values[root]

    def rows(self, value: Value, layout: RowLayout | None = None) -> RowMatrix:
        """Return `value` spread over the ranks, and aligned with `layout` if one is given."""
        if isinstance(value, RowMatrix):
            return value if layout is None else value.aligned(layout)
        return RowMatrix.share(value, layout or RowLayout.even(self._group, self._device, len(value)))

    def _apply(self, node: Node, operands: list[Value]) -> Value:
        if node.op in ("product", "outer", "cross", "elementwise"):
            # The width of a map_blocks result is known only now.
            _check_shapes(node, operands)
            operands = [operand.to(getattr(torch, node.dtype)) for operand in operands]
        match node.op:
            case "source":
                return self._sources[node.detail.name]
            case "constant":
                return (Csr.from_scipy(node.detail) if node.sparse else torch.tensor(node.detail)).to(
                    self._device
                )
            case "cast":
                return operands[0]
            case "transpose":
                return operands[0].transposed() if isinstance(operands[0], RowMatrix) else operands[0].T
            case "product" | "outer":
                return _multiply(operands[0], whole(operands[1]), node)
            case "gram" | "cross":
                return self._cross(self.rows(operands[0]), operands[-1])
            case "elementwise":
                return self._combine(node, *operands)
            case "reduce":
                return _reduce(operands[0], *node.detail)
            case "map_blocks":
                return self._map_blocks(node, self.rows(operands[0]))
        raise AssertionError(node.op)

    def _cross(self, left: RowMatrix, other: Value) -> Tile:
        right = self.rows(other, left.layout)
        if left.sparse and right.sparse:
            return products.sparse_cross(left, right)
        return products.gram(left) if right is left else products.cross(left, right)

    def _combine(self, node: Node, left: Value, right: Value) -> Value:
        count, columns = torch.broadcast_shapes(tuple(left.shape), tuple(right.shape))
        left, right = (side if side.shape[0] == count else whole(side) for side in (left, right))
        symbol = node.detail
        if not isinstance(left, RowMatrix) and not isinstance(right, RowMatrix):
            return block_math.combine(symbol, left, right)
        lead = left if isinstance(left, RowMatrix) else self.rows(right)
        if left.shape[0] != count:
            first = whole(left)
            return lead.map(
                lambda tile: block_math.combine(symbol, first, tile), columns=columns, sparse=node.sparse
            )
        if right.shape[0] != count:
            second = whole(right)
            return lead.map(
                lambda tile: block_math.combine(symbol, tile, second), columns=columns, sparse=node.sparse
            )
        one, other = self.rows(left, lead.layout), self.rows(right, lead.layout)

        def read() -> Iterator[Tile]:
            pairs = zip_rows(one.tiles(0 if node.sparse else columns), other)
            return map_tiles(lambda pair: block_math.combine(symbol, *pair), pairs, self._device)

        return replace(lead, columns=columns, sparse=node.sparse, read=read, derived=True)

    def _map_blocks(self, node: Node, rows: RowMatrix) -> RowMatrix:
        """Run the user's function once, now: it may be random, and it decides the number of columns."""
        function, library = node.detail
        call = BlockCaller(function, library, node.sparse, self._fall_back)
        shelf: Shelf[Tile] = Shelf(self._device)
        widths = set() if node.shape[1] is None else {node.shape[1]}
        for block in rows:
            result = call(block)
            widths.add(result.shape[1])
            shelf.add(result)
        widths = set().union(*self._group.all_gather_objects(widths)) or {rows.columns}
        if len(widths) > 1:
            raise DataError(
                "The map_blocks function's results must all have one number of columns, not "
                f"{sorted(widths)}."
            )
        return RowMatrix(rows.layout, widths.pop(), rows.dtype, node.sparse, shelf.__iter__)


def whole(value: Value) -> Tile:
    return value.gather() if isinstance(value, RowMatrix) else value


def _check_shapes(node: Node, operands: list[Value]) -> None:
    left, right = (
        replace(operand, shape=(value.shape[0], value.shape[1]))
        for operand, value in zip(node.inputs, operands, strict=True)
    )
    if node.op == "elementwise":
        expression.elementwise(node.detail, left, right)
    else:
        left = expression.transpose(left) if node.op == "cross" else left
        expression.product(left, expression.transpose(right) if node.op == "outer" else right)


def _multiply(left: Value, right: Tile, node: Node) -> Value:
    transpose = node.op == "outer"
    if transpose and node.sparse:
        # SciPy would convert the transpose again for each tile.
        right, transpose = right.T, False
    if not isinstance(left, RowMatrix):
        return block_math.multiply(left, right, transpose)
    columns = right.shape[0 if transpose else 1]
    return left.map(
        lambda tile: block_math.multiply(tile, right, transpose), columns=columns, sparse=node.sparse
    )


def _reduce(value: Value, kind: str, axis: int) -> Value:
    squared, count, dtype = kind == "norm", value.shape[axis], value.dtype

    def finish(sums: torch.Tensor) -> torch.Tensor:
        return (
            (sums.sqrt() if squared else sums / count if kind == "mean" else sums).unsqueeze(axis).to(dtype)
        )

    if not isinstance(value, RowMatrix):
        return finish(block_math.sums(value, axis, squared))
    if axis == 0:
        return finish(products.column_sums(value, squared))
    return value.map(lambda tile: finish(block_math.sums(tile, 1, squared)), columns=1, sparse=False)
