"""All tables of one width as one, and the exchange of its rows between ranks.

A key numbers the rows of the replicated tables first, and then those of the sharded ones, which are dealt
to the ranks in turn. A rank stores the replicated rows, and after them its own shard.

Shapes: M listed keys, U distinct keys, D columns.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flink_gpu.compute.recommend.table_memory import VECTORS, CachedStore, MappedRows, TableMemory
from flink_gpu.compute.recommend.table_specs import EmbeddingTable
from flink_gpu.distributed.collectives import Group
from flink_gpu.kernels.category_keys import deduplicate
from flink_gpu.kernels.sparse_update import sum_rows

Update = Callable[[], tuple[Tensor, Tensor]]
"""Waits for the gradients of the rows that this rank stores, and returns those rows with them."""


@dataclass
class ExchangeCounts:
    """The bytes that this rank has handed to collectives for other ranks."""

    ids: int = 0
    vectors: int = 0
    gradients: int = 0
    replicated: int = 0
    """The all-reduced gradients of small tables."""


class HeldRows(NamedTuple):
    """A table's `rows` on this rank, which lie together in its store from row `first`."""

    rows: range
    first: int

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + len(self.rows))

    def find(self, rows: Tensor) -> tuple[Tensor | slice, Tensor]:
        """Which of a table's `rows` are here, and their places within `span`."""
        start, step = self.rows.start, self.rows.step
        own = slice(None) if step == 1 else (rows - start) % step == 0
        return own, (rows[own] - start) // step


@dataclass
class Route:
    """Where a batch's distinct keys are. The replicated ones come first."""

    inverse_M: Tensor
    replicated: Tensor
    by_owner: Tensor
    """The order of the sharded keys on the wire."""
    asked_counts: list[int]
    served_counts: list[int]
    served: Callable[[], Tensor]
    """Waits for the rows of this rank's shard that the ranks ask for."""


class Pack:
    def __init__(self, tables: Mapping[str, EmbeddingTable], sharded: Collection[str], group: Group) -> None:
        self.tables = dict(sorted(tables.items(), key=lambda item: item[1].pooling is not None))
        self.names = tuple(self.tables)
        self.width = next(iter(tables.values())).dim
        self.stored = tuple(name for name in self.names if tables[name].shares is None)
        """The tables that have rows of their own."""
        self.sharded = {name for name in self.stored if name in sharded}
        self._group = group
        order = sorted(self.stored, key=self.sharded.__contains__)
        ends = list(accumulate(tables[name].rows for name in order))
        self.first_keys = dict(zip(order, [0, *ends[:-1]], strict=True))
        self.first_keys |= {
            name: self.first_keys[each.shares] for name, each in tables.items() if each.shares
        }
        self._replicated = sum(tables[name].rows for name in self.stored if name not in self.sharded)
        self.stored_rows = self._replicated - (self._replicated - ends[-1]) // group.size

    def allocate(self, device: torch.device, rule: str | None, rate: float, capacity: int) -> None:
        arguments = (self.stored_rows, self.width, device, rule, rate)
        self.is_cached = capacity < self.stored_rows
        self.store = CachedStore(*arguments, capacity) if self.is_cached else TableMemory(*arguments)

    def read_in_place(self, pieces: Iterable[Mapping[str, Any]], device: torch.device) -> None:
        """Instead of `allocate`, on one rank."""
        own = (piece for piece in pieces if piece["table"] in self.tables)
        runs = [(self.first_keys[each["table"]] + each["start"], each["step"], each[VECTORS]) for each in own]
        self.is_cached, self.store = True, MappedRows(runs, self.width, device)

    @property
    def is_direct(self) -> bool:
        """Whether keys index the device's table as they are, with nothing to fetch."""
        return self._group.size == 1 and not self.is_cached

    def held(self, name: str) -> HeldRows:
        rows, size = self.tables[name].rows, self._group.size
        if name not in self.sharded:
            return HeldRows(range(rows), self.first_keys[name])
        offset = self.first_keys[name] - self._replicated
        first_row = (self._group.rank - offset) % size
        return HeldRows(range(first_row, rows, size), self._replicated + (offset + first_row) // size)

    def route(self, keys_M: Tensor, traffic: ExchangeCounts, deduplicates: bool) -> Route:
        """Find the distinct keys, and begin to ask their owners for them."""
        if deduplicates:
            keys_U, inverse_M = deduplicate(keys_M)
        else:
            keys_U, order_M = keys_M.sort()
            inverse_M = order_M.argsort()
        if not self.sharded:
            return Route(inverse_M, keys_U, keys_U[:0], [], [], lambda: keys_U[:0])
        group, split = self._group, int((keys_U < self._replicated).sum())
        dealt = keys_U[split:] - self._replicated
        owners = dealt % group.size
        by_owner = owners.argsort(stable=True)
        counts, ones = torch.bincount(owners, minlength=group.size), [1] * group.size
        asked, served = counts.tolist(), group.start_exchange(counts, ones, ones)().tolist()
        rows = (self._replicated + dealt // group.size).index_select(0, by_owner)
        rows = rows.int() if self.stored_rows < 2**31 else rows
        traffic.ids += self._to_others(asked) * rows.element_size()
        arrival = group.start_exchange(rows, asked, served)
        return Route(inverse_M, keys_U[:split], by_owner, asked, served, lambda: arrival().long())

    def start_fetch(self, route: Route, traffic: ExchangeCounts) -> Callable[[], Tensor]:
        """Begin to serve the other ranks. The result waits for the vectors of this rank's distinct keys."""
        split = len(route.replicated)
        local = self.store.read(torch.cat([route.replicated, route.served()]))
        if not self.sharded:
            return lambda: local
        traffic.vectors += self._to_others(route.served_counts) * 4 * self.width
        arrival = self._group.start_exchange(local[split:], route.served_counts, route.asked_counts)

        def finish() -> Tensor:
            vectors_UD = local.new_empty(split + len(route.by_owner), self.width)
            vectors_UD[:split] = local[:split]
            vectors_UD[split:].index_copy_(0, route.by_owner, arrival())
            return vectors_UD

        return finish

    def start_return(
        self, route: Route, gradients_MD: Tensor, scale: float, traffic: ExchangeCounts
    ) -> list[Update]:
        """Begin to send the gradients, times `scale`, to wherever their rows are stored."""
        group, split = self._group, len(route.replicated)
        gradients_UD = sum_rows(gradients_MD, route.inverse_M, split + len(route.by_owner)).mul_(scale)
        if group.size == 1:
            return [lambda: (route.replicated, gradients_UD)]
        updates: list[Update] = []
        if self.sharded:
            traffic.gradients += self._to_others(route.asked_counts) * 4 * self.width
            sent = gradients_UD[split:].index_select(0, route.by_owner)
            arrival = group.start_exchange(sent, route.asked_counts, route.served_counts)
            updates.append(lambda: (route.served(), arrival()))
        if self._replicated:
            # A last column marks the rows that a rank used. Adam must not move the others.
            marked = torch.nn.functional.pad(gradients_UD[:split], (0, 1), value=1.0)
            whole = sum_rows(marked, route.replicated, self._replicated)
            traffic.replicated += whole.nbytes
            total = group.start_all_reduce(whole)

            def used_rows() -> tuple[Tensor, Tensor]:
                summed = total()
                rows = summed[:, -1].nonzero()[:, 0]
                return rows, summed[:, :-1].index_select(0, rows)

            updates.append(used_rows)
        return updates

    def _to_others(self, counts: list[int]) -> int:
        return sum(counts) - counts[self._group.rank]
