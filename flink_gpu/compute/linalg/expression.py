"""The tree behind a lazy matrix. Building a node checks whatever is known of its operands' shapes.

The client builds and prints these trees, so this module does not import torch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy.sparse

from flink_gpu.errors import UsageError

Shape = tuple[int | None, int | None]


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. A size that only the data can tell is None.

    A `distributed` result is spread over the workers by rows; any other is held whole by each.
    """

    op: str
    inputs: tuple[Node, ...]
    shape: Shape
    dtype: str
    sparse: bool
    distributed: bool
    detail: Any = field(default=None, repr=False)


@dataclass(frozen=True)
class MatrixSource:
    """How to read a matrix from the gang's input `name`. `form` says what `fields` are.

    "rows": (vector,). "sparse rows": (indices, entries). "entries": (row, column, entry).
    """

    name: str
    form: str
    fields: tuple[str, ...]
    index: str | None = None


def source(detail: MatrixSource, shape: Shape, dtype: str) -> Node:
    return Node("source", (), shape, dtype, detail.form != "rows", True, detail)


def constant(value: Any, default_dtype: str) -> Node:
    """A copy of a number, a 2-D array or a SciPy matrix. Numbers and integers take `default_dtype`."""
    sparse = scipy.sparse.issparse(value)
    array: Any = scipy.sparse.csr_array(value) if sparse else np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise UsageError(f"A matrix operand must hold real numbers, but this one holds {array.dtype}.")
    if array.ndim not in (0, 2):
        raise UsageError(f"A matrix operand has at most 2 dimensions, but this one has shape {array.shape}.")
    dtype = array.dtype.name if array.ndim and array.dtype.name in ("float32", "float64") else default_dtype
    array = array.astype(dtype)
    if sparse:
        array.sum_duplicates()
    array = array if array.ndim else array.reshape(1, 1)
    return Node("constant", (), (array.shape[0], array.shape[1]), dtype, sparse, False, array)


def transpose(node: Node) -> Node:
    return replace(node, op="transpose", inputs=(node,), shape=(node.shape[1], node.shape[0]), detail=None)


def product(left: Node, right: Node) -> Node:
    if None not in (left.shape[1], right.shape[0]) and left.shape[1] != right.shape[0]:
        raise UsageError(
            f"Cannot multiply a {show(left.shape)} matrix by a {show(right.shape)} one: the left has "
            f"{left.shape[1]:,} columns and the right {right.shape[0]:,} rows.\n"
            "Check the order of the operands, and whether one needs .T."
        )
    shape, dtype = (left.shape[0], right.shape[1]), _wider(left, right)
    distributed = left.distributed or right.distributed
    return Node("product", (left, right), shape, dtype, left.sparse and right.sparse, distributed)


def elementwise(symbol: str, left: Node, right: Node) -> Node:
    """One of + - * /. A dense operand of one row or one column is repeated to fit the other."""
    sizes = []
    for one, other in zip(left.shape, right.shape, strict=True):
        stretches = (one == 1 and not left.sparse) or (other == 1 and not right.sparse)
        if None not in (one, other) and one != other and not stretches:
            raise UsageError(
                f"Cannot apply {symbol} to a {show(left.shape)} matrix and a {show(right.shape)} one.\n"
                "Their shapes must be equal, or a dense one must have a single row or a single column."
            )
        sizes.append(other if one == 1 or (one is None and other != 1) else one)
    if symbol == "/" and right.sparse:
        raise UsageError("Cannot divide by a sparse matrix: every entry that it does not store is zero.")
    if symbol in "+-" and left.sparse != right.sparse:
        sparse, dense = (left, right) if left.sparse else (right, left)
        if any(small == 1 and large != 1 for small, large in zip(dense.shape, sparse.shape, strict=True)):
            raise UsageError(
                f"Applying {symbol} to a sparse matrix and a number, a row or a column would make it dense.\n"
                "pca() centres a sparse matrix implicitly. Elsewhere, multiply first: A @ W - mean @ W."
            )
    is_sparse = (left.sparse and right.sparse) if symbol in "+-" else (left.sparse or right.sparse)
    distributed = left.distributed or right.distributed
    shape, dtype = (sizes[0], sizes[1]), _wider(left, right)
    return Node("elementwise", (left, right), shape, dtype, is_sparse, distributed, symbol)


