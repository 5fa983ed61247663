"""A matrix whose rows are spread over the ranks of a gang.

Rows are named by an index, integer or string. A row's *position* is its place in the ascending order of
the indices, and is how it meets the rows of other matrices and arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from flink_gpu.compute.linalg import block_math
from flink_gpu.compute.linalg.block_math import BLOCK_VALUES, HOST, Shelf, Tile
from flink_gpu.compute.linalg.exchange import Entries, collect_rows, in_step, reduce_integer, send
from flink_gpu.compute.linalg.sparse import Csr
from flink_gpu.compute.linalg.threads import map_tiles
from flink_gpu.compute.lists import to_offsets
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import DataError
from flink_gpu.runtime.shares import even_bounds, share_bounds

R = TypeVar("R")

_CPU_TILE_VALUES = 1 << 19


class RowLayout:
    """Which rows this rank holds. Creating one is a collective, and so is the first use of its index.

    `read_index` returns the index of this rank's rows. Without it, rows are numbered in rank order.
    """

    def __init__(
        self, group: Group, device: torch.device, count: int, read_index: Callable[[], pa.Array] | None = None
    ) -> None:
        self.group, self.device, self.count = group, device, count
        counts = torch.cat(group.all_gather(torch.tensor([count])))
        self.total = int(counts.sum())
        self._start = int(counts[: group.rank].sum())
        self._read_index = read_index
        self._sorted: tuple[torch.Tensor, pa.Array | None] | None = None

    @staticmethod
    def even(group: Group, device: torch.device, total: int) -> RowLayout:
        start, stop = share_bounds(total, group.rank, group.size)
        return RowLayout(group, device, stop - start)

    @property
    def positions(self) -> torch.Tensor:
        """The position of each of this rank's rows, on the host."""
        return self._order()[0]

    @property
    def labels(self) -> pa.Array | None:
        """All ranks' indices in ascending order, or None where they are 0, 1, 2 and so on."""
        return self._order()[1]

    def own_index(self) -> pa.Array:
        positions = self.positions.numpy()
        return pa.array(positions) if self.labels is None else self.labels.take(positions)

    def _order(self) -> tuple[torch.Tensor, pa.Array | None]:
        # Not a cached_property: in Python 3.11 all instances share its lock, and this waits for other ranks.
        if self._sorted is None:
            self._sorted = self._sort_index()
        return self._sorted

    def _sort_index(self) -> tuple[torch.Tensor, pa.Array | None]:
        own = slice(self._start, self._start + self.count)
        if self._read_index is None:
            return torch.arange(own.start, own.stop), None
        index = pa.concat_arrays(self.group.all_gather_objects(self._read_index()))
        if index.null_count:
            raise DataError("A row's index is NULL.\nFilter such rows out, or pass index=None.")
        order = pc.sort_indices(index)
        labels = index.take(order)
        repeated = labels[1:].filter(pc.equal(labels[1:], labels[:-1])) if self.total else labels
        if len(repeated):
            raise DataError(
                f"Two rows have the index {repeated[0].as_py()!r}.\n"
                "Name a column of unique values as the index, or pass index=None."
            )
        positions = np.empty(self.total, np.int64)
        positions[order.to_numpy()] = np.arange(self.total)
        counting = self.total == 0 or (labels[0].as_py(), labels[-1].as_py()) == (0, self.total - 1)
        return torch.from_numpy(positions[own]), None if counting else labels


