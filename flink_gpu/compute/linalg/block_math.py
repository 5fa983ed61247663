"""Arithmetic on one block, dense or sparse, and a shelf for the blocks that an algorithm makes."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import scipy.sparse
import torch

from flink_gpu.compute.linalg.sparse import LONGEST_SUM, Csr
from flink_gpu.kernels.matmul import matmul
from flink_gpu.runtime import memory

Tile = torch.Tensor | Csr
B = TypeVar("B")

HOST = torch.device("cpu")
BLOCK_VALUES = 1 << 23
_THIN_COLUMNS = 8
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def times(left: Tile, right: torch.Tensor) -> torch.Tensor:
    """Return `left @ right` for a dense `right`."""
    return left.times(right) if isinstance(left, Csr) else matmul(left, right)


def transposed_times(left: Tile, right: torch.Tensor) -> torch.Tensor:
    """Return `left.T @ right` for a dense `right`."""
    if isinstance(left, Csr):
        return left.transposed_times(right)
    # BLAS adds up a thin product in one running sum, which drifts over the many rows of a narrow tile.
    is_thin = min(left.shape[1], right.shape[1]) < _THIN_COLUMNS
    if is_thin and len(left) > LONGEST_SUM and not left.is_cuda:
        return matmul(left.double().T, right.double()).to(left.dtype)
    return matmul(left.T, right)


def multiply(left: Tile, right: Tile, transpose_right: bool = False) -> Tile:
    """Return `left @ right`, or `left @ right.T`. The result is sparse if both are."""
    if not isinstance(right, Csr):
        return times(left, right.T if transpose_right else right)
    if isinstance(left, Csr):
        product = left.scipy @ (right.scipy.T if transpose_right else right.scipy)
        return Csr.from_scipy(product).to(left.device)
    return (right.times(left.T) if transpose_right else right.transposed_times(left.T)).T


def combine(symbol: str, left: Tile, right: Tile) -> Tile:
    """Apply + - * or / to each element. Dense operands of one row or one column are repeated to fit."""
    apply = _OPERATORS[symbol]
    if isinstance(left, Csr) and isinstance(right, Csr):
        # Copies, since SciPy may sort its operands in place.
        return Csr.from_scipy(apply(left.scipy.copy(), right.scipy.copy())).to(left.device)
    if isinstance(right, Csr):
        return combine("*", right, left) if symbol == "*" else apply(left, right.to_dense())
    if not isinstance(left, Csr):
        return apply(left, right)
    if symbol in "+-":  # The other operand is dense and as large, so nothing grows.
        return apply(left.to_dense(), right)
    at_entries = right.expand(left.shape)[left.entry_rows(), left.indices]
    return replace(left, values=apply(left.values, at_entries))


def sums(block: Tile, axis: int, squared: bool = False) -> torch.Tensor:
    """Sum the elements, or their squares, over `axis`, in float64."""
    if not isinstance(block, Csr):
        return (block.double().square() if squared else block).sum(dim=axis, dtype=torch.float64)
    values = block.values.double().square() if squared else block.values.double()
    targets = block.entry_rows() if axis else block.indices
    return values.new_zeros(block.shape[1 - axis]).index_add_(0, targets, values)


def least_by_group(values: torch.Tensor, groups: torch.Tensor, count: int) -> torch.Tensor:
    """The least value in each of `count` groups, none of which is empty."""
    return values.new_empty(count).scatter_reduce_(0, groups, values, "amin", include_self=False)


def dense(block: Tile) -> torch.Tensor:
    return block.to_dense() if isinstance(block, Csr) else block


def stack(blocks: Sequence[Tile]) -> Tile:
    """Put blocks of one kind on top of each other."""
    if isinstance(blocks[0], Csr):
        stacked = scipy.sparse.vstack([block.scipy for block in blocks if isinstance(block, Csr)])
        return Csr.from_scipy(stacked).to(blocks[0].device)
    return torch.cat([dense(block) for block in blocks])


def split(block: Tile) -> Iterable[Tile]:
    """Cut between rows into blocks of about `BLOCK_VALUES` values."""
    if isinstance(block, Csr):
        return block.split(BLOCK_VALUES)
    return block.split(max(1, BLOCK_VALUES // max(1, block.shape[1]))) if len(block) else ()


def has_room(device: torch.device, size: int) -> bool:
    """Say whether `size` more bytes may stay on `device`, with a third of it left for working."""
    if device.type == "cpu":
        return True
    return torch.cuda.memory_allocated(device) + size <= memory.capacity(device) * 2 / 3


class Shelf(Generic[B]):
    """Blocks, or tuples of tensors, kept on the device while it has room and streamed from the host after."""

    def __init__(self, device: torch.device, items: Iterable[B] = ()) -> None:
        self._device = device
        self._items: list[B] = []
        self._promised = 0
        for item in items:
            self.add(item)

    def add(self, item: B) -> None:
        parts: Any = item if isinstance(item, tuple) else (item,)
        size = sum(part.nbytes for part in parts)
        # Products may leave a sparse block with an ordered copy and a transpose.
        later = 2 * size if isinstance(item, Csr) else 0
        fits = has_room(self._device, size + later + self._promised)
        self._promised += later * fits
        self._items.append(_moved(item, self._device if fits else HOST))

    def __iter__(self) -> Iterator[B]:
        return (_moved(item, self._device) for item in self._items)


def _moved(item: Any, device: torch.device) -> Any:
    return tuple(part.to(device) for part in item) if isinstance(item, tuple) else item.to(device)