def reduce(node: Node, kind: str, axis: int) -> Node:
    """The "sum", "mean" or "norm" of each column (axis 0) or of each row (axis 1)."""
    shape = (node.shape[0], 1) if axis else (1, node.shape[1])
    return Node("reduce", (node,), shape, node.dtype, False, node.distributed and axis == 1, (kind, axis))


def cast(node: Node, dtype: str) -> Node:
    return replace(node, op="cast", inputs=(node,), dtype=dtype, detail=None)


def map_blocks(
    node: Node, function: Callable[[Any], Any], library: str, sparse: bool, columns: int | None
) -> Node:
    return Node(
        "map_blocks", (node,), (node.shape[0], columns), node.dtype, sparse, True, (function, library)
    )


def with_inputs(node: Node, *inputs: Node) -> Node:
    """Build the same operation on other operands, and check it again."""
    match node.op:
        case "transpose":
            return transpose(*inputs)
        case "product":
            return product(*inputs)
        case "elementwise":
            return elementwise(node.detail, *inputs)
        case "reduce":
            return reduce(inputs[0], *node.detail)
        case "cast":
            return cast(inputs[0], node.dtype)
        case "map_blocks":
            function, library = node.detail
            return map_blocks(inputs[0], function, library, node.sparse, node.shape[1])
    return node


def walk(*roots: Node) -> Iterator[Node]:
    """Yield each distinct node once, after its operands."""
    done: set[Node] = set()
    pending = list(reversed(roots))
    while pending:
        missing = [operand for operand in pending[-1].inputs if operand not in done]
        if missing:
            pending.extend(reversed(missing))
        elif (node := pending.pop()) not in done:
            done.add(node)
            yield node


def calls_user(*roots: Node) -> bool:
    """Whether a function of the user's is among the operations."""
    return any(node.op == "map_blocks" for node in walk(*roots))


def flatten(roots: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """All nodes, operands first, and then the roots. Pickled in that order, no tree is too deep."""
    return list(walk(*roots)), list(roots)


def bind(root: Node, shapes: Mapping[str, Shape]) -> Node:
    """Give the sources the shapes that have become known, by name, and check the whole tree again."""
    bound: dict[Node, Node] = {}
    for node in walk(root):
        if node.op == "source":
            bound[node] = replace(node, shape=shapes.get(node.detail.name, node.shape))
        else:
            bound[node] = with_inputs(node, *(bound[operand] for operand in node.inputs))
    return bound[root]


def check_rank(shape: Shape, k: int) -> None:
    if any(size is not None and k > size for size in shape):
        most = min(size for size in shape if size is not None)
        raise UsageError(f"k is {k}, but a {show(shape)} matrix has at most {most} components.")


def check_system(matrix: Shape, targets: Shape, square: bool) -> None:
    """Check what is known of the shapes of A and b in Ax = b."""
    if square and None not in matrix and matrix[0] != matrix[1]:
        raise UsageError(f"solve needs a square matrix, but this one is {show(matrix)}.\nUse lstsq for it.")
    if None not in (matrix[0], targets[0]) and matrix[0] != targets[0]:
        raise UsageError(f"The matrix has {matrix[0]:,} rows, but the right-hand side has {targets[0]:,}.")
    if targets[1] == 0:
        raise UsageError("The right-hand side has no columns.")


def show(shape: Shape) -> str:
    return " x ".join("?" if size is None else f"{size:,}" for size in shape)


def _wider(left: Node, right: Node) -> str:
    return "float64" if "float64" in (left.dtype, right.dtype) else "float32"