@dataclass(frozen=True, eq=False)
class RowMatrix:
    """This rank's rows, as blocks on the device that can be iterated over any number of times.

    `derived` blocks are computed anew on each pass. Iterating never calls a collective.
    """

    layout: RowLayout
    columns: int
    dtype: torch.dtype
    sparse: bool
    read: Callable[[], Iterable[Any]]
    derived: bool = False

    @staticmethod
    def of(own: Tile, layout: RowLayout) -> RowMatrix:
        """Shelve this rank's rows."""
        shelf = Shelf(layout.device, block_math.split(own))
        return RowMatrix(layout, own.shape[1], own.dtype, isinstance(own, Csr), shelf.__iter__)

    @staticmethod
    def share(whole: Tile, layout: RowLayout) -> RowMatrix:
        """Take this rank's rows from a matrix that every rank holds."""
        return RowMatrix.of(whole[layout.positions.to(whole.device)], layout)

    @property
    def group(self) -> Group:
        return self.layout.group

    @property
    def device(self) -> torch.device:
        return self.layout.device

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.total, self.columns

    def __iter__(self) -> Iterator[Any]:
        return (block for block in self.read() if len(block))

    def zeros(self, *shape: int) -> torch.Tensor:
        """A float64 accumulator on the device."""
        return torch.zeros(shape, dtype=torch.float64, device=self.device)

    def tiles(self, width: int = 0, least_rows: int = 1) -> Iterator[Any]:
        """Cut the blocks so that each, and `width` values made for each of its rows, suit the device."""
        values = _CPU_TILE_VALUES if self.device.type == "cpu" else 4 * BLOCK_VALUES
        step = max(least_rows, values // max(1, width, 0 if self.sparse else self.columns))
        for block in self:
            for start in range(0, len(block), step):
                yield block[start : start + step]

    def each(self, function: Callable[[Any], R], width: int = 0, least_rows: int = 1) -> Iterator[R]:
        """Apply `function` to every tile, on all of the rank's cores."""
        return map_tiles(function, self.tiles(width, least_rows), self.device)

    def total(
        self,
        function: Callable[[Any], torch.Tensor],
        shape: tuple[int, ...],
        width: int = 0,
        least_rows: int = 1,
    ) -> torch.Tensor:
        """Sum `function` over the tiles of all ranks, in float64."""
        total = self.zeros(*shape)
        # A tile has enough rows to be worth adding its result.
        for part in self.each(function, width, max(least_rows, min(4 * shape[0], 1 << 20))):
            total += part
        return self.group.all_reduce(total)

    def map(self, function: Callable[[Any], Tile], **changes: Any) -> RowMatrix:
        """Return the matrix whose tiles are `function` of these; `changes` describe it."""
        width = 0 if changes.get("sparse", self.sparse) else changes.get("columns", self.columns)
        return replace(self, read=lambda: self.each(function, width, 16), derived=True, **changes)

    def to(self, dtype: torch.dtype) -> RowMatrix:
        return self if dtype == self.dtype else self.map(lambda block: block.to(dtype), dtype=dtype)

    def kept(self) -> RowMatrix:
        """Compute derived blocks once, for an algorithm that makes many passes."""
        return replace(self, read=Shelf(self.device, self).__iter__, derived=False) if self.derived else self

    def positioned(self) -> Iterator[tuple[torch.Tensor, Any]]:
        """Pair each block with its rows' positions, on the host. The call itself is a collective."""
        return zip_rows([self.layout.positions], self)

    def entries(self) -> Iterator[Entries]:
        """The (position, column, value) of each stored entry of a sparse matrix, on the host."""
        on_host = ((positions, block.to(HOST)) for positions, block in self.positioned())
        return ((positions[block.entry_rows()], block.indices, block.values) for positions, block in on_host)

    def no_rows(self) -> Tile:
        """An empty block of this kind, on the host."""
        nothing = torch.empty((0, self.columns), dtype=self.dtype)
        return Csr.from_scipy(nothing.numpy()) if self.sparse else nothing

    def own(self) -> Tile:
        """This rank's rows in one block on the host."""
        return block_math.stack([block.to(HOST) for block in self] or [self.no_rows()])

    def gather(self) -> Tile:
        """The whole matrix in order of position, on every rank's device."""
        order = torch.cat(self.group.all_gather(self.layout.positions)).argsort()
        own = self.own()
        if isinstance(own, Csr):
            parts: list[Any] = [Csr.from_scipy(part) for part in self.group.all_gather_objects(own.scipy)]
        else:
            parts = self.group.all_gather(own)
        return block_math.stack(parts)[order].to(self.device)

    def aligned(self, layout: RowLayout) -> RowMatrix:
        """Move each row to the rank and place where `layout` has the row of the same index."""
        if layout is self.layout:
            return self
        _check_same_index(layout, self.layout)
        group = self.group
        if reduce_integer(group, torch.equal(layout.positions, self.layout.positions), "min"):
            return replace(self, layout=layout)
        wanted = group.all_gather(layout.positions)
        bounds = to_offsets([len(part) for part in wanted]).tolist()
        places = torch.cat(wanted).argsort()
        if self.sparse:
            entries = ((places[row], column, value) for row, column, value in self.entries())
            return RowMatrix.of(collect_rows(group, entries, bounds, self.columns, self.dtype), layout)
        own = torch.empty((layout.count, self.columns), dtype=self.dtype)
        for positions, block in in_step(group, self.positioned(), (places[:0], own[:0])):
            place, block = send(group, bounds, places[positions], block.to(HOST))
            own[place - bounds[group.rank]] = block
        return RowMatrix.of(own, layout)

    def transposed(self) -> RowMatrix:
        """Exchange the data so that each rank holds whole columns, as the rows of a new matrix."""
        group, layout = self.group, RowLayout.even(self.group, self.device, self.columns)
        bounds = even_bounds(self.columns, group.size)
        if self.sparse:
            entries = ((column, row, value) for row, column, value in self.entries())
            return RowMatrix.of(collect_rows(group, entries, bounds, self.layout.total, self.dtype), layout)
        own = torch.empty((layout.count, self.layout.total), dtype=self.dtype)
        nothing = (torch.empty(0, dtype=torch.int64), own.new_empty((0, self.columns)))
        for positions, block in in_step(group, self.positioned(), nothing):
            parts = group.all_to_all(
                [part.flatten() for part in block.to(HOST).tensor_split(bounds[1:-1], 1)]
            )
            positions = torch.cat(group.all_gather(positions))
            own[:, positions] = torch.cat(parts).view(len(positions), layout.count).T
        return RowMatrix.of(own, layout)


def zip_rows(left: Iterable[Any], right: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Pair up equally many rows from two streams of blocks, wherever each is cut."""
    others = iter(right)
    other, used = (), 0
    for block in left:
        start = 0
        while start < len(block):
            while used == len(other):
                other, used = next(others), 0
            count = min(len(block) - start, len(other) - used)
            yield block[start : start + count], other[used : used + count]
            start, used = start + count, used + count


def _check_same_index(left: RowLayout, right: RowLayout) -> None:
    if left.labels is None and right.labels is None:
        return
    one, other = (
        pa.array(np.arange(side.total)) if side.labels is None else side.labels for side in (left, right)
    )
    if one.type != other.type:
        problem = "one has integers and the other strings"
    elif not one.equals(other):
        problem = f"only one has a row {one.filter(pc.invert(pc.is_in(one, other)))[0].as_py()!r}"
    else:
        return
    raise DataError(
        f"Two matrices cannot be aligned by their row indices: {problem}.\n"
        "Give both the same indices, for example by joining their tables first."
    )
